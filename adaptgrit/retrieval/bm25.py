"""BM25, the keyword baseline."""

import re
import sys
from collections.abc import Sequence

import numpy as np
import torch

from adaptgrit.retrieval.search import Ranking


class Bm25Search:
    """A `Search` by Lucene's formula (k1 = 1.5, b = 0.75), over lower-cased words, with no stemming or stop words."""

    def __init__(self, queries: Sequence[str], passages: Sequence[str]) -> None:
        import bm25s

        self.shape, self._queries, self._index = (len(queries), len(passages)), queries, bm25s.BM25()
        # bm25s rejects a corpus with no words, so an empty passage gets the placeholder "-", which no query can match.
        self._index.index([_words(text) or ["-"] for text in passages], show_progress=False)

    def fill(self, ranking: Ranking, queries: Sequence[int]) -> None:
        for row, query in enumerate(queries):
            ranking.add_scores(torch.from_numpy(self._all_scores(query))[None], row, 0)

    def scores(self, query: int, passages: Sequence[int]) -> np.ndarray:
        return self._all_scores(query)[list(passages)]

    def _all_scores(self, query: int) -> np.ndarray:
        words = [word for word in _words(self._queries[query]) if word in self._index.vocab_dict]
        return self._index.get_scores(words) if words else np.zeros(self.shape[1], np.float32)


def rank_by_bm25(ranking: Ranking, queries: Sequence[str], passages: Sequence[str]) -> None:
    """Add every query's BM25 score for every passage to `ranking`."""
    Bm25Search(queries, passages).fill(ranking, range(len(queries)))


def _words(text: str) -> list[str]:
    # Chinese and Japanese have no spaces, so there each character is a word.
    words = re.findall(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+", text.casefold())
    # Interned, a corpus takes a pointer for each word and not a string.
    return [*map(sys.intern, words)]
