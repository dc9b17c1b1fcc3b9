"""Keeps a second writer, in another process or thread, away from an output."""

import errno
import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from adaptgrit.errors import InputError

logger = logging.getLogger(__name__)


@contextmanager
def locking(path: Path, busy: str) -> Iterator[None]:
    """Hold a lock on the file `path`, or raise an `InputError` that says `busy`.

    The system drops the lock of a process that is killed, so none is ever stale. Folders that were made for the lock
    are removed if they stay empty, so a refused command leaves nothing behind.
    """
    created = [folder for folder in path.absolute().parents if not folder.exists()]
    path.parent.mkdir(parents=True, exist_ok=True)
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666), "w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Its last holder may have removed the file meanwhile.
            is_held = os.path.samestat(os.fstat(file.fileno()), path.stat())
        except OSError as error:
            is_held = error.errno not in (errno.EAGAIN, errno.EACCES, errno.ENOENT)
            if is_held:
                logger.warning("%s cannot be locked (%s), so run one command at a time on it.", path, error.strerror)
        if not is_held:
            raise InputError(busy)
        try:
            yield
        finally:
            with suppress(OSError):
                # A lock file of ours is empty. One with content is somebody else's.
                if not path.stat().st_size:
                    path.unlink()
                for folder in created:
                    folder.rmdir()
