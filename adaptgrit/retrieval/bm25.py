"""BM25, the keyword search."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from adaptgrit.retrieval.search import Ranking
from adaptgrit.retrieval.words import search_terms


class Bm25Index:
    """Scores by Lucene's formula (k1 = 1.5, b = 0.75), over `search_terms`, with no stemming or stop words."""

    def __init__(self, index: Any) -> None:
        self._index, self.num_passages = index, int(index.scores["num_docs"])

    @classmethod
    def build(cls, passages: Iterable[str]) -> Self:
        import bm25s

        # bm25s turns its own debug messages on, which a notebook would show.
        logging.getLogger("bm25s").setLevel(logging.WARNING)
        index = bm25s.BM25()
        # bm25s rejects a corpus with no words, so an empty passage gets the placeholder "-", which no query can match.
        index.index([search_terms(text) or ["-"] for text in passages], show_progress=False)
        return cls(index)

    @classmethod
    def load(cls, folder: Path) -> Self:
        import bm25s

        return cls(bm25s.BM25.load(folder, mmap=True, show_progress=False))

    def save(self, folder: Path) -> None:
        self._index.save(folder, show_progress=False)

    def scores(self, query: str) -> np.ndarray:
        """Return the query's score for every passage, which is 0 where they share no word."""
        words = [word for word in search_terms(query) if word in self._index.vocab_dict]
        return self._index.get_scores(words) if words else np.zeros(self.num_passages, np.float32)

    def fill(self, ranking: Ranking, queries: Iterable[str]) -> None:
        """Rank all passages for these queries, which are the ranking's rows."""
        for row, query in enumerate(queries):
            ranking.add_scores(torch.from_numpy(self.scores(query))[None], row, 0)


class Bm25Search:
    """A `Search` by BM25."""

    def __init__(self, queries: Sequence[str], passages: Sequence[str]) -> None:
        self.shape, self._queries, self._index = (len(queries), len(passages)), queries, Bm25Index.build(passages)

    def fill(self, ranking: Ranking, queries: Sequence[int]) -> None:
        self._index.fill(ranking, (self._queries[query] for query in queries))

    def scores(self, query: int, passages: Sequence[int]) -> np.ndarray:
        return self._index.scores(self._queries[query])[list(passages)]


def rank_by_bm25(ranking: Ranking, queries: Sequence[str], passages: Sequence[str]) -> None:
    """Add every query's BM25 score for every passage to `ranking`."""
    Bm25Index.build(passages).fill(ranking, queries)
