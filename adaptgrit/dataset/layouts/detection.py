"""Detects each row's layout, from its field names and from what the other rows of its source say, and parses it.

Only sources with labelled pairs or with questions and answers need the other rows, and no other is read twice.
"""

import math
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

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
from adaptgrit.dataset.layouts.fields import (
    Fields,
    RowContext,
    Use,
    as_boolean,
    as_items,
    is_blank,
    is_empty,
    parse_serialised,
    plain_path,
)
from adaptgrit.dataset.layouts.pairs import BINARY, LABELS, SCORES, NonMatch, as_number
from adaptgrit.dataset.layouts.refusals import DATASET_FIELD, RETRIEVAL_FIELD, TEXT_FIELD
from adaptgrit.dataset.readers.source import ReadOptions, Source
from adaptgrit.dataset.summary import Summary

# The names of the layouts that code tells apart. The report shows them too.
GROUNDED = "grounded"
_ALPACA = "Alpaca"

# Columns that could be a query and its passage, or a prompt and its reply.
_AMBIGUOUS = (("query", "response"), ("query", "answer"), ("question", "answer"), ("question", "answers"))
# Beside one of these, "text" is more likely half of an example than the whole.
_PARTNERS_OF_TEXT = {"query", "question", "anchor", "prompt", "instruction", "pos", "positive", "answer", "summary"}

_LABELS_AND_SCORES = frozenset(LABELS + SCORES)
# Only a source with one of these columns is surveyed.
_NEEDS_SURVEY = _LABELS_AND_SCORES | {*grounded.CONTEXTS, "answer", "answers", "response"}
# A question that comes with this many different contexts, and as many different answers, is about none of them.
_FEWEST_USES_OF_GENERIC = 4
# Where a query has several rows and more non-matches than this, they are dealt out among the rows.
_NEGATIVES_PER_ROW = 16


@dataclass(frozen=True)
class _Layout:
    """A data layout: the columns that identify it, and the function that parses a row of it."""

    name: str
    columns: tuple[str, ...]
    read: Callable[[Fields], Example | list[Example]]


def _pair_layout(name: str, query: str, positive: str) -> _Layout:
    return _Layout(name, (query, positive), partial(pairs.read_pair, query=query, positive=positive))


def _messages_layout(name: str, column: str) -> _Layout:
    return _Layout(name, (column,), partial(conversations.read_messages, column=column))


def _exchange_layout(name: str, prompt: str, response: str, context: str | None = None) -> _Layout:
    """Return the layout of a prompt and its reply. A `context` goes into the prompt, and is not trained as a pair."""

    def read(fields: Fields) -> list[Example]:
        if context or isinstance(fields[response], list | Mapping):
            return grounded.read_grounded(fields, prompt, context, response, "generative")
        conversation = conversations.read_exchange(fields, prompt, response)
        refusals.refuse_rejected_reply(fields)
        return [conversation]

    return _Layout(name, (prompt, response), read)


_PAIR_LAYOUTS = (
    _Layout("ms-swift", ("messages", "positive_messages"), pairs.read_swift),
    _Layout("query/pos", ("query", "pos"), pairs.read_standard),
    _pair_layout("Tevatron", "query", "positive_passages"),
    _pair_layout("sentence-transformers", "anchor", "positive"),
    _pair_layout("sentence-transformers", "query", "positive"),
)
# Order matters: a row gets the first layout whose columns it has.
_LAYOUTS = (
    *_PAIR_LAYOUTS,
    _messages_layout("messages", "messages"),
    _messages_layout("ShareGPT", "conversations"),
    _Layout(_ALPACA, ("instruction", "output"), conversations.read_alpaca),
    _Layout("prompt/completion", ("prompt", "completion"), conversations.read_prompt_completion),
)
# These are tried last, since their columns also stand beside those of other layouts, and mean something else there.
_LAST_LAYOUTS = (
    _messages_layout("messages", "conversation"),
    _Layout(_ALPACA, ("instruction", "response"), conversations.read_alpaca),
)
_TEXT = _Layout("text", ("text",), conversations.read_text)


@dataclass(frozen=True)
class LayoutReader:
    """Detects each row's layout and parses it into examples. `mode` settles layouts that suit either objective."""

    mode: str = "auto"
    reading: ReadingConfig = field(default_factory=ReadingConfig)
    # Whether a pair comes with its teacher's scores. Otherwise those columns are not looked at.
    reads_scores: bool = False

    def read_examples(self, row: Row, summary: Summary) -> list[Example]:
        """Return the row's examples that the mode trains on. Count its layouts, columns and drops in `summary`."""
        return self.read_row(row, summary)[1]

    def read_row(self, row: Row, summary: Summary) -> tuple[RowContext, list[Example]]:
        """Do what `read_examples` does, and return the record of the row's columns too."""
        context, outcomes = self.read_outcomes(row, summary)
        examples = []
        for outcome in outcomes:
            if isinstance(outcome, NonMatch) and row.hints.is_kept_as_negative:
                summary.notes["kept as negatives (no match)"] += 1
            elif isinstance(outcome, DroppedRow):
                summary.dropped[str(outcome)] += 1
            else:
                examples.append(outcome)
        summary.notes.update(context.notes)
        if examples:
            summary.note_columns(context.uses, context.left_out)
        return context, examples

    def read_outcomes(self, row: Row, summary: Summary | None = None) -> tuple[RowContext, list[Example | DroppedRow]]:
        """Return the record of the row's columns, and each of its examples or the reason why it is left out."""
        if isinstance(row.value, DroppedRow):
            return RowContext(), [row.value]
        fields = self.open_row(row)
        layouts = self._detect(fields)
        if summary:
            summary.layouts.update(layout.name for layout in layouts)
        if as_boolean(fields.get("model_written")):
            fields.use(Use.MODEL_WRITTEN, "model_written")
        outcomes: list[Example | DroppedRow] = []
        for layout in layouts:
            try:
                found = layout.read(fields)
            except DroppedRow as reason:
                outcomes.append(reason)
                continue
            outcomes += [self._finish(each, fields) for each in (found if isinstance(found, list) else [found])]
        # A text that does not match the query is neither a reply to it nor a context for one.
        return fields.context, [each for each in outcomes if isinstance(each, NonMatch)] or outcomes

    def is_grounded(self, row: Row) -> bool:
        """Return whether the row is in the grounded layout."""
        with suppress(BadRow, DroppedRow):
            return self._detect(self.open_row(row))[0].name == GROUNDED
        return False

    def open_row(self, row: Row) -> Fields:
        """Return the row's fields, less those of --ignore_columns. Raise BadRow for anything but a valid object."""
        if isinstance(row.value, BadRow | DroppedRow):
            raise row.value
        check_limits(row.value)
        return Fields(row.value, "the row", RowContext(self._ignored, self.reading.score_threshold, row.hints))

    def score_header(self, names: Sequence[str]) -> int:
        """Return the column count of the widest layout that these names complete, or 0 if they complete none."""
        present = {plain_name(name) for name in names}
        known = [layout.columns for layout in (*self._flag_layouts, *_LAYOUTS, *_LAST_LAYOUTS, _TEXT)]
        known += [*_AMBIGUOUS, ("chosen", "rejected")]
        question, context, answer = grounded.find_columns(dict.fromkeys(present))
        if question and context:
            known.append((question, context, *filter(None, [answer])))
        return max((len(columns) for columns in known if present.issuperset(columns)), default=0)

    @property
    def read_options(self) -> ReadOptions:
        """The options for opening the files whose rows this reader parses."""
        return ReadOptions(self.score_header, self.reading.data_encoding, self.reading.column_names)

    def _finish(self, example: Example, fields: Fields) -> Example | DroppedRow:
        """Apply what is common to all layouts: the mode, and a pair's labels, scores and other rows' non-matches."""
        if self.mode == ("generative" if isinstance(example, Pair) else "embedding"):
            return DroppedRow(f"not used by --mode {self.mode}")
        if not isinstance(example, Pair):
            return example
        try:
            pair = pairs.apply_labels(example, fields)
        except NonMatch as non_match:
            return non_match
        pair = pairs.with_teacher_scores(pair, fields) if self.reads_scores else pair
        others = [text for text in fields.context.hints.negatives if text not in pair.positives + pair.negatives]
        return replace(pair, negatives=(*pair.negatives, *others)) if others else pair

    def _detect(self, fields: Fields) -> list[_Layout]:
        """Return the row's layout, or several layouts if several flags map its columns."""
        refusals.refuse_table_by_columns(fields)
        if mapped := self._mapped_layouts(fields):
            return mapped
        known = _matching(_LAYOUTS, fields)
        is_retrieval = any(layout in _PAIR_LAYOUTS for layout in known)
        refusals.refuse_preferences(fields, may_be_retrieval=is_retrieval or not known)
        # A table that holds rows of several layouts has every layout's columns in every row.
        filled = [layout for layout in known if not any(is_blank(fields[name]) for name in layout.columns)]
        may_be_grounded = all(layout.name == _ALPACA for layout in filled)
        if may_be_grounded and (found := self._grounded_layout(fields, bool(known))):
            refusals.refuse_preferences(fields, may_be_retrieval=not grounded.find_columns(fields)[2])
            return [found]
        if known:
            others = [name for layout in known for name in layout.columns]
            if not is_blank(fields.get("text")) and all(is_blank(fields[name]) for name in others):
                return [_TEXT]
            return (filled or known)[:1]
        return [self._resolve_unclear(fields)]

    def _mapped_layouts(self, fields: Fields) -> list[_Layout]:
        """Return the layouts of the flags whose columns the row has."""
        mapped = _matching(self._flag_layouts, fields)
        # As in TRL, "text" is ignored in a row that also has messages or a completion.
        if self.reading.text_field == "text" and fields.first("messages", "conversations", "completion") is not None:
            mapped = [layout for layout in mapped if layout.name != TEXT_FIELD]
        taken = {column for layout in mapped for column in layout.columns}
        named = [name for name in ("context", "contexts") if fields.is_unread(name)]
        contexts = [name for name in named if name not in taken and grounded.may_be_context(name, fields[name])]
        taken_elsewhere = taken.difference(map(plain_name, self.reading.dataset_field))
        if len(mapped) > 1 and not taken_elsewhere.isdisjoint(named):
            fields.context.notes.append(f"answered without the context, which goes to {RETRIEVAL_FIELD} alone")
        for index, layout in enumerate(mapped):
            if contexts and layout.name == DATASET_FIELD:
                mapped[index] = _exchange_layout(DATASET_FIELD, layout.columns[0], layout.columns[1], contexts[0])
        return mapped

    def _grounded_layout(self, fields: Fields, has_other_layout: bool) -> _Layout | None:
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
        return _Layout(GROUNDED, (question,), read)

    @cached_property
    def _ignored(self) -> frozenset[str]:
        return frozenset(map(plain_path, self.reading.ignore_columns))

    @cached_property
    def _flag_layouts(self) -> list[_Layout]:
        """The layouts that --retrieval_field, --dataset_field and --text_field define."""
        layouts = []
        if self.reading.retrieval_field:
            query, positive, *negatives = columns = tuple(map(plain_name, self.reading.retrieval_field))
            read = partial(pairs.read_pair, query=query, positive=positive, negatives=negatives)
            layouts.append(_Layout(RETRIEVAL_FIELD, columns, read))
        if self.reading.dataset_field:
            layouts.append(_exchange_layout(DATASET_FIELD, *map(plain_name, self.reading.dataset_field)))
        if self.reading.text_field:
            column = plain_name(self.reading.text_field)
            layouts.append(_Layout(TEXT_FIELD, (column,), partial(conversations.read_text, column=column)))
        return layouts

    def _resolve_unclear(self, fields: Fields) -> _Layout:
        """Return the layout of a row that matches none in `_LAYOUTS`, or raise a BadRow that says what to change."""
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
        if last := _matching(_LAST_LAYOUTS, fields):
            refusals.refuse_preferences(fields, may_be_retrieval=False)
            return last[0]
        raise refusals.unknown_columns(fields, [layout.columns for layout in (*self._flag_layouts, *_LAYOUTS)])


def _matching(layouts: Sequence[_Layout], names: Collection[str]) -> list[_Layout]:
    return [layout for layout in layouts if all(column in names for column in layout.columns)]


class HintedSource:
    """The base of a source whose rows come with their hints already."""


def hinted_rows(source: Source, reader: LayoutReader) -> Iterator[Row]:
    """Yield the source's rows with their hints. Every reader of examples takes its rows from here."""
    if isinstance(source, HintedSource):
        yield from source.rows()
        return
    survey = None
    for number, row in enumerate(source.rows()):
        if not survey and isinstance(row.value, Mapping) and not _NEEDS_SURVEY.isdisjoint(map(plain_name, row.value)):
            survey = _Survey(source, reader)
        yield survey.hinted(number, row) if survey else row


class _Survey:
    """Reads a whole source, to find the `Hints` of each of its rows. A row is known by its number, from 0."""

    def __init__(self, source: Source, reader: LayoutReader) -> None:
        self.has_contexts = False
        self.graded: dict[str, tuple[float, float]] = {}
        self.generic_rows: set[int] = set()
        self.negatives: dict[int, tuple[Text, ...]] = {}
        self.kept_non_matches: set[int] = set()
        has_labels = self._scan_columns(source, reader)
        if has_labels and reader.mode != "generative":
            self._match_non_matches(source, reader)

    def hinted(self, number: int, row: Row) -> Row:
        is_generic, negatives = number in self.generic_rows, self.negatives.get(number, ())
        hints = Hints(self.has_contexts, self.graded, is_generic, negatives, number in self.kept_non_matches)
        return replace(row, hints=hints)

    def _scan_columns(self, source: Source, reader: LayoutReader) -> bool:
        """Find contexts, graded columns and repeated questions. Return whether any row has a label or a score."""
        keys = array("Q")
        ranges: dict[str, tuple[float, float]] = {}
        is_graded, has_labels = set(SCORES), False
        for number, row in enumerate(source.rows()):
            with suppress(BadRow, DroppedRow):
                fields = reader.open_row(row)
                question, context, answer = grounded.find_columns(fields)
                if question and context and answer and not is_empty(fields[context]):
                    self.has_contexts = True
                    keys.extend([number, *(_hash(fields[name]) for name in (question, context, answer))])
                for column in _LABELS_AND_SCORES.intersection(fields):
                    has_labels = True
                    for value in _numbers_in(fields, column):
                        low, high = ranges.get(column, (value, value))
                        ranges[column] = min(low, value), max(high, value)
                        if value not in BINARY:
                            is_graded.add(column)
        self.graded = {column: span for column, span in ranges.items() if column in is_graded}
        self.generic_rows = _find_generic_rows(np.array(keys, np.uint64).reshape(-1, 4))
        return has_labels

    def _match_non_matches(self, source: Source, reader: LayoutReader) -> None:
        """Give each query's non-matches to the rows in which it has a positive. Their texts are held in memory."""
        matches: list[tuple[int, int]] = []
        non_matches: list[tuple[int, int]] = []
        passages: dict[int, dict[Text, None]] = {}
        for number, row in enumerate(source.rows()):
            with suppress(BadRow):
                for outcome in reader.read_outcomes(self.hinted(number, row))[1]:
                    if isinstance(outcome, NonMatch):
                        key = _hash(outcome.query)
                        non_matches.append((number, key))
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
    numbers = map(as_number, as_items(parse_serialised(fields[column])))
    return [number for number in numbers if number is not None]


def _find_generic_rows(table: np.ndarray) -> set[int]:
    """Return the rows whose question is put to many texts. `table` has each row's number and its three hashes."""
    is_generic = np.ones(len(table), bool)
    for column in (2, 3):
        questions, counts = np.unique(np.unique(table[:, [1, column]], axis=0)[:, 0], return_counts=True)
        is_generic &= np.isin(table[:, 1], questions[counts >= _FEWEST_USES_OF_GENERIC])
    return set(table[is_generic, 0].tolist())
