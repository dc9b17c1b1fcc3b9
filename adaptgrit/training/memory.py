"""Holds a run within its memory: chooses its micro-batch plans, applies them, and shrinks them if memory runs out."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from huggingface_hub import constants as hub_constants

from adaptgrit.config.flags import with_values
from adaptgrit.config.settings import TrainConfig
from adaptgrit.dataset.tokens import pack
from adaptgrit.model.base.architecture import find_blocks, kv_values_per_token
from adaptgrit.model.build import ModelSpec
from adaptgrit.model.fastpaths.self_tests import enable_tested_tiling
from adaptgrit.model.grit import GritModel
from adaptgrit.model.reference_outputs import encode_reference_texts
from adaptgrit.objectives.runner import MicrobatchPlan
from adaptgrit.planning.costs import ModelCosts
from adaptgrit.planning.forecast import (
    Planner,
    Plans,
    Workload,
    remeasured,
    this_machine,
    tightest,
)
from adaptgrit.planning.report import describe_plans, disk_bytes, refuse_unless_it_fits
from adaptgrit.runs.checkpoint import Checkpoint
from adaptgrit.system.backend import MemoryBudget
from adaptgrit.system.devices import (
    backend_of,
    is_out_of_memory,
    pick_device,
    reset_peak_memory,
)
from adaptgrit.system.distributed import PeerOutOfMemory, World, is_collective_error
from adaptgrit.system.host_memory import release_memory
from adaptgrit.utils.errors import RunError
from adaptgrit.utils.files import check_space
from adaptgrit.utils.progress import activity
from adaptgrit.utils.sizes import format_size

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

# After an out-of-memory error, the step is retried with this share of its activation budget.
_SHRINKAGE = 0.75
_WIDE_ACTIVATIONS = 6


class RestartNeeded(Exception):
    """Memory ran out in a sharded micro-batch, which leaves FSDP2 half way. All ranks raise this together."""

    def __init__(self, plans: Plans) -> None:
        super().__init__()
        self.plans = plans


def planner_for(config: TrainConfig, spec: ModelSpec, workload: Workload, world: World) -> Planner:
    """Return the planner of a run on the devices that its ranks have."""
    machine = tightest(this_machine(pick_device(), config.memory.max_bytes, world.local_size), world)
    return Planner(ModelCosts(spec, backend_of(pick_device())), config, workload, machine).with_parallelism()


@activity("Planning the memory")
def choose_plans(planner: Planner, stored: Checkpoint | None) -> Plans:
    """Return the fastest plans that fit, or raise `InputError`.

    A resumed run repeats its plans, and so its rounding, unless the memory flags or the free memory forbid it.
    """
    stored_plans = stored.state.plans if stored else {}
    plans = {name: plan for name, plan in stored_plans.items() if name in planner.workload.loads}
    if (
        stored
        and stored.manifest.settings.memory == planner.config.memory
        and stored.state.num_processes == planner.machine.num_devices
        and plans.keys() == planner.workload.loads.keys()
        and all(plan.concurrency <= planner.for_objective(name).max_concurrency for name, plan in plans.items())
    ):
        repeated = planner.forecast(plans)
        if repeated.fits and repeated.fits_host:
            return plans
        logger.info("Less memory is free than when the run was saved, so it is fitted anew.")
    forecast = planner.forecast()
    refuse_unless_it_fits(planner, forecast)
    return forecast.plans


def check_disk(planner: Planner, folder: Path) -> None:
    """Refuse a run whose download or checkpoints the disk could not hold."""
    needed = disk_bytes(planner)
    if planner.costs.base.files.revision:
        check_space(
            Path(hub_constants.HF_HUB_CACHE), needed["download"], "the base model", "set HF_HOME to another disk"
        )
    written = sum(path.stat().st_size for path in folder.glob("checkpoint-*/*"))
    run = needed["run"] - written + (needed["merged"] if planner.config.run.merge_and_save else 0)
    check_space(folder, run, "the run", "keep fewer checkpoints with --save_total_limit")


def limit_memory(planner: Planner, is_paged: bool, reserved_before: int) -> None:
    """Hold torch's allocator to the machine's limit, less what lies outside it: the runtime and any paged state.

    `reserved_before` is what the allocator held before the run began to load.
    """
    machine, paged_bytes = planner.machine, planner.optimizer_bytes if is_paged else 0
    machine.backend.limit_memory(pick_device(), machine.memory - machine.runtime_bytes - paged_bytes + reserved_before)


def planner_for_loaded_model(planner: Planner, model: GritModel, reserved_before: int, world: World) -> Planner:
    """Correct the forecast's two assumptions: the GPU memory that libraries take, and the fast paths that are on."""
    if planner.machine.is_gpu:
        # The self-tests have made cuBLAS, cuSOLVER and Triton take their memory.
        machine = tightest(remeasured(planner.machine, model.device, reserved_before), world)
        planner = dataclasses.replace(planner, machine=machine)
    if all(world.gather(planner.costs.holds_for(model.fast_paths))):
        return planner
    everyone = world.gather(model.fast_paths)
    common = {part: name for part, name in model.fast_paths.items() if all(each.get(part) == name for each in everyone)}
    return dataclasses.replace(planner, costs=ModelCosts(planner.costs.spec, planner.machine.backend, common))


class MemoryManager:
    """`plans` has the present plan of each of `passes_of`, and `forecast_bytes` the peak expected under them."""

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

    def generation_tokens(self, name: str) -> int:
        """Return how many tokens of prompts and replies fit in the memory that this objective's micro-batches have."""
        model, self._active = self._model, name
        widest = max(max(projection.shape) for projection in self._planner.costs.base.projections)
        # Beside its keys and values, a prompt's token has a few of one block's widest activations at a time.
        values = kv_values_per_token(model.config, len(find_blocks(model.lm))) + _WIDE_ACTIVATIONS * widest
        return self._planner.for_objective(name).device_bytes(self.plans[name]) // (values * model.dtype.itemsize)

    @activity("Trying the largest micro-batches")
    def try_largest_microbatches(self) -> None:
        """Run each objective's largest micro-batch once, so that a plan that is too large shrinks before step 1.

        A CPU has no error to catch, so there the dry run would only cost time.
        """
        if self._planner.machine.is_gpu:
            for name in self.plans:
                self.retrying(partial(self._run_largest, name), "a dry run of the largest micro-batch")
            # The peak that is reported must be the steps' own, and the dry run's ballast comes from the forecast.
            reset_peak_memory(self._model.device)

    def _adopt(self, plans: Plans) -> None:
        self.plans, forecast = plans, self._planner.forecast(plans)
        self.forecast_bytes = forecast.peak_bytes
        self._model.operands.int8_weights.keep(forecast.keeps_int8_copy)
        workspace = max(
            forecast.phases[name].parts["loss"] + forecast.phases[name].parts["workspace"] for name in plans
        )
        self._budget = MemoryBudget(forecast.machine.memory, forecast.peak_bytes, workspace)
        if any(plan.checkpointing == "offload" for plan in plans.values()):
            enable_tested_tiling(self._model, encode_reference_texts(self._planner.costs.base.tokenizer))

    def _run_largest(self, name: str) -> None:
        plan, planner = self.plans[name], self._planner.for_objective(name)
        sequences = self._model.dummy_sequences(planner.running_tokens(plan), planner.load.longest)
        with torch.enable_grad(), self.running(name), self._model.in_int8():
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
        logger.debug("  %s", line)
