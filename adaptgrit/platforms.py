"""Refuses work that this operating system cannot do, before a missing system call would raise a traceback."""

import platform

from adaptgrit.errors import InputError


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
