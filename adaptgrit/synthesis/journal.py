"""Keeps each reply on disk as it arrives, so that no passage is paid for twice."""

import json
import os
import threading
from contextlib import suppress
from pathlib import Path

from adaptgrit.synthesis.prompting import Reply


class Journal:
    """A file with one line for each reply, under the hash of its request. Threads may share it."""

    def __init__(self, path: Path) -> None:
        self.path, self.replies, self._lock = path, dict[str, Reply](), threading.Lock()
        for line in path.read_bytes().splitlines() if path.is_file() else []:
            # A line that a kill cut short is asked for again.
            with suppress(ValueError, KeyError, TypeError):
                entry = json.loads(line)
                self.replies[entry["request"]] = Reply(str(entry["text"]), bool(entry["is_cut"]))

    def add(self, request: str, reply: Reply) -> None:
        line = json.dumps({"request": request, "text": reply.text, "is_cut": reply.is_cut})
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
        with self._lock, os.fdopen(os.open(self.path, flags, 0o666), "w") as file:
            # The line break comes first, which parts this entry from an unfinished one.
            file.write(f"\n{line}")
            file.flush()
            os.fsync(file.fileno())
            self.replies[request] = reply
