"""Retrieval metrics, as trec_eval defines them, and the keyword baseline."""

import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch

from adaptgrit.retrieval.search import Ranking

CUTOFF = 10

# A query's grade for each judged passage, by the passage's number. One above 0 is relevant.
Grades = Mapping[int, float]


def ranking_scores(top: np.ndarray, judged: Iterable[Grades]) -> dict[str, np.ndarray]:
    """Each query's scores, from the numbers of its best passages [num_queries, up to CUTOFF]."""
    gains, ideal, num_relevant = np.zeros((len(top), CUTOFF)), np.zeros((len(top), CUTOFF)), np.zeros(len(top))
    for row, grades in enumerate(judged):
        relevant = sorted((grade for grade in grades.values() if grade > 0), reverse=True)
        gains[row, : top.shape[1]] = [max(0, grades.get(number, 0)) for number in top[row].tolist()]
        ideal[row, : len(relevant)], num_relevant[row] = relevant[:CUTOFF], len(relevant)
    discounts, hits = 1 / np.log2(np.arange(CUTOFF) + 2), gains > 0
    return {
        f"ndcg@{CUTOFF}": gains @ discounts / np.where(num_relevant, ideal @ discounts, 1),
        f"recall@{CUTOFF}": hits.sum(1) / np.maximum(num_relevant, 1),
        f"mrr@{CUTOFF}": hits.any(1) / (hits.argmax(1) + 1),
    }


def rank_by_bm25(ranking: Ranking, queries: Sequence[str], passages: Sequence[str]) -> None:
    """Lucene's formula, with k1 = 1.5 and b = 0.75, over lower-cased words; no stemming and no stop words."""
    import bm25s

    index = bm25s.BM25()
    # The library takes no corpus without a word, and no query can hold this one.
    index.index([_words(text) or ["-"] for text in passages], show_progress=False)
    for row, query in enumerate(queries):
        words = [word for word in _words(query) if word in index.vocab_dict]
        scores = index.get_scores(words) if words else np.zeros(len(passages))
        ranking.add_scores(torch.from_numpy(scores)[None], row, 0)


def _words(text: str) -> list[str]:
    # Chinese and Japanese have no spaces, so there each character is a word.
    return re.findall(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+", text.casefold())
