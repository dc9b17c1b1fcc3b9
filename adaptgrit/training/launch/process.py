"""One process's part in a run, from joining the others to the last checkpoint."""

import logging
import signal
from contextlib import ExitStack
from pathlib import Path

from adaptgrit.backends.allocator import release_memory
from adaptgrit.backends.devices import backend_of, machine_faults, pick_device
from adaptgrit.config.settings import TrainConfig
from adaptgrit.distributed.world import World, joining_world
from adaptgrit.errors import Interrupted
from adaptgrit.planning.forecast import Plans
from adaptgrit.progress import Reporter
from adaptgrit.results import TrainResult
from adaptgrit.runs.folder import check_run_folder, locking_run
from adaptgrit.signals import handling_signals
from adaptgrit.training.memory import RestartNeeded
from adaptgrit.training.setup.build import set_up_trainer

logger = logging.getLogger(__name__)


def train_in_this_process(config: TrainConfig, reporter: Reporter) -> TrainResult:
    folder = Path(config.run.output_dir).expanduser()
    # The handlers outlast the world, whose end is where the other ranks wait for the one that saves.
    with ExitStack() as handlers, joining_world() as world, machine_faults(), ExitStack() as stack:
        stack.enter_context(backend_of(pick_device()).training(pick_device()))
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

    def attempt(restart_plans: Plans | None) -> TrainResult:
        trainer = set_up_trainer(config, world, reporter.track, restart_plans)
        handlers.enter_context(handling_signals(lambda number: _ask_to_stop(world, number)))
        return trainer.train(reporter.show_step)

    plans = None
    while True:
        try:
            return attempt(plans)
        except RestartNeeded as restart:
            plans = restart.plans
        # Outside the handler, whose traceback would keep the model alive.
        world.is_sharded = False
        release_memory()


def _ask_to_stop(world: World, number: int) -> None:
    if world.stop_signal and number == signal.SIGINT and world.size == 1:
        raise KeyboardInterrupt
    world.stop_signal = number
