"""Runs a training run in this process or in one worker for each GPU, and handles its signals and restarts.

The flags go to the workers, and their events come back, as JSON files in a temporary folder.
"""

import json
import logging
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from datetime import date
from pathlib import Path
from typing import Any

import torch

from adaptgrit.config.flags import InMemory, flatten
from adaptgrit.config.search import Grid
from adaptgrit.config.settings import TrainConfig
from adaptgrit.dataset.readers.source import PythonSource
from adaptgrit.planning.forecast import Plans
from adaptgrit.runs.folder import check_run_folder, locking_run
from adaptgrit.system import torchrun
from adaptgrit.system.devices import backend_of, machine_faults, pick_device, uses_gpus
from adaptgrit.system.distributed import World, joining_world
from adaptgrit.system.environment import find_placement, worker_variables
from adaptgrit.system.host_memory import release_memory
from adaptgrit.training.memory import RestartNeeded
from adaptgrit.training.set_up import WriteReport, build_trainer, load_run
from adaptgrit.training.trainer import Diverged
from adaptgrit.training.tuning import Search, check_search_folder
from adaptgrit.utils.errors import InputError, Interrupted, RunError, summarise
from adaptgrit.utils.progress import Reporter
from adaptgrit.utils.results import TrainResult
from adaptgrit.utils.signals import handling_signals

logger = logging.getLogger(__name__)


FLAGS_FILE, GRID_FILE, EVENTS_FILE = "flags.json", "grid.json", "events.jsonl"
_WORKER = "adaptgrit.worker"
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


def train_in_processes(
    config: TrainConfig, num_processes: int, reporter: Reporter, grid: Grid | None = None
) -> TrainResult:
    """Train in `num_processes` workers, forwarding signals to them. Return rank 0's result.

    A Ctrl-C that follows an earlier signal kills the workers.
    """
    if callable(config.run.match):
        raise InputError(
            "a function given as `match` cannot be sent to other processes.\n"
            'Put it in a file and give "FILE.py:FUNCTION", or pass num_processes=1.'
        )
    signals: list[int] = []
    first_event_of_kind: dict[str, Any] = {}
    with tempfile.TemporaryDirectory(prefix="adaptgrit-") as name:
        folder = Path(name)
        _write_flags(folder / FLAGS_FILE, config)
        (folder / GRID_FILE).write_text(json.dumps(grid))
        (folder / EVENTS_FILE).touch()
        launcher = torchrun.start(_WORKER, name, num_processes, folder / "failure", worker_variables(num_processes))

        def forward_signal(number: int) -> None:
            launcher.send_signal(signal.SIGKILL if signals and number == signal.SIGINT else number)
            signals.append(number)

        try:
            with handling_signals(forward_signal):
                for event in _tail_events(folder / EVENTS_FILE, launcher):
                    _show(event, reporter)
                    for kind, content in event.items():
                        first_event_of_kind.setdefault(kind, content)
        finally:
            launcher.kill()
        kill_reason = (folder / "failure").read_text() if (folder / "failure").exists() else None
    return _result_or_raise(first_event_of_kind, kill_reason, signals)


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
            [row.value for row in PythonSource("", entry.value).rows()] if isinstance(entry, InMemory) else entry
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
        case {"activity": [description, is_running]}:
            reporter.show_activity(description, is_running)


def _result_or_raise(first_event_of_kind: dict[str, Any], kill_reason: str | None, signals: list[int]) -> TrainResult:
    """Return the run's result, or raise the error that best explains why the workers ended.

    `kill_reason` is the launcher's account of a killed worker, and `signals` are those
    that this process received.
    """
    if "result" in first_event_of_kind and not signals:
        result = first_event_of_kind["result"]
        return TrainResult(
            **result | {key: Path(result[key]) for key in ("output_dir", "best_checkpoint") if result[key]}
        )
    if "input_error" in first_event_of_kind:
        raise InputError(first_event_of_kind["input_error"])
    if kill_reason and not signals and ("SIGTERM" not in kill_reason or "run_error" not in first_event_of_kind):
        hint = " The system does that when memory runs out." if "SIGKILL" in kill_reason else ""
        raise RunError(f"{kill_reason}.{hint}\nEarlier checkpoints are intact: pass --resume.")
    if "run_error" in first_event_of_kind and not (signals and "interrupted" in first_event_of_kind):
        raise RunError(first_event_of_kind["run_error"])
    if signals and "step" in first_event_of_kind and not first_event_of_kind.keys() & {"interrupted", "result"}:
        raise RunError(
            "the processes were killed before they could save.\nEarlier checkpoints are intact: pass --resume."
        )
    if signals or "interrupted" in first_event_of_kind:
        raise Interrupted(signals[0] if signals else first_event_of_kind["interrupted"])
    raise RunError("the processes ended without a result.\nTheir own messages, if any, stand above.")


def train_in_this_process(config: TrainConfig, write_report: WriteReport, grid: Grid | None = None) -> TrainResult:
    """Train as one rank, or as the only process, and return the result. Rank 0 locks and checks the run folder.

    With a `grid`, even an empty one, a search chooses the learning rate and the grid's flags first.
    """
    folder = Path(config.run.output_dir).expanduser()
    # The signal handlers must outlive the process group, because the other ranks wait at its exit for the rank that
    # saves.
    with ExitStack() as handlers, joining_world() as world, machine_faults(), ExitStack() as stack:
        stack.enter_context(backend_of(pick_device()).training(pick_device()))
        if config.memory.num_processes not in (None, world.size):
            logger.info("The launcher started %d processes, which overrides --num_processes.", world.size)
        if world.is_main:
            stack.enter_context(locking_run(folder))
            check_run_folder(folder, config.run.resume)
            if grid is not None:
                check_search_folder(folder, config.run.resume)
        result = _train_with_restarts(config, grid, write_report, world, handlers)
    if world.stop_signal:
        # The signal arrived during the last save. Raise anyway, so that whatever follows the run does not start.
        raise Interrupted(world.stop_signal)
    return result


def _train_with_restarts(
    config: TrainConfig, grid: Grid | None, write_report: WriteReport, world: World, handlers: ExitStack
) -> TrainResult:
    """Train to the end and return the result. Rebuild the model whenever a sharded one runs out of memory."""

    def attempt(restart_plans: Plans | None) -> TrainResult:
        search = None if grid is None else Search(config, grid, world, restart_plans)
        trainer = build_trainer(
            search.load_winner() if search else load_run(config, world, restart_plans), write_report
        )
        handlers.enter_context(handling_signals(lambda number: _request_stop(world, number)))
        try:
            result = trainer.train()
        except Diverged as error:
            module = trainer.module
            if not module.scaler.failed_pass:
                raise
            raise RunError(f"{summarise(error)}. {module.scaler.explain_failure(module.model.device)}") from error
        if search:
            result.findings["tuning"] = search.record.findings()
        return result

    plans = None
    while True:
        try:
            return attempt(plans)
        except RestartNeeded as restart:
            plans = restart.plans
        # Free memory outside the `except` block, whose traceback would keep the model alive.
        world.is_sharded = False
        release_memory()


def _request_stop(world: World, number: int) -> None:
    """Record a signal, so that the trainer saves and stops. In a single process, a further Ctrl-C stops at once."""
    if world.stop_signal and number == signal.SIGINT and world.size == 1:
        raise KeyboardInterrupt
    world.stop_signal = number
