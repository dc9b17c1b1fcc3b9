"""File locks that stop a second process or thread from writing to the same output."""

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
    """Hold an exclusive lock on the file `path`. If it is taken, raise `InputError` with the message `busy`.

    The operating system releases the lock of a killed process, so a lock is never stale. Folders created for the lock
    file are removed if they stay empty, so a refused command leaves nothing behind.
    """
    created = [folder for folder in path.absolute().parents if not folder.exists()]
    path.parent.mkdir(parents=True, exist_ok=True)
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666), "w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The previous holder may have removed the file between our open and our flock.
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
                # Our lock files are empty. A file with content belongs to someone else, so keep it.
                if not path.stat().st_size:
                    path.unlink()
                for folder in created:
                    folder.rmdir()
