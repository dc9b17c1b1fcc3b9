"""Reads CSV and TSV as spreadsheets and people write them, with or without a header. Every cell stays text."""

import csv
import itertools
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

from adaptgrit.dataset.examples import MAX_ROW_CHARACTERS, BadRow, Cell, Row, plain_name, too_large
from adaptgrit.dataset.readers.files import NAME_THE_ENCODING, has_undecoded_bytes, undecoded_row
from adaptgrit.utils.errors import InputError

_DELIMITERS = "\t,;|"
# A column's name is short, and is neither a sentence nor a number.
_MAY_BE_NAME = re.compile(r"(?![\d.,-]+$)(\S{0,40}( \S{1,20}){0,2})(?<![.?!])")

# Rates a candidate header: returns how many of its column names a layout uses, or 0 if they match no layout.
ScoreHeader = Callable[[Sequence[str]], int]

_FENCE = "```"
_MAX_LINES_ABOVE_HEADER = 30
_CHARACTERS_INSPECTED = 10_000
_NAME = re.compile(r"[^\W\d][\w.-]*( \w+)?")


def read_table(
    file: IO[str], name: str, score_header: ScoreHeader, suffix: str, column_names: Sequence[str] | None
) -> Iterator[Row]:
    """Yield each row as a dict from column name to cell, after finding the header, the delimiter and the quoting.

    `column_names` is the header of a file in which no layout recognises one. With None, the first line always is one.
    """
    start = [line[:_CHARACTERS_INSPECTED] for line in itertools.islice(_lines(file, name), _MAX_LINES_ABOVE_HEADER)]
    is_named_table = suffix in (".csv", ".tsv")
    # A header of one column shows no delimiter, so the first one tried wins.
    num_above, delimiter = _find_header(start, "\t,;|" if suffix == ".tsv" else ",\t;|", score_header)
    names = _split_line(start[num_above], delimiter) if start else []
    score = score_header(names)
    # A sentence of a document may have the word "text" between two commas.
    if score == 1 and column_names is not None and not (is_named_table or _may_be_header(names)):
        score = 0
    # Without a header that can be decoded, no row can be read.
    if score or not column_names:
        for number, line in enumerate(itertools.islice(_lines(file, name), num_above + 1 if score else len(start)), 1):
            if has_undecoded_bytes(line):
                raise InputError(f"{name}, line {number} has bytes that cannot be decoded.\n{NAME_THE_ENCODING}.")
    header: list[str] = []
    # Among values, a line that says just "text" is one of them.
    if column_names and score < (2 if num_above else 1):
        header = list(column_names)
        if len(header) == 1:
            for number, line in enumerate(_lines(file, name), 1):
                if line.strip():
                    yield Row.at_line(number, {header[0]: line.rstrip("\r\n")})
            return
        num_above, delimiter = 0, _choose_delimiter(start, len(header), name)
    elif column_names is not None and not score:
        _check_has_header(start, names, name, is_named_table)
    fenced = any(line.startswith(_FENCE) for line in start[:num_above])
    previous_limit = csv.field_size_limit(MAX_ROW_CHARACTERS)
    try:
        # Spreadsheets quote their TSV, and most programs do not; there a cell may well begin with a quotation mark.
        quoted = delimiter != "\t" or _quotes_pair_up(_reader(file, name, num_above, delimiter, quoted=True))
        yield from _read_rows(_reader(file, name, num_above, delimiter, quoted), name, num_above, fenced, header)
    finally:
        csv.field_size_limit(previous_limit)


def _lines(file: IO[str], name: str) -> Iterator[str]:
    """Yield the file's lines from its start. Raise InputError at one that is longer than a row may be."""
    file.seek(0)
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_large().at(f"{name}, line {number}")
        yield line


def _reader(file: IO[str], name: str, num_above: int, delimiter: str, quoted: bool) -> Any:
    """Return a `csv.reader` that starts at the header, which has `num_above` lines above it."""
    lines = _lines(file, name)
    header = next(itertools.islice(lines, num_above, None), "").lstrip("\ufeff")
    # A writer that puts a space after every delimiter of the header does so in every row.
    spaced = delimiter in ",;" and 0 < header.count(delimiter) == header.count(f"{delimiter} ")
    return csv.reader(
        itertools.chain([header], lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=spaced,
        strict=True,
    )


def _quotes_pair_up(reader: Any) -> bool:
    """Return whether the reader gets to the end of the file without a quoting error."""
    try:
        for _ in reader:
            pass
    except csv.Error:
        return False
    return True


def _read_rows(reader: Any, name: str, num_above: int, fenced: bool, header: list[str]) -> Iterator[Row]:
    """Yield the reader's rows. Without a `header`, its first row is that."""
    while True:
        line = num_above + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise InputError(
                f"{name}, line {line}: the row's quotation marks do not pair up ({error}).\n"
                'Put the whole cell in quotes, and write a quotation mark inside it as "".'
            ) from None
        if cells is None:
            return
        if not header:
            header = _checked_header(cells, name)
        elif fenced and cells == [_FENCE]:
            fenced = False
        elif not any(cell.strip(" \t\xa0\x1a") for cell in cells) or _is_repeated_header(cells, header):
            continue
        elif any(map(has_undecoded_bytes, cells)):
            yield Row.at_line(line, undecoded_row())
        elif any(cell.strip() for cell in cells[len(header) :]):
            cause = f"the row has {len(cells)} cells, but the header has {len(header)}"
            remedy = "Put quotes around cells that hold the delimiter"
            # Where Excel's delimiter is the semicolon, it saves one column with its commas unquoted.
            if len(header) == 1 and reader.dialect.delimiter == ",":
                remedy += ', or add "sep=;" as the first line'
            yield Row.at_line(line, BadRow(cause, remedy))
        else:
            padded = itertools.zip_longest(header, cells[: len(header)])
            yield Row.at_line(line, {column: Cell(cell) if cell else None for column, cell in padded if column.strip()})


def _is_repeated_header(cells: list[str], header: list[str]) -> bool:
    """Return whether the row repeats the header, as it does where files were concatenated."""
    return len(header) > 1 and [cell.lstrip("\ufeff") for cell in cells] == header


def _checked_header(header: list[str], name: str) -> list[str]:
    """Return the header. Raise InputError if two columns have the same name."""
    names = [plain_name(column) for column in header if column.strip()]
    if len(names) > 1 and names[-1].isdigit() and names.count(names[-1]) > 1:
        raise InputError(f"{name} begins with values rather than a header.\nAdd a line that names the columns.")
    if repeated := next((column for column in names if names.count(column) > 1), None):
        raise InputError(f'{name} has two columns named "{repeated}".\nRename or remove one of them.')
    return header


def _find_header(lines: list[str], delimiters: str, score_header: ScoreHeader) -> tuple[int, str]:
    """Return the number of lines above the header, and the delimiter.

    The header is the first line that names the most known columns or, failing that, the first with several cells.
    """
    declared = re.match(r'[\ufeff"]*sep=(.)', lines[0], re.IGNORECASE) if lines else None
    candidates = []
    for delimiter in declared[1] if declared else delimiters:
        above: list[str] = []
        for number, line in enumerate(lines):
            if declared and number == 0:
                continue
            cells = [cell.strip().strip('"') for cell in line.lstrip("\ufeff").split(delimiter)]
            names = [cell for cell in cells if cell]
            score = score_header(names)
            # Below a header-like line of the same width, a lone "text" or "messages" is a value, not a column name.
            if score == 1 and len(cells) == len(above):
                score = 0
            if not above and len(cells) > 1 and all(_NAME.fullmatch(cell) for cell in cells):
                above = cells
            candidates.append(((score, min(len(names), 2), -number, len(cells)), number, delimiter))
    return max(candidates, key=lambda candidate: candidate[0])[1:] if candidates else (0, ",")


def _check_has_header(lines: Sequence[str], header: Sequence[str], name: str, is_named_table: bool) -> None:
    """Raise InputError unless `header`, which no layout has recognised, looks like the names of columns."""
    if not lines or (_may_be_header(header) and (is_named_table or len(header) > 1)):
        return
    filled = [line for line in lines if line.strip()]
    delimiters = _DELIMITERS if is_named_table else "\t"
    widths = {each: {len(_split_line(line, each)) for line in filled} for each in delimiters}
    delimiter = next((each for each, found in widths.items() if len(found) == 1 and max(found) > 1), None)
    if delimiter is None:
        raise InputError(
            f"{name} is a document, or a list of texts with no header.\n"
            "To train on each of its lines as raw text, pass --column_names text."
        )
    names = _suggest_names([_split_line(line, delimiter) for line in filled])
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


def _choose_delimiter(lines: Sequence[str], width: int, name: str) -> str:
    """Return the delimiter that splits the most lines into `width` cells."""
    filled = [line for line in lines if line.strip()]
    counts = {each: sum(len(_split_line(line, each)) == width for line in filled) for each in _DELIMITERS}
    if filled and 2 * max(counts.values()) <= len(filled):
        raise InputError(
            f"--column_names has {width} names, and most lines of {name} have another number of cells.\n"
            "Name every column."
        )
    return max(counts, key=counts.__getitem__)


def _split_line(line: str, delimiter: str) -> list[str]:
    """Return a line's cells, roughly: enough to count them and to look at them."""
    unquoted = re.sub(r'"([^"]*)"', lambda match: match[1].replace(delimiter, " "), line)
    return [cell.strip() for cell in unquoted.split(delimiter)]


def _may_be_header(cells: Sequence[str]) -> bool:
    return all(map(_MAY_BE_NAME.fullmatch, cells))
