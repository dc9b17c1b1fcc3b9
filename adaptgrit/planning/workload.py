"""How many tokens a run's steps hold: measured from its data or, without any, assumed from its length limits."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from adaptgrit.config.settings import BatchConfig, TrainConfig
from adaptgrit.dataset.batching.schedule import Schedule
from adaptgrit.dataset.corpus import Corpus
from adaptgrit.errors import InputError
from adaptgrit.objectives.base import Objective
from adaptgrit.objectives.registry import enabled_objectives
from adaptgrit.objectives.workload import HeldOutLoad, Load

_MAX_SEQUENCES_SAMPLED = 20_000
# A forecast's floats have to hold the square of this, times a model's size.
_MAX_STEP_TOKENS = 1e100


@dataclass(frozen=True)
class Workload:
    """The objectives of a run, and the size of each one's steps and held-out rows, all by the objective's name."""

    objectives: Mapping[str, Objective]
    loads: dict[str, Load]
    num_steps: int | None
    held_out: dict[str, HeldOutLoad] = field(default_factory=dict)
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


def assumed_workload(config: TrainConfig) -> Workload:
    """Return the workload if every sequence is as long as its limit."""
    objectives = enabled_objectives(config)
    loads = {name: objective.assumed_load() for name, objective in objectives.items()}
    if any(load.step_tokens > _MAX_STEP_TOKENS for load in loads.values()):
        raise InputError(
            "with every sequence at its limit, a step has more tokens than can be counted.\n"
            "Lower the batch sizes, --train_group_size or the length limits, or give --train_data."
        )
    return Workload(objectives, loads, config.optimizer.max_steps)


def measured_workload(
    objectives: Mapping[str, Objective], schedule: Schedule, train: Corpus, held_out: Corpus
) -> Workload:
    """Return the workload of a schedule. In a long run, the first steps stand for all."""
    loads: dict[str, Load] = {}
    num_sampled = 0
    for step in range(1, schedule.num_steps + 1):
        for name, batch in schedule.batch(step).batches.items():
            lengths = [len(tokens) for tokens in batch.sequences]
            load = Load(max(lengths), sum(lengths), batch.counts)
            loads[name] = load.at_least(loads.get(name, load))
            num_sampled += len(lengths)
        if num_sampled > _MAX_SEQUENCES_SAMPLED:
            # Any sequence of the data may yet come.
            for name, load in loads.items():
                loads[name] = replace(load, longest=objectives[name].longest_sequence(train))
            break
    held_out_loads = {name: held for name in loads if (held := objectives[name].held_out_load(held_out))}
    num_epochs = schedule.num_steps // schedule.steps_per_epoch
    return Workload(objectives, loads, schedule.num_steps, held_out_loads, num_epochs)
