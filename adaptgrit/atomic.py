"""Folders and files that appear whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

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
            shutil.rmtree(replaced)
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


def remove_folder(folder: Path) -> None:
    """Renames first, so that a half-removed folder never passes for a whole one."""
    shutil.rmtree(folder.rename(aside(folder, "old")))


def remove_leftovers(folder: Path, pattern: str) -> None:
    """What a killed process had set aside for the names that match."""
    for path in (*folder.glob(f".{pattern}.*.partial"), *folder.glob(f".{pattern}.*.old")):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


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


def check_file_target(path: Path, flag: str) -> None:
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a file.\nGive {flag} a file name.")
    check_creatable(path, flag)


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
