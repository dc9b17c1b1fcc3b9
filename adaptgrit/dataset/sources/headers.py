"""Handles text files whose first line is no header: it names the fault, or applies --column_names."""

import itertools
import re
import shlex
from collections.abc import Sequence

from adaptgrit.errors import InputError

_DELIMITERS = "\t,;|"
# A column's name is short, and is neither a sentence nor a number.
_MAY_BE_NAME = re.compile(r"(?![\d.,-]+$)(\S{0,40}( \S{1,20}){0,2})(?<![.?!])")


def split_line(line: str, delimiter: str) -> list[str]:
    """Return a line's cells, roughly: enough to count them and to look at them."""
    return [
        cell.strip() for cell in re.sub(r'"[^"]*"', lambda m: m[0][1:-1].replace(delimiter, " "), line).split(delimiter)
    ]


def may_be_header(cells: Sequence[str]) -> bool:
    return all(map(_MAY_BE_NAME.fullmatch, cells))


def check_has_header(lines: Sequence[str], header: Sequence[str], name: str, is_named_table: bool) -> None:
    """Raise InputError unless `header`, which no layout has recognised, looks like the names of columns."""
    if not lines or (may_be_header(header) and (is_named_table or len(header) > 1)):
        return
    filled = [line[:10_000] for line in lines if line.strip()]
    widths = {
        each: {len(split_line(line, each)) for line in filled} for each in (_DELIMITERS if is_named_table else "\t")
    }
    delimiter = next((each for each, found in widths.items() if len(found) == 1 and max(found) > 1), None)
    if delimiter is None:
        raise InputError(
            f"{name} is a document, or a list of texts with no header.\n"
            "To train on each of its lines as raw text, pass --column_names text."
        )
    names = _suggest_names([split_line(line, delimiter) for line in filled])
    raise InputError(
        f"{name} begins with values rather than a header, unless its columns have names like sentences.\n"
        f"Give it a header of short names, or name its columns, as in {shlex.join(['--column_names', *names])}."
    )


def _suggest_names(rows: list[list[str]]) -> list[str]:
    """Return names for the columns: the texts are a query and its passages, and the last number is their label."""
    is_number = [all(re.fullmatch(r"-?[\d.,]+", cell) for cell in column) for column in zip(*rows, strict=True)]
    if is_number.count(False) < 2:
        is_number[:2] = False, False
    texts = itertools.chain(["query", "positive", "negative"], (f"negative_{number}" for number in itertools.count(2)))
    numbers = ["label", *(f"number_{number}" for number in range(1, sum(is_number)))]
    return [numbers.pop() if is_numeric else next(texts) for is_numeric in is_number]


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
