"""Names the files of a run folder, and checks that a folder is safe to start a run in or to resume from."""

import json
import logging
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from adaptgrit.config.files import CONFIG_FILE
from adaptgrit.config.flags import flags_of
from adaptgrit.config.run_format import ADAPTER_FOLDER, MANIFEST_FILE, PEFT_CONFIG, PEFT_WEIGHTS
from adaptgrit.config.settings import TrainConfig
from adaptgrit.model.base.pretrained import BaseModel
from adaptgrit.runs.checkpoint import is_checkpoint, list_checkpoints
from adaptgrit.runs.history import METRICS_FILE
from adaptgrit.utils.errors import InputError
from adaptgrit.utils.files import check_creatable, locking, writing_file
from adaptgrit.utils.ownership import TOKENIZER_FILES, check_folder_is_ours, not_ours

logger = logging.getLogger(__name__)


ADAPTER_FILES = (PEFT_CONFIG, PEFT_WEIGHTS, *TOKENIZER_FILES)
MERGED_FOLDER = "merged"
REPORT_FILE = "report.html"
SAMPLES_FILE = "samples.json"
WANDB_ID_FILE = "wandb_id"

_WRITTEN_BY_A_RUN = (CONFIG_FILE, METRICS_FILE, REPORT_FILE, SAMPLES_FILE, WANDB_ID_FILE, ADAPTER_FOLDER, MERGED_FOLDER)
HELD_OUT_FILE = "held_out.jsonl"
_OPENING = b'{"model": "checkpoint-'


def locking_run(folder: Path) -> AbstractContextManager[None]:
    """Return a context that locks `folder`, so that no other process or thread can train in it."""
    if not folder.exists():
        check_creatable(folder, "--output_dir")
    elif not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"{folder} is not a folder that can be written to.\nChoose another --output_dir.")
    busy = f"another process is training in {folder}.\nStop it first, or choose another --output_dir."
    return locking(folder / ".lock", busy)


def check_run_folder(folder: Path, resume: bool) -> None:
    """Refuse a folder in which the run would replace a file that adaptgrit did not write."""
    if not (folder / MANIFEST_FILE).exists():
        paths = [folder / name for name in (*_WRITTEN_BY_A_RUN, "config.json", PEFT_CONFIG)] + list_checkpoints(folder)
        if taken := next(filter(os.path.lexists, paths), None):
            raise InputError(f"{folder} already holds {taken.name}, from something else.\nChoose another --output_dir.")
        return
    if is_checkpoint(folder):
        raise InputError(f"{folder} is a checkpoint.\nTo continue its run, give the folder above it and --resume.")
    if not resume:
        raise InputError(f"{folder} holds another run.\nChoose another --output_dir, or pass --resume to continue it.")
    check_report_is_ours(folder)
    check_folder_is_ours(folder / ADAPTER_FOLDER, ADAPTER_FILES, "--output_dir")


def check_report_is_ours(folder: Path) -> None:
    """Raise `InputError` if report.html or samples.json exists and was not written by adaptgrit.

    A user could well have files with these names, so they are recognised by their content.
    """
    for path, is_ours in ((folder / REPORT_FILE, _is_report), (folder / SAMPLES_FILE, _are_samples)):
        if os.path.lexists(path) and not (path.is_file() and is_ours(path.read_bytes())):
            raise not_ours(path, "--output_dir")


def _is_report(content: bytes) -> bool:
    return not content or b": adaptgrit run</title>" in content


def _are_samples(content: bytes) -> bool:
    try:
        stages = json.loads(content or "{}").items()
        return all(
            stage in ("before", "after") and [*found][:2] == ["retrievals", "answers"] for stage, found in stages
        )
    except (ValueError, TypeError, AttributeError):
        return False


def format_flag_value(name: str, value: object) -> str:
    return (flags_of(TrainConfig)[name].unset or "none") if value is None else repr(value)


def check_same_base(recorded: str | None, base: BaseModel, fingerprint: str, flag: str = "--model") -> None:
    """Raise `InputError` unless the `fingerprint` of the base's weights is the `recorded` one, if there is one."""
    if recorded not in (None, fingerprint):
        raise base.not_the_trained_one(flag)


def write_held_out_rows(folder: Path, step: int, rows: Iterable[dict[str, Any]]) -> None:
    """Raise `InputError` if the file is the user's, as their held-out data might well be."""
    if os.path.lexists(target := folder / HELD_OUT_FILE):
        with target.open("rb") as earlier:
            if earlier.read(len(_OPENING)) != _OPENING:
                raise not_ours(target, "--output_dir")
    with writing_file(target) as path, path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps({"model": f"checkpoint-{step}"} | row, ensure_ascii=False) + "\n" for row in rows)


def record_samples(folder: Path, step: int, samples: dict[str, Any]) -> None:
    """Store an evaluation's scores by query and its samples. Only those of step 0 and the newest are kept."""
    check_report_is_ours(folder)
    samples = samples | {"step": step}
    kept = {"before": samples} if step == 0 else read_samples(folder) | {"after": samples}
    with writing_file(folder / SAMPLES_FILE) as path:
        path.write_text(json.dumps(kept) + "\n")


def read_samples(folder: Path) -> dict[str, Any]:
    try:
        return json.loads((folder / SAMPLES_FILE).read_bytes())
    except (OSError, ValueError):
        return {}
