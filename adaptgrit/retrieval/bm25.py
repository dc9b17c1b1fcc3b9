"""BM25, the keyword search, and the splitting of a text in any script into its words."""

import logging
import re
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import regex
import torch

from adaptgrit.retrieval.search import Ranking

# Character sets, for patterns that are compiled with `regex.V1`. These scripts put no spaces between words.
IDEOGRAPHS = r"[[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}]&&[\p{L}\p{Nl}]]"
_UNSPACED_LETTERS = r"[[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]&&\p{L}]"
UNSPACED = rf"[{IDEOGRAPHS}{_UNSPACED_LETTERS}]"
# A character that goes on with the word before it.
WORD_PART = rf"[[\p{{L}}\p{{M}}\p{{N}}_]--{UNSPACED}]"

_ASCII_WORD = re.compile(r"\w+")
_WORD = regex.compile(rf"{UNSPACED}\p{{M}}*|{WORD_PART}+", regex.V1)
# Korean has spaces, but joins particles to its words.
_RUN_OF_SYLLABLES = regex.compile(rf"(?:[{UNSPACED}\p{{Hangul}}]\p{{M}}*){{2,}}", regex.V1)
_SYLLABLE = regex.compile(r"\P{M}\p{M}*")
_ONLY_A_LETTER = regex.compile(_UNSPACED_LETTERS, regex.V1)
# What writers are free to leave out: invisible characters, trade marks, and the vowel marks of Arabic and Hebrew.
_OPTIONAL = regex.compile(r"[\p{Cf}\p{Variation_Selector}™℠\u0640[\p{Mn}&&[\u0590-\u06ff]]]+", regex.V1)
# NFKC would run these into what stands before them, and turn 10⁶ into 106.
_RAISED = regex.compile(r"(?<=[\d\p{L})])[⁰¹²³⁴-⁹⁺⁻ⁿ]+")
_BEFORE_FRACTION = regex.compile(r"(?<=\d)(?=[¼-¾⅐-⅞₀-₉])")
_SAME_SIGNS = str.maketrans(
    dict.fromkeys("\u2010\u2012\u2013\u2212", "-")
    | dict.fromkeys("\u2018\u2019", "'")
    | dict.fromkeys("\u201c\u201d\u201e", '"')
    | {"\u2044": "/", "\u066b": ".", "\u066c": ",", "\u066a": "%", "\u060c": ",", "\u3001": ","}
)
# Letters that writers of Turkish, Russian, Greek, Arabic and Persian type for each other, and the dot of a folded İ.
_ALIKE_IN_SEARCH = str.maketrans("ıёάέήίόύώأإآکیى", "iеαεηιουωاااكيي", "\u0307")  # noqa: RUF001
# Arabic joins its article to a word. A Korean word of one syllable makes no pair of its own before a particle.
_JOINED_WORD = regex.compile(r"(?|ال(\p{Arabic}{3,})|(\p{Hangul})(?:[은는이가을를에의도와과로]|에서|으로))")
_OTHER_DIGIT = regex.compile(r"[\p{Nd}--0-9]", regex.V1)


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
        self.shape = len(queries), len(passages)
        self._queries, self._index = queries, Bm25Index.build(passages)

    def fill(self, ranking: Ranking, queries: Sequence[int]) -> None:
        self._index.fill(ranking, (self._queries[query] for query in queries))

    def scores(self, query: int, passages: Sequence[int]) -> np.ndarray:
        return self._index.scores(self._queries[query])[list(passages)]


def rank_by_bm25(ranking: Ranking, queries: Sequence[str], passages: Sequence[str]) -> None:
    """Add every query's BM25 score for every passage to `ranking`."""
    Bm25Index.build(passages).fill(ranking, queries)


def search_terms(text: str) -> list[str]:
    """Return the words, and each two neighbouring characters where spaces do not show the words.

    They are interned, so that a corpus takes a pointer for each and not a string.
    """
    terms = split_words(text)
    if not text.isascii():
        # An ideograph means something alone, and a letter of Thai does not.
        terms = [term.translate(_ALIKE_IN_SEARCH) for term in terms if not _ONLY_A_LETTER.match(term)]
        terms += [joined[1] for term in terms if (joined := _JOINED_WORD.fullmatch(term))]
        for run in _RUN_OF_SYLLABLES.findall(plain_spelling(text)):
            syllables = _SYLLABLE.findall(run)
            terms += map(str.__add__, syllables, syllables[1:])
    return [*map(sys.intern, terms)]


def split_words(text: str) -> list[str]:
    """Return the text's case-folded words. In a script without spaces, each character stands for a word."""
    return (_ASCII_WORD if text.isascii() else _WORD).findall(plain_spelling(text).casefold())


def plain_spelling(text: str) -> str:
    """Return the text with one spelling for each character that has several, such as full-width letters and digits."""
    if text.isascii():
        return text
    text = _BEFORE_FRACTION.sub(" ", _RAISED.sub(r"^\g<0>", _OPTIONAL.sub("", text)))
    text = unicodedata.normalize("NFKC", text).translate(_SAME_SIGNS)
    return _OTHER_DIGIT.sub(lambda digit: str(int(digit[0])), text)
