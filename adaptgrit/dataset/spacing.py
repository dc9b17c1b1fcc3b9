"""Compares texts whatever their spacing and letter case."""

import re

# Whole words, some thousands at a time. A list of all the words of a huge text would take ten times its memory.
_BLOCK = re.compile(r".{1,65536}\S*", re.DOTALL)


def respaced(text: str, separator: str = " ") -> str:
    """The text's words, joined by the separator."""
    return separator.join(filter(None, (separator.join(block.split()) for block in _BLOCK.findall(text))))


def gist(text: str) -> str:
    """Equal for texts that differ only in letter case or spacing."""
    return respaced(text.casefold())
