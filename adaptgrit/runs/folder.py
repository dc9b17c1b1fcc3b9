"""Whether a folder may take a new run, or continue its own."""

import os
from pathlib import Path

from adaptgrit.atomic import check_creatable
from adaptgrit.config.files import CONFIG_FILE
from adaptgrit.config.flags import flatten
from adaptgrit.config.settings import TrainConfig
from adaptgrit.errors import InputError
from adaptgrit.runs.checkpoint import list_checkpoints
from adaptgrit.runs.manifest import MANIFEST_FILE, Manifest
from adaptgrit.runs.metrics import METRICS_FILE

ADAPTER_FOLDER = "adapter"
MERGED_FOLDER = "merged"

# These do not change what a step computes, or are compared by content instead of by name.
_FREE_ON_RESUME = {
    *("output_dir", "resume", "save_steps", "save_total_limit", "logging_steps", "merge_and_save"),
    *(
        "eval_data",
        "eval_steps",
        "micro_batch_tokens",
        "max_memory",
        "max_steps",
        "num_train_epochs",
        "trust_remote_code",
    ),
    *("model", "revision", "train_data", "chat_template"),
}


def check_run_folder(folder: Path, resume: bool) -> None:
    if not folder.exists():
        check_creatable(folder, "--output_dir")
        return
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"{folder} is not a folder that can be written to.\nChoose another --output_dir.")
    if (folder / MANIFEST_FILE).exists():
        if (folder / "state.json").exists():
            raise InputError(f"{folder} is a checkpoint.\nTo continue its run, give the folder above it and --resume.")
        if not resume:
            raise InputError(
                f"{folder} holds another run.\nChoose another --output_dir, or pass --resume to continue it."
            )
        return
    names = (CONFIG_FILE, METRICS_FILE, ADAPTER_FOLDER, MERGED_FOLDER, "config.json", "adapter_config.json")
    if taken := [path for path in (*(folder / name for name in names), *list_checkpoints(folder)) if path.exists()]:
        raise InputError(f"{folder} already holds {taken[0].name}, from something else.\nChoose another --output_dir.")


def check_same_run(stored: Manifest, config: TrainConfig, data_fingerprints: list[str], template: str | None) -> None:
    before, now = flatten(stored.settings), flatten(config)
    changes = [
        f"--{name} was {before[name]!r} and is {now[name]!r}"
        for name in now
        if name not in _FREE_ON_RESUME and before[name] != now[name]
    ]
    if data_fingerprints != stored.data_fingerprints:
        changes.append("the rows of --train_data are not the same")
    if template != stored.chat_template:
        changes.append("the chat template is not the same")
    if changes:
        raise InputError(
            f"{config.run.output_dir} cannot be resumed: {'; '.join(changes)}.\n"
            "Undo the change, or start a new run in another --output_dir."
        )


def check_same_base(stored: Manifest, name: str, fingerprint: str) -> None:
    if fingerprint != stored.base_fingerprint:
        raise InputError(
            f"the weights of {name} are not those that the run was trained on.\nPoint --model at the same base."
        )
