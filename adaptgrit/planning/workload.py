"""How many tokens a run's steps hold, from its data or, without any, from its length limits."""

import dataclasses
from dataclasses import dataclass, field

import numpy as np

from adaptgrit.config.settings import BatchConfig, TrainConfig
from adaptgrit.dataset.batching.schedule import Schedule
from adaptgrit.dataset.corpus import Corpus, SequenceKind
from adaptgrit.dataset.keys import distinct
from adaptgrit.errors import InputError
from adaptgrit.model.grit import Task
from adaptgrit.objectives.workload import HeldOutLoad

_MAX_SEQUENCES_SAMPLED = 20_000
# A forecast's floats have to hold the square of this, times a model's size.
_MOST_STEP_TOKENS = 1e100
_SEQUENCE_KINDS: dict[Task, tuple[SequenceKind, ...]] = {"embed": ("queries", "passages"), "score": ("conversations",)}


@dataclass(frozen=True)
class Load:
    """One objective's longest sequence, and the tokens of its fullest step."""

    longest: int
    step_tokens: int

    def per_device(self, num_devices: int) -> "Load":
        """Shares are balanced to within one sequence."""
        share = -(-(self.step_tokens + (num_devices - 1) * self.longest) // num_devices)
        return Load(self.longest, min(self.step_tokens, share))


@dataclass(frozen=True)
class Workload:
    loads: dict[Task, Load]
    num_queries: int
    num_passages: int
    num_steps: int | None
    held_out: dict[Task, HeldOutLoad] = field(default_factory=dict)
    num_epochs: int = 0

    def cut_to(self, batch: BatchConfig) -> "Workload":
        limits = _length_limits(batch)
        return dataclasses.replace(
            self,
            loads={task: Load(min(load.longest, limits[task]), load.step_tokens) for task, load in self.loads.items()},
            held_out={
                task: dataclasses.replace(load, longest=min(load.longest, limits[task]))
                for task, load in self.held_out.items()
            },
        )


def assumed_workload(config: TrainConfig) -> Workload:
    batch, objective, limits = config.batch, config.objective, _length_limits(config.batch)
    num_passages = batch.batch_size * objective.train_group_size
    loads: dict[Task, Load] = {}
    if objective.embeds:
        loads["embed"] = Load(
            limits["embed"], batch.batch_size * batch.query_max_len + num_passages * batch.passage_max_len
        )
    if objective.generates:
        loads["score"] = Load(limits["score"], (batch.generative_batch_size or batch.batch_size) * limits["score"])
    if any(load.step_tokens > _MOST_STEP_TOKENS for load in loads.values()):
        raise InputError(
            "with every sequence at its limit, a step has more tokens than can be counted.\n"
            "Lower the batch sizes, --train_group_size or the length limits, or give --train_data."
        )
    return Workload(loads, batch.batch_size, num_passages, config.optimizer.max_steps)


def measured_workload(schedule: Schedule, train: Corpus, held_out: Corpus) -> Workload:
    """The first steps stand for all. If they are not all, any sequence of the data may yet come."""
    loads: dict[Task, Load] = {}
    num_queries = num_passages = num_sampled = 0
    for step in range(1, schedule.num_steps + 1):
        plan = schedule.plan(step)
        queries, passages = (plan.retrieval.queries, plan.retrieval.passages) if plan.retrieval else ([], [])
        num_queries, num_passages = max(num_queries, len(queries)), max(num_passages, len(passages))
        lengths_of: dict[Task, list[int]] = {
            "embed": [*map(len, queries + passages)],
            "score": [*map(len, plan.conversations)],
        }
        for task, lengths in lengths_of.items():
            if lengths:
                known = loads.get(task, Load(0, 0))
                loads[task] = Load(max(known.longest, *lengths), max(known.step_tokens, sum(lengths)))
                num_sampled += len(lengths)
        if num_sampled > _MAX_SEQUENCES_SAMPLED:
            loads = {task: Load(int(_lengths(train, task).max()), load.step_tokens) for task, load in loads.items()}
            break
    return Workload(
        loads,
        num_queries,
        num_passages,
        schedule.num_steps,
        {task: load for task in loads if (load := _held_out_load(held_out, task))},
        schedule.num_steps // schedule.steps_per_epoch,
    )


def _length_limits(batch: BatchConfig) -> dict[Task, int]:
    return {"embed": max(batch.query_max_len, batch.passage_max_len), "score": batch.generative_max_len}


def _held_out_load(corpus: Corpus, task: Task) -> HeldOutLoad | None:
    if not len(lengths := _lengths(corpus, task)):
        return None
    queries = distinct(np.concatenate([part.sequence_keys("queries") for part in corpus.parts]))
    return HeldOutLoad(int(lengths.max()), len(lengths), int(lengths.sum()), len(queries) if task == "embed" else 0)


def _lengths(corpus: Corpus, task: Task) -> np.ndarray:
    lengths = [
        part.store.sequences["length"][part.sequence_numbers(kind)]
        for part in corpus.parts
        for kind in _SEQUENCE_KINDS[task]
    ]
    return np.concatenate([np.empty(0, np.int32), *lengths])
