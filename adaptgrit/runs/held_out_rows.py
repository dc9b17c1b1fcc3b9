"""RUN/held_out.jsonl: a line for each held-out row, with its result at the newest evaluation."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from adaptgrit.atomic import writing_file
from adaptgrit.ownership import not_ours

HELD_OUT_FILE = "held_out.jsonl"
_OPENING = b'{"model": "checkpoint-'


def write_held_out_rows(folder: Path, step: int, rows: Iterable[dict[str, Any]]) -> None:
    """Raise `InputError` if the file is the user's, as their held-out data might well be."""
    if os.path.lexists(target := folder / HELD_OUT_FILE):
        with target.open("rb") as earlier:
            if earlier.read(len(_OPENING)) != _OPENING:
                raise not_ours(target, "--output_dir")
    with writing_file(target) as path, path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps({"model": f"checkpoint-{step}"} | row, ensure_ascii=False) + "\n" for row in rows)
