"""Looks through a whole source for what no row says alone, and hands it to each row as its `Hints`.

Only sources with labelled pairs or with questions and answers need that, and no other is read twice.
"""

import math
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import xxhash

from adaptgrit.dataset.examples import BadRow, DroppedRow, Pair, Text
from adaptgrit.dataset.layouts import grounded
from adaptgrit.dataset.layouts.detection import LayoutReader
from adaptgrit.dataset.layouts.fields import Fields, is_empty
from adaptgrit.dataset.layouts.labels import BINARY, LABELS, SCORES, NonMatch, as_number, values_of
from adaptgrit.dataset.rows import Hints, Row, plain_name
from adaptgrit.dataset.sources.source import Source
from adaptgrit.dataset.spacing import gist

_MARKS = frozenset(LABELS + SCORES)
_NEEDS_SURVEY = _MARKS | {*grounded.CONTEXTS, "answer", "answers", "response"}
# A question that comes with this many different contexts, and as many different answers, is about none of them.
_FEWEST_USES_OF_GENERIC = 4
# Where a query has several rows and more non-matches than this, they are dealt out among the rows.
_NEGATIVES_PER_ROW = 16


class HintedSource:
    """The base of a source whose rows come with their hints already."""


def hinted_rows(source: Source, reader: LayoutReader) -> Iterator[Row]:
    """Yield the source's rows with their hints. Every reader of examples takes its rows from here."""
    if isinstance(source, HintedSource):
        yield from source.rows()
        return
    survey = None
    for number, row in enumerate(source.rows()):
        if (
            survey is None
            and isinstance(row.value, Mapping)
            and not _NEEDS_SURVEY.isdisjoint(map(plain_name, row.value))
        ):
            survey = _Survey.of(source, reader)
        yield row if survey is None else Row(row.place, row.value, survey.hints_for(number))


@dataclass
class _Survey:
    """Rows are known by their numbers."""

    has_contexts: bool = False
    graded: dict[str, tuple[float, float]] = field(default_factory=dict)
    generic_rows: set[int] = field(default_factory=set)
    negatives: dict[int, tuple[Text, ...]] = field(default_factory=dict)
    kept_non_matches: set[int] = field(default_factory=set)

    @classmethod
    def of(cls, source: Source, reader: LayoutReader) -> "_Survey":
        survey = cls()
        if survey._scan_columns(source, reader) and reader.mode != "generative":
            survey._match_non_matches(source, reader)
        return survey

    def hints_for(self, number: int) -> Hints:
        return Hints(
            self.has_contexts,
            self.graded,
            number in self.generic_rows,
            self.negatives.get(number, ()),
            number in self.kept_non_matches,
        )

    def _scan_columns(self, source: Source, reader: LayoutReader) -> bool:
        """Find contexts, graded columns and repeated questions. Return whether any row has a label or a score."""
        keys, ranges, is_graded, has_marks = array("Q"), dict[str, tuple[float, float]](), set(SCORES), False
        for number, row in enumerate(source.rows()):
            with suppress(BadRow, DroppedRow):
                fields = reader.open_row(row)
                question, context, answer = grounded.find_columns(fields)
                if question and context and answer and not is_empty(fields[context]):
                    self.has_contexts = True
                    keys.extend([number, *(_hash(fields[name]) for name in (question, context, answer))])
                for column in _MARKS.intersection(fields):
                    has_marks = True
                    for value in _numbers_in(fields, column):
                        low, high = ranges.get(column, (value, value))
                        ranges[column] = min(low, value), max(high, value)
                        if value not in BINARY:
                            is_graded.add(column)
        self.graded = {column: span for column, span in ranges.items() if column in is_graded}
        self.generic_rows = _find_generic_rows(np.array(keys, np.uint64).reshape(-1, 4))
        return has_marks

    def _match_non_matches(self, source: Source, reader: LayoutReader) -> None:
        """Give each query's non-matches to the rows in which it has a positive. Their texts are held in memory."""
        matches: list[tuple[int, int]] = []
        non_matches: list[tuple[int, int]] = []
        passages: dict[int, dict[Text, None]] = {}
        for number, row in enumerate(source.rows()):
            with suppress(BadRow):
                for outcome in reader.read_outcomes(Row(row.place, row.value, self.hints_for(number)))[1]:
                    if isinstance(outcome, NonMatch):
                        non_matches.append((number, key := _hash(outcome.query)))
                        passages.setdefault(key, {}).update(dict.fromkeys(outcome.passages))
                    elif isinstance(outcome, Pair) and not outcome.scores:
                        matches.append((number, _hash(outcome.query)))
        num_rows, num_dealt = Counter(key for _, key in matches), Counter[int]()
        pools = {key: list(texts) for key, texts in passages.items()}
        for number, key in matches:
            if pool := pools.get(key):
                count = min(len(pool), max(_NEGATIVES_PER_ROW, math.ceil(len(pool) / num_rows[key])))
                self.negatives[number] = tuple(pool[(num_dealt[key] + n) % len(pool)] for n in range(count))
                num_dealt[key] += count
        self.kept_non_matches = {number for number, key in non_matches if key in num_rows}


def _hash(value: object) -> int:
    return xxhash.xxh3_64_intdigest(gist(str(value)).encode(errors="replace"))


def _numbers_in(fields: Fields, column: str) -> list[float]:
    return [number for number in map(as_number, values_of(fields, column)) if number is not None]


def _find_generic_rows(table: np.ndarray) -> set[int]:
    """Return the rows whose question is put to many texts. `table` has each row's number and its three hashes."""
    is_generic = np.ones(len(table), bool)
    for column in (2, 3):
        questions, counts = np.unique(np.unique(table[:, [1, column]], axis=0)[:, 0], return_counts=True)
        is_generic &= np.isin(table[:, 1], questions[counts >= _FEWEST_USES_OF_GENERIC])
    return set(table[is_generic, 0].tolist())
