"""Scores as ratios of sums over examples, and their bootstrap intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

_NUM_RESAMPLES = 1000


@dataclass(frozen=True)
class Score:
    """A metric with its value for each example. An example's weight is 1 or, for a loss, its number of tokens."""

    sums: np.ndarray
    weights: np.ndarray

    @classmethod
    def mean_of(cls, values: np.ndarray) -> "Score":
        return cls(values, np.ones(len(values)))

    @classmethod
    def concatenate(cls, scores: Sequence["Score"]) -> "Score":
        return cls(np.concatenate([each.sums for each in scores]), np.concatenate([each.weights for each in scores]))

    def grouped(self, sizes: Sequence[int]) -> "Score":
        """Join consecutive examples into groups of these sizes, such as the sequences of each conversation."""
        groups = np.repeat(np.arange(len(sizes)), sizes)
        return Score(np.bincount(groups, self.sums, len(sizes)), np.bincount(groups, self.weights, len(sizes)))

    @property
    def value(self) -> float:
        return float(self.sums.sum() / self.weights.sum())

    @cached_property
    def resampled(self) -> np.ndarray:
        """The metric on bootstrap resamples. Scores of as many examples draw the same ones, so differences pair up."""
        generator, count = np.random.RandomState(0), len(self.sums)
        draws = (generator.randint(count, size=count) for _ in range(_NUM_RESAMPLES))
        return np.array([self.sums[draw].sum() / max(1, self.weights[draw].sum()) for draw in draws])


def interval(resampled: np.ndarray) -> list[float]:
    """Return the bounds of the central 95% of the resampled values."""
    return np.percentile(resampled, [2.5, 97.5]).tolist()
