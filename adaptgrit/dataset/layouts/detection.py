"""Chooses a row's layout from its field names."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

from adaptgrit.config.data import ReadingConfig
from adaptgrit.dataset.examples import BadRow, DroppedRow, Example, Pair
from adaptgrit.dataset.layouts import conversations, grounded, labels, pairs, refusals
from adaptgrit.dataset.layouts.context import RowContext, plain_path
from adaptgrit.dataset.layouts.fields import Fields, is_blank, is_empty
from adaptgrit.dataset.layouts.refusals import DATASET_FIELD, RETRIEVAL_FIELD, TEXT_FIELD
from adaptgrit.dataset.rows import Row, check_limits, plain_name
from adaptgrit.dataset.sources.source import ReadOptions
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
