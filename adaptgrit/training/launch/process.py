"""Runs one rank of a training run, from joining the process group to saving the last checkpoint."""

import logging
import signal
from contextlib import ExitStack
from pathlib import Path

from adaptgrit.backends.allocator import release_memory
from adaptgrit.backends.devices import backend_of, machine_faults, pick_device
from adaptgrit.config.settings import TrainConfig
from adaptgrit.distributed.world import World, joining_world
from adaptgrit.errors import Interrupted, RunError, summarise
from adaptgrit.planning.forecast import Plans
from adaptgrit.progress import Reporter
from adaptgrit.results import TrainResult
from adaptgrit.runs.folder import check_run_folder, locking_run
from adaptgrit.signals import handling_signals
from adaptgrit.training.memory import RestartNeeded
from adaptgrit.training.saving import Diverged
from adaptgrit.training.setup.build import set_up_trainer

logger = logging.getLogger(__name__)


def train_in_this_process(config: TrainConfig, reporter: Reporter) -> TrainResult:
    """Train as one rank, or as the only process, and return the result. Rank 0 locks and checks the run folder."""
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
        result = _train_with_restarts(config, reporter, world, handlers)
    if world.stop_signal:
        # The signal arrived during the last save. Raise anyway, so that whatever follows the run does not start.
        raise Interrupted(world.stop_signal)
    return result


def _train_with_restarts(config: TrainConfig, reporter: Reporter, world: World, handlers: ExitStack) -> TrainResult:
    """Train to the end and return the result. Rebuild the model whenever a sharded one runs out of memory."""

    def attempt(restart_plans: Plans | None) -> TrainResult:
        trainer = set_up_trainer(config, world, reporter.track, restart_plans)
        handlers.enter_context(handling_signals(lambda number: _request_stop(world, number)))
        try:
            return trainer.train(reporter.show_step)
        except Diverged as error:
            module = trainer.module
            if not module.scaler.failed_pass:
                raise
            raise RunError(f"{summarise(error)}. {module.scaler.explain_failure(module.model.device)}") from error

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
