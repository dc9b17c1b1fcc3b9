"""The endings that are reported without a traceback, and the pieces of their messages."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A fault in the user's input. The message names the cause, then the remedy."""


class RunError(RuntimeError):
    """Sound input, but the work failed."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the command. A run that was training has saved its last finished step."""

    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.signal_number = signal_number


def suggest(word: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the nearest known word, with a leading space, or nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {prefix}{nearest[0]}?" if nearest else ""


def summarise(error: BaseException) -> str:
    """The first line of a library's error, to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
