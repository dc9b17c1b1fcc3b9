"""The cache: private folders and tables that know which files they were made from, and stay within their bounds."""

import fcntl
import json
import logging
import os
import re
import shutil
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

from adaptgrit.utils.errors import summarise
from adaptgrit.utils.sizes import GIB

logger = logging.getLogger(__name__)

MAX_BYTES = 20 * GIB
_MAX_IDLE_SECONDS = 30 * 24 * 3600
# ADAPTGRIT_CACHE may name a folder that holds other things too, so only entries with such names are deleted.
_OUR_NAME = re.compile(r"\.?((bm25-)?[0-9a-f]{32}|documents|self-tests)(\.db|\.sqlite|\.[0-9a-f]{8}\.(partial|old))?")
# In each cached folder: the `modification_time` of each file that it was made from. Its own time is that of last use.
_SOURCES_FILE = "sources.json"
_TABLE_SUFFIX = ".db"
# SQLite limits the number of values in one statement.
_KEYS_PER_QUERY = 900
_SELECT_OLDEST = "SELECT rowid, length(value) FROM items ORDER BY rowid LIMIT 16"
_SCHEMA = """
PRAGMA secure_delete = ON;
PRAGMA auto_vacuum = FULL;
CREATE TABLE IF NOT EXISTS items (key TEXT PRIMARY KEY, source BLOB, modified INTEGER, value BLOB);
CREATE INDEX IF NOT EXISTS by_source ON items (source, modified);
"""


@contextmanager
def using_cache() -> Iterator[None]:
    """Run a command, and tidy the cache afterwards.

    Each command holds a shared lock. Files are deleted only by the last one to end, since others may have them mapped.
    (filelock has no shared lock that can be made exclusive.)
    """
    start = time.time()
    lock = None
    try:
        with suppress(OSError):
            cache_folder().mkdir(0o700, parents=True, exist_ok=True)
            lock = os.open(cache_folder() / ".lock", os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.flock(lock, fcntl.LOCK_SH)
        yield
    finally:
        if lock is not None:
            with suppress(OSError), os.fdopen(lock) as file:
                _tidy(file, start)


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "adaptgrit"
    return Path(os.environ.get("ADAPTGRIT_CACHE") or default).expanduser()


def private_folder(name: str) -> Path:
    """Return the cache's folder of this name, closed to other users. Whoever uses it reports that it cannot be made."""
    folder = cache_folder() / name
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        folder.chmod(folder.stat().st_mode & 0o700)
    return folder


def modification_time(path: Path | str | None) -> int | None:
    """Return a file's modification time in nanoseconds, or None if there is no such file."""
    with suppress(OSError):
        return Path(path).stat().st_mtime_ns if path else None
    return None


def record_sources(folder: Path, sources: Iterable[Path]) -> None:
    """Note that a cached folder has just been used, and for which files."""
    times = {str(path.absolute()): modification_time(path) for path in sources}
    # The cache may be read-only.
    with suppress(OSError):
        (folder / _SOURCES_FILE).touch(0o600)
        (folder / _SOURCES_FILE).write_text(json.dumps(times))


class CacheTable:
    """Bytes by key, each with the file that it was made from, in an SQLite file that several processes may share.

    A cache that cannot be used only costs time, so after one warning it holds nothing. A damaged one is deleted.
    """

    def __init__(self, name: str) -> None:
        self._path = private_folder("index") / f"{name}{_TABLE_SUFFIX}"
        self._is_usable = True
        self._connection: sqlite3.Connection | None = None
        self._describe = cache(_describe)
        self._sources: set[Path | None] = set()

    def get(self, sources: Mapping[str, Path | None]) -> dict[str, bytes]:
        """Return the values that the table has for these keys. From now on, each belongs to its key's source."""
        self._sources.update(sources.values())
        keys, found, moved = list(sources), {}, []
        for first in range(0, len(keys), _KEYS_PER_QUERY):
            some = keys[first : first + _KEYS_PER_QUERY]
            select = f"SELECT * FROM items WHERE key IN ({','.join('?' * len(some))})"
            for key, *source, value in self._execute(select, some):
                found[key] = value
                if tuple(source) != self._describe(sources[key]):
                    moved.append((*self._describe(sources[key]), key))
        self._execute("UPDATE items SET source = ?, modified = ? WHERE key = ?", moved, many=True)
        with suppress(OSError):
            os.utime(self._path)
        return found

    def put(self, values: Mapping[str, bytes], sources: Mapping[str, Path | None]) -> None:
        rows = [(key, *self._describe(sources[key]), value) for key, value in values.items()]
        self._execute("INSERT OR REPLACE INTO items VALUES (?, ?, ?, ?)", rows, many=True)

    @property
    def num_bytes(self) -> int:
        with suppress(OSError):
            return self._path.stat().st_size
        return 0

    def keys_from(self, sources: Iterable[Path]) -> list[str]:
        select = "SELECT key FROM items WHERE source = ?"
        return [key for source in sources for (key,) in self._execute(select, self._describe(source)[:1])]

    def forget(self, keys: Iterable[str]) -> None:
        self._execute("DELETE FROM items WHERE key = ?", [(key,) for key in keys], many=True)

    def forget_oldest(self, num_bytes: int) -> None:
        """Delete the values that were put first, until this many bytes are free."""
        while num_bytes > 0 and (oldest := self._execute(_SELECT_OLDEST, ())):
            self._execute("DELETE FROM items WHERE rowid <= ?", oldest[-1][:1])
            num_bytes -= sum(size for _, size in oldest)

    def forget_edited(self, sources: Iterable[Path] | None = None) -> None:
        """Delete what these sources held before their last edit. By default, they are all that were asked about."""
        rows = [self._describe(source) for source in (self._sources if sources is None else sources) if source]
        self._execute("DELETE FROM items WHERE source = ? AND modified != ?", rows, many=True)

    def forget_deleted(self) -> None:
        """Delete what was made from files that are gone."""
        sources = self._execute("SELECT DISTINCT source FROM items WHERE source IS NOT NULL", ())
        gone = [row for row in sources if modification_time(os.fsdecode(row[0])) is None]
        self._execute("DELETE FROM items WHERE source = ?", gone, many=True)

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def _execute(self, statement: str, values: Sequence[Any], many: bool = False) -> list[Any]:
        if not self._is_usable or (many and not values):
            return []
        try:
            if not self._connection:
                if not self._path.exists():
                    self._path.touch(0o600)
                self._connection = sqlite3.connect(self._path, timeout=60)
                self._connection.executescript(_SCHEMA)
            with self._connection as connection:
                return (connection.executemany if many else connection.execute)(statement, values).fetchall()
        except (OSError, sqlite3.Error) as error:
            self._is_usable = False
            if getattr(error, "sqlite_errorcode", None) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                with suppress(OSError):
                    self._path.unlink()
            logger.warning(
                "%s cannot be used (%s), so nothing is kept there. ADAPTGRIT_CACHE chooses another folder.",
                self._path,
                summarise(error),
            )
            return []


def _describe(source: Path | None) -> tuple[bytes | None, int | None]:
    return (os.fsencode(source.absolute()), modification_time(source)) if source else (None, None)


def _tidy(lock: IO[str], start: float) -> None:
    """Delete what is stale or over the limits. While another command runs, it raises OSError before any file goes."""
    paths = [*cache_folder().glob("tokens/*"), *cache_folder().glob("index/*")]
    entries = [path for path in paths if _OUR_NAME.fullmatch(path.name)]
    for path in entries:
        if path.suffix == _TABLE_SUFFIX:
            with closing(CacheTable(path.stem)) as table:
                table.forget_deleted()
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    last_use = {path: _last_use(path) for path in entries}
    total = 0
    for path in sorted(entries, key=last_use.__getitem__, reverse=True):
        total += sum(file.stat().st_size for file in (path, *path.rglob("*")))
        # A file's time may lag the clock's a little.
        is_over = total > MAX_BYTES and last_use[path] < start - 1
        if is_over or last_use[path] < start - _MAX_IDLE_SECONDS:
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def _last_use(entry: Path) -> float:
    """Return the time of an entry's last use, or 0 if it is unfinished or its sources are no longer what they were."""
    if entry.suffix == _TABLE_SUFFIX:
        return entry.stat().st_mtime
    with suppress(OSError, ValueError, AttributeError):
        times = json.loads((entry / _SOURCES_FILE).read_bytes())
        if all(modification_time(source) == recorded for source, recorded in times.items()):
            return (entry / _SOURCES_FILE).stat().st_mtime
    return 0
