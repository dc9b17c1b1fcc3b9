"""Starts one worker process per GPU, and displays what the workers report.

The flags go to the workers, and their events come back, as JSON files in a temporary folder.
"""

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

from adaptgrit.backends.devices import uses_gpus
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
_POLL_SECONDS = 0.1


def num_processes_to_start(config: TrainConfig) -> int:
    """Return how many processes to train in: --num_processes, or one per GPU.

    Return 1 if an external launcher such as torchrun has already started this process as a rank.
    """
    wanted, num_gpus = config.memory.num_processes, 0
    # torch also counts GPUs that it cannot use.
    if uses_gpus():
        num_gpus = torch.cuda.device_count()
    if find_placement():
        return 1
    if wanted and wanted > num_gpus > 0:
        raise InputError(f"--num_processes is {wanted}, and {num_gpus} GPUs are visible.\nGive at most {num_gpus}.")
    return wanted or max(1, num_gpus)


def train_in_processes(config: TrainConfig, num_processes: int, reporter: Reporter) -> TrainResult:
    """Train in `num_processes` workers, forwarding signals to them. Return rank 0's result.

    A Ctrl-C that follows an earlier signal kills the workers.
    """
    signals: list[int] = []
    first: dict[str, Any] = {}
    with tempfile.TemporaryDirectory(prefix="adaptgrit-") as name:
        folder = Path(name)
        _write_flags(folder / FLAGS_FILE, config)
        (folder / EVENTS_FILE).touch()
        launcher = torchrun.start(_WORKER, name, num_processes, folder / "failure", worker_variables(num_processes))

        def forward_signal(number: int) -> None:
            launcher.send_signal(signal.SIGKILL if signals and number == signal.SIGINT else number)
            signals.append(number)

        try:
            with handling_signals(forward_signal):
                for event in _tail_events(folder / EVENTS_FILE, launcher):
                    _show(event, reporter)
                    first = event | first
        finally:
            launcher.kill()
        kill_reason = (folder / "failure").read_text() if (folder / "failure").exists() else None
    return _result_or_raise(first, kill_reason, signals)


def _write_flags(path: Path, config: TrainConfig) -> None:
    """Write the run's flags as JSON for the workers, including any rows that were given as Python objects."""

    def json_fallback(value: Any) -> Any:
        """Return a JSON-serialisable form of a value that `json` cannot write."""
        if hasattr(value, "tolist"):
            return value.tolist()
        if isinstance(value, date):
            return str(value)
        # A placeholder for any other object: harmless in an unused column, and a bad row in a used one.
        return {"?": None}

    flags = flatten(config)
    sources = {
        "train_data": config.data.train_data,
        "eval_data": config.data.eval_data,
        "retention_data": config.retention.retention_data,
    }
    for name, entries in sources.items():
        flags[name] = [
            [row.value for row in PythonSource("", entry.rows).rows()] if isinstance(entry, PythonRows) else entry
            for entry in entries
        ]
    path.write_text(json.dumps(flags, default=json_fallback))


def _tail_events(path: Path, launcher: Any) -> Iterator[dict[str, Any]]:
    """Yield the events that the workers append to `path`, until the launcher exits."""
    with path.open("rb") as file:
        unfinished, is_running = b"", True
        while is_running:
            time.sleep(_POLL_SECONDS)
            is_running = launcher.poll() is None
            *lines, unfinished = (unfinished + file.read()).split(b"\n")
            yield from map(json.loads, lines)


def _show(event: dict[str, Any], reporter: Reporter) -> None:
    match event:
        case {"log": [level, message]}:
            logger.log(level, "%s", message)
        case {"step": [line, num_steps, evaluation_seconds]}:
            reporter.show_step(line, num_steps, evaluation_seconds)
        case {"count": [description, completed, total]}:
            reporter.show_count(description, completed, total)


def _result_or_raise(first: dict[str, Any], kill_reason: str | None, signals: list[int]) -> TrainResult:
    """Return the run's result, or raise the error that best explains why the workers ended.

    `first` holds the first event of each kind, `kill_reason` the launcher's account of a killed worker, and `signals`
    the signals that this process received.
    """
    if "result" in first and not signals:
        result = first["result"]
        return TrainResult(
            **result | {key: Path(result[key]) for key in ("output_dir", "best_checkpoint") if result[key]}
        )
    if "input_error" in first:
        raise InputError(first["input_error"])
    if kill_reason and not signals and ("SIGTERM" not in kill_reason or "run_error" not in first):
        hint = " The system does that when memory runs out." if "SIGKILL" in kill_reason else ""
        raise RunError(f"{kill_reason}.{hint}\nEarlier checkpoints are intact: pass --resume.")
    if "run_error" in first and not (signals and "interrupted" in first):
        raise RunError(first["run_error"])
    if signals and "step" in first and not first.keys() & {"interrupted", "result"}:
        raise RunError(
            "the processes were killed before they could save.\nEarlier checkpoints are intact: pass --resume."
        )
    if signals or "interrupted" in first:
        raise Interrupted(signals[0] if signals else first["interrupted"])
    raise RunError("the processes ended without a result.\nTheir own messages, if any, stand above.")
