"""Hybrid search: joins the rankings of dense and of keyword search into one."""

import numpy as np

from adaptgrit.retrieval.search import Ranking

# Each search contributes this many of its best passages.
FUSION_DEPTH = 100


def fuse(*rankings: Ranking) -> np.ndarray:
    """Return each query's passages by the sum of their standardised scores, best first, as deep as the first ranking.

    A passage's score in a ranking is its lead over that ranking's last passage, in standard deviations of the ranking's
    scores, and 0 if it is not listed. Unlike a fusion of ranks, this lets a search that is sure, as BM25 is of a rare
    name or code, outvote one that is not. A tie goes to the first ranking's order.
    """
    passages = np.concatenate([ranking.passages for ranking in rankings], axis=1)
    leads = np.concatenate([_standardised(ranking.scores) for ranking in rankings], axis=1)
    fused = np.empty_like(rankings[0].passages)
    for row, (listed, lead) in enumerate(zip(passages, leads, strict=True)):
        distinct, first_places, numbers = np.unique(listed, return_index=True, return_inverse=True)
        fused[row] = distinct[np.lexsort((first_places, -np.bincount(numbers, lead)))[: fused.shape[1]]]
    return fused


def _standardised(scores: np.ndarray) -> np.ndarray:
    leads = scores.astype(np.float64) - scores[:, -1:]
    spreads = leads.std(axis=1, keepdims=True)
    return leads / np.where(spreads > 0, spreads, 1)
