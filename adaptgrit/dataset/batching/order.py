"""Shuffles one objective's examples and divides them into batches, epoch after epoch."""

import itertools
import logging
import math
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import psutil

from adaptgrit.config.settings import TrainConfig
from adaptgrit.dataset.corpus import Corpus, Kind
from adaptgrit.errors import InputError

logger = logging.getLogger(__name__)

_SOURCE_ORDER_STREAM, _MIXING_STREAM, _BATCH_ORDER_STREAM, PASSAGES_STREAM = range(4)
# An epoch's order is held in memory, at up to 8 bytes per example, and may use a quarter of the machine's RAM.
_MACHINE_BYTES_PER_EXAMPLE = 32
_EXTRA_CACHED_PERMUTATIONS = 4096


def seeded_generator(*identity: int) -> np.random.RandomState:
    """Return a random generator that is seeded by the given integers."""
    # NumPy promises this generator's stream for all versions, so a run resumes in the same order after an upgrade.
    return np.random.RandomState(identity)


class BatchCycle:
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
        self.pools = [present] if mixes_sources and present else [[number] for number in present]
        # For each pool: the offset of each source's quota, and (examples per epoch, examples per full batch).
        self._starts = [[0, *itertools.accumulate(self._quotas[part] for part in pool)] for pool in self.pools]
        self._extents = []
        for pool, starts in zip(self.pools, self._starts, strict=True):
            total, size = starts[-1], min(batch_size, sum(self._sizes[part] for part in pool))
            self._extents.append(
                (total - total % min(size, total) if config.batch.dataloader_drop_last else total, size)
            )
        self._first_batches = [0, *itertools.accumulate(-(-total // size) for total, size in self._extents)]
        self.num_batches = self._first_batches[-1]
        self._epoch_order = lru_cache(maxsize=1)(self._shuffle_epoch)
        self._source_order = lru_cache(maxsize=2 * len(present) + _EXTRA_CACHED_PERMUTATIONS)(self._shuffle_source)

    def batch(self, index: int) -> list[tuple[int, int]]:
        """Return the (part, example) indices of a batch. `index` keeps counting across epochs."""
        epoch, position = divmod(index, self.num_batches)
        batch_order, mixing = self._epoch_order(epoch)
        number = int(batch_order[position])
        pool = bisect_right(self._first_batches, number) - 1
        start, end = _batch_span(number - self._first_batches[pool], *self._extents[pool], self._avoids_single)
        places = range(start, end) if mixing is None else mixing[start:end].tolist()
        return [self._example(pool, place, epoch) for place in places]

    def _example(self, pool: int, place: int, epoch: int) -> tuple[int, int]:
        """Return the (part, example) indices at position `place` in the pool's concatenated quotas."""
        member = bisect_right(self._starts[pool], place) - 1
        part = self.pools[pool][member]
        number, offset = divmod(epoch * self._quotas[part] + place - self._starts[pool][member], self._sizes[part])
        return part, int(self._source_order(part, number)[offset])

    def _shuffle_epoch(self, epoch: int) -> tuple[range | np.ndarray, np.ndarray | None]:
        """Return an epoch's batch order and example order.

        Batches are shuffled only if there are several pools. The example order is None unless one pool mixes sources.
        """
        self._source_order.cache_clear()
        if len(self.pools) > 1:
            return self._permutation(self.num_batches, _BATCH_ORDER_STREAM, epoch), None
        mixing = self._permutation(self._starts[0][-1], _MIXING_STREAM, epoch) if len(self.pools[0]) > 1 else None
        return range(self.num_batches), mixing

    def _shuffle_source(self, part: int, number: int) -> np.ndarray:
        """Return permutation `number` in a source's stream of permutations."""
        return self._permutation(self._sizes[part], _SOURCE_ORDER_STREAM, part, number)

    def _permutation(self, count: int, *identity: int) -> np.ndarray:
        """Return the same order as NumPy's `permutation`, in the smallest integer dtype that holds it."""
        order = np.arange(count, dtype=np.min_scalar_type(count))
        seeded_generator(*self._identity, *identity).shuffle(order)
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


def _batch_span(number: int, total: int, batch_size: int, avoids_single: bool) -> tuple[int, int]:
    """Return the start and end positions of batch `number` within its pool's epoch."""
    start, end = number * batch_size, min((number + 1) * batch_size, total)
    if avoids_single and total > batch_size > 1 and total % batch_size == 1:
        # A last batch of one pair would have no in-batch negatives, so it takes a pair from the batch before. At a
        # batch size of 2, the two batches share that pair.
        if end == total:
            return total - 2, total
        if end == total - 1 and batch_size > 2:
            return start, total - 2
    return start, end
