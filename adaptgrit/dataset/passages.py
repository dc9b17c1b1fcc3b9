"""Reads texts to embed or search: one for each line of a text file, or each row of a data file.

No line or row is left out, so that output positions stay aligned with the input.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from adaptgrit.config.flags import InMemory
from adaptgrit.config.inference import Role, TextReadingConfig
from adaptgrit.dataset.examples import BadRow, DroppedRow, Text
from adaptgrit.dataset.layouts.fields import Fields, is_blank, optional_text, parse_list_cell, quoted
from adaptgrit.dataset.layouts.pairs import parse_passages, parse_query, parse_text
from adaptgrit.dataset.rows import MAX_ROW_CHARACTERS, Row, check_limits, plain_name, too_large
from adaptgrit.dataset.sources.beir import is_beir, open_texts
from adaptgrit.dataset.sources.locate import locate_sources
from adaptgrit.dataset.sources.source import FileSource, ReadOptions, Source
from adaptgrit.errors import InputError

_POSITIVES = ("pos", "positive", "positive_passages")
_COLUMNS = {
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
        wanted = [plain_name(self.column)] if self.column else _COLUMNS[self.role]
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


def open_passages(entry: str, role: Role, config: TextReadingConfig) -> Passages:
    """Return the passages of a data entry. Of a BEIR folder, `role` chooses the corpus or the queries."""
    known = {plain_name(config.text_field)} if config.text_field else set(_COLUMNS[role])
    options = ReadOptions(lambda names: int(not known.isdisjoint(map(plain_name, names))), config.data_encoding)
    if not isinstance(entry, InMemory) and is_beir(folder := Path(os.path.expanduser(entry))):  # noqa: PTH111
        source = open_texts(folder, "corpus" if role == "document" else "queries", options)
        return Passages([source], role, config.text_field)
    return Passages(locate_sources(entry, options), role, config.text_field)
