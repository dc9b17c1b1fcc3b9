"""Keeps the cache within its bounds, and takes out of it what was made from files that have been deleted or edited."""

import fcntl
import json
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import IO

from adaptgrit.dataset.cache import SOURCES_FILE, TABLE_SUFFIX, CacheTable, cache_folder, modification_time

MAX_BYTES, MAX_IDLE_SECONDS = 20 * 2**30, 30 * 24 * 3600
# ADAPTGRIT_CACHE may name a folder that holds other things too, so only entries with such names are deleted.
_OUR_NAME = re.compile(r"\.?((bm25-)?[0-9a-f]{32}|documents)(\.db|\.sqlite|\.[0-9a-f]{8}\.(partial|old))?")


@contextmanager
def using_cache() -> Iterator[None]:
    """Run a command, and tidy the cache afterwards.

    Each command holds a shared lock. Files are deleted only by the last one to end, since others may have them mapped.
    """
    start = time.time()
    with ExitStack() as stack:
        lock = None
        with suppress(OSError):
            cache_folder().mkdir(0o700, parents=True, exist_ok=True)
            lock = stack.enter_context(os.fdopen(os.open(cache_folder() / ".lock", os.O_RDWR | os.O_CREAT, 0o600)))
            fcntl.flock(lock, fcntl.LOCK_SH)
        try:
            yield
        finally:
            with suppress(OSError):
                if lock:
                    _tidy(lock, start)


def _tidy(lock: IO[str], start: float) -> None:
    entries = [
        path
        for name in ("tokens", "index")
        for path in cache_folder().glob(f"{name}/*")
        if _OUR_NAME.fullmatch(path.name)
    ]
    for path in entries:
        if path.suffix == TABLE_SUFFIX:
            with closing(CacheTable(path.stem)) as table:
                table.forget_deleted()
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    last_use, total = {path: _last_use(path) for path in entries}, 0
    for path in sorted(entries, key=last_use.__getitem__, reverse=True):
        total += sum(file.stat().st_size for file in (path, *path.rglob("*")))
        # A file's time may lag the clock's a little.
        is_over = total > MAX_BYTES and last_use[path] < start - 1
        if is_over or last_use[path] < start - MAX_IDLE_SECONDS:
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def _last_use(entry: Path) -> float:
    """Return the time of an entry's last use, or 0 if it is unfinished or its sources are no longer what they were."""
    if entry.suffix == TABLE_SUFFIX:
        return entry.stat().st_mtime
    with suppress(OSError, ValueError, AttributeError):
        times = json.loads((entry / SOURCES_FILE).read_bytes())
        if all(modification_time(source) == recorded for source, recorded in times.items()):
            return (entry / SOURCES_FILE).stat().st_mtime
    return 0
