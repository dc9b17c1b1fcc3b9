"""JSON lines and JSON arrays, read a row at a time, with numbers kept as they were typed."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from adaptgrit.dataset.examples import BadRow
from adaptgrit.dataset.rows import MAX_ROW_CHARACTERS, Number, Row, too_deep, too_large
from adaptgrit.errors import InputError

# pandas writes NaN for an empty cell. A raw tab inside a string has only one meaning, so it is let through.
DECODER = json.JSONDecoder(parse_float=Number, parse_int=Number, parse_constant=lambda _: None, strict=False)

_BLOCK_CHARACTERS = 2**16
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
_BLANK = " \t\r\n\ufeff\x1a\0"
# What people write that JSON forbids, by how the text goes on where the decoder stops.
_SLIPS = {
    "```": "a Markdown fence is not data",
    "//": "JSON has no comments",
    "/*": "JSON has no comments",
    "#": "JSON has no comments",
    "'": "JSON needs straight double quotes",
    "\u201c": "JSON needs straight double quotes",
}


def read_json(file: IO[str], name: str) -> Iterator[Row]:
    start = file.read(_BLOCK_CHARACTERS).lstrip(_BLANK)
    file.seek(0)
    # An indented object opens with a brace on a line of its own, or goes on with a key on its second line.
    spans_lines = start.startswith("[") or re.match(r'\{\s*\n|\{[^\n]*[,\[{]\s*\n\s+["{]', start)
    return _read_values(file, name) if spans_lines else _read_lines(file)


def explain_fault(error: json.JSONDecodeError) -> str:
    rest = error.doc[error.pos :]
    if rest.startswith(("}", "]")) and error.doc[: error.pos].rstrip().endswith(","):
        return "a comma follows the last item"
    return next((cause for start, cause in _SLIPS.items() if rest.startswith(start)), error.msg.removesuffix(" at"))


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
    try:
        return DECODER.decode(text)
    except json.JSONDecodeError as error:
        return BadRow(
            f"not valid JSON at column {error.colno} ({explain_fault(error)})",
            "Write one JSON object per line",
        )
    except RecursionError:
        return too_deep()


def _read_values(file: IO[str], name: str) -> Iterator[Row]:
    """The items of an array, or objects one after another. No row can be found after a fault, so a fault is final."""
    buffer, position, line, number, in_array = "", 0, 1, 0, False

    def read_more() -> bool:
        nonlocal buffer, position
        block = file.read(max(_BLOCK_CHARACTERS, len(buffer) - position))
        buffer, position = buffer[position:] + block, 0
        return bool(block)

    def fatal(fault: BadRow, at_line: int) -> InputError:
        return InputError(f"{name}, line {at_line}: {fault.cause}.\n{fault.remedy}.")

    while position < len(buffer) or read_more():
        gap = _BETWEEN_ROWS.match(buffer, position)
        if gap and (end := gap.end()) > position:
            pass
        elif buffer[position] == ("]" if in_array else "["):
            in_array, end = not in_array, position + 1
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
                fault = BadRow(f"not valid JSON ({explain_fault(error)})", "Mend the file there")
                raise fatal(fault, at_line) from None
            number += 1
            yield Row(f"line {line} (row {number})", value)
        line += buffer.count("\n", position, end)
        position = end
    if in_array:
        raise fatal(BadRow("the file ends inside its array", "It was probably cut short; copy it again"), line)
