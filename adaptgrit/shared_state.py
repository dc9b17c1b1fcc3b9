"""Guards for the settings that libraries keep once for the whole process, so that threads may call us at once."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

# Held while we change what all threads see: torch's default dtype, its random generators or its table of operators.
TORCH_STATE_LOCK = threading.RLock()


class SharedContext:
    """A context that threads share. The first to enter it applies the change, and the last to leave undoes it."""

    def __init__(self, change: Callable[[], AbstractContextManager[object]]) -> None:
        self._change = change
        self._lock, self._undo, self._num_inside = threading.Lock(), ExitStack(), 0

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
