"""Ctrl-C and SIGTERM, as requests to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def handling_signals(handle: Callable[[int], object]) -> Iterator[None]:
    """Only the main thread can. A signal that is ignored, as SIGINT is in a background job, is handled all the same."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, _: handle(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
