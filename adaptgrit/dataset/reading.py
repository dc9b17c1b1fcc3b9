"""Reads examples, passages and prompts as text, without tokenising, for the commands that run a model.

No line or row is left out, so that output positions stay aligned with the input.
"""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from adaptgrit.config.commands import Role, TextReadingConfig
from adaptgrit.config.flags import InMemory
from adaptgrit.config.settings import ReadingConfig
from adaptgrit.dataset.examples import (
    BadRow,
    Conversation,
    DroppedRow,
    Example,
    GroundedQuestion,
    Pair,
    Row,
    Text,
    check_limits,
    plain_name,
)
from adaptgrit.dataset.layouts.conversations import read_open_conversation
from adaptgrit.dataset.layouts.detection import LayoutReader, hinted_rows
from adaptgrit.dataset.layouts.fields import (
    Fields,
    Use,
    is_blank,
    optional_text,
    parse_list_cell,
    parse_structured_cell,
)
from adaptgrit.dataset.layouts.pairs import parse_passages, parse_query, parse_text
from adaptgrit.dataset.loading import check_fields_used, check_rows
from adaptgrit.dataset.readers.beir import is_beir, open_texts
from adaptgrit.dataset.readers.locate import locate_sources
from adaptgrit.dataset.readers.source import FileSource, ReadOptions, Source
from adaptgrit.dataset.report import describe_columns, log_columns
from adaptgrit.dataset.summary import Summary

logger = logging.getLogger(__name__)

_POSITIVES = ("pos", "positive", "positive_passages")
_TEXT_COLUMNS = {
    "document": ("text", "contents", "content", "passage", "document", *_POSITIVES),
    "query": ("query", "question", "anchor", "text", "messages"),
}

_PROMPT_COLUMNS = ("messages", "conversations", "prompt", "instruction", "question", "query", "text")


@dataclass(frozen=True)
class LocatedExample:
    """An example with its location. `place` names the source and the line, and `location` has them as JSON.

    `grounded` is its row's `RowContext.grounded`. `columns` are those of a kept grounded row, less its negatives.
    """

    place: str
    location: dict[str, Any]
    example: Example
    grounded: GroundedQuestion | None = None
    columns: dict[str, Any] | None = None
    # Whether this row or an earlier one of its source is marked so.
    is_model_written: bool = False


def read_options(reading: ReadingConfig) -> ReadOptions:
    """Return the options for opening files under these reading flags."""
    return LayoutReader("auto", reading).read_options


def read_sources(
    sources: Sequence[Source], mode: str, reading: ReadingConfig, keeps_grounded: bool = False
) -> list[LocatedExample]:
    """Return every example of the sources that `mode` uses, and log how many rows were left out and why.

    With `keeps_grounded`, each grounded row gives one example in any mode: its pair, or else its conversation.
    """
    layouts, any_mode = LayoutReader(mode, reading), LayoutReader("auto", reading)
    found = []
    summaries = [Summary() for _ in sources]
    for source, summary in zip(sources, summaries, strict=True):
        for number, row in enumerate(hinted_rows(source, layouts)):
            summary.num_rows += 1
            try:
                is_kept = keeps_grounded and any_mode.is_grounded(row)
                context, examples = (any_mode if is_kept else layouts).read_row(row, summary)
            except BadRow as bad_row:
                summary.note_bad_row(row.place, bad_row)
                continue
            columns = None
            if is_kept and any(not isinstance(example, Pair) for example in examples):
                fields = layouts.open_row(row)
                named = ((fields.name_of(name), parse_structured_cell(value)) for name, value in fields.items())
                columns = {name: value for name, value in named if context.uses.get(name) != Use.NEGATIVE}
            place = f"{source.name}, {row.place}"
            location = {"file": source.name, "line": row.line(number), "row": number + 1}
            for example in examples[:1] if is_kept else examples:
                found.append(
                    LocatedExample(place, location, example, context.grounded, columns, summary.is_model_written)
                )
        check_rows(source, summary, reading.skip_bad_rows)
        for reason, count in summary.left_out.items():
            logger.info("%s: %s left out (%s).", source.name, f"{count:,}", reason)
        for note, count in summary.notes.items():
            logger.info("%s: %s %s.", source.name, f"{count:,}", note)
        log_columns(source.name, describe_columns(summary, reading))
    check_fields_used(summaries, reading)
    return found


@dataclass(frozen=True)
class Passage:
    """One text to embed or search. `name` is the row's id or, if it has none, its location, such as "line 12"."""

    name: str
    text: Text
    # For a part of a document: the document's name, and the offset in `text` at which the title and headings end.
    document: str | None = None
    body_start: int = 0
    # The file that it was read from.
    path: Path | None = None

    @property
    def body(self) -> str:
        return self.text.text[self.body_start :]


@dataclass(frozen=True)
class Passages:
    """An iterable over the passages of some sources. Each iteration reads them again, so none are held in memory."""

    sources: Sequence[Source]
    role: Role
    column: str | None = None

    def __iter__(self) -> Iterator[Passage]:
        for source in self.sources:
            path = next(iter(source.paths), None)
            for row in _rows_or_lines(source):
                place = f"{source.name}, {row.place}"
                try:
                    name, text = self._read(row)
                except BadRow as bad_row:
                    raise bad_row.at(place) from None
                yield Passage(name or (place if len(self.sources) > 1 else row.place), text, path=path)

    def _read(self, row: Row) -> tuple[str, Text]:
        """Return the row's id, or "" if it has none, and its text."""
        fields = _open_row(row, "Give the corpus file itself")
        if isinstance(fields, str):
            return "", Text(fields)
        wanted = [plain_name(self.column)] if self.column else _TEXT_COLUMNS[self.role]
        column = _find_column(fields, wanted, f'"{wanted[0]}"', "Name the text's column with --text_field")
        return _id_of(fields), self._text(fields, column)

    def _text(self, fields: Fields, column: str) -> Text:
        """Return the column's text: the first passage of a column of positives, else the text after any title."""
        value: Any = fields[column]
        if column in _POSITIVES:
            return next(iter(parse_passages(value, column)), Text(""))
        if self.role == "query":
            return Text("") if is_blank(value) else parse_query(value, column)
        text = Text("") if is_blank(value) else parse_text(parse_list_cell(value), f'"{column}"')
        title = optional_text(fields.get("title"), '"title"') if not self.column else ""
        return Text(" ".join(part for part in (title, text.text) if part.strip()), text.instruction)


def open_passages(entry: str | InMemory, role: Role, config: TextReadingConfig) -> Passages:
    """Return the passages of a data entry. Of a BEIR folder, `role` chooses the corpus or the queries."""
    wanted = [plain_name(config.text_field)] if config.text_field else _TEXT_COLUMNS[role]
    options = _options_for_column(wanted, config.data_encoding)
    if not isinstance(entry, InMemory) and is_beir(folder := Path(os.path.expanduser(entry))):  # noqa: PTH111
        source = open_texts(folder, "corpus" if role == "document" else "queries", options)
        return Passages([source], role, config.text_field)
    return Passages(locate_sources(entry, options), role, config.text_field)


@dataclass(frozen=True)
class Prompt:
    """`place` names the source and the line, and `name` is the row's id or else its line."""

    place: str
    name: str
    content: str | Conversation


def read_prompts(entry: str | InMemory, column: str | None, data_encoding: str | None) -> Iterator[Prompt]:
    """Yield the prompts that have text. `column` names theirs, in place of the usual ones."""
    wanted = [plain_name(column)] if column else _PROMPT_COLUMNS
    for source in locate_sources(entry, _options_for_column(wanted, data_encoding)):
        for row in _rows_or_lines(source):
            place = f"{source.name}, {row.place}"
            try:
                name, content = _read_prompt(row, wanted)
            except BadRow as bad_row:
                raise bad_row.at(place) from None
            if isinstance(content, Conversation) or content.strip():
                yield Prompt(place, name or row.place, content)


def _read_prompt(row: Row, wanted: Sequence[str]) -> tuple[str, str | Conversation]:
    fields = _open_row(row, "Give a file of prompts")
    if isinstance(fields, str):
        return "", fields
    column = _find_column(fields, wanted, "prompt", "Name its column with --text_field")
    return _id_of(fields), read_open_conversation(fields, column)


def _options_for_column(wanted: Sequence[str], data_encoding: str | None) -> ReadOptions:
    """Return the options under which a table's header is the line that names one of the `wanted` columns."""
    return ReadOptions(lambda names: int(any(plain_name(name) in wanted for name in names)), data_encoding)


def _rows_or_lines(source: Source) -> Iterator[Row]:
    return source.rows_or_lines() if isinstance(source, FileSource) else source.rows()


def _open_row(row: Row, remedy: str) -> Fields | str:
    """Return a row's fields or a line's text. No row may be dropped here, so one that is raises BadRow."""
    if isinstance(row.value, BadRow):
        raise row.value
    if isinstance(row.value, DroppedRow):
        raise BadRow(str(row.value), remedy)
    check_limits(row.value)
    return optional_text(row.value, "the line") if isinstance(row.value, str) else Fields(row.value, "the row")


def _find_column(fields: Fields, wanted: Sequence[str], what: str, remedy: str) -> str:
    for column in wanted:
        if column in fields:
            return column
    raise BadRow(f"the columns ({fields.list_names()}) include no {what}", remedy)


def _id_of(fields: Fields) -> str:
    return optional_text(fields.first("_id", "id"), '"id"').strip()
