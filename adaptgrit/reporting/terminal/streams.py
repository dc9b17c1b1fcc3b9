"""Handles standard streams whose reader has gone away, such as a pipe to `head` or a disconnected terminal."""

import errno
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO


def discard_output(stream: TextIO) -> None:
    """Redirect `stream`, with its buffered output, to the null device. Python's flush at exit would otherwise fail."""
    with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())


class ProgressStream:
    """Wraps a stream of progress messages and ignores write errors, so that a lost message never stops a run."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or io.StringIO()

    def write(self, text: str) -> int:
        with self._dropping_on_failure():
            self._stream.write(text)
            self._stream.flush()
        return len(text)

    def flush(self) -> None:
        """Do nothing, since `write` already flushes."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def _dropping_on_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # A full disk may have room again later. A closed pipe or terminal never opens again.
            if error.errno in (errno.EPIPE, errno.EIO):
                discard_output(self._stream)
