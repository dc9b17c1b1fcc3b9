"""What ties a merged folder to runs: the one that it was made from, and the last that took it as its base.

The record lies beside the folder, so that a copy of the model tells nobody about them.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from adaptgrit.atomic import writing_file
from adaptgrit.config.filenames import MERGED_ROWS_FILE, RECORD_FILE
from adaptgrit.dataset.splits.known_rows import KnownRows
from adaptgrit.runs.checkpoint import ROWS_FILE, Checkpoint, list_checkpoints


def record_origin(merged: Path, source: Path, checkpoint: Checkpoint) -> None:
    """Note the checkpoint that has just been merged, from the folder `source`."""
    rows = checkpoint.known_rows and checkpoint.known_rows.digest
    _write(merged, {"checkpoint": str(source.absolute()), "rows": rows, "digest": _digest_of(merged)})


def rows_of_merge(merged: Path) -> KnownRows | None:
    """Return the rows that a merged model was trained on, if its run is still there to say."""
    record = _read(merged)
    if not record.get("checkpoint") or record.get("digest") != _digest_of(merged):
        return KnownRows.read(merged / MERGED_ROWS_FILE)
    # The checkpoint may have been pruned, and all of a run's have the same rows.
    source = Path(record["checkpoint"])
    found = (KnownRows.read(folder / ROWS_FILE) for folder in (source, *list_checkpoints(source.parent)))
    return next((rows for rows in found if rows and rows.digest == record.get("rows")), None)


def record_use_as_base(base: Path, run: Path) -> None:
    """Note that `run` needs the weights in `base`, if that is a merge, which a later one could replace."""
    if (base / RECORD_FILE).is_file():
        _write(base, _read(base) | {"base_of": str(run.absolute())})


def run_that_needs(merged: Path) -> str | None:
    """Return a run that was trained on this merge. One that is no longer at that path may only have been moved."""
    return _read(merged).get("base_of")


def _record_path(merged: Path) -> Path:
    return merged.resolve().with_name(f".{merged.resolve().name}.runs")


def _digest_of(merged: Path) -> str | None:
    with suppress(OSError, ValueError, AttributeError):
        return json.loads((merged / RECORD_FILE).read_bytes()).get("checkpoint_digest")
    return None


def _read(merged: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(_record_path(merged).read_bytes()))
    return {}


def _write(merged: Path, record: dict[str, Any]) -> None:
    # Where this user cannot write the record, this user cannot replace the folder either.
    with suppress(OSError), writing_file(_record_path(merged)) as staging:
        staging.write_text(json.dumps(record, indent=2) + "\n")
