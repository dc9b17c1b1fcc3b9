"""Keeps each reply on disk as it arrives, so that no passage is paid for twice."""

import json
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from adaptgrit.synthesis.prompting import Reply


class Journal:
    """A private file with one line for each reply, under the hash of its request. Threads may share it.

    It also records, under a hash of the settings of the split, whether each document is held out.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.replies, self._lock = path, dict[str, Reply](), threading.Lock()
        self.sides: dict[str, dict[str, bool]] = {}
        for line in path.read_bytes().splitlines() if path.is_file() else []:
            # A line that a kill cut short is asked for again.
            with suppress(ValueError, KeyError, TypeError):
                entry = json.loads(line)
                if "split" in entry:
                    self.sides.setdefault(entry["split"], {}).update(entry["is_held_out"])
                else:
                    self.replies[entry["request"]] = Reply(str(entry["text"]), bool(entry["is_cut"]))

    def add(self, request: str, reply: Reply) -> None:
        self._append({"request": request, "text": reply.text, "is_cut": reply.is_cut})
        self.replies[request] = reply

    def add_sides(self, split: str, is_held_out: dict[str, bool]) -> None:
        self._append({"split": split, "is_held_out": is_held_out})

    def _append(self, entry: dict[str, Any]) -> None:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
        with self._lock, os.fdopen(os.open(self.path, flags, 0o600), "w") as file:
            # The line break comes first, which parts this entry from an unfinished one.
            file.write(f"\n{json.dumps(entry)}")
            file.flush()
            os.fsync(file.fileno())
