"""Holds a run within its memory: it applies the micro-batch plans, and shrinks them if memory runs out all the same."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TypeVar

import torch

from adaptgrit.config.flags import with_values
from adaptgrit.dataset.tokens import pack
from adaptgrit.model.base.architecture import find_blocks
from adaptgrit.model.fastpaths.self_tests import probe_tiling
from adaptgrit.model.grit import GritModel
from adaptgrit.model.reference_outputs import encode_probes
from adaptgrit.objectives.runner import MicrobatchPlan
from adaptgrit.planning.forecast import Planner, Plans
from adaptgrit.planning.report import describe_plans
from adaptgrit.system.backend import MemoryBudget
from adaptgrit.system.devices import is_out_of_memory, reset_peak_memory
from adaptgrit.system.distributed import PeerOutOfMemory, World, is_collective_error
from adaptgrit.system.host_memory import release_memory
from adaptgrit.utils.errors import RunError
from adaptgrit.utils.sizes import format_size

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

# After an out-of-memory error, the step is retried with this share of its activation budget.
_SHRINKAGE = 0.75


class RestartNeeded(Exception):
    """Memory ran out in a sharded micro-batch, which leaves FSDP2 half way. All ranks raise this together."""

    def __init__(self, plans: Plans) -> None:
        super().__init__()
        self.plans = plans


class MemoryManager:
    """`plans` has the present plan of each objective, and `forecast_bytes` the peak that is expected under them."""

    def __init__(self, planner: Planner, plans: Plans, model: GritModel, world: World) -> None:
        self._planner, self._model, self._world = planner, model, world
        # The objective that began last, which is blamed if memory runs out.
        self._active: str | None = None
        self._adopt(plans)

    def retrying(self, work: Callable[[], Result], what: str) -> Result:
        """Call `work`, and again with smaller plans if any rank runs out of memory. It must be safe to start over."""
        while True:
            self._active = None
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                # After an error of NCCL's own, its communicator cannot be used again.
                if not is_out_of_memory(error) or is_collective_error(error):
                    raise
                is_local = not isinstance(error, PeerOutOfMemory)
            # Outside the handler, whose traceback would keep the failed micro-batch's tensors alive.
            release_memory()
            if is_local:
                with suppress(PeerOutOfMemory):
                    self._world.sync_or_abort(out_of_memory=True)
            self._shrink(what, self._world.gather(self._active if is_local else "another rank"))

    @contextmanager
    def running(self, name: str) -> Iterator[None]:
        """Apply an objective's plan within the block. Run both its forward and its backward passes inside."""
        plan, blocks, self._active = self.plans[name], find_blocks(self._model.lm).values(), name
        with plan.applied_to(self._model), ExitStack() as hooks:
            for block in blocks:
                hooks.enter_context(block.register_forward_pre_hook(lambda *_: self._world.raise_if_aborted()))
            with self._planner.machine.backend.running_microbatches(blocks, plan.checkpointing != "none", self._budget):
                yield

    def try_largest_microbatches(self) -> None:
        """Run each objective's largest micro-batch once, so that a plan that is too large shrinks before step 1.

        A CPU has no error to catch, so there the trial would only cost time.
        """
        if self._planner.machine.is_gpu:
            for name in self.plans:
                self.retrying(partial(self._run_largest, name), "the trial of the fullest pass")
            # The peak that is reported must be the steps' own, and the trial's ballast comes from the forecast.
            reset_peak_memory(self._model.device)

    def _adopt(self, plans: Plans) -> None:
        self.plans, forecast = plans, self._planner.forecast(plans)
        self.forecast_bytes = forecast.peak_bytes
        workspace = max(
            forecast.phases[name].parts["loss"] + forecast.phases[name].parts["workspace"] for name in plans
        )
        self._budget = MemoryBudget(forecast.machine.memory, forecast.peak_bytes, workspace)
        if any(plan.checkpointing == "offload" for plan in plans.values()):
            probe_tiling(self._model, encode_probes(self._planner.costs.base.tokenizer))

    def _run_largest(self, name: str) -> None:
        plan, planner = self.plans[name], self._planner.for_objective(name)
        sequences = self._model.dummy_sequences(planner.running_tokens(plan), planner.load.longest)
        with torch.enable_grad(), self.running(name):
            # Stands in for the other micro-batches whose activations are kept.
            ballast = torch.empty(planner.kept_bytes(plan)[0], dtype=torch.uint8, device=self._model.device)
            self._model(pack(sequences, self._model.device), planner.objective.task).sum().backward()
            del ballast
        self._world.sync_or_abort()

    def _shrink(self, what: str, failed: list[str | None]) -> None:
        """Adopt smaller plans. `failed` has the objective that each rank was in; None shrinks all of them."""
        # The user's own --micro_batch_tokens gives way too, rather than the run.
        planner = dataclasses.replace(self._planner, config=with_values(self._planner.config, micro_batch_tokens=None))
        blamed = [name for name in self.plans if name in failed or None in failed]
        smaller = self.plans | {name: self._smaller_plan(planner, name) for name in blamed}
        if smaller == self.plans:
            raise RunError(
                f"memory ran out in {what}, even under the leanest memory strategy. Earlier checkpoints are intact.\n"
                "Free the device of other work and pass --resume, or use shorter sequences or --bits 4."
            )
        words = "; ".join(describe_plans(planner, smaller))
        if self._world.is_sharded:
            logger.warning(
                "Memory ran out in %s, so the run restarts from its last checkpoint with less (%s).", what, words
            )
            raise RestartNeeded(smaller)
        self._adopt(smaller)
        logger.warning("Memory ran out in %s, which is done again with less (%s).", what, words)

    def _smaller_plan(self, planner: Planner, name: str) -> MicrobatchPlan:
        """Return a plan for a smaller budget, or the present one if none takes less memory."""
        each, plan = planner.for_objective(name), self.plans[name]
        budget = dataclasses.replace(planner.activation_budget(name), device=_SHRINKAGE * each.device_bytes(plan))
        smaller = each.choose(budget)
        return smaller if each.device_bytes(smaller) < each.device_bytes(plan) else plan


def log_forecast(planner: Planner, plans: Plans) -> None:
    forecast, machine = planner.forecast(plans), planner.machine
    host = f", and {format_size(forecast.host_bytes)} on the host" if machine.is_gpu else ""
    logger.info(
        "Memory: a forecast peak of %s, of %s%s.", format_size(forecast.peak_bytes), format_size(machine.memory), host
    )
    if machine.num_devices > 1:
        held = "a share of the base" if planner.shards else "the whole base"
        logger.info("  each of %d processes holds %s", machine.num_devices, held)
    for line in describe_plans(planner, plans):
        logger.info("  %s", line)
