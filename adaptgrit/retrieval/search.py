"""Exact search. Passages come a chunk at a time, and only each query's best are kept."""

from collections.abc import Callable, Iterator

import numpy as np
import torch

_SCORES_PER_TILE = 2**22
PASSAGES_PER_CHUNK = 8192
_RANKS_HELD = 2**22
_SIGN_FREE = 2**31 - 1


class Ranking:
    """Of equal scores, the passage with the higher `precedence` (a permutation) comes first; by default the earlier."""

    def __init__(self, num_queries: int, num_passages: int, depth: int, precedence: np.ndarray | None = None) -> None:
        order = np.arange(num_passages - 1, -1, -1) if precedence is None else precedence
        self._precedence, self._depth = torch.from_numpy(order.astype(np.int64)), min(depth, num_passages)
        # Score and precedence share one integer, so that one top-k settles ties too.
        self._keys = torch.full((num_queries, self._depth), torch.iinfo(torch.int64).min)
        self._num_seen = 0

    def add_passages(self, queries: torch.Tensor, passages: torch.Tensor) -> None:
        """The next passages' unit vectors. The work runs where the queries are."""
        num_rows = max(1, _SCORES_PER_TILE // (len(passages) + self._depth))
        passages = passages.to(queries.device)
        for first in range(0, len(queries), num_rows):
            self.add_scores(queries[first : first + num_rows] @ passages.T, first, self._num_seen)
        self._num_seen += len(passages)

    def add_scores(self, scores: torch.Tensor, first_query: int, first_passage: int) -> None:
        rows = slice(first_query, first_query + len(scores))
        precedence = self._precedence[first_passage : first_passage + scores.shape[1]].to(scores.device)
        # Adding 0 turns -0 into 0.
        keys = _in_order((scores.float() + 0).view(torch.int32)).long().bitwise_left_shift_(32).add_(precedence)
        best = keys.topk(min(self._depth, keys.shape[1])).values.cpu()
        self._keys[rows] = torch.cat([self._keys[rows], best], dim=1).topk(self._depth).values

    @property
    def passages(self) -> np.ndarray:
        """[num_queries, depth], the best first."""
        return self._precedence.argsort()[self._keys & (2**32 - 1)].numpy()

    @property
    def scores(self) -> np.ndarray:
        return _in_order((self._keys >> 32).int()).view(torch.float32).numpy()


def nearest_allowed(
    queries: torch.Tensor, passages: torch.Tensor, count: int, allows: Callable[[int, np.ndarray], np.ndarray]
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yield each query's number, with the numbers and scores of its `count` nearest passages that it `allows`.

    Only the queries that are left short are searched again, more deeply, so they come last. Queries go in blocks, which
    bounds memory at any depth.
    """
    pending, depth = list(range(len(queries))), 2 * count + 32
    while pending:
        depth, short = min(depth, len(passages)), []
        block_size = max(1, _RANKS_HELD // depth)
        for first in range(0, len(pending), block_size):
            rows = pending[first : first + block_size]
            ranking, block = Ranking(len(rows), len(passages), depth), queries[rows]
            for chunk in passages.split(PASSAGES_PER_CHUNK):
                ranking.add_passages(block, chunk)
            for row, nearest, scores in zip(rows, ranking.passages, ranking.scores, strict=True):
                allowed = np.flatnonzero(allows(row, nearest))[: min(count, depth)]
                if len(allowed) == count or depth == len(passages):
                    yield row, nearest[allowed], scores[allowed]
                else:
                    short.append(row)
        pending, depth = short, 8 * depth


def _in_order(bits: torch.Tensor) -> torch.Tensor:
    """Between the bits of floats and integers that sort as those floats do, in either direction."""
    return torch.where(bits < 0, bits ^ _SIGN_FREE, bits)
