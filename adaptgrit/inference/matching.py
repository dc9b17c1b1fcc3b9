"""Which passages `mine` takes for a query's known matches, and so never for its negatives."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from adaptgrit.dataset.examples import Pair
from adaptgrit.dataset.spacing import gist


class KnownMatches:
    """A passage matches a query if it ends in the words of that query or of one of its positives, or they in its.

    That is because a corpus may put a title before the text that a pair has alone. Texts are sorted by their reversed
    spelling, where all that end in one text follow it in a span. Two texts then match exactly if their spans overlap,
    which a binary search settles however many positives a query has.
    """

    def __init__(self, pairs: Sequence[Pair], passage_gists: Sequence[str]) -> None:
        known: dict[str, set[str]] = {}
        for pair in pairs:
            query = gist(pair.query.text)
            known.setdefault(query, {query}).update(gist(text.text) for text in pair.positives)
        ordered = sorted(f"{text[::-1]} " for text in {*passage_gists, *known})

        def span(text: str) -> tuple[int, int]:
            # The exclamation mark is the character after the space.
            return bisect_left(ordered, f"{text[::-1]} "), bisect_left(ordered, f"{text[::-1]}!")

        self._passage_spans = np.array([span(text) for text in passage_gists])
        # For each query, the starts of its spans in order, and the furthest end so far.
        self._known_spans = {
            query: np.maximum.accumulate(sorted(map(span, texts))).T.copy() for query, texts in known.items()
        }

    def are_matches(self, query_gist: str, passages: np.ndarray) -> np.ndarray:
        """For each passage, given by its number, whether it is known to match the query."""
        starts, ends = self._passage_spans[passages].T
        known_starts, reach = self._known_spans[query_gist]
        num_before = known_starts.searchsorted(ends)
        return (num_before > 0) & (reach[num_before - 1] > starts)
