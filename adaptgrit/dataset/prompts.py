"""Reads prompts to reply to: one for each line of a text file, or each row of a data file."""

from collections.abc import Iterator
from dataclasses import dataclass

from adaptgrit.config.flags import PythonRows
from adaptgrit.dataset.examples import BadRow, Conversation, DroppedRow
from adaptgrit.dataset.layouts.conversations import read_open_conversation
from adaptgrit.dataset.layouts.fields import Fields, optional_text, quoted
from adaptgrit.dataset.rows import Row, check_limits, plain_name
from adaptgrit.dataset.sources.locate import locate_sources
from adaptgrit.dataset.sources.source import FileSource, ReadOptions
from adaptgrit.errors import InputError

_COLUMNS = ("messages", "conversations", "prompt", "instruction", "question", "query", "text")


@dataclass(frozen=True)
class Prompt:
    """`place` names the source and the line, and `name` is the row's id or else its line."""

    place: str
    name: str
    content: str | Conversation


def read_prompts(entry: str | PythonRows, column: str | None, code_page: str | None) -> Iterator[Prompt]:
    """Yield the prompts that have text. `column` names theirs, in place of the usual ones."""
    wanted = (plain_name(column),) if column else _COLUMNS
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
