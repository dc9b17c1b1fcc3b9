"""Exact nearest-neighbour search, and the hybrid search that joins its ranking with BM25's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

# In a hybrid search, each ranking contributes this many of its best passages.
FUSION_DEPTH = 100
PASSAGES_PER_CHUNK = 8192
_SCORES_PER_TILE = 2**22
_MAX_RANKING_ENTRIES = 2**22
_MAGNITUDE_BITS = 2**31 - 1


class Ranking:
    """A running top-`depth` list of passages for each query.

    Ties go to the passage with the higher `precedence`, which is a permutation of the passage indices. By default they
    go to the earlier passage.
    """

    def __init__(self, num_queries: int, num_passages: int, depth: int, precedence: np.ndarray | None = None) -> None:
        order = np.arange(num_passages - 1, -1, -1) if precedence is None else precedence
        self._precedence = torch.from_numpy(order.astype(np.int64))
        self._depth = min(depth, num_passages)
        # Each key packs the score (high 32 bits) and the precedence (low 32 bits), so one top-k also breaks ties.
        self._keys = torch.full((num_queries, self._depth), torch.iinfo(torch.int64).min)
        self._num_seen = 0

    def add_passages(self, queries: torch.Tensor, passages: torch.Tensor) -> None:
        """Score the next chunk of passages by cosine. Both inputs are unit vectors; the queries' device is used."""
        num_rows = max(1, _SCORES_PER_TILE // (len(passages) + self._depth))
        passages = passages.to(queries.device)
        for first in range(0, len(queries), num_rows):
            self.add_scores(queries[first : first + num_rows] @ passages.T, first, self._num_seen)
        self._num_seen += len(passages)

    def add_scores(self, scores: torch.Tensor, first_query: int, first_passage: int) -> None:
        """Merge a [queries, passages] block of scores, starting at the given indices, into the ranking."""
        rows = slice(first_query, first_query + len(scores))
        precedence = self._precedence[first_passage : first_passage + scores.shape[1]].to(scores.device)
        # Adding 0 turns -0 into 0.
        score_bits = _flip_negative_floats((scores.float() + 0).view(torch.int32)).long()
        keys = score_bits.bitwise_left_shift_(32).add_(precedence)
        best = keys.topk(min(self._depth, keys.shape[1])).values.cpu()
        self._keys[rows] = torch.cat([self._keys[rows], best], dim=1).topk(self._depth).values

    @property
    def passages(self) -> np.ndarray:
        """The indices of each query's top passages, best first, with shape [num_queries, depth]."""
        return self._precedence.argsort()[self._keys & (2**32 - 1)].numpy()

    @property
    def scores(self) -> np.ndarray:
        """The scores of `passages`, in the same shape and order."""
        return _flip_negative_floats((self._keys >> 32).int()).view(torch.float32).numpy()

    def scores_of(self, passages: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return each query's scores for some passages. One that is not listed gets the score of the last that is."""
        found = []
        for wanted, listed, scores in zip(passages, self.passages, self.scores, strict=True):
            known = dict(zip(listed.tolist(), scores, strict=True))
            found.append(np.array([known.get(passage, scores[-1]) for passage in wanted.tolist()]))
        return found


class Search(Protocol):
    """Scores a fixed list of queries against a fixed list of passages, both given by index."""

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of queries and of passages."""

    def fill(self, ranking: Ranking, queries: Sequence[int]) -> None:
        """Rank all passages for these queries, which are the ranking's rows."""

    def scores(self, query: int, passages: Sequence[int]) -> np.ndarray:
        """Return one query's scores for these passages."""


@dataclass(frozen=True)
class DenseSearch:
    """A `Search` by the cosine of unit vectors. Rankings are computed on the queries' device."""

    queries: torch.Tensor
    passages: torch.Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.queries), len(self.passages)

    def fill(self, ranking: Ranking, queries: Sequence[int]) -> None:
        block = self.queries[list(queries)]
        for chunk in self.passages.split(PASSAGES_PER_CHUNK):
            ranking.add_passages(block, chunk)

    def scores(self, query: int, passages: Sequence[int]) -> np.ndarray:
        return (self.passages[list(passages)] @ self.queries[query].cpu()).numpy()


def nearest_allowed(
    search: Search, count: int, allows: Callable[[int, np.ndarray], np.ndarray]
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yield (query index, passage indices, scores) for each query's `count` nearest allowed passages.

    `allows(query index, passage indices)` returns a boolean mask. Queries with too few allowed passages are searched
    again at a greater depth, so they are yielded last. Queries are processed in blocks, which bounds memory at any
    depth.
    """
    num_queries, num_passages = search.shape
    pending, depth = list(range(num_queries)), 2 * count + 32
    while pending:
        depth, unfinished = min(depth, num_passages), []
        block_size = max(1, _MAX_RANKING_ENTRIES // depth)
        for first in range(0, len(pending), block_size):
            rows = pending[first : first + block_size]
            ranking = Ranking(len(rows), num_passages, depth)
            search.fill(ranking, rows)
            for row, nearest, scores in zip(rows, ranking.passages, ranking.scores, strict=True):
                allowed = np.flatnonzero(allows(row, nearest))[: min(count, depth)]
                if len(allowed) == count or depth == num_passages:
                    yield row, nearest[allowed], scores[allowed]
                else:
                    unfinished.append(row)
        pending, depth = unfinished, 8 * depth


def fuse(*rankings: Ranking) -> np.ndarray:
    """Return each query's passages by the sum of their standardised scores, best first, as deep as the first ranking.

    A passage's score in a ranking is its lead over that ranking's last passage, in standard deviations of the ranking's
    scores, and 0 if it is not listed. Unlike a fusion of ranks, this lets a search that is sure, as BM25 is of a rare
    name or code, outvote one that is not. A tie goes to the first ranking's order.
    """
    passages = np.concatenate([ranking.passages for ranking in rankings], axis=1)
    leads = np.concatenate([standardised(ranking.scores) for ranking in rankings], axis=1)
    fused = np.empty_like(rankings[0].passages)
    for row, (listed, lead) in enumerate(zip(passages, leads, strict=True)):
        distinct, first_places, numbers = np.unique(listed, return_index=True, return_inverse=True)
        fused[row] = distinct[np.lexsort((first_places, -np.bincount(numbers, lead)))[: fused.shape[1]]]
    return fused


def standardised(scores: np.ndarray) -> np.ndarray:
    """Return each score's lead over the lowest of its row, in standard deviations of that row."""
    leads = scores.astype(np.float64) - scores.min(axis=-1, keepdims=True)
    spreads = leads.std(axis=-1, keepdims=True)
    return leads / np.where(spreads > 0, spreads, 1)


def _flip_negative_floats(bits: torch.Tensor) -> torch.Tensor:
    """Convert float32 bit patterns to int32s that sort as the floats do. The conversion is its own inverse."""
    return torch.where(bits < 0, bits ^ _MAGNITUDE_BITS, bits)
