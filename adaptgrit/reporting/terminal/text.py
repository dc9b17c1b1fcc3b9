"""Escapes text from data files and models so that it is safe to print in a terminal."""

import re


def printable(text: str, keep_lines: bool = False) -> str:
    """Return `text` with control characters escaped, so that it cannot move the cursor or recolour the screen."""
    pattern = r"[\0-\t\x0b-\x1f\x7f-\x9f\ud800-\udfff]" if keep_lines else r"[\0-\x1f\x7f-\x9f\ud800-\udfff]"
    return re.sub(pattern, lambda match: ascii(match[0])[1:-1], text)


def printable_reply(text: str) -> str:
    """Return a model's reply with control characters escaped, keeping newlines and tabs since it may hold code."""
    return "\t".join(printable(piece, keep_lines=True) for piece in text.split("\t"))
