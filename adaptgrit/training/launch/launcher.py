"""Starts a process for each GPU, and shows what they report. Both directions are JSON, in a temporary folder."""

import json
import logging
import signal
import tempfile
import time
from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import Any

import torch

from adaptgrit.backends.variables import worker_variables
from adaptgrit.config.flags import PythonRows, flatten
from adaptgrit.config.settings import TrainConfig
from adaptgrit.dataset.sources.source import PythonSource
from adaptgrit.distributed import torchrun
from adaptgrit.distributed.placement import find_placement
from adaptgrit.errors import InputError, Interrupted, RunError
from adaptgrit.progress import Reporter
from adaptgrit.results import TrainResult
from adaptgrit.signals import handling_signals

logger = logging.getLogger(__name__)

FLAGS_FILE, EVENTS_FILE = "flags.json", "events.jsonl"
_WORKER = "adaptgrit.training.launch.worker"
_SECONDS_BETWEEN_LOOKS = 0.1


def num_processes_to_start(config: TrainConfig) -> int:
    if find_placement():
        return 1
    wanted, num_gpus = config.memory.num_processes, torch.cuda.device_count()
    if wanted and wanted > num_gpus > 0:
        raise InputError(f"--num_processes is {wanted}, and {num_gpus} GPUs are visible.\nGive at most {num_gpus}.")
    return wanted or max(1, num_gpus)


def train_in_processes(config: TrainConfig, num_processes: int, reporter: Reporter) -> TrainResult:
    signals: list[int] = []
    first: dict[str, Any] = {}
    with tempfile.TemporaryDirectory(prefix="adaptgrit-") as name:
        folder = Path(name)
        _write_flags(folder / FLAGS_FILE, config)
        (folder / EVENTS_FILE).touch()
        launcher = torchrun.start(_WORKER, name, num_processes, folder / "failure", worker_variables(num_processes))

        def pass_on(number: int) -> None:
            launcher.send_signal(signal.SIGKILL if signals and number == signal.SIGINT else number)
            signals.append(number)

        try:
            with handling_signals(pass_on):
                for event in _follow(folder / EVENTS_FILE, launcher):
                    _show(event, reporter)
                    first = event | first
        finally:
            launcher.kill()
        killing = (folder / "failure").read_text() if (folder / "failure").exists() else None
    return _conclude(first, killing, signals)


def _write_flags(path: Path, config: TrainConfig) -> None:
    def spell(value: Any) -> Any:
        """Any other object may stand in an unused column, and is a bad row in a used one."""
        return value.tolist() if hasattr(value, "tolist") else str(value) if isinstance(value, date) else {"?": None}

    flags = flatten(config)
    for name in ("train_data", "eval_data"):
        flags[name] = [
            [row.value for row in PythonSource("", entry.rows).rows()] if isinstance(entry, PythonRows) else entry
            for entry in getattr(config.data, name)
        ]
    path.write_text(json.dumps(flags, default=spell))


def _follow(path: Path, launcher: Any) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        unfinished, is_running = b"", True
        while is_running:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            is_running = launcher.poll() is None
            *lines, unfinished = (unfinished + file.read()).split(b"\n")
            yield from map(json.loads, lines)


def _show(event: dict[str, Any], reporter: Reporter) -> None:
    match event:
        case {"log": [level, message]}:
            logger.log(level, "%s", message)
        case {"step": [line, num_steps]}:
            reporter.show_step(line, num_steps)
        case {"count": [description, completed, total]}:
            reporter.show_count(description, completed, total)


def _conclude(first: dict[str, Any], killing: str | None, signals: list[int]) -> TrainResult:
    """`first` has the first event of each kind."""
    if "result" in first and not signals:
        result = first["result"]
        return TrainResult(
            **result | {key: Path(result[key]) for key in ("output_dir", "best_checkpoint") if result[key]}
        )
    if "input_error" in first:
        raise InputError(first["input_error"])
    if killing and not signals and ("SIGTERM" not in killing or "run_error" not in first):
        hint = " The system does that when memory runs out." if "SIGKILL" in killing else ""
        raise RunError(f"{killing}.{hint}\nEarlier checkpoints are intact: pass --resume.")
    if "run_error" in first and not (signals and "interrupted" in first):
        raise RunError(first["run_error"])
    if signals and "step" in first and not first.keys() & {"interrupted", "result"}:
        raise RunError(
            "the processes were killed before they could save.\nEarlier checkpoints are intact: pass --resume."
        )
    if signals or "interrupted" in first:
        raise Interrupted(signals[0] if signals else first["interrupted"])
    raise RunError("the processes ended without a result.\nTheir own messages, if any, stand above.")
