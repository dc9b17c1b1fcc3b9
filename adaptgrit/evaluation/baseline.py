"""What a run's held-out retrieval scores have to be read against: BM25, and any overlap with the training rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from adaptgrit.dataset.corpus import Corpus, Part, SequenceKind
from adaptgrit.dataset.examples import Pair, Text
from adaptgrit.dataset.keys import distinct, is_among
from adaptgrit.dataset.layouts.survey import hinted_rows
from adaptgrit.dataset.loading import Data
from adaptgrit.dataset.summary import Summary
from adaptgrit.evaluation.collections import Collection
from adaptgrit.objectives.contrastive import held_out_search
from adaptgrit.retrieval.bm25 import rank_by_bm25

_QUERY_CHARACTERS_KEPT = 160
# BM25 reads this much of a text, which is some twenty pages. The run's memory has no room for more.
_CHARACTERS_SEARCHED = 2**16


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


def _pairs_with_keys(part: Part, data: Data) -> Iterator[tuple[Pair, list[int]]]:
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
