"""Users' text, made safe for a terminal."""

import re


def printable(text: str, keep_lines: bool = False) -> str:
    """Control characters are spelled out, so that a row cannot move the cursor or recolour the screen."""
    pattern = r"[\0-\t\x0b-\x1f\x7f-\x9f\ud800-\udfff]" if keep_lines else r"[\0-\x1f\x7f-\x9f\ud800-\udfff]"
    return re.sub(pattern, lambda match: ascii(match[0])[1:-1], text)


def harmless(text: str) -> str:
    """A model's reply, which may hold code, so its tabs stay as well as its lines."""
    return "\t".join(printable(piece, keep_lines=True) for piece in text.split("\t"))
