"""Which examples each step takes: a pure function of the data, the settings, the seed and the step's number."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from adaptgrit.config.settings import TrainConfig
from adaptgrit.dataset.corpus import Corpus, Kind, Part
from adaptgrit.dataset.tokens import Tokens
from adaptgrit.errors import InputError

_PASS, _MIXING, _BATCH_ORDER, _PASSAGES = range(4)


@dataclass(frozen=True)
class RetrievalBatch:
    """`positives[i]` is query i's passage. `masked` lists the other (query, passage) pairs that are known to match."""

    queries: list[Tokens]
    passages: list[Tokens]
    positives: list[int]
    masked: list[tuple[int, int]]


@dataclass(frozen=True)
class StepPlan:
    """The whole batch of one step, whatever the memory and the number of processes."""

    step: int
    retrieval: RetrievalBatch | None
    conversations: list[Tokens]

    @property
    def num_tokens(self) -> int:
        texts = [*self.retrieval.queries, *self.retrieval.passages] if self.retrieval else []
        return sum(len(tokens) for tokens in texts + self.conversations)


def _generator(*identity: int) -> np.random.RandomState:
    # NumPy promises this generator's stream for all versions, so a run resumes in the same order after an upgrade.
    return np.random.RandomState(identity)


class _Cycle:
    """One objective's endless sequence of batches. Each is an array of (part, example) numbers."""

    def __init__(self, corpus: Corpus, kind: Kind, batch_size: int, mixes_sources: bool, seed: int) -> None:
        self._identity = (seed, kind == "pairs")
        self._sizes = [len(part.examples(kind)) for part in corpus.parts]
        self._quotas = [math.ceil(round(n * part.weight, 6)) for n, part in zip(self._sizes, corpus.parts, strict=True)]
        present = [number for number, quota in enumerate(self._quotas) if quota]
        # A batch is drawn from one pool of sources.
        self.pools = [present] if mixes_sources else [[number] for number in present]
        self._batches = [
            (number, *span)
            for number, pool in enumerate(self.pools)
            for span in _spans(
                sum(self._quotas[part] for part in pool),
                min(batch_size, sum(self._sizes[part] for part in pool)),
                avoid_single=kind == "pairs",
            )
        ]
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


def _spans(total: int, batch_size: int, avoid_single: bool) -> list[tuple[int, int]]:
    spans = [(start, min(start + batch_size, total)) for start in range(0, total, batch_size)]
    if avoid_single and len(spans) > 1 and batch_size > 1 and total % batch_size == 1:
        # A pair alone has no in-batch negatives, so it takes one from the batch before, or shares one with it.
        spans[-1] = (total - 2, total)
        if batch_size > 2:
            spans[-2] = (spans[-2][0], total - 2)
    return spans


class Schedule:
    def __init__(self, corpus: Corpus, config: TrainConfig) -> None:
        self._corpus = corpus
        self._seed = config.optimizer.seed
        self._num_negatives = config.objective.train_group_size - 1
        batch, mixes = config.batch, config.data.mix_sources
        self._pairs = _Cycle(corpus, "pairs", batch.batch_size, mixes, self._seed)
        self._conversations = _Cycle(
            corpus, "conversations", batch.generative_batch_size or batch.batch_size, True, self._seed
        )
        self._batch_size = batch.batch_size
        self.steps_per_epoch = max(len(self._pairs), len(self._conversations))
        by_epochs = math.ceil(round(self.steps_per_epoch * config.optimizer.num_train_epochs, 6))
        self.num_steps = config.optimizer.max_steps or max(1, by_epochs)

    def plan(self, step: int) -> StepPlan:
        """Steps count from 1."""
        conversations = []
        for number, example in self._conversations.batch(step - 1) if self._conversations else []:
            part = self._corpus.parts[number]
            conversations += part.store.read_example(part.conversations[example])
        return StepPlan(step, self._plan_retrieval(step) if self._pairs else None, conversations)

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
            _, first, count, num_positives, _ = part.pairs[example].item()
            queries.append(part.store.read(first))
            positives.append(column_of(part.store.read(first + 1 + generator.randint(num_positives))))
            known = self._corpus.known_positives(queries[-1].key)
            candidates = generator.permutation(np.arange(first + 1 + num_positives, first + count))
            negatives = [index for index in candidates if int(part.store.sequences["key"][index]) not in known]
            for index in negatives[: self._num_negatives]:
                column_of(part.store.read(index))
        masked = [
            (row, columns[key])
            for row, query in enumerate(queries)
            for key in sorted(set(self._corpus.known_positives(query.key)))
            if columns.get(key, positives[row]) != positives[row]
        ]
        return RetrievalBatch(queries, passages, positives, masked)

    def check_negatives(self) -> None:
        """Refuse sources in which no query could ever meet a passage that does not match it."""
        for pool in filter(None, self._pairs.pools):
            self._check_pool([self._corpus.parts[number] for number in pool], self._batch_size)

    def _check_pool(self, parts: list[Part], batch_size: int) -> None:
        for part in parts:
            keys = part.sequence_keys("passages" if self._num_negatives else "positives")
            if batch_size == 1:
                if self._num_negatives and np.any(part.pairs["count"] > 1 + part.pairs["num_positives"]):
                    return
                continue
            candidates = np.unique(np.concatenate([keys, *(other.sequence_keys("positives")[:1] for other in parts)]))
            queries = np.unique(part.sequence_keys("queries"))
            if any(not np.isin(candidates, self._corpus.known_positives(key)).all() for key in queries):
                return
        remedy = 'Add hard negatives under "neg" and keep --train_group_size above 1, or '
        if batch_size == 1:
            remedy += "raise --batch_size"
        else:
            remedy += "pass --mix_sources" if len(self._pairs.pools) > 1 else "add pairs with other passages"
        names = ", ".join(part.source.name for part in parts)
        raise InputError(f"no query in {names} has a negative, so its contrastive loss would always be 0.\n{remedy}.")
