"""Chooses a row's layout from its field names, and from what the other rows of its source say.

Only sources with labelled pairs or with questions and answers need that, and no other is read twice.
"""

import dataclasses
import math
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Self

import numpy as np
import xxhash

from adaptgrit.config.settings import ReadingConfig
from adaptgrit.dataset.examples import (
    BadRow,
    DroppedRow,
    Example,
    Hints,
    Pair,
    Row,
    Text,
    check_limits,
    gist,
    plain_name,
)
from adaptgrit.dataset.layouts import conversations, grounded, pairs, refusals
from adaptgrit.dataset.layouts import pairs as labels
from adaptgrit.dataset.layouts.fields import Fields, RowContext, is_blank, is_empty, plain_path
from adaptgrit.dataset.layouts.pairs import BINARY, LABELS, SCORES, NonMatch, as_number, values_of
from adaptgrit.dataset.layouts.refusals import DATASET_FIELD, RETRIEVAL_FIELD, TEXT_FIELD
from adaptgrit.dataset.readers.source import ReadOptions, Source
from adaptgrit.dataset.summary import Summary


@dataclass(frozen=True)
class Layout:
    """A data layout: the columns that identify it, and the function that parses a row of it."""

    name: str
    columns: tuple[str, ...]
    read: Callable[[Fields], Example | list[Example]]


def _pair_layout(name: str, query: str, positive: str) -> Layout:
    return Layout(name, (query, positive), partial(pairs.read_pair, query=query, positive=positive))


def _messages_layout(name: str, column: str) -> Layout:
    return Layout(name, (column,), partial(conversations.read_messages, column=column))


def _exchange_layout(name: str, prompt: str, response: str, context: str | None = None) -> Layout:
    """Return the layout of a prompt and its reply. A `context` goes into the prompt, and is not trained as a pair."""
    return Layout(name, (prompt, response), partial(_read_exchange, prompt=prompt, response=response, context=context))


def _read_exchange(fields: Fields, prompt: str, response: str, context: str | None) -> list[Example]:
    if context or isinstance(fields[response], list | Mapping):
        return grounded.read_grounded(fields, prompt, context, response, "generative")
    conversation = conversations.read_exchange(fields, prompt, response)
    refusals.refuse_rejected_reply(fields)
    return [conversation]


_PAIR_LAYOUTS = (
    Layout("ms-swift", ("messages", "positive_messages"), pairs.read_swift),
    Layout("query/pos", ("query", "pos"), pairs.read_standard),
    _pair_layout("Tevatron", "query", "positive_passages"),
    _pair_layout("sentence-transformers", "anchor", "positive"),
    _pair_layout("sentence-transformers", "query", "positive"),
)
# Order matters: a row gets the first layout whose columns it has.
LAYOUTS = (
    *_PAIR_LAYOUTS,
    _messages_layout("messages", "messages"),
    _messages_layout("ShareGPT", "conversations"),
    Layout("Alpaca", ("instruction", "output"), conversations.read_alpaca),
    Layout("prompt/completion", ("prompt", "completion"), conversations.read_prompt_completion),
)
# These are tried last, since their columns also stand beside those of other layouts, and mean something else there.
_LAST_LAYOUTS = (
    _messages_layout("messages", "conversation"),
    Layout("Alpaca", ("instruction", "response"), conversations.read_alpaca),
)
_AMBIGUOUS = (("query", "response"), ("query", "answer"), ("question", "answer"), ("question", "answers"))
_TEXT = Layout("text", ("text",), conversations.read_text)
# Beside one of these, "text" is more likely half of an example than the whole.
_PARTNERS_OF_TEXT = {"query", "question", "anchor", "prompt", "instruction", "pos", "positive", "answer", "summary"}


@dataclass(frozen=True)
class LayoutReader:
    """Detects each row's layout and parses it into examples.

    `mode` settles layouts that could serve either objective. The `*_field` values are the column names from the flags
    of the same names.
    """

    mode: str = "auto"
    dataset_field: tuple[str, ...] = ()
    retrieval_field: tuple[str, ...] = ()
    text_field: str | None = None
    ignore_columns: tuple[str, ...] = ()
    score_threshold: float | None = None
    # Whether a pair comes with its teacher's scores. Otherwise those columns are not looked at.
    reads_scores: bool = False

    @classmethod
    def for_flags(cls, mode: str, reading: ReadingConfig, reads_scores: bool = False) -> Self:
        mapping = reading.dataset_field, reading.retrieval_field, reading.text_field
        return cls(mode, *mapping, reading.ignore_columns, reading.score_threshold, reads_scores)

    def read_examples(self, row: Row, summary: Summary) -> list[Example]:
        """Return the row's examples that the mode trains on. Count its layouts, columns and drops in `summary`."""
        return self.read_row(row, summary)[1]

    def read_row(self, row: Row, summary: Summary) -> tuple[RowContext, list[Example]]:
        """Do what `read_examples` does, and return the record of the row's columns too."""
        context, outcomes = self.read_outcomes(row, summary.layouts.update)
        examples = [outcome for outcome in outcomes if not isinstance(outcome, DroppedRow)]
        for reason in (outcome for outcome in outcomes if isinstance(outcome, DroppedRow)):
            if isinstance(reason, labels.NonMatch) and row.hints.is_kept_as_negative:
                summary.notes["kept as negatives (no match)"] += 1
            else:
                summary.dropped[str(reason)] += 1
        summary.notes.update(context.notes)
        if examples:
            summary.note_columns(context.uses, context.left_out)
        return context, examples

    def read_outcomes(
        self, row: Row, count_layouts: Callable[[list[str]], object] = len
    ) -> tuple[RowContext, list[Example | DroppedRow]]:
        """Return the record of the row's columns, and each of its examples or the reason why it is left out."""
        if isinstance(row.value, DroppedRow):
            return RowContext(), [row.value]
        fields = self.open_row(row)
        layouts = self._detect(fields)
        count_layouts([layout.name for layout in layouts])
        outcomes: list[Example | DroppedRow] = []
        for layout in layouts:
            try:
                found = layout.read(fields)
            except DroppedRow as reason:
                outcomes.append(reason)
                continue
            outcomes += [self._finish(each, fields) for each in (found if isinstance(found, list) else [found])]
        if non_matches := [each for each in outcomes if isinstance(each, labels.NonMatch)]:
            # A text that does not match the query is no reply to it, and no ground for one.
            return fields.context, [*non_matches]
        return fields.context, outcomes

    def is_grounded(self, row: Row) -> bool:
        """Return whether the row is in the grounded layout."""
        with suppress(BadRow, DroppedRow):
            return self._detect(self.open_row(row))[0].name == "grounded"
        return False

    def open_row(self, row: Row) -> Fields:
        """Return the row's fields, less those of --ignore_columns. Raise BadRow for anything but a sound object."""
        if isinstance(row.value, BadRow | DroppedRow):
            raise row.value
        check_limits(row.value)
        return Fields(row.value, "the row", RowContext(self._ignored, self.score_threshold, row.hints))

    def score_header(self, names: Sequence[str]) -> int:
        """Return the column count of the widest layout that these names complete, or 0 if they complete none."""
        present = {plain_name(name) for name in names}
        known = [layout.columns for layout in (*self._flag_layouts, *LAYOUTS, *_LAST_LAYOUTS, _TEXT)]
        known += [*_AMBIGUOUS, ("chosen", "rejected")]
        question, context, answer = grounded.find_columns(dict.fromkeys(present))
        if question and context:
            known.append((question, context, *filter(None, [answer])))
        return max((len(columns) for columns in known if present.issuperset(columns)), default=0)

    def read_options(self, reading: ReadingConfig) -> ReadOptions:
        """Return the options for opening the files whose rows this reader parses."""
        return ReadOptions(self.score_header, reading.data_encoding, reading.column_names)

    def _finish(self, example: Example, fields: Fields) -> Example | DroppedRow:
        """Apply what is common to all layouts: the mode, and a pair's labels, scores and other rows' non-matches."""
        if self.mode == ("generative" if isinstance(example, Pair) else "embedding"):
            return DroppedRow(f"not used by --mode {self.mode}")
        if not isinstance(example, Pair):
            return example
        try:
            pair = labels.apply_labels(example, fields)
        except labels.NonMatch as non_match:
            return non_match
        pair = pairs.with_teacher_scores(pair, fields) if self.reads_scores else pair
        others = [text for text in fields.context.hints.negatives if text not in pair.positives + pair.negatives]
        return dataclasses.replace(pair, negatives=(*pair.negatives, *others)) if others else pair

    def _detect(self, fields: Fields) -> list[Layout]:
        """Return the row's layout, or several layouts if several flags map its columns."""
        refusals.refuse_table_by_columns(fields)
        if mapped := self._mapped_layouts(fields):
            return mapped
        known = self._matching(LAYOUTS, fields)
        is_retrieval = any(layout in _PAIR_LAYOUTS for layout in known)
        refusals.refuse_preferences(fields, may_be_retrieval=is_retrieval or not known)
        # A table that holds rows of several layouts has every layout's columns in every row.
        filled = [layout for layout in known if not any(is_blank(fields[name]) for name in layout.columns)]
        if all(layout.name == "Alpaca" for layout in filled) and (found := self._grounded_layout(fields, bool(known))):
            refusals.refuse_preferences(fields, may_be_retrieval=not grounded.find_columns(fields)[2])
            return [found]
        if known:
            others = [name for layout in known for name in layout.columns]
            if not is_blank(fields.get("text")) and all(is_blank(fields[name]) for name in others):
                return [_TEXT]
            return (filled or known)[:1]
        return [self._resolve_unclear(fields)]

    def _mapped_layouts(self, fields: Fields) -> list[Layout]:
        """Return the layouts of the flags whose columns the row has."""
        mapped = self._matching(self._flag_layouts, fields)
        # As in TRL, "text" is ignored in a row that also has messages or a completion.
        if self.text_field == "text" and fields.first("messages", "conversations", "completion") is not None:
            mapped = [layout for layout in mapped if layout.name != TEXT_FIELD]
        taken = {column for layout in mapped for column in layout.columns}
        named = [name for name in ("context", "contexts") if fields.is_unread(name)]
        context = next(
            (name for name in named if name not in taken and grounded.may_be_context(name, fields[name])), None
        )
        if any(name in taken.difference(map(plain_name, self.dataset_field)) for name in named) and len(mapped) > 1:
            fields.context.notes.append(f"answered without the context, which goes to {RETRIEVAL_FIELD} alone")
        return [
            _exchange_layout(DATASET_FIELD, layout.columns[0], layout.columns[1], context)
            if context and layout.name == DATASET_FIELD
            else layout
            for layout in mapped
        ]

    def _grounded_layout(self, fields: Fields, has_other_layout: bool) -> Layout | None:
        """Return the layout of a question with a context, or of one with an answer among rows that have contexts."""
        question, context, answer = grounded.find_columns(fields)
        among_contexts = fields.context.hints.has_contexts
        if has_other_layout:
            # An Alpaca row stays one, unless it has a context, or an empty one among rows that have some.
            has_question = bool(question and not is_blank(fields[question]))
            fits = has_question and bool(context and (among_contexts or not is_empty(fields[context])))
        else:
            fits = bool(context or (answer and among_contexts))
        if not (question and fits):
            return None
        read = partial(grounded.read_grounded, question=question, context=context, answer=answer, mode=self.mode)
        return Layout("grounded", (question,), read)

    @cached_property
    def _ignored(self) -> frozenset[str]:
        return frozenset(map(plain_path, self.ignore_columns))

    @cached_property
    def _flag_layouts(self) -> list[Layout]:
        """The layouts that --retrieval_field, --dataset_field and --text_field define."""
        layouts = []
        if self.retrieval_field:
            query, positive, *negatives = columns = tuple(map(plain_name, self.retrieval_field))
            read = partial(pairs.read_pair, query=query, positive=positive, negatives=negatives)
            layouts.append(Layout(RETRIEVAL_FIELD, columns, read))
        if self.dataset_field:
            layouts.append(_exchange_layout(DATASET_FIELD, *map(plain_name, self.dataset_field)))
        if self.text_field:
            column = plain_name(self.text_field)
            layouts.append(Layout(TEXT_FIELD, (column,), partial(conversations.read_text, column=column)))
        return layouts

    @staticmethod
    def _matching(layouts: Sequence[Layout], names: Collection[str]) -> list[Layout]:
        return [layout for layout in layouts if all(column in names for column in layout.columns)]

    def _resolve_unclear(self, fields: Fields) -> Layout:
        """Return the layout of a row that matches none in LAYOUTS, or raise a BadRow that says what to change."""
        for first, second in _AMBIGUOUS:
            if first in fields and second in fields:
                if self.mode == "embedding":
                    return _pair_layout(f"{first}/{second}", first, second)
                if self.mode == "generative":
                    refusals.refuse_preferences(fields, may_be_retrieval=False)
                    return _exchange_layout(f"{first}/{second}", first, second)
                raise refusals.ambiguous_columns(fields, first, second)
        if "text" in fields and _PARTNERS_OF_TEXT.isdisjoint(fields):
            return _TEXT
        if last := self._matching(_LAST_LAYOUTS, fields):
            refusals.refuse_preferences(fields, may_be_retrieval=False)
            return last[0]
        raise refusals.unknown_columns(fields, [layout.columns for layout in (*self._flag_layouts, *LAYOUTS)])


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
