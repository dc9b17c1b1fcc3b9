"""The memory of each phase of a run, item by item."""

import dataclasses
import math
from dataclasses import dataclass

import torch

from adaptgrit.config.settings import TrainConfig
from adaptgrit.export.shards import MAX_SHARD_BYTES
from adaptgrit.model.checkpointing import MicrobatchPlan
from adaptgrit.model.grit import Task
from adaptgrit.planning.costs import ModelCosts
from adaptgrit.planning.machine import Machine
from adaptgrit.planning.strategy import Fitter, Room
from adaptgrit.planning.workload import Workload

PARTS = ("weights", "adapters", "gradients", "optimizer", "activations", "loss", "workspace", "runtime", "margin")
TRAINING_PHASES: dict[Task, str] = {"embed": "contrastive", "score": "language"}

# bitsandbytes quantises on a CPU in plain torch, inside one operator, whose temporaries a trace cannot see.
_CPU_QUANTISING_BYTES_PER_VALUE = 16


@dataclass(frozen=True)
class Phase:
    parts: dict[str, int]
    host_bytes: int

    @property
    def peak_bytes(self) -> int:
        return sum(self.parts.values())


@dataclass(frozen=True)
class Forecast:
    """`peak_phase` is the fullest of those that `train` itself goes through."""

    machine: Machine
    fit: dict[Task, MicrobatchPlan]
    phases: dict[str, Phase]
    peak_phase: str
    host_bytes: int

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
    costs: ModelCosts
    config: TrainConfig
    workload: Workload
    machine: Machine
    shards: bool = False

    def with_parallelism(self) -> "Planner":
        """Under --parallel auto, the base is sharded only if a whole one cannot fit."""
        wanted, whole = self.config.memory.parallel, dataclasses.replace(self, shards=False)
        if self.machine.num_devices == 1 or wanted == "replicate":
            return whole
        return whole if wanted == "auto" and whole.can_fit() else dataclasses.replace(self, shards=True)

    def can_fit(self) -> bool:
        # This takes few traces, and settles it unless the host is what is short.
        forecast = self.forecast({task: self.fitter(task).thriftiest() for task in self.workload.loads})
        if forecast.fits and not forecast.fits_host:
            forecast = self.forecast()
        return forecast.fits and forecast.fits_host

    def fitter(self, task: Task) -> Fitter:
        load = self.workload.loads[task].per_device(self.machine.num_devices)
        return Fitter(self.costs, task, load, self.machine.kind, self.config.memory.micro_batch_tokens, self._lanes)

    @property
    def _lanes(self) -> int:
        is_lone_cpu = not self.machine.is_gpu and self.machine.num_devices == 1
        are_apart = self.costs.model.shares_no_state and not self.config.draws_noise
        return 2 if is_lone_cpu and are_apart and torch.get_num_threads() % 2 == 0 else 1

    def room(self, task: Task) -> Room:
        """What is left for an objective's passes."""
        standing = self._phase(self._resident, host=self._principal_bytes)
        taken = standing.peak_bytes - standing.parts["margin"] + self._similarity_bytes(task)
        device = math.floor(self.machine.memory / (1 + self.machine.margin)) - taken - 1
        return Room(device, (self.machine.host_memory or math.inf) - standing.host_bytes)

    def forecast(self, fit: dict[Task, MicrobatchPlan] | None = None) -> Forecast:
        """Of the given fit, or of the cheapest."""
        fit = fit or {task: self._cheapest_fit(task) for task in self.workload.loads}
        phases = {"loading": self._loading(splits=False)}
        if self.config.adapter.init == "pissa":
            phases["svd"] = self._loading(splits=True)
        phases |= {TRAINING_PHASES[task]: self._training(task, fit[task]) for task in fit}
        phases["evaluation"] = max(
            (self._evaluation(task, fit[task]) for task in fit), key=lambda phase: phase.peak_bytes
        )
        phases |= {"saving": self._saving(), "merging": self._merging()}
        counted = [name for name in phases if name != "merging" or self.config.run.merge_and_save]
        peak_phase = max(counted, key=lambda name: phases[name].peak_bytes)
        return Forecast(self.machine, fit, phases, peak_phase, max(phases[name].host_bytes for name in counted))

    def _cheapest_fit(self, task: Task) -> MicrobatchPlan:
        """Evaluation takes micro-batches of the same size, so they shrink where held-out rows need the room."""
        fitter, room = self.fitter(task), self.room(task)
        fit = fitter.choose(room)
        if self.machine.is_gpu or self._evaluation(task, fit).peak_bytes <= self.machine.memory:
            return fit
        return fitter.choose(dataclasses.replace(room, device=room.device - self._held_out_bytes(task)))

    @property
    def optimizer_bytes(self) -> int:
        """Two moments, in fp32 or in a byte each with an fp32 scale per 256."""
        return round(2 * self.costs.num_adapter_values * (1 + 4 / 256 if "8bit" in self.config.optimizer.optim else 4))

    @property
    def gradient_bytes(self) -> int:
        """Balancing keeps the language loss's part beside the sum."""
        return self.costs.adapter_bytes * (1 + self.config.objective.balances)

    @property
    def _principal_bytes(self) -> int:
        return self.costs.adapter_bytes if self.config.adapter.init == "pissa" else 0

    @property
    def _resident(self) -> dict[str, int]:
        """Paged optimizer state counts as on the device, so that it never has to page."""
        adapters = {"adapters": self.costs.adapter_bytes, "gradients": self.gradient_bytes}
        return {"weights": self._weight_bytes + self._gathered_bytes, "optimizer": self.optimizer_bytes} | adapters

    @property
    def divided_bytes(self) -> int:
        return sum(self.costs.block_bytes + self.costs.vocabulary_bytes) if self.shards else 0

    @property
    def _weight_bytes(self) -> int:
        return self.costs.weight_bytes - self.divided_bytes + self.divided_bytes // self.machine.num_devices

    @property
    def _gathered_bytes(self) -> int:
        """The running block, with the buffers of it and the next; or a vocabulary matrix, with its buffer."""
        return max(3 * max(self.costs.block_bytes), 2 * max(self.costs.vocabulary_bytes)) if self.shards else 0

    def _phase(self, device: dict[str, int], host: int) -> Phase:
        parts = dict.fromkeys(PARTS, 0) | device | {"runtime": self.machine.runtime_bytes}
        if not self.machine.is_gpu:
            parts["workspace"] += host
        parts["margin"] = round(self.machine.margin * sum(parts.values()))
        return Phase(parts, self.machine.host_runtime_bytes + host if self.machine.is_gpu else sum(parts.values()))

    def _similarity_bytes(self, task: Task) -> int:
        return self.costs.of_similarity(self.workload.num_queries, self.workload.num_passages) if task == "embed" else 0

    def _freezing_bytes(self, splits: bool) -> int:
        unseen = self.config.base.bits == 4 and not self.machine.is_gpu
        return (
            self.costs.of_freezing(splits)
            + unseen * _CPU_QUANTISING_BYTES_PER_VALUE * self.costs.largest_projection_values
        )

    def _loading(self, splits: bool) -> Phase:
        stored = self.costs.largest_tensor_values * self.costs.stored_value_bytes
        workspace = self._freezing_bytes(splits)
        # On a CPU the two share one pool, and never stand at once.
        host = stored if self.machine.is_gpu else max(0, stored - workspace)
        return self._phase(
            {"weights": self._weight_bytes + self._gathered_bytes, "workspace": workspace}, host + self._principal_bytes
        )

    def _training(self, task: Task, fit: MicrobatchPlan) -> Phase:
        fitter = self.fitter(task)
        cost, (held, held_on_host) = fitter.cost(fit), fitter.held(fit)
        passing = cost.peak - cost.kept
        logits = min(passing, self.costs.of_logits(fitter.pass_tokens(fit))) if task == "score" else 0
        parts = {
            "activations": held + cost.kept,
            "loss": logits + self._similarity_bytes(task),
            "workspace": passing - logits,
        }
        return self._phase(self._resident | parts, self._principal_bytes + cost.host + held_on_host)

    def _evaluation(self, task: Task, fit: MicrobatchPlan) -> Phase:
        length = (self.workload.held_out.get(task) or self.workload.loads[task]).longest
        cost = self.costs.of_pass(task, fit.recompute, max(length, self.fitter(task).pass_tokens(fit)), length, False)
        return self._phase(
            self._resident | {"workspace": cost.peak}, self._principal_bytes + self._held_out_bytes(task)
        )

    def _held_out_bytes(self, task: Task) -> int:
        return self.workload.held_out[task].host_bytes(self.costs.width) if task in self.workload.held_out else 0

    def _saving(self) -> Phase:
        # PiSSA's exported adapter has twice the rank, and is held as factors and again as tensors to write.
        adapter_bytes = self.costs.adapter_bytes
        copies = max(2 * (adapter_bytes + self._principal_bytes), adapter_bytes + 2 * self.optimizer_bytes)
        return self._phase(self._resident, self._principal_bytes + copies)

    def _merging(self) -> Phase:
        costs = self.costs
        largest, model = (costs.stored_value_bytes * count for count in (costs.largest_tensor_values, costs.num_values))
        arithmetic = self._freezing_bytes(splits=False) + 3 * 4 * costs.largest_projection_values
        writing = min(MAX_SHARD_BYTES, model) + largest
        verifying = model - costs.stored_value_bytes * sum(costs.block_values) + 4 * max(costs.block_values)
        return self._phase(
            {"workspace": arithmetic}, costs.adapter_bytes + self._principal_bytes + max(writing, verifying)
        )
