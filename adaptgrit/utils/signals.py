"""Turns Ctrl-C (SIGINT), SIGTERM and a closed terminal (SIGHUP) into requests to stop cleanly."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NoReturn

from adaptgrit.utils.errors import Interrupted


def handling_signals(handle: Callable[[int], object]) -> AbstractContextManager[None]:
    """Return a context in which each stop signal calls `handle` with the signal's number.

    SIGINT is handled even if it was being ignored, as in a background job. SIGHUP stays ignored under nohup.
    """
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return _handling([signal.SIGINT, signal.SIGTERM, *hangup], handle)


def unwinding_on_signals() -> AbstractContextManager[None]:
    """Return a context in which SIGTERM and SIGHUP raise `Interrupted`, unless they are already handled or ignored.

    By default they would end the process at once. Unwinding the stack instead removes half-written files.
    """

    def interrupt(number: int) -> NoReturn:
        raise Interrupted(number)

    fatal = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    return _handling(fatal, interrupt)


@contextmanager
def _handling(numbers: Iterable[int], handle: Callable[[int], object]) -> Iterator[None]:
    """Install `handle` for these signals during the block. Only the main thread can, so elsewhere do nothing."""
    if threading.current_thread() is not threading.main_thread():
        numbers = ()
    old_handlers = {number: signal.signal(number, lambda number, _: handle(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in old_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
