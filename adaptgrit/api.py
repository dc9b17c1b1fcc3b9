"""One function per command. Torch is imported only once the settings are known to be sound."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from adaptgrit.config.files import resolve_train_config
from adaptgrit.config.flags import build, convert_values
from adaptgrit.config.settings import MergeConfig, TrainConfig
from adaptgrit.distributed.placement import is_main_process
from adaptgrit.errors import InputError
from adaptgrit.results import MergeResult, TrainResult


def train(*, config: str | os.PathLike[str] | None = None, **flags: Any) -> TrainResult:
    """Train adapters and write a run folder.

    Takes the flags of `adaptgrit train` as keywords; `model`, `train_data` and `output_dir` are required. `config`
    is a YAML file of flags or the name of a preset, and keywords beat it.

    Raises `InputError` for a fault in the input, and `RunError` if training fails. Ctrl-C or SIGTERM saves the last
    finished step, and then raises `KeyboardInterrupt`.
    """
    settings = _with_data(resolve_train_config(config, flags))

    from adaptgrit.display.progress import Display
    from adaptgrit.model.devices import machine_faults
    from adaptgrit.planning.allocator import release_memory
    from adaptgrit.training.launch import num_processes_to_start, train_in_processes

    with Display(settings.run.logging_steps, quiet=not is_main_process()) as display, machine_faults():
        if (num_processes := num_processes_to_start(settings)) > 1:
            result = train_in_processes(settings, num_processes, display)
        else:
            from adaptgrit.training.process import train_here

            result = train_here(settings, display)
    if not (settings.run.merge_and_save and is_main_process()):
        return result
    release_memory()
    merged = merge(
        result, result.output_dir / "merged", trust_remote_code=settings.base.trust_remote_code, overwrite=True
    )
    return dataclasses.replace(result, merged=merged)


def merge(run: str | os.PathLike[str], output_dir: str | os.PathLike[str], **flags: Any) -> MergeResult:
    """Fold the adapters of a run or checkpoint into dense weights, and verify the written folder.

    Takes the flags of `adaptgrit merge` as keywords, such as `base`, `dtype` and `chat_only`.

    Raises `InputError` for a fault in the input, and `RunError` if the folder is not the trained model.
    """
    settings = build(MergeConfig, convert_values({"run": run, "output_dir": output_dir, **flags}, MergeConfig))

    from adaptgrit.display.progress import Display
    from adaptgrit.export.merge import merge_run
    from adaptgrit.model.devices import machine_faults

    with Display() as display, machine_faults():
        return merge_run(settings, display.track)


def data(
    *, config: str | os.PathLike[str] | None = None, dump: str | os.PathLike[str] | None = None, **flags: Any
) -> dict[str, Any]:
    """Describe what `train` would train on, given the same arguments; `output_dir` is not needed.

    Returns what `adaptgrit data --json` prints. `dump` names a new file for the examples, as JSONL.

    Raises `InputError` for a fault in the input.
    """
    settings = _with_data(resolve_train_config(config, flags, output_dir=os.curdir))

    from adaptgrit.display.progress import Display
    from adaptgrit.model.devices import machine_faults
    from adaptgrit.training.preview import preview_data

    with Display() as display, machine_faults():
        return preview_data(settings, None if dump is None else Path(dump).expanduser(), display.track)


def plan(*, config: str | os.PathLike[str] | None = None, **flags: Any) -> dict[str, Any]:
    """Forecast the memory of `train`, given the same arguments; only `model` is needed, and only its config.json.

    Returns what `adaptgrit plan --json` prints. A job that does not fit is no error: `fits` is then false.

    Raises `InputError` for a fault in the input.
    """
    settings = resolve_train_config(config, flags, output_dir=os.curdir)

    from adaptgrit.display.progress import Display
    from adaptgrit.model.devices import machine_faults
    from adaptgrit.training.preflight import plan_run

    with Display() as display, machine_faults():
        return plan_run(settings, display.track)


def _with_data(settings: TrainConfig) -> TrainConfig:
    if not settings.data.train_data:
        raise InputError("--train_data is missing.\nGive one or more files, folders, globs or Hub data sets.")
    return settings
