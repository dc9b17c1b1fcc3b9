"""Finds the passages that are known to match a query, which `mine` must not choose as its negatives."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from adaptgrit.dataset.examples import Pair
from adaptgrit.dataset.spacing import gist


class KnownMatches:
    """Tests whether passages match a query, by comparing them with the query's text and with its positives.

    Two texts match if either one ends with all the words of the other. Suffixes count because a corpus may put a title
    before a text that a pair holds without it.

    Texts are sorted by their reversed spelling, so all those that end with a given text follow it in one contiguous
    span. Two texts then match exactly if their spans overlap, which one binary search decides however many positives a
    query has.
    """

    def __init__(self, pairs: Sequence[Pair], passage_gists: Sequence[str]) -> None:
        known: dict[str, set[str]] = {}
        for pair in pairs:
            query = gist(pair.query.text)
            known.setdefault(query, {query}).update(gist(text.text) for text in pair.positives)
        ordered = sorted(f"{text[::-1]} " for text in {*passage_gists, *known})

        def span(text: str) -> tuple[int, int]:
            # "!" is the character after the space, so it sorts just past every text that has this suffix.
            return bisect_left(ordered, f"{text[::-1]} "), bisect_left(ordered, f"{text[::-1]}!")

        self._passage_spans = np.array([span(text) for text in passage_gists])
        # For each query: the sorted starts of its spans, and the running maximum of their ends.
        self._known_spans = {
            query: np.maximum.accumulate(sorted(map(span, texts))).T.copy() for query, texts in known.items()
        }

    def are_matches(self, query_gist: str, passages: np.ndarray) -> np.ndarray:
        """Return a boolean array that says, for each passage index, whether it is known to match the query."""
        starts, ends = self._passage_spans[passages].T
        known_starts, reach = self._known_spans[query_gist]
        num_before = known_starts.searchsorted(ends)
        return (num_before > 0) & (reach[num_before - 1] > starts)
