"""The sizes that bound the scoring of held-out rows, and the host memory that it takes."""

from dataclasses import dataclass

# Held-out sequences are read and run this many at a time, and so many queries are ranked against them at a time.
SEQUENCES_PER_WINDOW = 2048
QUERIES_PER_TILE = 512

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
class HeldOutLoad:
    """One objective's held-out sequences. `num_queries` counts the distinct ones."""

    longest: int
    num_sequences: int
    num_tokens: int
    num_queries: int = 0

    def host_bytes(self, width: int) -> int:
        """The most that scoring takes beside the forward passes. Of the vectors, only the queries' are all held."""
        window = min(self.num_sequences, SEQUENCES_PER_WINDOW)
        # The store's pages count as resident once they are read, and a window holds a copy of its share.
        tokens = _BYTES_PER_TOKEN * (self.num_tokens + min(self.num_tokens, window * self.longest))
        total = tokens + _BYTES_PER_OPEN_SEQUENCE * window + _BYTES_PER_SEQUENCE * self.num_sequences
        if self.num_queries:
            total += 4 * width * (self.num_queries + _COPIES_OF_A_WINDOW * window)
            total += _BYTES_PER_QUERY * self.num_queries
            total += _BYTES_PER_SCORE * min(self.num_queries, QUERIES_PER_TILE) * window
        return total
