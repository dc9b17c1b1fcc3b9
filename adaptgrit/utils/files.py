"""Atomic writes and deletes, after which a file or folder is complete or absent, and locks on outputs."""

import hashlib
import logging
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import xxhash
from filelock import FileLock, Timeout

from adaptgrit.utils.errors import InputError
from adaptgrit.utils.sizes import format_size

logger = logging.getLogger(__name__)


@contextmanager
def writing_folder(target: Path, replace: bool = False, is_private: bool = False) -> Iterator[Path]:
    """Yield a staging folder, and rename it to `target` if the block ends without an error.

    With `replace`, an existing `target` is swapped out and then deleted. The new one gets its permissions.
    With `is_private`, only its owner can read it.
    """
    staging = aside(target)
    staging.mkdir(0o700 if is_private else 0o777, parents=True)
    if replace and target.exists():
        _copy_permissions(target, staging, at_least=0o700)
    try:
        yield staging
        for path in (*staging.rglob("*"), staging):
            # Give every entry the folder's permissions: safetensors creates files that only their owner can read.
            path.chmod(staging.stat().st_mode & (0o666 if path.is_file() else 0o7777))
            _fsync(path)
        replaced = None
        if replace and target.exists():
            replaced = target.rename(aside(target, "old"))
        staging.rename(target)
        _fsync(target.parent)
        if replaced:
            _delete(replaced)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def writing_file(target: Path) -> Iterator[Path]:
    """Yield a staging path, and rename it to `target` if the block ends without an error.

    It has the permissions of any file that it replaces.
    """
    staging = aside(target)
    try:
        if target.is_file():
            staging.touch(0o600)
            _copy_permissions(target, staging, at_least=0o600)
        yield staging
        _fsync(staging)
        staging.replace(target)
        _fsync(target.parent)
    finally:
        staging.unlink(missing_ok=True)


@contextmanager
def scratch_folder(target: Path) -> Iterator[Path]:
    """Yield a path for a temporary folder next to `target`, and delete that folder afterwards.

    If the process is killed, `remove_leftovers` deletes the folder along with the target's other leftovers.
    """
    folder = aside(target)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove_folder(folder: Path) -> None:
    """Delete a folder that adaptgrit wrote. It is renamed first, so a half-deleted one never looks complete."""
    _delete(folder.rename(aside(folder, "old")))


def remove_leftovers(folder: Path, pattern: str) -> None:
    """Delete the staging and swapped-out paths that a killed process left for the names that match `pattern`.

    The caller must be the only writer of those names.
    """
    for suffix in ("partial", "old"):
        for path in list(folder.glob(f".{pattern}.{'[0-9a-f]' * 8}.{suffix}")):
            _delete(path)


@contextmanager
def locking(path: Path, busy: str) -> Iterator[None]:
    """Hold an exclusive lock on the file `path`. If it is taken, raise `InputError` with the message `busy`.

    The operating system releases the lock of a killed process, so a lock is never stale. Folders created for the lock
    file are removed if they stay empty, so a refused command leaves nothing behind.
    """
    created = [folder for folder in path.absolute().parents if not folder.exists()]
    path.parent.mkdir(parents=True, exist_ok=True)
    # filelock's soft locks would outlive a killed process.
    lock = FileLock(path, blocking=False, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(busy) from None
    except OSError as error:
        # An error that names no file comes from flock itself, on a file system without locks.
        if error.filename:
            raise
        logger.warning("%s cannot be locked (%s), so run one command at a time on it.", path, error.strerror)
    try:
        yield
    finally:
        with suppress(OSError):
            # Our lock files are empty. A file with content belongs to someone else, so keep it.
            if not path.stat().st_size:
                path.unlink()
            for folder in created:
                folder.rmdir()
        lock.release()


def is_on_google_drive(path: Path) -> bool:
    """Return whether `path` is on a Google Drive mounted by Colab, which uploads lazily and keeps deleted files."""
    drives = [mount.mountpoint for mount in psutil.disk_partitions(all=True) if mount.fstype == "fuse.drive"]
    return any(path.resolve().is_relative_to(drive) for drive in drives)


def digest_of(path: Path) -> str:
    """Return the XXH3 hash of the file's content, in hex."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def check_creatable(path: Path, flag: str) -> None:
    """Raise `InputError` unless the nearest existing parent of `path` is a writable folder."""
    parent = next(parent for parent in path.absolute().parents if parent.exists())
    if not parent.is_dir():
        raise InputError(f"{path} cannot be created, because {parent} is a file.\nChoose another {flag}.")
    if not os.access(parent, os.W_OK | os.X_OK):
        raise InputError(f"{path} cannot be created, because {parent} is not writable.\nChoose another {flag}.")


def check_space(path: Path, num_bytes: int, what: str, remedy: str) -> None:
    """Raise `InputError` if the disk that would hold `path` has less than `num_bytes` free."""
    free = shutil.disk_usage(next(folder for folder in (path, *path.absolute().parents) if folder.exists())).free
    if num_bytes > free:
        raise InputError(
            f"{what} needs {format_size(num_bytes)} in {path}, and {format_size(free)} is free.\n"
            f"Free some space, or {remedy}."
        )


def aside(target: Path, suffix: str = "partial") -> Path:
    """Return a hidden, unused path next to `target`, so that renaming between the two stays on one file system."""
    return target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.{suffix}")


def _copy_permissions(source: Path, target: Path, at_least: int) -> None:
    status = source.stat()
    # The user may not be in that group, and some file systems have no permissions.
    with suppress(OSError):
        os.chown(target, -1, status.st_gid)
    with suppress(OSError):
        target.chmod(status.st_mode & 0o7777 | at_least)


def _delete(path: Path) -> None:
    """Delete a file or folder, ignoring errors. What remains has a hidden name, and the next writer tries it again.

    Google Drive moves a deleted file to the trash, where it counts against the quota unless it was emptied first.
    Anywhere else, that would only cut short a copy that is being made of it.
    """
    is_folder = path.is_dir() and not path.is_symlink()
    if is_on_google_drive(path):
        _truncate(list(path.rglob("*")) if is_folder else [path])
    if is_folder:
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


def _truncate(files: list[Path]) -> None:
    """Truncate files to zero bytes, except those that are linked or memory-mapped.

    A linked file is also somebody's backup, and a process that reads a mapped file would die of SIGBUS.
    """
    mappings = []
    for process in psutil.pids():
        with suppress(OSError):
            mappings.append(Path(f"/proc/{process}/maps").read_bytes())
    for file in files:
        is_mapped = any(os.fsencode(file.resolve()) in listed for listed in mappings)
        with suppress(OSError):
            if file.is_file() and not (is_mapped or file.is_symlink()) and file.stat().st_nlink == 1:
                os.truncate(file, 0)


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        # Some network and FUSE file systems cannot sync a folder.
        if not path.is_dir():
            raise
    finally:
        os.close(descriptor)
