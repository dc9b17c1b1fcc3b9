"""The exceptions that are reported without a traceback, and helpers for wording their messages."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """The user's input is invalid. The message names the cause, then the remedy."""


class RunError(RuntimeError):
    """The input was valid, but the work failed."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the command. If it was training, its last finished step has been saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.signal_number = signal_number


def suggest(word: str, known: Iterable[str], prefix: str = "") -> str:
    """Return " Did you mean ...?" with the known word closest to `word`, or "" if none is close."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f" Did you mean {prefix}{nearest[0]}?" if nearest else ""


def summarise(error: BaseException) -> str:
    """Return the first line of a library's error message, for quoting inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
