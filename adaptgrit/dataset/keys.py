"""Sets of 64-bit keys, as sorted arrays. `np.unique` and `np.isin` take several times the memory for millions."""

import numpy as np


def distinct(keys: np.ndarray) -> np.ndarray:
    ordered = np.sort(keys)
    is_first = np.ones(len(ordered), bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    return ordered[is_first]


def is_among(keys: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """For each key, whether the sorted array holds it."""
    if not len(ordered):
        return np.zeros(len(keys), bool)
    return ordered.take(ordered.searchsorted(keys), mode="clip") == keys


def places_of_shared(ordered: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Where a sorted array of distinct keys holds those of another sorted array. Only the shorter one is walked."""
    if len(ordered) <= len(other):
        return np.flatnonzero(is_among(ordered, other))
    return ordered.searchsorted(distinct(other[is_among(other, ordered)]))
