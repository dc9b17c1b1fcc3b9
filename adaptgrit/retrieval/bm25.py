"""BM25, the keyword baseline."""

import re
from collections.abc import Sequence

import numpy as np
import torch

from adaptgrit.retrieval.search import Ranking


def rank_by_bm25(ranking: Ranking, queries: Sequence[str], passages: Sequence[str]) -> None:
    """Add every query's BM25 score for every passage to `ranking`.

    This uses Lucene's formula, with k1 = 1.5 and b = 0.75, over lower-cased words, without stemming or stop words.
    """
    import bm25s

    index = bm25s.BM25()
    # bm25s rejects a corpus with no words, so an empty passage gets the placeholder "-", which no query can match.
    index.index([_words(text) or ["-"] for text in passages], show_progress=False)
    for row, query in enumerate(queries):
        words = [word for word in _words(query) if word in index.vocab_dict]
        scores = index.get_scores(words) if words else np.zeros(len(passages))
        ranking.add_scores(torch.from_numpy(scores)[None], row, 0)


def _words(text: str) -> list[str]:
    # Chinese and Japanese have no spaces, so there each character is a word.
    return re.findall(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+", text.casefold())
