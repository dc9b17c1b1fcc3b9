"""What the report keeps of an evaluation: each query's score, and a few examples in words.

The examples are evenly spaced, and never picked by their result.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from adaptgrit.dataset.corpus import Corpus
from adaptgrit.dataset.loading import Data
from adaptgrit.dataset.tokenization.tokens import Tokens
from adaptgrit.errors import summarise
from adaptgrit.evaluation.baseline import describe_held_out
from adaptgrit.model.generation import continue_prompts, generation_settings
from adaptgrit.model.grit import GritModel
from adaptgrit.objectives.base import Evaluation
from adaptgrit.objectives.contrastive import Retrieved
from adaptgrit.objectives.held_out import evenly_spaced
from adaptgrit.objectives.sft import Sft
from adaptgrit.pretrained.base import BaseModel

logger = logging.getLogger(__name__)

_NUM_ANSWERS = 2
_NUM_CANDIDATES = 64
# Small, so that the key-value cache stays within what scoring takes.
_LONGEST_PROMPT, _LONGEST_ANSWER = 256, 32


@dataclass(frozen=True)
class ReportSampler:
    base: BaseModel
    data: Data
    stop_tokens: list[str]

    @cached_property
    def _held_out(self) -> dict[str, Any]:
        return describe_held_out(self.data)

    def rows(self, evaluations: Sequence[Evaluation]) -> list[dict[str, Any]]:
        """Return the lines of held_out.jsonl. Their texts are as the model read them, and so may be truncated."""
        return [
            {name: _decode(self.base, value.ids) if isinstance(value, Tokens) else value for name, value in row.items()}
            for each in evaluations
            for row in each.rows()
        ]

    def take(self, evaluations: Sequence[Evaluation], model: GritModel | None) -> dict[str, Any]:
        """Return an entry of samples.json. Answers are generated only if there is a `model` and replies were scored."""
        retrievals = [
            {
                "query": _decode(self.base, row.query.ids),
                "nearest": _decode(self.base, row.nearest.ids),
                "rank": row.rank,
            }
            for each in evaluations
            for row in each.examples
            if isinstance(row, Retrieved)
        ]
        scores_replies = any(Sft.loss_name in each.scores for each in evaluations)
        answers = []
        if model and scores_replies:
            try:
                answers = sample_answers(model, self.data.held_out, self.base, self.stop_tokens)
            except Exception as error:
                logger.warning("The report gets no samples of this step's answers (%s).", summarise(error))
        ndcg = next((each.scores["ndcg@10"] for each in evaluations if "ndcg@10" in each.scores), None)
        retrieval = ndcg and self._held_out | {"ndcg@10": ndcg.sums.tolist()}
        return {"retrievals": retrievals, "answers": answers, "retrieval": retrieval}


def sample_answers(model: GritModel, corpus: Corpus, base: BaseModel, stop_tokens: list[str]) -> list[dict[str, Any]]:
    """Return a few prompts, each with the row's first reply and the opening of the model's."""
    longest = min(_LONGEST_PROMPT, (base.max_positions or 2**62) - _LONGEST_ANSWER)
    exchanges = []
    for part in corpus.parts:
        for entry in part.conversations[:_NUM_CANDIDATES]:
            tokens = part.store.read(entry["first"])
            prompt, reply, *_ = np.split(tokens.ids, np.flatnonzero(np.diff(tokens.mask)) + 1)
            if 1 < len(prompt) <= longest:
                exchanges.append((prompt.tolist(), reply))
    if not (exchanges := evenly_spaced(exchanges, _NUM_ANSWERS)):
        return []
    settings = generation_settings(base, stop_tokens) | {"do_sample": False, "max_new_tokens": _LONGEST_ANSWER}
    answers = continue_prompts(model, [prompt for prompt, _ in exchanges], settings)
    return [
        {
            "prompt": _decode(base, prompt),
            "expected": _decode(base, reply),
            "answer": _decode(base, answer) + (" …" if len(answer) == _LONGEST_ANSWER else ""),
        }
        for (prompt, reply), answer in zip(exchanges, answers, strict=True)
    ]


def _decode(base: BaseModel, ids: Any) -> str:
    return base.tokenizer.backend_tokenizer.decode(list(map(int, ids)), skip_special_tokens=True).strip()
