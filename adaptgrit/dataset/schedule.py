"""Which examples each step takes: a pure function of the data, the settings, the seed and the step's number."""

import dataclasses
import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from adaptgrit.config.settings import TrainConfig
from adaptgrit.dataset.corpus import Corpus, Kind, Part
from adaptgrit.dataset.keys import distinct, is_among
from adaptgrit.dataset.tokens import Tokens
from adaptgrit.errors import InputError

_PASS, _MIXING, _BATCH_ORDER, _PASSAGES = range(4)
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


def _generator(*identity: int) -> np.random.RandomState:
    # NumPy promises this generator's stream for all versions, so a run resumes in the same order after an upgrade.
    return np.random.RandomState(identity)


class _Cycle:
    """One objective's endless sequence of batches. Each is an array of (part, example) numbers."""

    def __init__(self, corpus: Corpus, kind: Kind, batch_size: int, mixes_sources: bool, config: TrainConfig) -> None:
        self._identity = (config.optimizer.seed, kind == "pairs")
        self._sizes = [len(part.examples(kind)) for part in corpus.parts]
        self._quotas = [math.ceil(round(n * part.weight, 6)) for n, part in zip(self._sizes, corpus.parts, strict=True)]
        if kind == "pairs" and not mixes_sources:
            # However light its source, a pair is not left without an in-batch negative.
            self._quotas = [max(quota, min(2, size)) for quota, size in zip(self._quotas, self._sizes, strict=True)]
        present = [number for number, quota in enumerate(self._quotas) if quota]
        # A batch is drawn from one pool of sources.
        self.pools = [present] if mixes_sources else [[number] for number in present]
        # A row per batch: its pool, and its start and end there.
        batches = [np.empty((0, 3), np.int64)]
        for number, pool in enumerate(self.pools if present else []):
            total, size = (sum(counts[part] for part in pool) for counts in (self._quotas, self._sizes))
            if config.batch.dataloader_drop_last:
                total -= total % min(batch_size, size, total)
            spans = _spans(total, min(batch_size, size), avoid_single=kind == "pairs")
            batches.append(np.insert(spans, 0, number, axis=1))
        self._batches = np.concatenate(batches)
        self._plan_epoch = lru_cache(maxsize=1)(self._shuffle)

    def __len__(self) -> int:
        return len(self._batches)

    def batch(self, index: int) -> list[list[int]]:
        epoch, position = divmod(index, len(self))
        pools, order = self._plan_epoch(epoch)
        pool, start, end = self._batches[order[position]]
        return pools[pool][start:end].tolist()

    def _shuffle(self, epoch: int) -> tuple[list[np.ndarray], np.ndarray]:
        pools = [np.concatenate([self._draw(part, epoch) for part in pool]) for pool in self.pools]
        for number, pool in enumerate(self.pools):
            if len(pool) > 1:
                pools[number] = pools[number][
                    _generator(*self._identity, _MIXING, epoch).permutation(len(pools[number]))
                ]
        order = np.arange(len(self))
        if len(pools) > 1:
            _generator(*self._identity, _BATCH_ORDER, epoch).shuffle(order)
        return pools, order

    def _draw(self, part: int, epoch: int) -> np.ndarray:
        """The epoch's stretch of one shuffled pass after another, so a light source is still seen whole in time."""
        size, quota = self._sizes[part], self._quotas[part]
        first_pass, offset = divmod(epoch * quota, size)
        numbers = range(first_pass, first_pass + math.ceil((offset + quota) / size))
        passes = [_generator(*self._identity, _PASS, part, number).permutation(size) for number in numbers]
        return np.stack([np.full(quota, part), np.concatenate(passes)[offset : offset + quota]], axis=1)


def _spans(total: int, batch_size: int, avoid_single: bool) -> np.ndarray:
    starts = np.arange(0, total, batch_size)
    spans = np.stack([starts, np.minimum(starts + batch_size, total)], axis=1)
    if avoid_single and len(spans) > 1 and batch_size > 1 and total % batch_size == 1:
        # A pair alone has no in-batch negatives, so it takes one from the batch before, or shares one with it.
        spans[-1] = (total - 2, total)
        if batch_size > 2:
            spans[-2, 1] = total - 2
    return spans


class Schedule:
    def __init__(self, corpus: Corpus, config: TrainConfig) -> None:
        self._corpus = corpus
        self._seed = config.optimizer.seed
        self._num_negatives = config.objective.train_group_size - 1
        batch, mixes = config.batch, config.data.mix_sources
        self._pairs = _Cycle(corpus, "pairs", batch.batch_size, mixes, config)
        self._conversations = _Cycle(
            corpus, "conversations", batch.generative_batch_size or batch.batch_size, True, config
        )
        self._batch_size = batch.batch_size
        self.steps_per_epoch = max(len(self._pairs), len(self._conversations))
        by_epochs = math.ceil(round(self.steps_per_epoch * config.optimizer.num_train_epochs, 6))
        self.num_steps = config.optimizer.max_steps or max(1, by_epochs)

    def plan(self, step: int) -> StepPlan:
        """Steps count from 1."""
        conversations, examples = [], self._conversations.batch(step - 1) if self._conversations else []
        for number, example in examples:
            part = self._corpus.parts[number]
            conversations += part.store.read_example(part.conversations[example])
        return StepPlan(step, self._plan_retrieval(step) if self._pairs else None, conversations, len(examples))

    def _plan_retrieval(self, step: int) -> RetrievalBatch:
        generator = _generator(self._seed, _PASSAGES, step)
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
        for pool in filter(None, self._pairs.pools):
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
