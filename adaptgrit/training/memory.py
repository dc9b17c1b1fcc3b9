"""Holds a run within its memory: fits it, tries the worst pass, and shrinks the fit if memory runs out all the same."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TypeVar

import torch

from adaptgrit.backends.allocator import release_memory, reusing_heap, sparing_heap
from adaptgrit.backends.devices import is_out_of_memory, reset_peak_memory
from adaptgrit.config.flags import with_values
from adaptgrit.dataset.batching.packing import pack
from adaptgrit.distributed.world import PeerOutOfMemory, World, is_collective_error
from adaptgrit.errors import RunError
from adaptgrit.model.checkpointing import MicrobatchPlan, activation_checkpointing
from adaptgrit.model.fastpaths.probes import probe_tiling
from adaptgrit.model.grit import GritModel, Task
from adaptgrit.model.outputs import encode_probes
from adaptgrit.planning.forecast import TRAINING_PHASES, Planner
from adaptgrit.planning.report import describe_fit
from adaptgrit.pretrained.architecture import find_blocks
from adaptgrit.sizes import format_size

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

# After memory has run out, a step's activations may take this share of what they were given.
_SHRINKAGE = 0.75
# Where memory is plentiful, the heap's holes may take a run this far past its forecast.
_PAST_FORECAST = 1.08


class RestartNeeded(Exception):
    """Memory ran out in a sharded micro-batch, which leaves FSDP2 half way. All ranks raise this together."""

    def __init__(self, fit: dict[Task, MicrobatchPlan]) -> None:
        super().__init__()
        self.fit = fit


class MemoryManager:
    def __init__(self, planner: Planner, fit: dict[Task, MicrobatchPlan], model: GritModel, world: World) -> None:
        self._planner, self._model, self._world = planner, model, world
        self._active: Task | None = None
        self._adopt(fit)

    def retrying(self, work: Callable[[], Result], what: str) -> Result:
        """`work` must start from scratch when it is called again."""
        while True:
            self._active = None
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                # After an error of NCCL's own, its communicator cannot be used again.
                if not is_out_of_memory(error) or is_collective_error(error):
                    raise
                is_own = not isinstance(error, PeerOutOfMemory)
            # Outside the handler, whose traceback would keep the failed pass's tensors alive.
            release_memory()
            if is_own:
                with suppress(PeerOutOfMemory):
                    self._world.sync_or_abort(out_of_memory=True)
            self._shrink(what, self._world.gather(self._active if is_own else "another rank"))

    @contextmanager
    def running(self, task: Task) -> Iterator[None]:
        """An objective's forward and backward passes belong inside."""
        fit, lm, self._active = self.fit[task], self._model.lm, task
        blocks = find_blocks(lm).values()
        with activation_checkpointing(lm, fit.recompute), ExitStack() as stack:
            for block in blocks:
                stack.enter_context(block.register_forward_pre_hook(lambda *_: self._world.raise_if_aborted()))
            if self._planner.fitter(task).reuses_heap(fit):
                stack.enter_context(reusing_heap(blocks, self._most_resident))
            elif not self._planner.machine.is_gpu:
                stack.enter_context(sparing_heap(blocks))
            yield

    def try_worst_passes(self) -> None:
        """A CPU has no error to catch, so there the trial would only cost time."""
        if self._planner.machine.is_gpu:
            for task in self.fit:
                self.retrying(partial(self._run_worst_pass, task), "the trial of the fullest pass")
            # The peak that is reported must be the steps' own, and the trial's ballast comes from the forecast.
            reset_peak_memory(self._model.device)

    def _adopt(self, fit: dict[Task, MicrobatchPlan]) -> None:
        self.fit, forecast = fit, self._planner.forecast(fit)
        self.forecast_bytes = forecast.peak_bytes
        # What a block or a loss may add before the next look must still fit.
        parts = [forecast.phases[TRAINING_PHASES[task]].parts for task in fit]
        headroom = max(items["loss"] + items["workspace"] for items in parts)
        self._most_resident = min(forecast.machine.memory - headroom, round(_PAST_FORECAST * forecast.peak_bytes))
        if any(passes.recompute == "offload" for passes in fit.values()):
            probe_tiling(self._model, encode_probes(self._planner.costs.base.tokenizer))

    def _run_worst_pass(self, task: Task) -> None:
        fit, fitter = self.fit[task], self._planner.fitter(task)
        texts = self._model.filler(fitter.pass_tokens(fit), fitter.load.longest)
        with torch.enable_grad(), self.running(task):
            # Stands in for the other passes whose activations are kept.
            ballast = torch.empty(fitter.held(fit)[0], dtype=torch.uint8, device=self._model.device)
            self._model(pack(texts, self._model.device), task).sum().backward()
            del ballast
        self._world.sync_or_abort()

    def _shrink(self, what: str, failed: list[str | None]) -> None:
        """`failed` has the objective that each rank was in, or None if it was in neither."""
        # The user's own size of a pass yields too, rather than the run.
        planner = dataclasses.replace(self._planner, config=with_values(self._planner.config, micro_batch_tokens=None))
        smaller = self.fit | {task: self._smaller_fit(planner, task) for task in self.fit if {task, None} & {*failed}}
        if smaller == self.fit:
            raise RunError(
                f"memory ran out in {what}, even in the thriftiest way. Earlier checkpoints are intact.\n"
                "Free the device of other work and pass --resume, or use shorter sequences or --bits 4."
            )
        ways = "; ".join(
            f"{TRAINING_PHASES[task]}: {describe_fit(planner, task, fit)}" for task, fit in smaller.items()
        )
        if self._world.is_sharded:
            logger.warning(
                "Memory ran out in %s, so the run restarts from its last checkpoint with less (%s).", what, ways
            )
            raise RestartNeeded(smaller)
        self._adopt(smaller)
        logger.warning("Memory ran out in %s, which is done again with less (%s).", what, ways)

    def _smaller_fit(self, planner: Planner, task: Task) -> MicrobatchPlan:
        fitter, fit = planner.fitter(task), self.fit[task]
        room = dataclasses.replace(planner.room(task), device=_SHRINKAGE * fitter.device_bytes(fit))
        smaller = fitter.choose(room)
        return smaller if fitter.device_bytes(smaller) < fitter.device_bytes(fit) else fit


def announce(planner: Planner, fit: dict[Task, MicrobatchPlan]) -> None:
    forecast, machine = planner.forecast(fit), planner.machine
    host = f", and {format_size(forecast.host_bytes)} on the host" if machine.is_gpu else ""
    logger.info(
        "Memory: a forecast peak of %s, of %s%s.", format_size(forecast.peak_bytes), format_size(machine.memory), host
    )
    if machine.num_devices > 1:
        logger.info(
            "  each of %d processes holds %s",
            machine.num_devices,
            "a share of the base" if planner.shards else "the whole base",
        )
    for task, passes in fit.items():
        logger.info("  %s: %s", TRAINING_PHASES[task], describe_fit(planner, task, passes))
