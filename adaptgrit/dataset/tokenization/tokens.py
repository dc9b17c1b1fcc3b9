"""A tokenised sequence."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash


@dataclass(frozen=True, eq=False)
class Tokens:
    """Token ids (int32), and a mask (bool) of the tokens that are pooled or, in a conversation, supervised."""

    ids: np.ndarray
    mask: np.ndarray

    @classmethod
    def masked_from(cls, ids: list[int], start: int) -> "Tokens":
        """Return tokens whose mask is true from index `start` on."""
        return cls(np.asarray(ids, np.int32), np.arange(len(ids)) >= start)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def num_predicted(self) -> int:
        """The number of supervised tokens that have a token before them."""
        return int(self.mask[1:].sum())

    @cached_property
    def key(self) -> int:
        """A 64-bit hash of the ids and the mask.

        It is equal for sequences that the model cannot tell apart, such as passages that differ only past the
        truncation.
        """
        return xxhash.xxh3_64_intdigest(self.ids.tobytes() + self.mask.tobytes())
