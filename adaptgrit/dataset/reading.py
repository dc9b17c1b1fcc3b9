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
    MAX_ROW_CHARACTERS,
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
    too_large,
)
from adaptgrit.dataset.layouts.conversations import read_open_conversation
from adaptgrit.dataset.layouts.detection import LayoutReader, hinted_rows
from adaptgrit.dataset.layouts.fields import (
    Fields,
    is_blank,
    optional_text,
    parse_list_cell,
    parse_structured_cell,
    quoted,
)
from adaptgrit.dataset.layouts.pairs import parse_passages, parse_query, parse_text
from adaptgrit.dataset.loading import check_fields_used, check_rows
from adaptgrit.dataset.readers.beir import is_beir, open_texts
from adaptgrit.dataset.readers.locate import locate_sources
from adaptgrit.dataset.readers.source import FileSource, ReadOptions, Source
from adaptgrit.dataset.report import describe_columns, log_columns
from adaptgrit.dataset.summary import Summary
from adaptgrit.utils.errors import InputError

logger = logging.getLogger(__name__)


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


def read_options(reading: ReadingConfig) -> ReadOptions:
    """Return the options for opening files under these reading flags."""
    return LayoutReader.for_flags("auto", reading).read_options(reading)


def read_sources(
    sources: Sequence[Source], mode: str, reading: ReadingConfig, keeps_grounded: bool = False
) -> list[LocatedExample]:
    """Return every example of the sources that `mode` uses, and log how many rows were left out and why.

    With `keeps_grounded`, each grounded row gives one example in any mode: its pair, or else its conversation.
    """
    layouts, found, summaries = LayoutReader.for_flags(mode, reading), [], []
    both_skills = LayoutReader.for_flags("auto", reading)
    for source in sources:
        summaries.append(summary := Summary())
        for number, row in enumerate(hinted_rows(source, layouts)):
            summary.num_rows += 1
            try:
                is_kept = keeps_grounded and both_skills.is_grounded(row)
                context, examples = (both_skills if is_kept else layouts).read_row(row, summary)
            except BadRow as bad_row:
                summary.note_bad_row(row.place, bad_row)
                continue
            columns = None
            if is_kept and any(not isinstance(example, Pair) for example in examples):
                fields = layouts.open_row(row)
                named = ((fields.name_of(name), parse_structured_cell(value)) for name, value in fields.items())
                columns = {name: value for name, value in named if context.uses.get(name) != "negative"}
            place = f"{source.name}, {row.place}"
            location = {"file": source.name, "line": row.line(number), "row": number + 1}
            found += [
                LocatedExample(place, location, one, context.grounded, columns)
                for one in examples[: 1 if is_kept else None]
            ]
        check_rows(source, summary, reading.skip_bad_rows)
        for reason, count in (dict(summary.dropped) | {"bad row": summary.num_bad_rows}).items():
            if count:
                logger.info("%s: %s left out (%s).", source.name, f"{count:,}", reason)
        for note, count in summary.notes.items():
            logger.info("%s: %s %s.", source.name, f"{count:,}", note)
        log_columns(source.name, describe_columns(summary, reading))
    check_fields_used(summaries, reading)
    return found


_POSITIVES = ("pos", "positive", "positive_passages")
_TEXT_COLUMNS = {
    "document": ("text", "contents", "content", "passage", "document", *_POSITIVES),
    "query": ("query", "question", "anchor", "text", "messages"),
}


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
            for row in source.rows_or_lines() if isinstance(source, FileSource) else source.rows():
                try:
                    yield self._read(row, f"{source.name}, {row.place}" if len(self.sources) > 1 else row.place, path)
                except BadRow as bad_row:
                    raise InputError(f"{source.name}, {row.place}: {bad_row.cause}.\n{bad_row.remedy}.") from None

    def _read(self, row: Row, place: str, path: Path | None) -> Passage:
        if isinstance(row.value, BadRow | DroppedRow):
            raise row.value if isinstance(row.value, BadRow) else BadRow(str(row.value), "Give the corpus file itself")
        if isinstance(row.value, str):
            if len(row.value) > MAX_ROW_CHARACTERS:
                raise too_large()
            return Passage(place, Text(optional_text(row.value, "the line")), path=path)
        check_limits(row.value)
        fields = Fields(row.value, "the row")
        wanted = [plain_name(self.column)] if self.column else _TEXT_COLUMNS[self.role]
        if not (column := next((name for name in wanted if name in fields), None)):
            found = ", ".join(map(quoted, list(fields)[:12])) or "none"
            raise BadRow(f'the columns ({found}) include no "{wanted[0]}"', "Name the text's column with --text_field")
        name = optional_text(fields.first("_id", "id"), '"id"').strip()
        return Passage(name or place, self._text(fields, column), path=path)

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
    known = {plain_name(config.text_field)} if config.text_field else set(_TEXT_COLUMNS[role])
    options = ReadOptions(lambda names: int(not known.isdisjoint(map(plain_name, names))), config.data_encoding)
    if not isinstance(entry, InMemory) and is_beir(folder := Path(os.path.expanduser(entry))):  # noqa: PTH111
        source = open_texts(folder, "corpus" if role == "document" else "queries", options)
        return Passages([source], role, config.text_field)
    return Passages(locate_sources(entry, options), role, config.text_field)


_PROMPT_COLUMNS = ("messages", "conversations", "prompt", "instruction", "question", "query", "text")


@dataclass(frozen=True)
class Prompt:
    """`place` names the source and the line, and `name` is the row's id or else its line."""

    place: str
    name: str
    content: str | Conversation


def read_prompts(entry: str | InMemory, column: str | None, code_page: str | None) -> Iterator[Prompt]:
    """Yield the prompts that have text. `column` names theirs, in place of the usual ones."""
    wanted = (plain_name(column),) if column else _PROMPT_COLUMNS
    options = ReadOptions(lambda names: int(not set(wanted).isdisjoint(map(plain_name, names))), code_page)
    for source in locate_sources(entry, options):
        for row in source.rows_or_lines() if isinstance(source, FileSource) else source.rows():
            place = f"{source.name}, {row.place}"
            try:
                name, content = _read(row, wanted)
            except BadRow as bad_row:
                raise InputError(f"{place}: {bad_row.cause}.\n{bad_row.remedy}.") from None
            if isinstance(content, Conversation) or content.strip():
                yield Prompt(place, name or row.place, content)


def _read(row: Row, wanted: tuple[str, ...]) -> tuple[str, str | Conversation]:
    if isinstance(row.value, BadRow | DroppedRow):
        raise row.value if isinstance(row.value, BadRow) else BadRow(str(row.value), "Give a file of prompts")
    check_limits(row.value)
    if isinstance(row.value, str):
        return "", optional_text(row.value, "the line")
    fields = Fields(row.value, "the row")
    if not (column := next((name for name in wanted if name in fields), None)):
        found = ", ".join(map(quoted, list(fields)[:12])) or "none"
        raise BadRow(f"the columns ({found}) include no prompt", "Name its column with --text_field")
    return optional_text(fields.first("_id", "id"), '"id"').strip(), read_open_conversation(fields, column)
