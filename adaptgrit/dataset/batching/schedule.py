"""Which examples each step takes: a pure function of the data, the settings, the seed and the step's number."""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from adaptgrit.config.settings import TrainConfig
from adaptgrit.dataset.batching.order import PASSAGES_STREAM, BatchCycle, seeded_generator
from adaptgrit.dataset.corpus import Corpus, Part
from adaptgrit.dataset.keys import distinct, is_among
from adaptgrit.dataset.tokenization.tokens import Tokens
from adaptgrit.errors import InputError

_PAIRS_CHECKED_FIRST = 1000


@dataclass(frozen=True)
class RetrievalBatch:
    """`positives[i]` is query i's passage.

    `masked` lists each query that is known to match other passages too, with all of its matches. Equal queries share
    one array, so a batch of class labels takes no more memory than any other.
    """

    queries: list[Tokens]
    passages: list[Tokens]
    positives: list[int]
    masked: list[tuple[int, np.ndarray]]


@dataclass(frozen=True)
class StepPlan:
    """The whole batch of one step, whatever the memory and the number of processes."""

    step: int
    retrieval: RetrievalBatch | None
    conversations: list[Tokens]
    # A conversation may be several sequences.
    num_conversations: int = 0

    @property
    def num_tokens(self) -> int:
        texts = [*self.retrieval.queries, *self.retrieval.passages] if self.retrieval else []
        return sum(len(tokens) for tokens in texts + self.conversations)


class Schedule:
    def __init__(self, corpus: Corpus, config: TrainConfig) -> None:
        self._corpus = corpus
        self._seed = config.optimizer.seed
        self._num_negatives = config.objective.train_group_size - 1
        batch, mixes = config.batch, config.data.mix_sources
        self._pairs = BatchCycle(corpus, "pairs", batch.batch_size, mixes, config)
        self._conversations = BatchCycle(
            corpus, "conversations", batch.generative_batch_size or batch.batch_size, True, config
        )
        self._batch_size = batch.batch_size
        self.steps_per_epoch = max(self._pairs.num_batches, self._conversations.num_batches)
        if not self.steps_per_epoch:
            raise InputError("--source_weights are so low that an epoch has no example.\nRaise them.")
        self.num_steps = config.optimizer.max_steps or self._steps_of(config.optimizer.num_train_epochs)

    def _steps_of(self, num_epochs: float) -> int:
        if math.isinf(num_steps := self.steps_per_epoch * num_epochs):
            raise InputError(
                f"--num_train_epochs {num_epochs:g}, at {self.steps_per_epoch:,} steps each, is more steps than can be "
                "counted.\nLower it, or give --max_steps."
            )
        return max(1, math.ceil(round(num_steps, 6)))

    def plan(self, step: int) -> StepPlan:
        """Steps count from 1."""
        conversations, examples = [], self._conversations.batch(step - 1) if self._conversations.num_batches else []
        for number, example in examples:
            part = self._corpus.parts[number]
            conversations += part.store.read_example(part.conversations[example])
        retrieval = self._plan_retrieval(step) if self._pairs.num_batches else None
        return StepPlan(step, retrieval, conversations, len(examples))

    def _plan_retrieval(self, step: int) -> RetrievalBatch:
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

        for number, example in self._pairs.batch(step - 1):
            part = self._corpus.parts[number]
            _, first, count, num_positives, *_ = part.pairs[example].item()
            queries.append(part.store.read(first))
            positives.append(column_of(part.store.read(first + 1 + generator.randint(num_positives))))
            candidates = generator.permutation(np.arange(first + 1 + num_positives, first + count))
            keys = part.store.sequences["key"][candidates]
            unfit = self._corpus.are_positives(queries[-1].key, keys) | is_among(keys, self._corpus.barred)
            for index in candidates[~unfit][: self._num_negatives]:
                column_of(part.store.read(index))
        return RetrievalBatch(queries, passages, positives, self._masked(queries, np.fromiter(columns, np.uint64)))

    def _masked(self, queries: list[Tokens], passage_keys: np.ndarray) -> list[tuple[int, np.ndarray]]:
        order = passage_keys.argsort().astype(np.int32)
        ordered = passage_keys[order]
        matches = {key: order[self._corpus.find_positives(key, ordered)] for key in {query.key for query in queries}}
        return [(row, matches[query.key]) for row, query in enumerate(queries) if len(matches[query.key]) > 1]

    def check_negatives(self) -> None:
        """Refuse sources in which no query could ever meet a passage that does not match it."""
        for pool in self._pairs.pools:
            parts = [self._corpus.parts[number] for number in pool]
            # The first few pairs nearly always settle it, which spares reading the keys of millions.
            openings = [dataclasses.replace(part, pairs=part.pairs[:_PAIRS_CHECKED_FIRST]) for part in parts]
            if not (self._has_negative(openings) or self._has_negative(parts)):
                raise self._no_negatives(parts)

    def _has_negative(self, parts: list[Part]) -> bool:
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
        # A query passed over has all the passages as known positives, so the work is bounded by the data's size.
        return any(not self._corpus.are_positives(query, passages).all() for query in queries)

    def _no_negatives(self, parts: list[Part]) -> InputError:
        remedy = 'Add hard negatives under "neg" and keep --train_group_size above 1, or '
        if self._batch_size == 1:
            remedy += "raise --batch_size"
        else:
            remedy += "pass --mix_sources" if len(self._pairs.pools) > 1 else "add pairs with other passages"
        names = ", ".join(part.source.name for part in parts)
        return InputError(f"no query in {names} has a negative, so its contrastive loss would always be 0.\n{remedy}.")
