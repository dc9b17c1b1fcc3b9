"""What the report keeps of an evaluation: each query's score beside BM25's, and a few examples in words.

The examples are evenly spaced, and never picked by their result.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from adaptgrit.dataset.corpus import Corpus, SequenceKind, TokenizedDataset, distinct, is_among
from adaptgrit.dataset.examples import Pair, Text
from adaptgrit.dataset.layouts.detection import hinted_rows
from adaptgrit.dataset.loading import Data
from adaptgrit.dataset.summary import Summary
from adaptgrit.dataset.tokens import Tokens
from adaptgrit.model.base.pretrained import BaseModel
from adaptgrit.model.generation import continue_prompts, generation_settings
from adaptgrit.model.grit import GritModel
from adaptgrit.objectives.base import Evaluation
from adaptgrit.objectives.contrastive import Retrieved, held_out_search
from adaptgrit.objectives.evaluator import Collection, evenly_spaced
from adaptgrit.objectives.sft import Sft
from adaptgrit.retrieval.bm25 import rank_by_bm25
from adaptgrit.utils.errors import summarise

logger = logging.getLogger(__name__)


_QUERY_CHARACTERS_KEPT = 160
# BM25 reads this much of a text, which is some twenty pages. The run's memory has no room for more.
_CHARACTERS_SEARCHED = 2**16
# Small, so that the key-value cache stays within what an evaluation takes.
_LONGEST_PROMPT, _LONGEST_ANSWER = 256, 32
_NUM_ANSWERS = 2
_NUM_CANDIDATES = 64


def describe_held_out(data: Data) -> dict[str, Any]:
    """Return the held-out queries and BM25's nDCG@10 for each, in the order in which the model's are computed.

    The rows are read again, since BM25 gets whole texts and the token store holds truncated ones.
    """
    search = held_out_search(data.held_out)
    searched = set(search.passages.keys.tolist())
    # Texts that are the same once truncated share a key, and BM25 tells such passages apart.
    query_texts: dict[int, str] = {}
    numbers: dict[Text, int] = {}
    grades: dict[int, dict[int, float]] = {}
    for pair, (query_key, *keys) in (each for part in data.held_out.parts for each in _pairs_with_keys(part, data)):
        query_texts[query_key] = pair.query.keywords[:_CHARACTERS_SEARCHED]
        texts = [Text(text.text[:_CHARACTERS_SEARCHED], text.instruction) for text in pair.positives + pair.negatives]
        for text, key in zip(texts, keys, strict=True):
            if key in searched:
                numbers.setdefault(text, len(numbers))
        grades.setdefault(query_key, {}).update({numbers[text]: 1 for text in texts[: len(pair.positives)]})
    query_keys, passages = search.queries.keys.tolist(), [text.text for text in numbers]
    queries = [query_texts[key] for key in query_keys]
    collection = Collection([*map(Text, queries)], [grades[key] for key in query_keys], [*numbers], passages)
    ranking = collection.new_ranking()
    rank_by_bm25(ranking, queries, passages)
    return {
        "queries": [query[:_QUERY_CHARACTERS_KEPT] for query in queries],
        "bm25": collection.score(ranking)["ndcg@10"].sums.tolist(),
        "num_passages": len(passages),
        "num_passages_cut_alike": len(passages) - len(searched),
        "num_queries_in_training": _count_in_training(search.queries.keys, data.train, "queries"),
        "num_passages_in_training": _count_in_training(search.passages.keys, data.train, "passages"),
    }


def _pairs_with_keys(part: TokenizedDataset, data: Data) -> Iterator[tuple[Pair, list[int]]]:
    """Yield each of the part's pairs, with the keys of its query's, its positives' and its negatives' tokens."""
    entries = {int(entry["row"]): entry for entry in part.pairs}
    for number, row in zip(
        range(max(entries, default=-1) + 1), hinted_rows(part.source, data.preparer.layouts), strict=False
    ):
        if (entry := entries.get(number)) is not None:
            [pair] = [each for each in data.preparer.layouts.read_examples(row, Summary()) if isinstance(each, Pair)]
            yield pair, part.store.sequences["key"][entry["first"] : entry["first"] + entry["count"]].tolist()


def _count_in_training(keys: np.ndarray, train: Corpus, kind: SequenceKind) -> int:
    trained = distinct(np.concatenate([part.sequence_keys(kind) for part in train.parts]))
    # Under --eval_fraction, a training row may list a held-out passage as a negative that is never used.
    return int((is_among(keys, trained) & ~is_among(keys, train.excluded_negatives)).sum())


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

    @torch.inference_mode()
    def continue_greedily(self, model: GritModel, prompts: list[list[int]], num_new_tokens: int) -> list[list[int]]:
        """Return the new tokens. Inference mode selects the kernels for few rows, which `eval` decodes with too."""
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
