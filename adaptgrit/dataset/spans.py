"""Cuts queries out of a passage, and tells such queries from questions.

A run of words, as in the inverse cloze task (Lee et al. 2019), teaches the tokens' states to match. A few keywords from
all over the passage teach the single vector what the passage is about, which runs alone do not.
"""

import string
from collections.abc import Iterable

import numpy as np
import regex

from adaptgrit.dataset.examples import is_joined_turns
from adaptgrit.retrieval.bm25 import UNSPACED, split_words

# The fewest and the most words of a run, and of a list of keywords.
_RUN_WORDS, _KEYWORDS = (6, 14), (4, 8)
_DROPPED_SHARE = 0.2
# A span of a shorter passage, such as the name of a class, would be most of it.
FEWEST_WORDS_OF_A_PASSAGE = 2 * _RUN_WORDS[1]
# A word is drawn as a keyword by the square of its length up to this, and half as often this many words into the text.
_LONGEST_COUNTED, _HALVING_POSITION = 9, 30
# A word with the space after it. In a script without spaces, two characters stand for one.
_WORD = regex.compile(rf"(?:(?:{UNSPACED}\p{{M}}*){{1,2}}|[\S--{UNSPACED}]+)\s*", regex.V1)
_CONTENT_WORD = regex.compile(rf"[\p{{L}}\p{{M}}][\w-]{{3,}}|{UNSPACED}.*", regex.V1)


def span_words(text: str) -> list[str]:
    return _WORD.findall(text)


def cut_spans(passage: str, count: int, generator: np.random.RandomState) -> list[str]:
    """Return `count` random spans: runs of words and lists of keywords, in turn. A short passage gives none."""
    words = span_words(passage)
    if len(words) < FEWEST_WORDS_OF_A_PASSAGE:
        return []
    bare = [word.strip().strip(string.punctuation) for word in words]
    lengths = np.array([len(word) if _CONTENT_WORD.fullmatch(word) else 0.03 for word in bare])
    weights = np.minimum(lengths, _LONGEST_COUNTED) ** 2 / (np.arange(len(words)) + _HALVING_POSITION)

    def run() -> str:
        length = generator.randint(_RUN_WORDS[0], _RUN_WORDS[1] + 1)
        kept = np.sort(generator.permutation(length)[round(_DROPPED_SHARE * length) :])
        start = generator.randint(len(words) - length + 1)
        return "".join(words[start + offset] for offset in kept)

    def keywords() -> str:
        size = generator.randint(_KEYWORDS[0], _KEYWORDS[1] + 1)
        drawn = np.sort(generator.choice(len(words), size, replace=False, p=weights / weights.sum()))
        return " ".join(dict.fromkeys(bare[place] or words[place] for place in drawn))

    return [" ".join((keywords() if number % 2 else run()).split()) for number in range(count)]


def is_span_of(query: str, passage: str) -> bool:
    """Whether the passage has all of a query's words in order, and they are too many for that to be chance."""
    words, remaining = split_words(query), iter(split_words(passage))
    return len(words) >= _KEYWORDS[0] and all(word in remaining for word in words)


def is_single_question(query: str, positives: Iterable[str]) -> bool:
    """Whether a query is neither a conversation nor a span of its passage. Those score otherwise than questions."""
    return not is_joined_turns(query) and not any(is_span_of(query, passage) for passage in positives)
