"""Samples each step's queries, positives and hard negatives."""

import dataclasses
import logging
from dataclasses import dataclass

import numpy as np

from adaptgrit.config.settings import TrainConfig
from adaptgrit.dataset.batching.order import PASSAGES_STREAM, BatchCycle, seeded_generator
from adaptgrit.dataset.batching.schedule import Sampler
from adaptgrit.dataset.corpus import Corpus, Part
from adaptgrit.dataset.keys import distinct, is_among
from adaptgrit.dataset.tokenization.tokens import Tokens
from adaptgrit.errors import InputError

logger = logging.getLogger(__name__)

_PAIRS_CHECKED_FIRST = 1000
# With room for rounding.
_LARGEST_COSINE = 1.01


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
            scores[number, : len(group)], columns[number, : len(group)] = [*group.values()], [*group]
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

    @property
    def sequences(self) -> list[Tokens]:
        return self.queries + self.passages

    @property
    def counts(self) -> tuple[int, ...]:
        return len(self.queries), len(self.passages)


class PairSampler(Sampler):
    """Builds the `RetrievalBatch` of each step, which depends only on the data, the settings and the step number."""

    def __init__(self, corpus: Corpus, config: TrainConfig) -> None:
        self._corpus, self._seed, self._batch_size = corpus, config.optimizer.seed, config.batch.pairs_per_step
        self._objective, self._num_negatives = config.objective, config.objective.train_group_size - 1
        self._pairs = BatchCycle(corpus, "pairs", self._batch_size, config.data.mix_sources, config)
        self.steps_per_epoch = self._pairs.num_batches

    def batch(self, step: int) -> RetrievalBatch:
        """Return the batch of `step` (counted from 1), sampling a positive and hard negatives for each query."""
        generator = seeded_generator(self._seed, PASSAGES_STREAM, step)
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
            keys = part.store.sequences["key"][candidates]
            excluded = self._corpus.are_positives(queries[-1].key, keys) | is_among(
                keys, self._corpus.excluded_negatives
            )
            own = [positive, *candidates[~excluded][: self._num_negatives]]
            own_columns, scores = [column_of(part.store.read(index)) for index in own], part.store.sequences["score"]
            positives.append(own_columns[0])
            if len(own) > 1 and not np.isnan(scores[positive]):
                scored[len(queries) - 1] = dict(zip(own_columns, scores[own].tolist(), strict=True))
        masked = self._masked(queries, np.fromiter(columns, np.uint64))
        return RetrievalBatch(queries, passages, positives, masked, TeacherScores.of(scored) if scored else None)

    def _masked(self, queries: list[Tokens], passage_keys: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """Return `RetrievalBatch.masked`: each query with several known positives in the batch, and their indices."""
        order = passage_keys.argsort().astype(np.int32)
        ordered = passage_keys[order]
        matches = {key: order[self._corpus.find_positives(key, ordered)] for key in {query.key for query in queries}}
        return [(row, matches[query.key]) for row, query in enumerate(queries) if len(matches[query.key]) > 1]

    def check(self) -> None:
        """Refuse sources in which no query could ever share a batch with a passage that does not match it."""
        for pool in self._pairs.pools:
            parts = [self._corpus.parts[number] for number in pool]
            # The first few pairs nearly always have a negative, which avoids reading the keys of millions.
            first_pairs = [dataclasses.replace(part, pairs=part.pairs[:_PAIRS_CHECKED_FIRST]) for part in parts]
            if not (self._has_negative(first_pairs) or self._has_negative(parts)):
                raise self._no_negatives(parts)
        if self._objective.distill_weight:
            self._check_teacher_scores()

    def _check_teacher_scores(self) -> None:
        """Refuse to distil without scores, say how many rows have them, and warn of scores that are all but equal."""
        num_scored, largest = 0, 0.0
        for part in self._corpus.parts:
            scores, with_negatives = (
                part.store.sequences["score"],
                part.pairs["count"] > 1 + part.pairs["num_positives"],
            )
            num_scored += int(np.isfinite(scores[part.pairs["first"][with_negatives] + 1]).sum())
            largest = float(np.fmax.reduce(np.abs(scores), initial=largest))
        if not num_scored:
            raise InputError(
                '--distill_weight is set, but no row has negatives with "pos_scores" and "neg_scores".\n'
                "Add them with `adaptgrit mine --teacher`, or leave the flag out."
            )
        temperature, counts = self._objective.teacher_temperature, f"{num_scored:,} of {self._corpus.count('pairs'):,}"
        logger.info("Distilling from the scores of %s pairs, at a teacher temperature of %g.", counts, temperature)
        if largest <= _LARGEST_COSINE and temperature >= 1:
            logger.warning(
                "The teacher's scores all lie between -1 and 1, so at this temperature it prefers hardly any passage. "
                "For cosines or probabilities, pass --teacher_temperature 0.05."
            )

    def _has_negative(self, parts: list[Part]) -> bool:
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

    def _no_negatives(self, parts: list[Part]) -> InputError:
        remedy = 'Add hard negatives under "neg" and keep --train_group_size above 1, or '
        if self._batch_size == 1:
            remedy += "raise --batch_size"
        else:
            remedy += "pass --mix_sources" if len(self._pairs.pools) > 1 else "add pairs with other passages"
        names = ", ".join(part.source.name for part in parts)
        return InputError(f"no query in {names} has a negative, so its contrastive loss would always be 0.\n{remedy}.")
