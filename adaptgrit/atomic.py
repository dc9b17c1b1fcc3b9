"""Folders and files that appear whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import xxhash

from adaptgrit.errors import InputError
from adaptgrit.sizes import format_size


def aside(target: Path, suffix: str = "partial") -> Path:
    """A hidden, unused name beside `target`, so that a rename stays on one file system."""
    return target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.{suffix}")


@contextmanager
def writing_folder(target: Path, replace: bool = False) -> Iterator[Path]:
    """Yield a new folder that takes `target`'s name once the block has ended without an error."""
    staging = aside(target)
    staging.mkdir(parents=True)
    try:
        yield staging
        for path in (*staging.rglob("*"), staging):
            # safetensors creates its files readable by their owner alone.
            path.chmod(staging.stat().st_mode & (0o666 if path.is_file() else 0o7777))
            _sync(path)
        replaced = target.rename(aside(target, "old")) if replace and target.exists() else None
        staging.rename(target)
        _sync(target.parent)
        if replaced:
            # Elsewhere the files stay whole until they are unlinked, for a server that still has them mapped.
            _delete(replaced, empties_files=is_on_google_drive(replaced))
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def writing_file(target: Path) -> Iterator[Path]:
    staging = aside(target)
    try:
        yield staging
        _sync(staging)
        staging.replace(target)
        _sync(target.parent)
    finally:
        staging.unlink(missing_ok=True)


@contextmanager
def scratch_folder(target: Path) -> Iterator[Path]:
    """A name for temporary files beside `target`, where a killed process's are cleared with its other leftovers."""
    folder = aside(target)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove_folder(folder: Path) -> None:
    """Delete a folder of ours. It is renamed first, so that a half-removed one never passes for a whole one."""
    _delete(folder.rename(aside(folder, "old")), empties_files=True)


def remove_leftovers(folder: Path, pattern: str) -> None:
    """Delete what a killed process had set aside for the names that match. The caller must be their only writer."""
    for suffix in ("partial", "old"):
        for path in list(folder.glob(f".{pattern}.{'[0-9a-f]' * 8}.{suffix}")):
            _delete(path, empties_files=is_on_google_drive(path))


def is_on_google_drive(path: Path) -> bool:
    """Whether the path lies in a Drive that Colab has mounted, which uploads lazily and keeps what is deleted."""
    drives = [mount.mountpoint for mount in psutil.disk_partitions(all=True) if mount.fstype == "fuse.drive"]
    return any(path.resolve().is_relative_to(drive) for drive in drives)


def _delete(path: Path, empties_files: bool) -> None:
    """Delete as much as can be deleted. What stays has a hidden name, and is tried again by the next writer.

    A cloud drive moves a deleted file to its trash, where it still counts against the quota unless it was emptied.
    """
    is_folder = path.is_dir() and not path.is_symlink()
    if empties_files:
        _empty(list(path.rglob("*")) if is_folder else [path])
    if is_folder:
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


def _empty(files: list[Path]) -> None:
    """Spare a linked file, which is also somebody's backup, and a mapped one, whose reader would die of SIGBUS."""
    mappings = []
    for process in psutil.pids():
        with suppress(OSError):
            mappings.append(Path(f"/proc/{process}/maps").read_bytes())
    for file in files:
        is_mapped = any(os.fsencode(file.resolve()) in listed for listed in mappings)
        with suppress(OSError):
            if file.is_file() and not (is_mapped or file.is_symlink()) and file.stat().st_nlink == 1:
                os.truncate(file, 0)


def digest_of(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def check_creatable(path: Path, flag: str) -> None:
    parent = next(parent for parent in path.absolute().parents if parent.exists())
    if not parent.is_dir():
        raise InputError(f"{path} cannot be created, because {parent} is a file.\nChoose another {flag}.")
    if not os.access(parent, os.W_OK | os.X_OK):
        raise InputError(f"{path} cannot be created, because {parent} is not writable.\nChoose another {flag}.")


def check_space(path: Path, num_bytes: int, what: str, remedy: str) -> None:
    free = shutil.disk_usage(next(folder for folder in (path, *path.absolute().parents) if folder.exists())).free
    if num_bytes > free:
        raise InputError(
            f"{what} needs {format_size(num_bytes)} in {path}, and {format_size(free)} is free.\n"
            f"Free some space, or {remedy}."
        )


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        # Some network and FUSE file systems cannot sync a folder.
        if not path.is_dir():
            raise
    finally:
        os.close(descriptor)
