"""Which examples each step takes: a pure function of the data, the settings, the seed and the step's number."""

import itertools
import logging
import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Protocol

import numpy as np
import psutil

from adaptgrit.config.settings import OptimizerConfig, TrainConfig
from adaptgrit.dataset.corpus import Corpus, Kind, TokenizedDataset, distinct, is_among
from adaptgrit.dataset.spans import FEWEST_WORDS_OF_A_PASSAGE, cut_spans
from adaptgrit.dataset.tokens import Tokens
from adaptgrit.utils.errors import InputError

logger = logging.getLogger(__name__)

# Each use of randomness has a stream of its own.
_SOURCE_ORDER_STREAM, _MIXING_STREAM, _BATCH_ORDER_STREAM, _PASSAGES_STREAM, _SPANS_STREAM = range(5)
# An epoch's order is held in memory, at up to 8 bytes per example, and may use a quarter of the machine's RAM.
_MACHINE_BYTES_PER_EXAMPLE = 32
_EXTRA_CACHED_PERMUTATIONS = 4096
# The first few pairs nearly always have a negative, which avoids reading the keys of millions.
_PAIRS_CHECKED_FIRST = 1000
# With room for rounding.
_LARGEST_COSINE = 1.01


class Batch(Protocol):
    """One objective's examples for one step."""

    @property
    def sequences(self) -> list[Tokens]:
        """All that the model has to run."""

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of sequences of each kind, such as queries and passages. The loss's memory depends on them."""


class Sampler(ABC):
    """Chooses one objective's batches. `steps_per_epoch` is 0 if the data has no example for it."""

    steps_per_epoch: int

    @abstractmethod
    def batch(self, step: int) -> Batch:
        """Return the batch of a step, counted from 1. It must not depend on which other steps were asked for."""

    def check(self) -> None:  # noqa: B027
        """Raise `InputError` if nothing could be learned from these batches."""


@dataclass(frozen=True)
class StepBatch:
    """The global batch of one step, by objective. It is the same for any memory and any number of processes."""

    step: int
    batches: Mapping[str, Batch]

    @property
    def num_tokens(self) -> int:
        return sum(map(len, self.sequences_of(self.batches)))

    def sequences_of(self, names: Iterable[str]) -> list[Tokens]:
        return [tokens for name in names for tokens in self.batches[name].sequences]


class Schedule:
    """The steps of a run. An epoch lasts until the objective that needs the most steps has seen all its examples."""

    def __init__(self, samplers: Mapping[str, Sampler], config: OptimizerConfig) -> None:
        self.samplers = {name: sampler for name, sampler in samplers.items() if sampler.steps_per_epoch}
        if not self.samplers:
            raise InputError("--source_weights are so low that an epoch has no example.\nRaise them.")
        self.steps_per_epoch = max(sampler.steps_per_epoch for sampler in self.samplers.values())
        self.num_steps = config.max_steps or self._steps_of(config.num_train_epochs or 1)

    def batch(self, step: int) -> StepBatch:
        """Return the global batch of a step, counted from 1."""
        return StepBatch(step, {name: sampler.batch(step) for name, sampler in self.samplers.items()})

    def check(self) -> None:
        """Raise `InputError` if an objective could learn nothing from its batches."""
        for sampler in self.samplers.values():
            sampler.check()

    def is_due(self, step: int, every: int | None, each_epoch: bool) -> bool:
        """Whether `step` is a multiple of `every` or, with `each_epoch`, the last of an epoch."""
        return bool(every and step % every == 0) or (each_epoch and step % self.steps_per_epoch == 0)

    def num_due_from(self, first: int, every: int | None, each_epoch: bool) -> int:
        """Count the steps from `first` on that are due, with the run's last step, which always is."""

        def num_multiples(period: int) -> int:
            return (self.num_steps - 1) // period - (first - 1) // period

        periods = [period for period in (every, each_epoch and self.steps_per_epoch) if period]
        counted_twice = num_multiples(math.lcm(*periods)) if len(periods) == 2 else 0
        return 1 + sum(map(num_multiples, periods)) - counted_twice

    def _steps_of(self, num_epochs: float) -> int:
        num_steps = self.steps_per_epoch * num_epochs
        if math.isinf(num_steps):
            raise InputError(
                f"--num_train_epochs {num_epochs:g}, at {self.steps_per_epoch:,} steps each, is more steps than can be "
                "counted.\nLower it, or give --max_steps."
            )
        return max(1, math.ceil(round(num_steps, 6)))


@dataclass(frozen=True)
class ConversationBatch:
    """One step's conversations. A chat template that rewrites earlier turns makes several sequences of one."""

    sequences: list[Tokens]
    num_conversations: int

    @property
    def counts(self) -> tuple[int, ...]:
        return (len(self.sequences),)


class ConversationSampler(Sampler):
    def __init__(self, corpus: Corpus, config: TrainConfig) -> None:
        batch_size = config.batch.conversations_per_step
        self._corpus = corpus
        self._conversations = _BatchCycle(corpus, "conversations", batch_size, True, config)
        self.steps_per_epoch = self._conversations.num_batches

    def batch(self, step: int) -> ConversationBatch:
        sequences, examples = [], self._conversations.batch(step - 1)
        for number, example in examples:
            part = self._corpus.parts[number]
            sequences += part.store.read_example(part.conversations[example])
        return ConversationBatch(sequences, len(examples))


@dataclass(frozen=True)
class TeacherScores:
    """A teacher's `scores` of the passages `columns` for the queries `rows`. The first two are [rows, group size].

    A query with fewer passages is padded with NaN scores.
    """

    scores: np.ndarray
    columns: np.ndarray
    rows: np.ndarray

    @classmethod
    def of(cls, by_query: dict[int, dict[int, float]]) -> "TeacherScores":
        shape = len(by_query), max(map(len, by_query.values()))
        scores, columns = np.full(shape, np.nan, np.float32), np.zeros(shape, np.int64)
        for number, group in enumerate(by_query.values()):
            scores[number, : len(group)] = list(group.values())
            columns[number, : len(group)] = list(group)
        return cls(scores, columns, np.array([*by_query]))


@dataclass(frozen=True)
class RetrievalBatch:
    """One step's queries and distinct passages. `passages[positives[i]]` is the positive of query i.

    `masked` holds (query index, indices of all its known positives) for each query that matches more than one of the
    passages, so that the loss does not treat those as negatives. Equal queries share one array, so a batch of class
    labels takes no more memory than any other.
    """

    queries: list[Tokens]
    passages: list[Tokens]
    positives: list[int]
    masked: list[tuple[int, np.ndarray]]
    # For the queries whose own positive and hard negatives have scores. None if there are no such queries.
    teacher: TeacherScores | None = None
    # Further queries, and the index of the passage that each was cut from.
    spans: list[Tokens] = field(default_factory=list)
    span_positives: list[int] = field(default_factory=list)

    @property
    def sequences(self) -> list[Tokens]:
        return self.queries + self.spans + self.passages

    @property
    def counts(self) -> tuple[int, ...]:
        return len(self.queries) + len(self.spans), len(self.passages)


class PairSampler(Sampler):
    """Builds the `RetrievalBatch` of each step, which depends only on the data, the settings and the step number."""

    def __init__(self, corpus: Corpus, config: TrainConfig) -> None:
        self._corpus, self._seed, self._batch_size = corpus, config.optimizer.seed, config.batch.pairs_per_step
        self._objective, self._num_negatives = config.objective, config.objective.train_group_size - 1
        self._pairs = _BatchCycle(corpus, "pairs", self._batch_size, config.data.mix_sources, config)
        self.steps_per_epoch, self._query_max_len = self._pairs.num_batches, config.batch.query_max_len

    def batch(self, step: int) -> RetrievalBatch:
        """Return the batch of `step` (counted from 1), sampling a positive and hard negatives for each query."""
        generator = _seeded_generator(self._seed, _PASSAGES_STREAM, step)
        queries: list[Tokens] = []
        passages: list[Tokens] = []
        positives: list[int] = []
        columns: dict[int, int] = {}
        scored: dict[int, dict[int, float]] = {}

        def column_of(passage: Tokens) -> int:
            if passage.key not in columns:
                columns[passage.key] = len(passages)
                passages.append(passage)
            return columns[passage.key]

        for part_index, example_index in self._pairs.batch(step - 1):
            part = self._corpus.parts[part_index]
            entry = part.pairs[example_index]
            first, count, num_positives = int(entry["first"]), int(entry["count"]), int(entry["num_positives"])
            queries.append(part.store.read(first))
            positive = first + 1 + generator.randint(num_positives)
            candidates = generator.permutation(np.arange(first + 1 + num_positives, first + count))
            keys, scores = part.store.sequences["key"][candidates], part.store.sequences["score"]
            excluded = self._corpus.are_positives(queries[-1].key, keys)
            excluded |= is_among(keys, self._corpus.excluded_negatives)
            own = [positive, *candidates[~excluded][: self._num_negatives]]
            own_columns = [column_of(part.store.read(index)) for index in own]
            positives.append(own_columns[0])
            if len(own) > 1 and not np.isnan(scores[positive]):
                scored[len(queries) - 1] = dict(zip(own_columns, scores[own].tolist(), strict=True))
        masked = self._masked(queries, np.fromiter(columns, np.uint64))
        teacher = TeacherScores.of(scored) if scored else None
        return RetrievalBatch(queries, passages, positives, masked, teacher, *self._spans(passages, step))

    def _spans(self, passages: list[Tokens], step: int) -> tuple[list[Tokens], list[int]]:
        """Return the step's spans, as the trained model will get its queries, and the index of each one's passage."""
        spans: list[Tokens] = []
        positives: list[int] = []
        count, encoder = self._objective.spans_per_passage, self._corpus.parts[0].encoder
        # A passage has no fewer tokens than words, so short ones need not be decoded.
        long = {index: each for index, each in enumerate(passages) if len(each) >= FEWEST_WORDS_OF_A_PASSAGE}
        if not (count and long) or len(passages) < 2:
            return spans, positives
        generator = _seeded_generator(self._seed, _SPANS_STREAM, step)
        prefix = encoder.prefix(self._corpus.prompt_instruction("query", self._objective.query_instruction))
        for index, passage in long.items():
            for span in cut_spans(self._corpus.decode(passage, "passage"), count, generator):
                spans.append(encoder.encode_prefixed(prefix, span, self._query_max_len, takes_any=True).tokens)
                positives.append(index)
        return spans, positives

    def _masked(self, queries: list[Tokens], passage_keys: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """Return `RetrievalBatch.masked`: each query with several known positives in the batch, and their indices."""
        order = passage_keys.argsort().astype(np.int32)
        ordered = passage_keys[order]
        matches = {key: order[self._corpus.find_positives(key, ordered)] for key in {query.key for query in queries}}
        return [(row, matches[query.key]) for row, query in enumerate(queries) if len(matches[query.key]) > 1]

    def check(self) -> None:
        """Refuse sources in which no query could ever share a batch with a passage that does not match it."""
        for pool in self._pairs.pools:
            parts = [self._corpus.parts[number] for number in pool.parts]
            first_pairs = [replace(part, pairs=part.pairs[:_PAIRS_CHECKED_FIRST]) for part in parts]
            if not (self._has_negative(first_pairs) or self._has_negative(parts)):
                raise self._no_negatives(parts)
        if self._objective.distill_weight:
            self._check_teacher_scores()

    def _check_teacher_scores(self) -> None:
        """Refuse to distil without scores, say how many rows have them, and warn of scores that are all but equal."""
        num_scored, largest = 0, 0.0
        for part in self._corpus.parts:
            scores = part.store.sequences["score"]
            with_negatives = part.pairs["count"] > 1 + part.pairs["num_positives"]
            num_scored += int(np.isfinite(scores[part.pairs["first"][with_negatives] + 1]).sum())
            largest = float(np.fmax.reduce(np.abs(scores), initial=largest))
        if not num_scored:
            raise InputError(
                '--distill_weight is set, but no row has negatives with "pos_scores" and "neg_scores".\n'
                "Add them with `adaptgrit mine --teacher`, or leave the flag out."
            )
        temperature = self._objective.teacher_temperature
        counts = f"{num_scored:,} of {self._corpus.count('pairs'):,}"
        logger.info("Distilling from the scores of %s pairs, at a teacher temperature of %g.", counts, temperature)
        if largest <= _LARGEST_COSINE and temperature >= 1:
            logger.warning(
                "The teacher's scores all lie between -1 and 1, so at this temperature it prefers hardly any passage. "
                "For cosines or probabilities, pass --teacher_temperature 0.05."
            )

    def _has_negative(self, parts: list[TokenizedDataset]) -> bool:
        """Return whether any query in `parts` could be batched with a passage that is not one of its positives."""
        if self._batch_size == 1:
            rows = (
                part.store.sequences["key"][pair["first"] : pair["first"] + pair["count"]]
                for part in (parts if self._num_negatives else [])
                for pair in part.pairs[part.pairs["count"] > 1 + part.pairs["num_positives"]]
            )
            return any(not self._corpus.are_positives(keys[0], keys[1:]).all() for keys in rows)
        queries = distinct(np.concatenate([part.sequence_keys("queries") for part in parts]))
        keys = [part.sequence_keys("passages" if self._num_negatives else "positives") for part in parts]
        passages = distinct(np.concatenate(keys))
        # The search continues only past queries that have every passage as a known positive, so its work is bounded by
        # the size of the data.
        return any(not self._corpus.are_positives(query, passages).all() for query in queries)

    def _no_negatives(self, parts: list[TokenizedDataset]) -> InputError:
        remedy = 'Add hard negatives under "neg" and keep --train_group_size above 1, or '
        if self._batch_size == 1:
            remedy += "raise --batch_size"
        elif len(self._pairs.pools) > 1:
            remedy += "pass --mix_sources"
        else:
            remedy += "add pairs with other passages"
        names = ", ".join(part.source.name for part in parts)
        return InputError(f"no query in {names} has a negative, so its contrastive loss would always be 0.\n{remedy}.")


@dataclass(frozen=True)
class _Pool:
    """The sources from which one batch may draw. An epoch lays their quotas end to end, and cuts them into batches."""

    parts: list[int]
    # Where each part's quota starts, and where the last one ends.
    starts: list[int]
    num_examples: int
    batch_size: int


class _BatchCycle:
    """One objective's endless sequence of batches, addressed by index.

    Each source is an endless stream of permutations of its examples. An epoch takes the next `size * weight` examples
    from that stream (the source's quota), so a source with a low weight is still seen in full eventually. A permutation
    is computed only when a batch needs it, so a high weight adds no cost.
    """

    def __init__(self, corpus: Corpus, kind: Kind, batch_size: int, mixes_sources: bool, config: TrainConfig) -> None:
        self._identity = (config.optimizer.seed, kind == "pairs")
        self._avoids_single = kind == "pairs"
        self._sizes = [len(part.examples(kind)) for part in corpus.parts]
        self._quotas = _quotas(self._sizes, [part.weight for part in corpus.parts], kind)
        if kind == "pairs" and not mixes_sources:
            # Take at least two pairs from a source, however low its weight, so that each has an in-batch negative.
            self._quotas = [max(quota, min(2, size)) for quota, size in zip(self._quotas, self._sizes, strict=True)]
        present = [number for number, quota in enumerate(self._quotas) if quota]
        for part, size, quota in zip(corpus.parts, self._sizes, self._quotas, strict=True):
            if size and not quota:
                logger.warning("At a weight of %g, %s gives none of its %s.", part.weight, part.source.name, kind)
        # Each batch is drawn from one pool: all the sources if they are mixed, and otherwise a single source.
        groups = [present] if mixes_sources and present else [[number] for number in present]
        self.pools: list[_Pool] = []
        for parts in groups:
            starts = [0, *itertools.accumulate(self._quotas[part] for part in parts)]
            total, size = starts[-1], min(batch_size, sum(self._sizes[part] for part in parts))
            if config.batch.dataloader_drop_last:
                total -= total % min(size, total)
            self.pools.append(_Pool(parts, starts, total, size))
        batch_counts = (-(-pool.num_examples // pool.batch_size) for pool in self.pools)
        self._first_batches = [0, *itertools.accumulate(batch_counts)]
        self.num_batches = self._first_batches[-1]
        self._epoch_order = lru_cache(maxsize=1)(self._shuffle_epoch)
        self._source_order = lru_cache(maxsize=2 * len(present) + _EXTRA_CACHED_PERMUTATIONS)(self._shuffle_source)

    def batch(self, index: int) -> list[tuple[int, int]]:
        """Return the (part, example) indices of a batch. `index` keeps counting across epochs."""
        epoch, position = divmod(index, self.num_batches)
        batch_order, mixing = self._epoch_order(epoch)
        number = int(batch_order[position])
        pool_number = bisect_right(self._first_batches, number) - 1
        pool = self.pools[pool_number]
        start, end = _batch_span(number - self._first_batches[pool_number], pool, self._avoids_single)
        places = range(start, end) if mixing is None else mixing[start:end].tolist()
        return [self._example(pool, place, epoch) for place in places]

    def _example(self, pool: _Pool, place: int, epoch: int) -> tuple[int, int]:
        """Return the (part, example) indices at position `place` in the pool's concatenated quotas."""
        member = bisect_right(pool.starts, place) - 1
        part = pool.parts[member]
        number, offset = divmod(epoch * self._quotas[part] + place - pool.starts[member], self._sizes[part])
        return part, int(self._source_order(part, number)[offset])

    def _shuffle_epoch(self, epoch: int) -> tuple[range | np.ndarray, np.ndarray | None]:
        """Return an epoch's batch order and example order.

        Batches are shuffled only if there are several pools. The example order is None unless one pool mixes sources.
        """
        self._source_order.cache_clear()
        if len(self.pools) > 1:
            return self._permutation(self.num_batches, _BATCH_ORDER_STREAM, epoch), None
        pool = self.pools[0]
        mixing = self._permutation(pool.starts[-1], _MIXING_STREAM, epoch) if len(pool.parts) > 1 else None
        return range(self.num_batches), mixing

    def _shuffle_source(self, part: int, number: int) -> np.ndarray:
        """Return permutation `number` in a source's stream of permutations."""
        return self._permutation(self._sizes[part], _SOURCE_ORDER_STREAM, part, number)

    def _permutation(self, count: int, *identity: int) -> np.ndarray:
        """Return the same order as NumPy's `permutation`, in the smallest integer dtype that holds it."""
        order = np.arange(count, dtype=np.min_scalar_type(count))
        _seeded_generator(*self._identity, *identity).shuffle(order)
        return order


def _quotas(sizes: Sequence[int], weights: Sequence[float], kind: Kind) -> list[int]:
    """Return how many examples an epoch takes from each source. Refuse an epoch too large to shuffle in memory."""
    wanted = [size * weight for size, weight in zip(sizes, weights, strict=True)]
    max_examples = psutil.virtual_memory().total // _MACHINE_BYTES_PER_EXAMPLE
    if sum(wanted) > max(max_examples, sum(sizes)):
        raise InputError(
            f"--source_weights make an epoch of {sum(wanted):.3g} {kind}, "
            f"and this machine can shuffle {max_examples:.3g}.\n"
            "A weight is a number of passes per epoch, so divide them all by the same number."
        )
    return [math.ceil(round(count, 6)) for count in wanted]


def _batch_span(number: int, pool: _Pool, avoids_single: bool) -> tuple[int, int]:
    """Return the start and end positions of batch `number` within its pool's epoch."""
    total, batch_size = pool.num_examples, pool.batch_size
    start, end = number * batch_size, min((number + 1) * batch_size, total)
    if avoids_single and total > batch_size > 1 and total % batch_size == 1:
        # A last batch of one pair would have no in-batch negatives, so it takes a pair from the batch before. At a
        # batch size of 2, the two batches share that pair.
        if end == total:
            return total - 2, total
        if end == total - 1 and batch_size > 2:
            return start, total - 2
    return start, end


def _seeded_generator(*identity: int) -> np.random.RandomState:
    """Return a random generator that is seeded by the given integers."""
    # NumPy promises this generator's stream for all versions, so a run resumes in the same order after an upgrade.
    return np.random.RandomState(identity)
