"""How much an objective gives the model to run: in a training step, and in an evaluation."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from adaptgrit.dataset.corpus import Corpus, SequenceKind
from adaptgrit.objectives.evaluator import QUERIES_PER_TILE
from adaptgrit.objectives.held_out import SEQUENCES_PER_WINDOW

# An id and a mask.
_BYTES_PER_TOKEN = 5
# Python's objects for one sequence of a window.
_BYTES_PER_OPEN_SEQUENCE = 1024
# The arrays that find the distinct sequences, and the store's own entry.
_BYTES_PER_SEQUENCE = 96
# A query's ten best passages, and the arrays that turn them into scores.
_BYTES_PER_QUERY = 640
# A score, its sorting key, and what lies between the two.
_BYTES_PER_SCORE = 20
# A window's vectors as the micro-batches leave them, end to end, and in their first order.
_COPIES_OF_A_WINDOW = 3


@dataclass(frozen=True)
class Load:
    """The size of one objective's steps: its longest sequence, and the most that any step holds."""

    longest: int
    step_tokens: int
    # The number of sequences of each of the objective's kinds.
    counts: tuple[int, ...]

    def per_device(self, num_devices: int) -> "Load":
        """Return the load of one device. The devices' shares of the tokens are balanced to within one sequence."""
        share = -(-(self.step_tokens + (num_devices - 1) * self.longest) // num_devices)
        return replace(self, step_tokens=min(self.step_tokens, share))

    def at_least(self, other: "Load") -> "Load":
        counts = tuple(map(max, self.counts, other.counts))
        return Load(max(self.longest, other.longest), max(self.step_tokens, other.step_tokens), counts)


@dataclass(frozen=True)
class HeldOutLoad:
    """The size of one objective's held-out sequences. `num_queries` counts distinct queries."""

    longest: int
    num_sequences: int
    num_tokens: int
    num_queries: int = 0

    def host_bytes(self, hidden_size: int) -> int:
        """Return the host memory that evaluation takes outside the model. Only the queries' vectors are all held."""
        window = min(self.num_sequences, SEQUENCES_PER_WINDOW)
        # The store's pages count as resident once they are read, and a window holds a copy of its share.
        tokens = _BYTES_PER_TOKEN * (self.num_tokens + min(self.num_tokens, window * self.longest))
        total = tokens + _BYTES_PER_OPEN_SEQUENCE * window + _BYTES_PER_SEQUENCE * self.num_sequences
        if self.num_queries:
            total += 4 * hidden_size * (self.num_queries + _COPIES_OF_A_WINDOW * window)
            total += _BYTES_PER_QUERY * self.num_queries
            total += _BYTES_PER_SCORE * min(self.num_queries, QUERIES_PER_TILE) * window
        return total


def sequence_lengths(corpus: Corpus, kinds: Iterable[SequenceKind]) -> np.ndarray:
    """Return the number of tokens of each of the corpus's sequences of these kinds."""
    lengths = [part.store.sequences["length"][part.sequence_numbers(kind)] for kind in kinds for part in corpus.parts]
    return np.concatenate([np.empty(0, np.int32), *lengths])
