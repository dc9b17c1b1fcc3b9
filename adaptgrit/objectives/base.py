"""The interface between a training objective and the trainer, the memory planner and the report."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np
import torch

from adaptgrit.config.settings import TrainConfig
from adaptgrit.dataset.corpus import Corpus, SequenceKind
from adaptgrit.dataset.prefixes import prefixes_worth_sharing
from adaptgrit.dataset.samplers import Sampler
from adaptgrit.dataset.tokens import Tokens
from adaptgrit.model.grit import Task
from adaptgrit.objectives.evaluator import (
    QUERIES_PER_TILE,
    SEQUENCES_PER_WINDOW,
    TEXTS_WITH_STATES,
    EvalRunner,
    NearestPassages,
    Score,
)
from adaptgrit.objectives.runner import LmLoss, TrainRunner
from adaptgrit.retrieval.calibration import MAX_CALIBRATION_QUESTIONS

# An id and a mask.
_BYTES_PER_TOKEN = 5
# Python's objects for one sequence of a window.
_BYTES_PER_OPEN_SEQUENCE = 1024
# The arrays that find the distinct sequences, and the store's own entry.
_BYTES_PER_SEQUENCE = 96
# A query's ten best passages, and the arrays that turn them into scores.
_BYTES_PER_QUERY = 640
# A score, its sorting key, and what lies between the two.
_BYTES_PER_SCORE = 20
# A window's vectors as the micro-batches leave them, end to end, and in their first order.
_COPIES_OF_A_WINDOW = 3
_TOKENS_PER_QUESTION = 64


@dataclass(frozen=True)
class StepSize:
    """The size of one objective's steps: its longest sequence, and the most that any step holds."""

    longest: int
    step_tokens: int
    # The number of sequences of each of the objective's kinds.
    counts: tuple[int, ...]
    # Where a step's sequences share prefixes: the tokens saved per sequence, and the tokens that are left to compute.
    prefix_tokens: int = 0
    distinct_tokens: int = 0

    @classmethod
    def of(cls, sequences: Sequence[Tokens], counts: tuple[int, ...]) -> "StepSize":
        lengths, num_saved = [len(tokens) for tokens in sequences], sum(prefixes_worth_sharing(sequences))
        distinct_tokens = sum(lengths) - num_saved if num_saved else 0
        return cls(max(lengths), sum(lengths), counts, num_saved // len(lengths), distinct_tokens)

    def plus(self, other: "StepSize") -> "StepSize":
        """Return the size of a step that also holds another objective's sequences, which share none of its prefixes."""
        return replace(self, longest=max(self.longest, other.longest), step_tokens=self.step_tokens + other.step_tokens)

    def per_device(self, num_devices: int) -> "StepSize":
        """Return the load of one device. The devices' shares of the tokens are balanced to within one sequence."""
        share = -(-(self.step_tokens + (num_devices - 1) * self.longest) // num_devices)
        return replace(self, step_tokens=min(self.step_tokens, share))

    def at_least(self, other: "StepSize") -> "StepSize":
        return StepSize(
            longest=max(self.longest, other.longest),
            step_tokens=max(self.step_tokens, other.step_tokens),
            counts=tuple(map(max, self.counts, other.counts)),
            prefix_tokens=max(self.prefix_tokens, other.prefix_tokens),
            distinct_tokens=max(self.distinct_tokens, other.distinct_tokens),
        )


@dataclass(frozen=True)
class HeldOutSize:
    """The size of one objective's held-out sequences. `num_queries` counts distinct queries."""

    longest: int
    num_sequences: int
    num_tokens: int
    num_queries: int = 0

    def host_bytes(self, hidden_size: int) -> int:
        """Return the host memory that evaluation takes outside the model. Only the queries' vectors are all held."""
        window = min(self.num_sequences, SEQUENCES_PER_WINDOW)
        # The store's pages count as resident once they are read, and a window holds a copy of its share.
        tokens = _BYTES_PER_TOKEN * (self.num_tokens + min(self.num_tokens, window * self.longest))
        total = tokens + _BYTES_PER_OPEN_SEQUENCE * window + _BYTES_PER_SEQUENCE * self.num_sequences
        if self.num_queries:
            total += 4 * hidden_size * (self.num_queries + _COPIES_OF_A_WINDOW * window)
            total += _BYTES_PER_QUERY * self.num_queries
            # Calibration holds int8 states: of a window of passages, and of its questions.
            total += hidden_size * self.longest * _COPIES_OF_A_WINDOW * min(self.num_sequences, TEXTS_WITH_STATES)
            num_questions = min(self.num_queries, MAX_CALIBRATION_QUESTIONS)
            total += hidden_size * num_questions * min(self.longest, _TOKENS_PER_QUESTION)
            total += _BYTES_PER_SCORE * min(self.num_queries, QUERIES_PER_TILE) * window
        return total


def sequence_lengths(corpus: Corpus, kinds: Iterable[SequenceKind]) -> np.ndarray:
    """Return the number of tokens of each of the corpus's sequences of these kinds."""
    lengths = [part.store.sequences["length"][part.sequence_numbers(kind)] for kind in kinds for part in corpus.parts]
    return np.concatenate([np.empty(0, np.int32), *lengths])


@dataclass(frozen=True)
class Evaluation:
    """An objective's held-out scores by metric, and a few examples for the report.

    `rows` gives each row's location and result when they are asked for. Any text among them is `Tokens`.
    """

    scores: dict[str, Score] = field(default_factory=dict)
    examples: list[Any] = field(default_factory=list)
    rows: Callable[[], Iterable[dict[str, Any]]] = tuple
    nearest: NearestPassages | None = None


class Objective(ABC):
    """One loss that a run trains on. To add one, subclass this and list the class in `registry.OBJECTIVES`."""

    name: ClassVar[str]
    # Its key in `adaptgrit plan --json`, and the word that seeds its dropout, where they differ from `name`.
    # Programs depend on the first and resumed runs on the second, so neither may change.
    plan_key: ClassVar[str | None] = None
    seed_word: ClassVar[str | None] = None
    # The key of its loss in metrics.jsonl, which starts with "loss_", and the title of that loss's chart.
    loss_name: ClassVar[str]
    title: ClassVar[str]
    # What the model computes for it. "embed" implies gradient caching, and "lm_loss" plain gradient accumulation.
    task: ClassVar[Task]
    # The kinds of sequence that it reads, and the flags that limit their length.
    sequence_kinds: ClassVar[tuple[SequenceKind, ...]]
    length_flags: ClassVar[tuple[str, ...]]
    # The report's title for each held-out metric, and the metrics that get a chart of their own.
    metric_titles: ClassVar[Mapping[str, str]] = MappingProxyType({})
    charted_metrics: ClassVar[tuple[str, ...]] = ()
    # The key in metrics.jsonl of the other objectives' gradient norm over its own. Needed if `is_balanced` can be true.
    ratio_name: ClassVar[str | None] = None

    def __init__(self, config: TrainConfig) -> None:
        self.config = config

    @property
    def label(self) -> str:
        """Its name in messages."""
        return self.title.removesuffix(" loss")

    @property
    def is_enabled(self) -> bool:
        """Whether the run's settings ask for it."""
        return True

    @property
    def weight(self) -> float:
        """Its factor in the total loss, before any balancing."""
        return 1.0

    @property
    def is_balanced(self) -> bool:
        """Whether its gradient is scaled up, at each step, to the norm of that of the objectives that are not."""
        return False

    @property
    def balanced_with(self) -> str:
        """The objective whose factor scales its gradient, if the run has that one and balances it."""
        return self.name

    @property
    def runs_with(self) -> str:
        """The objective whose micro-batches and memory plan it uses, if the run has it. Both need an `lm_loss`."""
        return self.name

    @property
    def caches_gradients(self) -> bool:
        return self.task == "embed"

    @abstractmethod
    def sampler(self, corpus: Corpus) -> Sampler:
        """Return what chooses its batch for each step."""

    @abstractmethod
    def backward(self, runner: TrainRunner, batch: Any) -> torch.Tensor:
        """Accumulate the gradient of a batch from its sampler, and return this rank's share of the loss.

        Normalise the loss over the whole batch, never over a micro-batch, so that micro-batches and ranks add up.
        """

    def lm_loss(self, batch: Any) -> LmLoss:
        """Describe the loss of a batch, so that it can share its micro-batches with another objective's."""
        raise NotImplementedError

    @abstractmethod
    def assumed_step_size(self) -> StepSize:
        """Return the size of a step in which every sequence is at its length limit, for planning without data."""

    def longest_sequence(self, corpus: Corpus) -> int:
        """Return the most tokens that any sequence of its batches can have."""
        return int(sequence_lengths(corpus, self.sequence_kinds).max())

    def cache_bytes(self, num_steps: int) -> int:
        """Return the size of what it keeps on the host throughout a run, and in each checkpoint."""
        return 0

    def loss_bytes(self, load: StepSize, hidden_size: int) -> int:
        """Return the device memory that the loss takes outside the model's forward and backward passes."""
        return 0

    def held_out_size(self, corpus: Corpus) -> HeldOutSize | None:
        """Return the size of what `evaluate` reads from the held-out rows, or None if there is nothing."""
        lengths = sequence_lengths(corpus, self.sequence_kinds)
        return HeldOutSize(int(lengths.max()), len(lengths), int(lengths.sum())) if len(lengths) else None

    def evaluate(self, runner: EvalRunner, corpus: Corpus) -> Evaluation:
        """Score the held-out rows."""
        return Evaluation()

    @classmethod
    def checkpoint_score(cls, scores: Mapping[str, float], first_scores: Mapping[str, float]) -> float:
        """Return its term of the sum that picks the best checkpoint. Higher is better, and 0.01 is a notable gain.

        `scores` may lack its metrics. `first_scores` has the earliest value of each metric in the run.
        """
        return 0.0


def pass_of(name: str, objectives: Mapping[str, Objective]) -> str:
    """Return the name of the objective in whose micro-batches this one runs."""
    wanted = objectives[name].runs_with
    return wanted if wanted in objectives else name


def passes_of(objectives: Mapping[str, Objective]) -> dict[str, list[str]]:
    """Return the names of the objectives that run in the same micro-batches, by that of the one with the plan."""
    passes: dict[str, list[str]] = {}
    for name in objectives:
        passes.setdefault(pass_of(name, objectives), []).append(name)
    return passes
