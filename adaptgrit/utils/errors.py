"""The exceptions that are reported without a traceback, and the checks of the installation that raise them."""

import difflib
import platform
from collections.abc import Iterable
from importlib.util import find_spec


class InputError(ValueError):
    """The user's input is invalid. The message names the cause, then the remedy.

    `flag` is the name of the flag whose value is at fault, by which a config file's error can name the right line.
    """

    def __init__(self, message: str, flag: str | None = None) -> None:
        super().__init__(message)
        self.flag = flag


class RunError(RuntimeError):
    """The input was valid, but the work failed."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the command. If it was training, its last finished step has been saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.signal_number = signal_number


def suggest(word: str, known: Iterable[str], prefix: str = "") -> str:
    """Return " Did you mean ...?" with the known word closest to `word`, or "" if none is close."""
    words = list(known)
    nearest = difflib.get_close_matches(word, words, n=1, cutoff=0.7)
    nearest += [each for each in words if each.endswith(f"_{word}")]
    return f" Did you mean {prefix}{nearest[0]}?" if nearest else ""


def summarise(error: BaseException) -> str:
    """Return the first line of a library's error message, for quoting inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Raise `InputError`, with the command that installs `extra`, unless all `modules` can be imported."""
    if missing := [module for module in modules if not find_spec(module)]:
        raise InputError(
            f"{purpose} needs {', '.join(missing)}, which a plain install leaves out.\n"
            f'Install the extra with `pip install "adaptgrit[{extra}]"`.'
        )


def refuse_windows() -> None:
    """Raise `InputError` on Windows, which lacks the file locks, signals and C library that the commands use."""
    if platform.system() == "Windows":
        raise InputError("adaptgrit does not run on Windows.\nRun it in WSL2, which `wsl --install` sets up.")


def require_linux(work: str) -> None:
    """Raise `InputError` unless this is Linux. Tokenising and training use its /proc and its own system calls.

    Args:
        work: What the user asked for, as the subject of the message.
    """
    refuse_windows()
    system = platform.system()
    if system == "Linux":
        return
    if system == "Darwin":
        system = "macOS"
    raise InputError(f"{work} is not supported on {system}.\nRun it on Linux, such as in a container or on Colab.")
