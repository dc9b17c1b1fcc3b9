"""Guards for libraries' process-wide settings, so that adaptgrit can be called from several threads at once."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

# Hold this while changing torch's global state: its default dtype, its random generators or its operator table.
TORCH_STATE_LOCK = threading.RLock()


class SharedContext:
    """A reference-counted context manager: the first thread to enter applies `change`, the last to leave undoes it."""

    def __init__(self, change: Callable[[], AbstractContextManager[object]]) -> None:
        self._change = change
        self._lock = threading.Lock()
        self._undo = ExitStack()
        self._num_inside = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._num_inside:
                self._undo.enter_context(self._change())
            self._num_inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._num_inside -= 1
            if not self._num_inside:
                self._undo.close()
