"""One process's part in a run, from joining the others to the last checkpoint."""

import logging
import signal
from contextlib import ExitStack
from pathlib import Path

from adaptgrit.backends.allocator import expandable_segments, release_memory, restore_allocator
from adaptgrit.backends.devices import WITHOUT_CUDNN_ATTENTION, machine_faults, pick_device
from adaptgrit.config.settings import TrainConfig
from adaptgrit.distributed.world import World, joining_world
from adaptgrit.errors import Interrupted
from adaptgrit.model.checkpointing import MicrobatchPlan
from adaptgrit.model.grit import Task
from adaptgrit.progress import Reporter
from adaptgrit.results import TrainResult
from adaptgrit.runs.folder import check_run_folder, locking_run
from adaptgrit.signals import handling_signals
from adaptgrit.training.memory import RestartNeeded
from adaptgrit.training.setup.build import set_up_run
from adaptgrit.training.trainer import run_training

logger = logging.getLogger(__name__)


def train_here(config: TrainConfig, reporter: Reporter) -> TrainResult:
    folder = Path(config.run.output_dir).expanduser()
    # The handlers outlast the world, whose end is where the other ranks wait for the one that saves.
    with ExitStack() as handlers, joining_world() as world, machine_faults(), ExitStack() as stack:
        stack.callback(restore_allocator, pick_device())
        stack.enter_context(expandable_segments(pick_device()))
        stack.enter_context(WITHOUT_CUDNN_ATTENTION)
        if config.memory.num_processes not in (None, world.size):
            logger.info("The launcher started %d processes, which overrides --num_processes.", world.size)
        if world.is_main:
            stack.enter_context(locking_run(folder))
            check_run_folder(folder, config.run.resume)
        result = _train_with_restarts(config, reporter, world, handlers)
    if world.stop_signal:
        # It came during the last save, and whatever would follow the run should not start.
        raise Interrupted(world.stop_signal)
    return result


def _train_with_restarts(config: TrainConfig, reporter: Reporter, world: World, handlers: ExitStack) -> TrainResult:
    """Train to the end, building the model anew whenever a sharded one has run out of memory."""

    def attempt(restart_fit: dict[Task, MicrobatchPlan] | None) -> TrainResult:
        run = set_up_run(config, reporter.track, world, restart_fit)
        handlers.enter_context(handling_signals(lambda number: _ask_to_stop(world, number)))
        return run_training(run, reporter.show_step, reporter.track)

    fit = None
    while True:
        try:
            return attempt(fit)
        except RestartNeeded as restart:
            fit = restart.fit
        # Outside the handler, whose traceback would keep the model alive.
        world.is_sharded = False
        release_memory()


def _ask_to_stop(world: World, number: int) -> None:
    if world.stop_signal and number == signal.SIGINT and world.size == 1:
        raise KeyboardInterrupt
    world.stop_signal = number
