"""Set operations on 64-bit keys held as sorted arrays.

`np.unique` and `np.isin` take several times the memory for millions of keys.
"""

import numpy as np


def distinct(keys: np.ndarray) -> np.ndarray:
    """Return the unique keys, sorted."""
    ordered = np.sort(keys)
    is_first = np.ones(len(ordered), bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    return ordered[is_first]


def is_among(keys: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """Return a mask that says, for each key, whether the sorted array `ordered` holds it."""
    if not len(ordered):
        return np.zeros(len(keys), bool)
    return ordered.take(ordered.searchsorted(keys), mode="clip") == keys


def indices_of_shared(ordered: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return the indices in `ordered` of the keys that `other` holds too.

    Both are sorted, and `ordered` has no duplicates. Only the shorter of the two is iterated over.
    """
    if len(ordered) <= len(other):
        return np.flatnonzero(is_among(ordered, other))
    return ordered.searchsorted(distinct(other[is_among(other, ordered)]))
