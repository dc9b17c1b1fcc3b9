"""Splits a text into the words that keyword search and the comparison of texts work on."""

import re
import sys

# Chinese and Japanese have no spaces, so there each character is a word.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")


def split_words(text: str) -> list[str]:
    """Return the text's case-folded words. They are interned, so a corpus takes a pointer for each and not a string."""
    return [*map(sys.intern, _WORD.findall(text.casefold()))]
