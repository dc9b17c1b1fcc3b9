"""Retrieval metrics, as trec_eval defines them."""

from collections.abc import Iterable, Mapping

import numpy as np

CUTOFF = 10

# One query's relevance judgements (qrels), by passage index. A grade above 0 means relevant.
Grades = Mapping[int, float]


def ranking_scores(top: np.ndarray, judged: Iterable[Grades]) -> dict[str, np.ndarray]:
    """Return nDCG, recall and MRR at CUTOFF for each query, by metric name.

    `top` holds the indices of each query's best passages, with shape [num_queries, at most CUTOFF].
    """
    gains, ideal, num_relevant = np.zeros((len(top), CUTOFF)), np.zeros((len(top), CUTOFF)), np.zeros(len(top))
    for row, grades in enumerate(judged):
        relevant = sorted((grade for grade in grades.values() if grade > 0), reverse=True)
        gains[row, : top.shape[1]] = [max(0, grades.get(index, 0)) for index in top[row].tolist()]
        ideal[row, : len(relevant)], num_relevant[row] = relevant[:CUTOFF], len(relevant)
    discounts, hits = 1 / np.log2(np.arange(CUTOFF) + 2), gains > 0
    return {
        f"ndcg@{CUTOFF}": gains @ discounts / np.where(num_relevant, ideal @ discounts, 1),
        f"recall@{CUTOFF}": hits.sum(1) / np.maximum(num_relevant, 1),
        f"mrr@{CUTOFF}": hits.any(1) / (hits.argmax(1) + 1),
    }
