"""Ctrl-C, SIGTERM and a closed terminal, as requests to stop."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NoReturn

from adaptgrit.errors import Interrupted


def handling_signals(handle: Callable[[int], object]) -> AbstractContextManager[None]:
    """Call `handle` with the number of each stop signal.

    SIGINT is handled even where it is ignored, as in a background job. SIGHUP stays ignored under nohup.
    """
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return _handling([signal.SIGINT, signal.SIGTERM, *hangup], handle)


def unwinding_on_signals() -> AbstractContextManager[None]:
    """Raise `Interrupted` for a signal that would end the process at once, so that half-written files are removed."""

    def interrupt(number: int) -> NoReturn:
        raise Interrupted(number)

    fatal = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    return _handling(fatal, interrupt)


@contextmanager
def _handling(numbers: Iterable[int], handle: Callable[[int], object]) -> Iterator[None]:
    """Only the main thread can handle signals, so on any other this does nothing."""
    if threading.current_thread() is not threading.main_thread():
        numbers = ()
    before = {number: signal.signal(number, lambda number, _: handle(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
