"""What ties a merged folder to runs, and whether a new merge may replace it.

The record lies beside the folder, so that a copy of the model tells nobody about them.
"""

import glob
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from adaptgrit.config.run_format import CALIBRATION_FILE, MERGED_ROWS_FILE, RECORD_FILE
from adaptgrit.dataset.splits import KnownRows
from adaptgrit.model.base.hub import LICENCE_FILES
from adaptgrit.model.base.pretrained import BaseModel
from adaptgrit.runs.checkpoint import ROWS_FILE, Checkpoint, list_checkpoints
from adaptgrit.utils.errors import InputError
from adaptgrit.utils.files import writing_file
from adaptgrit.utils.ownership import TOKENIZER_FILES, check_folder_is_ours

MAX_SHARD_BYTES = 2**30
_STANDARD_FILES = (
    *("model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json"),
    *("config.json", "generation_config.json", "README.md", RECORD_FILE, MERGED_ROWS_FILE, *TOKENIZER_FILES),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", "1_Pooling/config.json"),
    CALIBRATION_FILE,
)
# Only known kinds of file are copied, since a local base may lie beside logs or notes, and a merge may be published.
_COPIED_FILES = (
    *("*processor_config.json", "chat_template.json", "*SYSTEM_PROMPT.txt", *LICENCE_FILES),
    *("*.model", "*.model.v*", "*.tiktoken", "tekken.json", "vocab.json", "vocab.txt", "merges.txt"),
)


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


def is_merge_of(merged: Path, digest: str, base: str) -> bool:
    """Whether the folder holds the checkpoint with this digest, merged with this value of --base."""
    return _digest_of(merged) == digest and _recorded(merged, "base") == base


def _digest_of(merged: Path) -> str | None:
    return _recorded(merged, "checkpoint_digest")


def _recorded(merged: Path, key: str) -> str | None:
    with suppress(OSError, ValueError, AttributeError):
        return json.loads((merged / RECORD_FILE).read_bytes()).get(key)
    return None


def _read(merged: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(_record_path(merged).read_bytes()))
    return {}


def _write(merged: Path, record: dict[str, Any]) -> None:
    # Where this user cannot write the record, this user cannot replace the folder either.
    with suppress(OSError), writing_file(_record_path(merged)) as staging:
        staging.write_text(json.dumps(record, indent=2) + "\n")


def copied_files(base: BaseModel) -> list[Path]:
    """Return the base's files that are copied unchanged into a merged folder."""
    patterns = [*_COPIED_FILES, "*.py"] if base.trust_remote_code else _COPIED_FILES
    return [path for pattern in patterns for path in base.files.folder.glob(pattern) if path.is_file()]


def standard_files(base: BaseModel) -> list[str]:
    """Return glob patterns for every file that a merge of `base` can write.

    They identify adaptgrit's files in an earlier merge that has no record of its files.
    """
    return [*_STANDARD_FILES, *(glob.escape(path.name) for path in copied_files(base))]


def check_place(target: Path, needed: dict[str, Path]) -> None:
    """Raise `InputError` if `target` contains one of the `needed` input folders, or cannot be replaced by a rename."""
    resolved = target.resolve()
    for what, folder in needed.items():
        if folder.resolve().is_relative_to(resolved):
            raise InputError(f"{target} holds {what}, which a merge never replaces.\nChoose another --output_dir.")
    if os.path.ismount(resolved) or Path.cwd().is_relative_to(resolved):
        raise InputError(f"{target} is in use as a mount point or the current folder.\nChoose a new folder inside it.")


def check_replaceable(target: Path, base: BaseModel, overwrite: bool) -> None:
    """Raise `InputError` unless `target` is absent, empty, or an unedited earlier merge and `overwrite` is set."""
    if not target.exists():
        return
    if not target.is_dir():
        raise InputError(f"{target} is a file.\nChoose another --output_dir.")
    if (target / RECORD_FILE).exists():
        if not overwrite:
            raise InputError(f"{target} holds an earlier merge.\nChoose another --output_dir, or pass --overwrite.")
        if run := run_that_needs(target):
            raise InputError(
                f"{target} is the base model of the run {run}, which could not be used without it.\n"
                "Merge elsewhere, or resume with --merge_and_save false. If that run is gone, delete the merge first."
            )
        check_folder_is_ours(target.resolve(), standard_files(base), "--output_dir")
    elif first := min(target.iterdir(), default=None):
        raise InputError(
            f"{target} is not empty: it holds {first.name}, and no earlier merge.\nChoose a new or empty --output_dir."
        )
