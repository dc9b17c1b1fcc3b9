"""Cuts queries out of a passage, as in the inverse cloze task (Lee et al. 2019). They teach a model to match words."""

import numpy as np
import regex

from adaptgrit.retrieval.bm25 import UNSPACED

_FEWEST_WORDS, _MOST_WORDS = 6, 14
_DROPPED_SHARE = 0.2
# A span of a shorter passage, such as the name of a class, would be most of it.
FEWEST_WORDS_OF_A_PASSAGE = 2 * _MOST_WORDS
# A word with the space after it. In a script without spaces, two characters stand for one.
_WORD = regex.compile(rf"(?:(?:{UNSPACED}\p{{M}}*){{1,2}}|[\S--{UNSPACED}]+)\s*", regex.V1)


def span_words(text: str) -> list[str]:
    return _WORD.findall(text)


def cut_spans(passage: str, count: int, generator: np.random.RandomState) -> list[str]:
    """Return `count` random runs of 6 to 14 words, each less about a fifth of them. A short passage gives none."""
    words = span_words(passage)
    if len(words) < FEWEST_WORDS_OF_A_PASSAGE:
        return []
    spans = []
    for length in generator.randint(_FEWEST_WORDS, _MOST_WORDS + 1, count):
        kept = np.sort(generator.permutation(length)[round(_DROPPED_SHARE * length) :])
        start = generator.randint(len(words) - length + 1)
        spans.append(" ".join("".join(words[start + offset] for offset in kept).split()))
    return spans
