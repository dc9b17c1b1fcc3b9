"""Scores as ratios of sums over examples, and their bootstrap intervals."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

_NUM_RESAMPLES = 1000


@dataclass(frozen=True)
class Score:
    """An example's `weight` is 1, or for a loss its number of tokens."""

    sums: np.ndarray
    weights: np.ndarray

    @classmethod
    def mean_of(cls, values: np.ndarray) -> "Score":
        return cls(values, np.ones(len(values)))

    @property
    def value(self) -> float:
        return float(self.sums.sum() / self.weights.sum())

    @cached_property
    def resampled(self) -> np.ndarray:
        """Every score over as many examples draws the same ones, so differences of these are paired."""
        generator, count = np.random.RandomState(0), len(self.sums)
        draws = (generator.randint(count, size=count) for _ in range(_NUM_RESAMPLES))
        return np.array([self.sums[draw].sum() / max(1, self.weights[draw].sum()) for draw in draws])


def interval(resampled: np.ndarray) -> list[float]:
    """The central 95%."""
    return np.percentile(resampled, [2.5, 97.5]).tolist()
