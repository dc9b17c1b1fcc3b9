"""The work in a run's schedule, and an estimate of its time on a GPU that is not here."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from adaptgrit.dataset.samplers import Schedule, StepBatch
from adaptgrit.model.grit import GritModel
from adaptgrit.objectives.base import Objective, passes_of
from adaptgrit.planning.costs import ModelFlops
from adaptgrit.planning.forecast import Planner, Plans
from adaptgrit.planning.report import num_forward_passes
from adaptgrit.system.cuda import Card

# A long run is counted on evenly spaced steps that have about this many sequences in all.
_MAX_SEQUENCES_COUNTED = 50_000
# These two ranges are assumed, and have not been measured. The first is the share of a card's peak that a step reaches.
# The second is the host's seconds for each block of a micro-batch, which bound a small model.
_UTILISATIONS, _HOST_SECONDS_PER_BLOCK = (0.5, 0.2), (1.5e-3, 5e-3)


@dataclass(frozen=True)
class Work:
    """The tokens of all a run's steps, and their necessary FLOPs by the name of the plan."""

    num_tokens: int
    flops: dict[str, float]


def step_flops(
    flops: ModelFlops, model: GritModel, objectives: Mapping[str, Objective], draws_noise: bool, batch: StepBatch
) -> dict[str, float]:
    """Return a step's necessary FLOPs, by the name of the plan. A shared prefix counts once."""
    found = {}
    for name, members in passes_of(objectives).items():
        task, sequences = objectives[name].task, batch.sequences_of(members)
        prefixes = [] if draws_noise else model.prefixes_to_share(sequences, task)
        found[name] = flops.necessary(task, sequences, prefixes)
    return found


def count_work(schedule: Schedule, flops_of: Callable[[StepBatch], dict[str, float]]) -> Work:
    num_sequences = sum(len(each.sequences) for each in schedule.batch(1).batches.values())
    num_counted = min(schedule.num_steps, max(1, _MAX_SEQUENCES_COUNTED // num_sequences))
    num_tokens, flops = 0, dict.fromkeys(schedule.samplers, 0.0)
    for number in range(num_counted):
        batch = schedule.batch(1 + number * schedule.num_steps // num_counted)
        num_tokens += batch.num_tokens
        for name, value in flops_of(batch).items():
            flops[name] += value
    scale = schedule.num_steps / num_counted
    return Work(round(scale * num_tokens), {name: scale * value for name, value in flops.items()})


def estimate_seconds(planner: Planner, plans: Plans, work: Work, card: Card) -> list[float]:
    """Return the least and the most time that the steps are expected to take on this card."""
    flops, num_blocks_run = 0.0, 0.0
    for name, plan in plans.items():
        # The backward pass costs about as much as one forward pass, since the base is frozen.
        repetition = (1 + num_forward_passes(planner, name, plan)) / 2
        flops += repetition * work.flops[name] / planner.machine.num_devices
        num_microbatches = math.ceil(planner.for_objective(name).load.step_tokens / plan.max_tokens)
        num_blocks_run += repetition * num_microbatches * len(planner.costs.block_parameters)
    num_blocks_run *= planner.workload.num_steps or 1
    return [
        max(flops / (utilisation * card.flops), num_blocks_run * host_seconds)
        for utilisation, host_seconds in zip(_UTILISATIONS, _HOST_SECONDS_PER_BLOCK, strict=True)
    ]
