"""Reads a run's held-out sequences from their token stores, a window at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import numpy as np

from adaptgrit.dataset.corpus import Corpus, SequenceKind
from adaptgrit.dataset.keys import is_among
from adaptgrit.dataset.tokenization.tokens import Tokens
from adaptgrit.objectives.evaluator import Window

Item = TypeVar("Item")

SEQUENCES_PER_WINDOW = 2048


@dataclass(frozen=True)
class HeldOutSequences:
    """Some of a corpus's sequences, which stay in their stores until they are read."""

    corpus: Corpus
    kind: SequenceKind
    # For each sequence: its part, its number in that part's store, and its key, which is a hash of its tokens.
    parts: np.ndarray
    numbers: np.ndarray
    keys: np.ndarray

    @classmethod
    def of(cls, corpus: Corpus, kind: SequenceKind) -> Self:
        numbers = [part.sequence_numbers(kind) for part in corpus.parts]
        parts = np.repeat(np.arange(len(numbers)), [*map(len, numbers)])
        keys = np.concatenate([part.sequence_keys(kind) for part in corpus.parts])
        return cls(corpus, kind, parts, np.concatenate(numbers), keys)

    def distinct(self, excluded: np.ndarray | None = None) -> Self:
        """Keep the first of each set of equal sequences, in order, unless its key is in the sorted `excluded`."""
        kept = np.sort(np.unique(self.keys, return_index=True)[1])
        if excluded is not None:
            kept = kept[~is_among(self.keys[kept], excluded)]
        return replace(self, parts=self.parts[kept], numbers=self.numbers[kept], keys=self.keys[kept])

    def __len__(self) -> int:
        return len(self.keys)

    def read(self, index: int) -> Tokens:
        return self.corpus.parts[self.parts[index]].store.read(self.numbers[index])

    def windows(self) -> Iterator[Window]:
        firsts = range(0, len(self), SEQUENCES_PER_WINDOW)
        for number, first in enumerate(firsts, 1):
            description = f"Scoring {self.kind}" + (f", part {number} of {len(firsts)}" if len(firsts) > 1 else "")
            yield Window([*map(self.read, range(len(self))[first : first + SEQUENCES_PER_WINDOW])], description)


def evenly_spaced(items: Sequence[Item], count: int) -> list[Item]:
    return list(items[:: max(1, len(items) // count)][:count])
