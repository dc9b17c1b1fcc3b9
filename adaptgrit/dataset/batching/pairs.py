"""Samples each step's queries, positives and hard negatives."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from adaptgrit.config.settings import TrainConfig
from adaptgrit.dataset.batching.order import PASSAGES_STREAM, BatchCycle, seeded_generator
from adaptgrit.dataset.batching.schedule import Sampler
from adaptgrit.dataset.corpus import Corpus, Part
from adaptgrit.dataset.keys import distinct, is_among
from adaptgrit.dataset.tokenization.tokens import Tokens
from adaptgrit.errors import InputError

_PAIRS_CHECKED_FIRST = 1000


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

    @property
    def sequences(self) -> list[Tokens]:
        return self.queries + self.passages

    @property
    def counts(self) -> tuple[int, ...]:
        return len(self.queries), len(self.passages)


class PairSampler(Sampler):
    """Builds the `RetrievalBatch` of each step, which depends only on the data, the settings and the step number."""

    def __init__(self, corpus: Corpus, config: TrainConfig) -> None:
        self._corpus, self._seed, self._batch_size = corpus, config.optimizer.seed, config.batch.batch_size
        self._num_negatives = config.objective.train_group_size - 1
        self._pairs = BatchCycle(corpus, "pairs", self._batch_size, config.data.mix_sources, config)
        self.steps_per_epoch = self._pairs.num_batches

    def batch(self, step: int) -> RetrievalBatch:
        """Return the batch of `step` (counted from 1), sampling a positive and hard negatives for each query."""
        generator = seeded_generator(self._seed, PASSAGES_STREAM, step)
        queries: list[Tokens] = []
        passages: list[Tokens] = []
        positives: list[int] = []
        columns: dict[int, int] = {}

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
            positives.append(column_of(part.store.read(first + 1 + generator.randint(num_positives))))
            candidates = generator.permutation(np.arange(first + 1 + num_positives, first + count))
            keys = part.store.sequences["key"][candidates]
            excluded = self._corpus.are_positives(queries[-1].key, keys) | is_among(
                keys, self._corpus.excluded_negatives
            )
            for index in candidates[~excluded][: self._num_negatives]:
                column_of(part.store.read(index))
        return RetrievalBatch(queries, passages, positives, self._masked(queries, np.fromiter(columns, np.uint64)))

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
