"""Reads JSON lines and JSON arrays a row at a time, with numbers kept as they were typed."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from adaptgrit.dataset.examples import BadRow
from adaptgrit.dataset.rows import MAX_ROW_CHARACTERS, Number, Row, too_deep, too_large
from adaptgrit.dataset.sources.text import has_undecoded_bytes, undecoded_row
from adaptgrit.errors import InputError

# pandas writes NaN for an empty cell. A raw tab inside a string has only one meaning, so it is let through.
DECODER = json.JSONDecoder(parse_float=Number, parse_int=Number, parse_constant=lambda _: None, strict=False)

_BLOCK_CHARACTERS = 2**16
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
_BLANK = " \t\r\n\ufeff\x1a\0"
# SQuAD's one object is larger than a row may be, so the articles in its "data" are read one by one.
_SQUAD_OPENING = re.compile(r'[\s\ufeff]*\{\s*("version"\s*:[^,{\[]*,\s*)?"data"\s*:\s*(?=\[\s*\{[^{\[]*"paragraphs")')
_SQUAD_CLOSING = re.compile(r'\s*(,\s*"\w+"\s*:[^,{\[]*)*\}\s*')
# Explanations of common syntax errors, keyed by the text at the position where the decoder stops.
_COMMON_MISTAKES = {
    "```": "a Markdown fence is not data",
    "//": "JSON has no comments",
    "/*": "JSON has no comments",
    "#": "JSON has no comments",
    "'": "JSON needs straight double quotes",
    "\u201c": "JSON needs straight double quotes",
}


def read_json(file: IO[str], name: str) -> Iterator[Row]:
    """Return the rows of a JSONL file, a JSON array, or a series of indented objects."""
    start = file.read(_BLOCK_CHARACTERS)
    file.seek(0)
    if opening := _SQUAD_OPENING.match(start):
        return _read_values(file, name, wrapper=file.read(opening.end()))
    start = start.lstrip(_BLANK)
    # An indented object opens with a brace on a line of its own, or goes on with a key on its second line.
    spans_lines = start.startswith("[") or re.match(r'\{\s*\n|\{[^\n]*[,\[{]\s*\n\s+["{]', start)
    return _read_values(file, name) if spans_lines else _read_lines(file)


def explain_json_error(error: json.JSONDecodeError) -> str:
    """Return the likely cause of a JSON syntax error in plain words, or else the decoder's message."""
    rest = error.doc[error.pos :]
    if rest.startswith(("}", "]")) and error.doc[: error.pos].rstrip().endswith(","):
        return "a comma follows the last item"
    return next(
        (cause for start, cause in _COMMON_MISTAKES.items() if rest.startswith(start)), error.msg.removesuffix(" at")
    )


def _read_lines(file: IO[str]) -> Iterator[Row]:
    number = 0
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_ROW_CHARACTERS:
            yield Row(f"line {number}", too_large())
            while line and not line.endswith(("\n", "\r")):
                line = file.readline(MAX_ROW_CHARACTERS)
        elif text := line.strip(_BLANK):
            yield Row(f"line {number}", _decode_line(text.removesuffix(",")))


def _decode_line(text: str) -> Any:
    """Return the line's JSON value, or a BadRow if it is invalid."""
    if has_undecoded_bytes(text):
        return undecoded_row()
    try:
        return DECODER.decode(text)
    except json.JSONDecodeError as error:
        return BadRow(
            f"not valid JSON at column {error.colno} ({explain_json_error(error)})",
            "Write one JSON object per line",
        )
    except RecursionError:
        return too_deep()


def _read_values(file: IO[str], name: str, wrapper: str = "") -> Iterator[Row]:
    """Yield the items of an array, or objects that follow one another.

    A syntax error raises InputError, because the start of the next row cannot be found after one. `wrapper` is the
    text of an object around the array, up to the array, which has been read already.
    """
    buffer, position, line, number, in_array = "", 0, 1 + wrapper.count("\n"), 0, False

    def read_more() -> bool:
        nonlocal buffer, position
        block = file.read(max(_BLOCK_CHARACTERS, len(buffer) - position))
        buffer, position = buffer[position:] + block, 0
        return bool(block)

    def fatal(bad_row: BadRow, at_line: int) -> InputError:
        return InputError(f"{name}, line {at_line}: {bad_row.cause}.\n{bad_row.remedy}.")

    while position < len(buffer) or read_more():
        gap = _BETWEEN_ROWS.match(buffer, position)
        if gap and (end := gap.end()) > position:
            pass
        elif buffer[position] == ("]" if in_array else "["):
            in_array, end = not in_array, position + 1
            if wrapper and not in_array:
                if not _SQUAD_CLOSING.fullmatch(buffer[end:] + file.read(_BLOCK_CHARACTERS)):
                    raise fatal(
                        BadRow('more follows the list "data"', "Save each such object as a file of its own"), line
                    )
                return
        else:
            try:
                value, end = DECODER.raw_decode(buffer, position)
            except RecursionError:
                raise fatal(too_deep(), line) from None
            except json.JSONDecodeError as error:
                at_line = line + buffer.count("\n", position, error.pos)
                maybe_cut_short = error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16
                if maybe_cut_short and len(buffer) - position > MAX_ROW_CHARACTERS:
                    raise fatal(too_large(), line) from None
                if maybe_cut_short and read_more():
                    continue
                if has_undecoded_bytes(buffer[position : error.pos + 1]):
                    raise fatal(undecoded_row(), at_line) from None
                bad_row = BadRow(f"not valid JSON ({explain_json_error(error)})", "Mend the file there")
                raise fatal(bad_row, at_line) from None
            number += 1
            yield Row(
                f"line {line} (row {number})", undecoded_row() if has_undecoded_bytes(buffer[position:end]) else value
            )
        line += buffer.count("\n", position, end)
        position = end
    if in_array:
        raise fatal(BadRow("the file ends inside its array", "It was probably cut short; copy it again"), line)
