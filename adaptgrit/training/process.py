"""One process's part in a run, from joining the others to the last checkpoint."""

import logging
import signal
from contextlib import ExitStack
from pathlib import Path

from adaptgrit.config.settings import TrainConfig
from adaptgrit.distributed.world import World, joining_world
from adaptgrit.errors import Interrupted
from adaptgrit.model.devices import machine_faults, pick_device
from adaptgrit.planning.allocator import restore_allocator
from adaptgrit.progress import Reporter
from adaptgrit.results import TrainResult
from adaptgrit.runs.folder import check_run_folder, locking
from adaptgrit.training.loop import run_training
from adaptgrit.training.setup import set_up_run
from adaptgrit.training.signals import handling_signals

logger = logging.getLogger(__name__)


def train_here(config: TrainConfig, reporter: Reporter) -> TrainResult:
    folder = Path(config.run.output_dir).expanduser()
    # The handlers outlast the world, whose end is where the other ranks wait for the one that saves.
    with ExitStack() as handlers, joining_world() as world, machine_faults(), ExitStack() as stack:
        stack.callback(restore_allocator, pick_device())
        if config.memory.num_processes not in (None, world.size):
            logger.info("The launcher started %d processes, which overrides --num_processes.", world.size)
        if world.is_main:
            stack.enter_context(locking(folder))
            check_run_folder(folder, config.run.resume)
        run = set_up_run(config, reporter.track, world)
        handlers.enter_context(handling_signals(lambda number: _ask_to_stop(world, number)))
        result = run_training(run, reporter.show_step, reporter.track)
    if world.stop_signal:
        # It came during the last save, and whatever would follow the run should not start.
        raise Interrupted(world.stop_signal)
    return result


def _ask_to_stop(world: World, number: int) -> None:
    if world.stop_signal and number == signal.SIGINT and world.size == 1:
        raise KeyboardInterrupt
    world.stop_signal = number
