"""Forked processes that map a function over some inputs, and never outlive their parent.

`ProcessPoolExecutor` is unsuitable: its workers wait for ever once the parent is killed, and the parent waits for ever
if a worker is killed while it sends a result. Here each worker has a separate pipe, which the parent sees close.
"""

import gc
import itertools
import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from adaptgrit.errors import RunError

Result = TypeVar("Result")

_STOP_SIGNALS = {signal.SIGINT, signal.SIGHUP, signal.SIGTERM}
_PARENT_POLL_SECONDS = 0.2


def starmap_in_workers(
    function: Callable[..., Result], inputs: Iterable[tuple[Any, ...]], num_workers: int
) -> Generator[Result, None, None]:
    """Yield `function(*arguments)` for each input, in order, like `itertools.starmap`.

    Each worker has one input at a time. Closing the generator kills the workers.
    """
    with ExitStack() as workers:
        pipes = [_start_worker(function, workers) for _ in range(num_workers)]
        pending: deque[Callable[[], Result]] = deque()
        for pipe, arguments in zip(itertools.cycle(pipes), inputs):
            # The oldest pending input is this worker's. Send its next input before yielding, to keep it busy.
            finished = [pending.popleft()()] if len(pending) == num_workers else []
            pending.append(_submit(pipe, function, arguments))
            yield from finished
        yield from (fetch() for fetch in pending)


def _submit(pipe: Connection, function: Callable[..., Result], arguments: tuple[Any, ...]) -> Callable[[], Result]:
    """Send an input to a worker, and return a function that waits for its result."""
    try:
        pickled = pickle.dumps(arguments)
    except (pickle.PicklingError, AttributeError, TypeError):
        # Rows held in Python may have any object in an extra column, so unpicklable inputs run in this process.
        return partial(function, *arguments)
    with _reporting_death():
        pipe.send_bytes(pickled)
    return partial(_receive, pipe)


def _receive(pipe: Connection) -> Any:
    with _reporting_death():
        result = pipe.recv()
    if isinstance(result, Exception):
        raise result
    return result


@contextmanager
def _reporting_death() -> Iterator[None]:
    """Turn a broken pipe to a worker into a RunError."""
    try:
        yield
    except (EOFError, OSError):
        raise RunError(
            "a tokenising process was killed, probably for lack of memory.\n"
            "Free some memory, or allow fewer cores, as with `taskset -c 0`."
        ) from None


def _start_worker(function: Callable[..., Any], workers: ExitStack) -> Connection:
    """Fork a worker, register its clean-up with `workers`, and return the parent's end of its pipe.

    A forked worker inherits the tokenizer, and needs no `__main__` guard in the user's script or notebook.
    """
    parent_end, worker_end = multiprocessing.Pipe()
    workers.enter_context(parent_end)
    process = multiprocessing.get_context("fork").Process(
        target=_serve, args=(function, worker_end, os.getpid()), daemon=True
    )
    # Block signals until the worker has replaced the handlers that it inherits.
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        # Python warns of forking beside threads; the workers take none of their locks.
        with worker_end, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            process.start()
        workers.callback(process.join)
        workers.callback(process.kill)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    return parent_end


def _serve(function: Callable[..., Any], pipe: Connection, parent: int) -> None:
    """Run a worker's loop: receive an input, call the function, and send back its result or exception."""
    # Garbage collection writes to every inherited object, so copy-on-write would duplicate them all in each worker.
    gc.freeze()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    # Ctrl-C and a hang-up reach every process of the terminal, and it is for the parent to act on them.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
    with suppress(EOFError, ConnectionError):
        while True:
            pickled = pipe.recv_bytes()
            try:
                result = function(*pickle.loads(pickled))
            except Exception as error:
                error.add_note(f"In a worker process:\n{traceback.format_exc()}")
                result = error
            pipe.send(result)


def _exit_with_parent(parent: int) -> None:
    """End this process once its parent has ended, however that came about. An orphan's parent id changes."""
    while os.getppid() == parent:
        time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)
