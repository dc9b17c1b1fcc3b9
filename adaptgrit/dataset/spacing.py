"""Normalises whitespace and letter case, so that texts can be compared."""

import re

import xxhash

# Matches some thousands of whole words. A list of all the words of a huge text would take ten times its memory.
_BLOCK = re.compile(r".{1,65536}\S*", re.DOTALL)


def normalise_spacing(text: str, separator: str = " ") -> str:
    """Return the text's whitespace-separated words, joined by `separator`."""
    return separator.join(filter(None, (separator.join(block.split()) for block in _BLOCK.findall(text))))


def gist(text: str) -> str:
    """Return a form of the text that is equal for texts that differ only in letter case or spacing."""
    return normalise_spacing(text.casefold())


def text_key(text: str) -> int:
    """Return a 64-bit hash of the text's `gist`. Checkpoints store these, so it must not change."""
    return xxhash.xxh3_64_intdigest(gist(text).encode())
