"""Handles text files whose first line is no header: it names the fault, or applies --column_names."""

import re
import shlex
from collections.abc import Sequence

from adaptgrit.errors import InputError

_DELIMITERS = "\t,;|"
# A column's name is short, and is neither a sentence nor a number.
_MAY_BE_NAME = re.compile(r"(?![\d.,-]+$)(\S{0,40}( \S{1,20}){0,2})(?<![.?!])")
_USUAL_NAMES = ("query", "positive", "negative")


def split_line(line: str, delimiter: str) -> list[str]:
    """Return a line's cells, roughly: enough to count them and to look at them."""
    return [
        cell.strip() for cell in re.sub(r'"[^"]*"', lambda m: m[0][1:-1].replace(delimiter, " "), line).split(delimiter)
    ]


def check_has_header(lines: Sequence[str], header: int, delimiter: str, name: str, is_named_table: bool) -> None:
    """Raise InputError unless line number `header` looks like column names. No layout has recognised it."""
    if not lines or all(map(_MAY_BE_NAME.fullmatch, split_line(lines[header][:10_000], delimiter))):
        return
    filled = [line[:10_000] for line in lines if line.strip()]
    widths = {
        each: {len(split_line(line, each)) for line in filled} for each in (_DELIMITERS if is_named_table else "\t")
    }
    width = next((max(found) for found in widths.values() if len(found) == 1 and max(found) > 1), 1)
    if width == 1:
        raise InputError(
            f"{name} is a document, or a list of texts with no header.\n"
            "To train on each of its lines as raw text, pass --column_names text."
        )
    names = [*_USUAL_NAMES[:width], *(f"negative_{number}" for number in range(2, width - 1))]
    if width > 2 and all(re.fullmatch(r"-?[\d.,]+", split_line(line, delimiter)[-1]) for line in filled):
        names[-1] = "label"
    raise InputError(
        f"{name} begins with values rather than a header, and so has no header to name its columns.\n"
        f"Add one, or name them in their order, as in {shlex.join(['--column_names', *names])}."
    )


def choose_delimiter(lines: Sequence[str], width: int, name: str) -> str:
    """Return the delimiter that splits the most lines into `width` cells."""
    filled = [line[:10_000] for line in lines if line.strip()]
    counts = {each: sum(len(split_line(line, each)) == width for line in filled) for each in _DELIMITERS}
    if 2 * max(counts.values()) <= len(filled) > 0:
        raise InputError(
            f"--column_names has {width} names, and most lines of {name} have another number of cells.\n"
            "Name every column."
        )
    return max(counts, key=counts.__getitem__)
