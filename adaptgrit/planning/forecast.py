"""Forecasts the memory of each phase of a run, item by item, from its workload and its machine."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce

import psutil
import torch

from adaptgrit.config.settings import BatchConfig, TrainConfig
from adaptgrit.dataset.corpus import Corpus
from adaptgrit.dataset.samplers import Schedule
from adaptgrit.objectives.base import HeldOutSize, Objective, StepSize, passes_of
from adaptgrit.objectives.registry import enabled_objectives
from adaptgrit.objectives.runner import MicrobatchPlan
from adaptgrit.planning.costs import ModelCosts
from adaptgrit.planning.strategy import ActivationBudget, MicrobatchPlanner
from adaptgrit.runs.merged_folders import MAX_SHARD_BYTES
from adaptgrit.system.backend import Backend
from adaptgrit.system.devices import BACKENDS, backend_of
from adaptgrit.system.distributed import World
from adaptgrit.system.environment import Placement, find_placement
from adaptgrit.system.host_memory import available_host_bytes, release_memory, trim_allocators
from adaptgrit.utils.errors import InputError
from adaptgrit.utils.sizes import format_size

logger = logging.getLogger(__name__)

# Of the host's free memory. A host that runs out kills a process, so other programs are left room to grow.
_HOST_SHARE = 0.85

# The first steps of a schedule are measured until they have had so many sequences.
_MAX_SEQUENCES_SAMPLED = 20_000
# A forecast's floats have to hold the square of this, times a model's size.
_MAX_STEP_TOKENS = 1e100

_PARTS = ("weights", "adapters", "gradients", "optimizer", "activations", "loss", "workspace", "runtime", "margin")

# The micro-batch sizes to try for the unquantised base, with which a run compares its chat.
_UNTOUCHED_BASE_TOKENS = (2048, 1024, 512)

# By the objective's name.
Plans = dict[str, MicrobatchPlan]


@dataclass(frozen=True)
class Machine:
    """The limits of one process of a run, in bytes. On a CPU, `memory` bounds the resident memory of the process."""

    kind: str
    memory: int
    # None where the host is not known, or is the device.
    host_memory: int | None
    # The size of this process before it holds a model.
    process_bytes: int
    num_devices: int = 1

    @property
    def backend(self) -> Backend:
        return BACKENDS[self.kind]

    @property
    def is_gpu(self) -> bool:
        return self.backend.is_gpu

    @property
    def runtime_bytes(self) -> int:
        return self.backend.runtime_bytes(self.process_bytes, self.num_devices)


@dataclass(frozen=True)
class Workload:
    """The objectives of a run, and the size of each one's steps and held-out rows, all by the objective's name.

    An objective that runs with another has no load of its own, and so no plan. Its sequences count in the other's.
    """

    objectives: Mapping[str, Objective]
    loads: dict[str, StepSize]
    num_steps: int | None
    held_out: dict[str, HeldOutSize] = field(default_factory=dict)
    num_epochs: int = 0

    @cached_property
    def cache_bytes(self) -> int:
        """What the objectives keep on the host and in each checkpoint, such as retention's targets."""
        return sum(objective.cache_bytes(self.num_steps or 0) for objective in self.objectives.values())

    def truncated_to(self, batch: BatchConfig) -> "Workload":
        """Return the workload with no sequence longer than these flags allow."""
        limits = {
            name: max(getattr(batch, flag) for flag in objective.length_flags)
            for name, objective in self.objectives.items()
        }
        loads = {name: replace(load, longest=min(load.longest, limits[name])) for name, load in self.loads.items()}
        held = {name: replace(load, longest=min(load.longest, limits[name])) for name, load in self.held_out.items()}
        return replace(self, loads=loads, held_out=held)


@dataclass(frozen=True)
class Phase:
    """The bytes of each of `_PARTS` at the peak of one phase, and the host's total."""

    parts: dict[str, int]
    host_bytes: int

    @property
    def peak_bytes(self) -> int:
        return sum(self.parts.values())


@dataclass(frozen=True)
class Forecast:
    """A run's memory under these `plans`. `peak_phase` is the largest of the phases that `train` goes through."""

    machine: Machine
    plans: Plans
    phases: dict[str, Phase]
    peak_phase: str
    host_bytes: int
    keeps_int8_copy: bool = False

    @property
    def peak_bytes(self) -> int:
        return self.phases[self.peak_phase].peak_bytes

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.machine.memory

    @property
    def fits_host(self) -> bool:
        return self.host_bytes <= (self.machine.host_memory or math.inf)


@dataclass(frozen=True)
class Planner:
    """Plans a run of one model and one workload on one machine, with the base sharded or replicated."""

    costs: ModelCosts
    config: TrainConfig
    workload: Workload
    machine: Machine
    shards: bool = False
    keeps_int8_copy: bool = False

    def with_parallelism(self) -> "Planner":
        """Resolve --parallel. Under auto, the base is sharded only if a whole one cannot fit."""
        wanted, whole = self.config.memory.parallel, replace(self, shards=False)
        if self.machine.num_devices == 1 or wanted == "replicate":
            return whole
        return whole if wanted == "auto" and whole.can_fit() else replace(self, shards=True)

    def can_fit(self) -> bool:
        """Whether any plans fit both the device and the host."""
        # The smallest plans take few traces, and settle it unless the host is what is short.
        forecast = self.forecast({name: self.for_objective(name).smallest_plan() for name in self.workload.loads})
        if forecast.fits and not forecast.fits_host:
            forecast = self.forecast()
        return forecast.fits and forecast.fits_host

    def for_objective(self, name: str) -> MicrobatchPlanner:
        # Concurrent micro-batches must not share a collective, a model's buffers or the random generator.
        may_overlap = self.machine.num_devices == 1 and self.costs.model.can_run_concurrently
        return MicrobatchPlanner(
            self.costs,
            self.workload.objectives[name],
            self.workload.loads[name].per_device(self.machine.num_devices),
            self.config.memory.micro_batch_tokens,
            self.machine.backend.max_concurrency() if may_overlap and not self.config.draws_noise else 1,
            self.shards,
            self.costs.model.shares_prefixes_in(self.workload.objectives[name].task) and not self.config.draws_noise,
        )

    def activation_budget(self, name: str) -> ActivationBudget:
        """Return the memory that is left for an objective's micro-batches."""
        idle = self._phase(self._resident, host=self._kept_on_host)
        taken = idle.peak_bytes - idle.parts["margin"] + self._loss_bytes(name)
        device = math.floor(self.machine.memory / (1 + self.machine.backend.memory_margin)) - taken - 1
        return ActivationBudget(device, (self.machine.host_memory or math.inf) - idle.host_bytes)

    def forecast(self, plans: Plans | None = None) -> Forecast:
        """Forecast the run under the given plans, or under the fastest that fit.

        With the memory that those leave, a CPU keeps a 4-bit base's int8 form, instead of converting it for each use.
        """
        plans = plans or {name: self._fastest_plan(name) for name in self.workload.loads}
        if self.costs.int8_copy_bytes and not (self.machine.is_gpu or self.shards):
            with_copy = replace(self, keeps_int8_copy=True)._forecast(plans)
            if with_copy.fits:
                return with_copy
        return self._forecast(plans)

    def _forecast(self, plans: Plans) -> Forecast:
        phases = {"loading": self._loading(pissa_rounds=0)}
        if self.config.adapter.init == "pissa":
            phases["svd"] = self._loading(self.config.adapter.pissa_iters)
        phases |= {name: self._training(name, plan) for name, plan in plans.items()}
        evaluations = (self._evaluation(name, plan) for name, plan in plans.items())
        phases["evaluation"] = max(evaluations, key=lambda phase: phase.peak_bytes)
        phases |= {"saving": self._saving(), "merging": self._merging()}
        counted = [name for name in phases if name != "merging" or self.config.run.merge_and_save]
        peak_phase = max(counted, key=lambda name: phases[name].peak_bytes)
        host_bytes = max(phases[name].host_bytes for name in counted)
        return Forecast(self.machine, plans, phases, peak_phase, host_bytes, self.keeps_int8_copy)

    def tokens_for_untouched_base(self, plans: Plans, length: int) -> int:
        """Return the largest micro-batch with which one unquantised block at a time stays near the forecast's peak."""
        costs, shapes = self.costs, self.costs.shapes
        one_block = max(costs.block_parameters) * costs.spec.dtype.itemsize
        weights = shapes.weight_bytes - sum(shapes.block_bytes) + one_block
        limit = min(1.05 * self.forecast(plans).peak_bytes, self.machine.memory)
        for num_tokens in _UNTOUCHED_BASE_TOKENS:
            cost = costs.of_microbatch("lm_loss", "none", num_tokens, length, False, 0)
            if self._phase({"weights": weights, "workspace": cost.peak}, host=0).peak_bytes <= limit:
                return num_tokens
        return length

    def _fastest_plan(self, name: str) -> MicrobatchPlan:
        """Evaluation uses micro-batches of the same size, so they shrink where the held-out rows need the room."""
        planner, budget = self.for_objective(name), self.activation_budget(name)
        plan = planner.choose(budget)
        if self.machine.is_gpu or self._evaluation(name, plan).peak_bytes <= self.machine.memory:
            return plan
        return planner.choose(replace(budget, device=budget.device - self._held_out_bytes(name)))

    @property
    def optimizer_bytes(self) -> int:
        """AdamW's two moments: in fp32, or in a byte each with an fp32 scale per 256."""
        bytes_per_moment = 1 + 4 / 256 if "8bit" in self.config.optimizer.optim else 4
        return round(2 * self.costs.num_trainable_parameters * bytes_per_moment)

    @property
    def gradient_bytes(self) -> int:
        """The summed gradient, and a copy for each objective whose gradient is balanced."""
        num_balanced = sum(objective.is_balanced for objective in self.workload.objectives.values())
        return self.costs.adapter_bytes * (1 + num_balanced)

    @property
    def sharded_bytes(self) -> int:
        """The frozen weights that are divided among the devices, in all."""
        return sum(self.costs.shapes.block_bytes + self.costs.shapes.vocabulary_bytes) if self.shards else 0

    @property
    def _pissa_init_bytes(self) -> int:
        """PiSSA's initial factors, which stay on the host."""
        return self.costs.adapter_bytes if self.config.adapter.init == "pissa" else 0

    @property
    def _kept_on_host(self) -> int:
        return self._pissa_init_bytes + self.workload.cache_bytes

    @property
    def _resident(self) -> dict[str, int]:
        """What is on the device throughout training. Paged optimizer state counts, so that it never has to page."""
        adapters = {"adapters": self.costs.adapter_bytes, "gradients": self.gradient_bytes}
        weights = self._weight_bytes + (self.costs.int8_copy_bytes if self.keeps_int8_copy else 0)
        return {"weights": weights, "optimizer": self.optimizer_bytes} | adapters

    @property
    def _weight_bytes(self) -> int:
        """One device's frozen weights, with those that it has gathered if they are sharded."""
        shapes = self.costs.shapes
        if not self.shards:
            return shapes.weight_bytes
        # The running block, with its buffer and the next block's; or a vocabulary matrix, with its buffer.
        gathered = max(3 * max(shapes.block_bytes), 2 * max(shapes.vocabulary_bytes))
        return shapes.weight_bytes - self.sharded_bytes + self.sharded_bytes // self.machine.num_devices + gathered

    def _phase(self, device: dict[str, int], host: int) -> Phase:
        """Add the runtime and the margin to a phase's tensors. On a CPU, the host's count towards the device's."""
        machine = self.machine
        runtime = machine.runtime_bytes + machine.backend.kernel_bytes(self.costs.spec.dtype)
        parts = dict.fromkeys(_PARTS, 0) | device | {"runtime": runtime}
        if not machine.is_gpu:
            parts["workspace"] += host
        parts["margin"] = round(machine.backend.memory_margin * sum(parts.values()))
        host_total = machine.process_bytes + machine.backend.host_overhead_bytes + host
        return Phase(parts, host_total if machine.is_gpu else sum(parts.values()))

    def _loss_bytes(self, name: str) -> int:
        return self.workload.objectives[name].loss_bytes(self.workload.loads[name], self.costs.hidden_size)

    def _loading(self, pissa_rounds: int) -> Phase:
        stored = self.costs.largest_read_bytes
        workspace = self.costs.of_freezing(pissa_rounds)
        # On a CPU the two share one pool, and are never held at once.
        host = stored if self.machine.is_gpu else max(0, stored - workspace)
        return self._phase({"weights": self._weight_bytes, "workspace": workspace}, host + self._pissa_init_bytes)

    def _training(self, name: str, plan: MicrobatchPlan) -> Phase:
        planner = self.for_objective(name)
        cost = planner.cost(plan)
        kept, kept_on_host = planner.kept_bytes(plan)
        temporary, logits = cost.peak - cost.activations, 0
        if planner.objective.task == "lm_loss":
            logits = min(temporary, self.costs.of_logits(planner.running_tokens(plan)))
        parts = {
            "activations": kept + cost.activations,
            "loss": logits + self._loss_bytes(name),
            "workspace": temporary - logits,
        }
        return self._phase(self._resident | parts, self._kept_on_host + cost.offloaded + kept_on_host)

    def _evaluation(self, name: str, plan: MicrobatchPlan) -> Phase:
        planner = self.for_objective(name)
        length = (self.workload.held_out.get(name) or self.workload.loads[name]).longest
        num_tokens = max(length, planner.running_tokens(plan))
        cost = self.costs.of_microbatch(
            planner.objective.task, plan.checkpointing, num_tokens, length, False, plan.tile_tokens
        )
        workspace = cost.peak + planner.held_factor_bytes(plan)
        return self._phase(self._resident | {"workspace": workspace}, self._kept_on_host + self._held_out_bytes(name))

    def _held_out_bytes(self, name: str) -> int:
        load = self.workload.held_out.get(name)
        return load.host_bytes(self.costs.hidden_size) if load else 0

    def _saving(self) -> Phase:
        # PiSSA's exported adapter has twice the rank, and is held as factors and again as tensors to write.
        adapter_bytes = self.costs.adapter_bytes
        copies = max(2 * (adapter_bytes + self._pissa_init_bytes), adapter_bytes + 2 * self.optimizer_bytes)
        return self._phase(self._resident, self._kept_on_host + copies + self.workload.cache_bytes)

    def _merging(self) -> Phase:
        costs, itemsize = self.costs, self.costs.stored_itemsize
        model = itemsize * costs.num_parameters
        arithmetic = costs.of_freezing(pissa_rounds=0) + 3 * 4 * costs.largest_projection_parameters
        writing = min(MAX_SHARD_BYTES, model) + costs.largest_read_bytes + 2 * itemsize * costs.largest_stack_parameters
        verifying = model - itemsize * sum(costs.block_parameters) + 4 * max(costs.block_parameters)
        if self.config.memory.max_memory and not self.machine.is_gpu:
            # transformers maps the experts' files to fuse them. The system may drop those pages, but they are resident.
            verifying += itemsize * sum(math.prod(each.shape) for each in costs.base.projections if each.num_experts)
        factors = costs.adapter_bytes + self._pissa_init_bytes
        return self._phase({"workspace": arithmetic}, factors + max(writing, verifying))


def this_machine(device: torch.device, max_memory: int | None, num_on_host: int = 1) -> Machine:
    """Measure the free memory for one of `num_on_host` processes that share the host."""
    backend = backend_of(device)
    if backend.is_gpu:
        # In a notebook, an earlier run may still hold the card.
        release_memory()
    trim_allocators()
    resident = psutil.Process().memory_info().rss
    host_memory = resident + round(_HOST_SHARE * available_host_bytes() / num_on_host)
    free = backend.free_bytes(device, host_memory, (find_placement() or Placement()).size)
    if max_memory and max_memory > free:
        logger.info("Only %s is free, so the run is fitted to that instead of --max_memory.", format_size(free))
    return Machine(backend.kind, min(max_memory or free, free), host_memory if backend.is_gpu else None, resident)


def imagined_machine(kind: str, memory: int) -> Machine:
    """Describe a device that is not here, for `adaptgrit plan`."""
    return Machine(kind, memory, None, psutil.Process().memory_info().rss)


def remeasured(machine: Machine, device: torch.device, reserved_before: int) -> Machine:
    """Return `machine` with less memory, if the device's libraries or another program have taken more than expected.

    `reserved_before` is what torch's allocator held before the run began to load.
    """
    backend = backend_of(device)
    own_bytes = backend.reserved_bytes(device) - reserved_before + machine.runtime_bytes
    return replace(machine, memory=backend.remeasure(device, machine.memory, own_bytes))


def tightest(machine: Machine, world: World) -> Machine:
    """Return the tightest limits of all the ranks, so that all choose the same plans."""
    of_each_rank = world.gather([machine.memory, machine.host_memory, machine.process_bytes])
    memory, host, process = zip(*of_each_rank, strict=True)
    return Machine(machine.kind, min(memory), min(host) if machine.host_memory else None, max(process), world.size)


def measured_workload(
    objectives: Mapping[str, Objective], schedule: Schedule, train: Corpus, held_out: Corpus
) -> Workload:
    """Return the workload of a schedule. In a long run, the first steps stand for all."""
    loads: dict[str, StepSize] = {}
    num_sampled, passes = 0, passes_of(objectives)
    for batch in map(schedule.batch, range(1, schedule.num_steps + 1)):
        for name, members in passes.items():
            own = [batch.batches[member] for member in members]
            load = reduce(StepSize.plus, (StepSize.of(each.sequences, each.counts) for each in own))
            loads[name] = load.at_least(loads.get(name, load))
            num_sampled += sum(len(each.sequences) for each in own)
        if num_sampled > _MAX_SEQUENCES_SAMPLED:
            # Any sequence of the data may yet come.
            for name, load in loads.items():
                longest = max(objectives[member].longest_sequence(train) for member in passes[name])
                loads[name] = replace(load, longest=longest)
            break
    held_out_loads = {name: held for name in loads if (held := objectives[name].held_out_size(held_out))}
    num_epochs = schedule.num_steps // schedule.steps_per_epoch
    return Workload(objectives, loads, schedule.num_steps, held_out_loads, num_epochs)


def assumed_workload(config: TrainConfig) -> Workload:
    """Return the workload if every sequence is as long as its limit."""
    objectives = enabled_objectives(config)
    loads = {
        name: reduce(StepSize.plus, (objectives[member].assumed_step_size() for member in members))
        for name, members in passes_of(objectives).items()
    }
    if any(load.step_tokens > _MAX_STEP_TOKENS for load in loads.values()):
        raise InputError(
            "with every sequence at its limit, a step has more tokens than can be counted.\n"
            "Lower the batch sizes, --train_group_size or the length limits, or give --train_data."
        )
    return Workload(objectives, loads, config.optimizer.max_steps)
