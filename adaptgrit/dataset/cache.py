"""The cache folder, and a table in it that keeps results by the hash of what they were computed from."""

import logging
import os
import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from adaptgrit.errors import summarise

logger = logging.getLogger(__name__)

# SQLite limits the number of values in one statement.
_KEYS_PER_QUERY = 900


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "adaptgrit"
    return Path(os.environ.get("ADAPTGRIT_CACHE") or default).expanduser()


class CacheTable:
    """Bytes by key, in an SQLite file that several processes may share.

    A cache that cannot be used only costs time, so after one warning it holds nothing. A damaged one is deleted.
    """

    def __init__(self, name: str) -> None:
        self._path, self._is_usable = cache_folder() / "index" / f"{name}.sqlite", True
        self._connection: sqlite3.Connection | None = None

    def get(self, keys: Sequence[str]) -> dict[str, bytes]:
        """Return the values of those keys that the table has."""
        found: dict[str, bytes] = {}
        for first in range(0, len(keys), _KEYS_PER_QUERY):
            some = keys[first : first + _KEYS_PER_QUERY]
            found.update(
                self._execute(f"SELECT key, value FROM items WHERE key IN ({','.join('?' * len(some))})", some)
            )
        return found

    def put(self, items: Iterable[tuple[str, bytes]]) -> None:
        self._execute("INSERT OR REPLACE INTO items VALUES (?, ?)", list(items), many=True)

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def _execute(self, statement: str, values: Sequence[Any], many: bool = False) -> list[Any]:
        if not self._is_usable:
            return []
        try:
            if not self._connection:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._connection = sqlite3.connect(self._path, timeout=60)
                self._connection.execute("CREATE TABLE IF NOT EXISTS items (key TEXT PRIMARY KEY, value BLOB)")
            with self._connection as connection:
                return (connection.executemany if many else connection.execute)(statement, values).fetchall()
        except (OSError, sqlite3.Error) as error:
            self._is_usable = False
            if getattr(error, "sqlite_errorcode", None) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                with suppress(OSError):
                    self._path.unlink()
            logger.warning(
                "%s cannot be used (%s), so this command keeps no index. ADAPTGRIT_CACHE chooses another folder.",
                self._path,
                summarise(error),
            )
            return []
