"""What the report keeps of an evaluation: each query's score, and a few examples in words.

The examples are evenly spaced, and never picked by their result.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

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
            {name: self.decode(value.ids) if isinstance(value, Tokens) else value for name, value in row.items()}
            for each in evaluations
            for row in each.rows()
        ]

    def take(self, evaluations: Sequence[Evaluation], model: GritModel | None) -> dict[str, Any]:
        """Return an entry of samples.json. Answers are generated only if there is a `model` and replies were scored."""
        retrievals = [
            {
                "query": self.decode(row.query.ids),
                "nearest": self.decode(row.nearest.ids),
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
                answers = self._sample_answers(model)
            except Exception as error:
                logger.warning("The report gets no samples of this step's answers (%s).", summarise(error))
        ndcg = next((each.scores["ndcg@10"] for each in evaluations if "ndcg@10" in each.scores), None)
        retrieval = ndcg and self._held_out | {"ndcg@10": ndcg.sums.tolist()}
        return {"retrievals": retrievals, "answers": answers, "retrieval": retrieval}

    def longest_prompt(self, num_new_tokens: int) -> int:
        return min(_LONGEST_PROMPT, (self.base.max_positions or 2**62) - num_new_tokens)

    def continue_greedily(self, model: GritModel, prompts: list[list[int]], num_new_tokens: int) -> list[list[int]]:
        settings = generation_settings(self.base, self.stop_tokens)
        return continue_prompts(model, prompts, settings | {"do_sample": False, "max_new_tokens": num_new_tokens})

    def decode(self, ids: Any) -> str:
        return self.base.tokenizer.backend_tokenizer.decode(list(map(int, ids)), skip_special_tokens=True).strip()

    def _sample_answers(self, model: GritModel) -> list[dict[str, Any]]:
        """Return a few held-out prompts, each with the row's first reply and the opening of the model's."""
        exchanges = []
        for part in self.data.held_out.parts:
            for entry in part.conversations[:_NUM_CANDIDATES]:
                prompt, reply = first_exchange(part.store.read(entry["first"]))
                if 1 < len(prompt) <= self.longest_prompt(_LONGEST_ANSWER):
                    exchanges.append((prompt, reply))
        if not (exchanges := evenly_spaced(exchanges, _NUM_ANSWERS)):
            return []
        answers = self.continue_greedily(model, [prompt for prompt, _ in exchanges], _LONGEST_ANSWER)
        return [
            {
                "prompt": self.decode(prompt),
                "expected": self.decode(reply),
                "answer": self.decode(answer) + (" …" if len(answer) == _LONGEST_ANSWER else ""),
            }
            for (prompt, reply), answer in zip(exchanges, answers, strict=True)
        ]


def first_exchange(tokens: Tokens) -> tuple[list[int], list[int]]:
    """Return the ids of a conversation up to its first reply, and those of that reply."""
    prompt, reply, *_ = np.split(tokens.ids, np.flatnonzero(np.diff(tokens.mask)) + 1)
    return prompt.tolist(), reply.tolist()
