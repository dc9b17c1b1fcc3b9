"""The order in which one objective takes its examples, epoch after epoch."""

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

_PASS_STREAM, _MIXING_STREAM, _BATCH_ORDER_STREAM, PASSAGES_STREAM = range(4)
# An epoch's order is held in memory, at up to 8 bytes an example, and may take a quarter of the machine's.
_MACHINE_BYTES_PER_EXAMPLE = 32
_SPARE_PASSES_HELD = 4096


def seeded_generator(*identity: int) -> np.random.RandomState:
    # NumPy promises this generator's stream for all versions, so a run resumes in the same order after an upgrade.
    return np.random.RandomState(identity)


class BatchCycle:
    """One objective's endless sequence of batches.

    A source gives one shuffled pass after another, and each epoch takes the next stretch of them, its quota, so a light
    source is still seen whole in time. A pass is shuffled only when a batch needs it, so a heavy source costs no more.
    """

    def __init__(self, corpus: Corpus, kind: Kind, batch_size: int, mixes_sources: bool, config: TrainConfig) -> None:
        self._identity = (config.optimizer.seed, kind == "pairs")
        self._avoids_single = kind == "pairs"
        self._sizes = [len(part.examples(kind)) for part in corpus.parts]
        self._quotas = _quotas(self._sizes, [part.weight for part in corpus.parts], kind)
        if kind == "pairs" and not mixes_sources:
            # However light its source, a pair is not left without an in-batch negative.
            self._quotas = [max(quota, min(2, size)) for quota, size in zip(self._quotas, self._sizes, strict=True)]
        present = [number for number, quota in enumerate(self._quotas) if quota]
        for part, size, quota in zip(corpus.parts, self._sizes, self._quotas, strict=True):
            if size and not quota:
                logger.warning("At a weight of %g, %s gives none of its %s.", part.weight, part.source.name, kind)
        # A batch is drawn from one pool of sources.
        self.pools = [present] if mixes_sources and present else [[number] for number in present]
        # For each pool: where each source's quota starts, and the examples in its epoch and in a full batch.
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
        self._pass_order = lru_cache(maxsize=2 * len(present) + _SPARE_PASSES_HELD)(self._shuffle_pass)

    def batch(self, index: int) -> list[tuple[int, int]]:
        """The (part, example) numbers of a batch. The index counts on from epoch to epoch."""
        epoch, position = divmod(index, self.num_batches)
        batch_order, mixing = self._epoch_order(epoch)
        number = int(batch_order[position])
        pool = bisect_right(self._first_batches, number) - 1
        start, end = _span(number - self._first_batches[pool], *self._extents[pool], self._avoids_single)
        places = range(start, end) if mixing is None else mixing[start:end].tolist()
        return [self._example(pool, place, epoch) for place in places]

    def _example(self, pool: int, place: int, epoch: int) -> tuple[int, int]:
        """The example at a place among the pool's quotas, laid end to end."""
        member = bisect_right(self._starts[pool], place) - 1
        part = self.pools[pool][member]
        number, offset = divmod(epoch * self._quotas[part] + place - self._starts[pool][member], self._sizes[part])
        return part, int(self._pass_order(part, number)[offset])

    def _shuffle_epoch(self, epoch: int) -> tuple[range | np.ndarray, np.ndarray | None]:
        """The order of the batches where there are several pools, and of the examples where one pool mixes sources."""
        self._pass_order.cache_clear()
        if len(self.pools) > 1:
            return self._permutation(self.num_batches, _BATCH_ORDER_STREAM, epoch), None
        mixing = self._permutation(self._starts[0][-1], _MIXING_STREAM, epoch) if len(self.pools[0]) > 1 else None
        return range(self.num_batches), mixing

    def _shuffle_pass(self, part: int, number: int) -> np.ndarray:
        return self._permutation(self._sizes[part], _PASS_STREAM, part, number)

    def _permutation(self, count: int, *identity: int) -> np.ndarray:
        """What NumPy's `permutation` gives, in the narrowest type that holds it."""
        order = np.arange(count, dtype=np.min_scalar_type(count))
        seeded_generator(*self._identity, *identity).shuffle(order)
        return order


def _quotas(sizes: Sequence[int], weights: Sequence[float], kind: Kind) -> list[int]:
    """The number of examples that an epoch takes from each source."""
    wanted = [size * weight for size, weight in zip(sizes, weights, strict=True)]
    most = psutil.virtual_memory().total // _MACHINE_BYTES_PER_EXAMPLE
    if sum(wanted) > max(most, sum(sizes)):
        raise InputError(
            f"--source_weights make an epoch of {sum(wanted):.3g} {kind}, and this machine can shuffle {most:.3g}.\n"
            "A weight is a number of passes per epoch, so divide them all by the same number."
        )
    return [math.ceil(round(count, 6)) for count in wanted]


def _span(number: int, total: int, batch_size: int, avoids_single: bool) -> tuple[int, int]:
    """Where a pool's batch of this number starts and ends."""
    start, end = number * batch_size, min((number + 1) * batch_size, total)
    if avoids_single and total > batch_size > 1 and total % batch_size == 1:
        # A pair alone has no in-batch negatives, so it takes one from the batch before, or shares one with it.
        if end == total:
            return total - 2, total
        if end == total - 1 and batch_size > 2:
            return start, total - 2
    return start, end
