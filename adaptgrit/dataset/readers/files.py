"""Opens a file, whatever its compression and encoding, and reads the rows of JSON, JSON lines, Parquet and Arrow.

Two kinds of rows are reshaped as they are read: SQuAD's nested questions, and messages with LLaMA-Factory's tags.
"""

import codecs
import gzip
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast

import pyarrow as pa
import pyarrow.parquet as pq

from adaptgrit.config.flags import without_null_keys
from adaptgrit.dataset.examples import MAX_ROW_CHARACTERS, BadRow, Number, Row, too_deep, too_large

NAME_THE_ENCODING = "Save the file as UTF-8, or name its encoding with --data_encoding, such as cp1252"

_BLOCK_CHARACTERS = 2**20
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    **dict.fromkeys((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    **dict.fromkeys((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
}
# ISO-2022 is valid UTF-8, and shows only in its escapes.
_UNDECODED = re.compile("[\udc80-\udcff]|\x1b\\$[()@AB]")

# pandas writes NaN for an empty cell. A raw tab inside a string has only one meaning, so it is let through.
DECODER = json.JSONDecoder(parse_float=Number, parse_int=Number, parse_constant=lambda _: None, strict=False)

_JSON_BLOCK_CHARACTERS = 2**16
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]+")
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

# The lists that lead from a whole SQuAD file down to a question.
_LEVELS = ("data", "paragraphs", "qas")

# LLaMA-Factory's tags rename a message's keys and roles. Each has its standard names here; the first replaces it.
_KEYS = {"role_tag": ("role", "from"), "content_tag": ("content", "value")}
_ROLES = {
    "user_tag": ("user", "human"),
    "assistant_tag": ("assistant", "gpt"),
    "observation_tag": ("tool", "observation"),
    "function_tag": ("function_call",),
    "system_tag": ("system",),
}

# The first bytes of a Parquet file, an Arrow file and an Arrow stream.
ARROW_MAGIC = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")
_BATCH_ROWS = 512


def open_bytes(path: Path) -> IO[bytes]:
    """Open a file for binary reading, and decompress it if its content is gzip."""
    with path.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if compressed else path.open("rb")


def open_text(path: Path, encoding: str | None) -> IO[str]:
    """Open a file as its byte-order mark says, or else as UTF-8, with its line ends left as they are.

    `encoding` is for a file that is not UTF-8, since one command may read both kinds. Bytes that do not decode become
    surrogates, which `has_undecoded_bytes` finds.
    """
    with open_bytes(path) as file:
        start = file.read(4)
    marked = next((name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), None)
    if marked:
        encoding = marked
    elif not encoding or _is_utf8(path):
        encoding = "utf-8"
    return io.TextIOWrapper(open_bytes(path), encoding, errors="surrogateescape", newline="")


def _is_utf8(path: Path) -> bool:
    """UTF-16 can be valid UTF-8 too, but then has NULs, which no text has."""
    with open_text(path, None) as file:
        blocks = iter(lambda: file.read(_BLOCK_CHARACTERS), "")
        return not any("\0" in block or has_undecoded_bytes(block) for block in blocks)


def has_undecoded_bytes(text: str) -> bool:
    return (not text.isascii() or "\x1b" in text) and bool(_UNDECODED.search(text))


def undecoded_row() -> BadRow:
    return BadRow("the row has bytes that cannot be decoded", NAME_THE_ENCODING)


def read_json(file: IO[str], name: str) -> Iterator[Row]:
    """Return the rows of a JSONL file, a JSON array, or a series of indented objects."""
    start = file.read(_JSON_BLOCK_CHARACTERS)
    file.seek(0)
    if opening := _SQUAD_OPENING.match(start):
        return _read_values(file, name, wrapper=file.read(opening.end()))
    start = start.lstrip(_BLANK)
    # An indented object opens with a brace on a line of its own, or goes on with a key on its second line.
    spans_lines = start.startswith("[") or re.match(r'\{\s*\n|\{[^\n]*[,\[{]\s*\n\s+["{]', start)
    return _read_values(file, name) if spans_lines else _read_lines(file)


def _read_lines(file: IO[str]) -> Iterator[Row]:
    number = 0
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_ROW_CHARACTERS:
            yield Row.at_line(number, too_large())
            while line and not line.endswith(("\n", "\r")):
                line = file.readline(MAX_ROW_CHARACTERS)
        elif text := line.strip(_BLANK):
            yield Row.at_line(number, _decode_line(text.removesuffix(",")))


def _decode_line(text: str) -> Any:
    """Return the line's JSON value, or a BadRow if it is invalid."""
    if has_undecoded_bytes(text):
        return undecoded_row()
    try:
        return DECODER.decode(text)
    except json.JSONDecodeError as error:
        cause = f"not valid JSON at column {error.colno} ({explain_json_error(error)})"
        return BadRow(cause, "Write one JSON object per line")
    except RecursionError:
        return too_deep()


def _read_values(file: IO[str], name: str, wrapper: str = "") -> Iterator[Row]:
    """Yield the items of an array, or objects that follow one another.

    A syntax error raises InputError, because the start of the next row cannot be found after one. `wrapper` is the
    text of an object around the array, up to the array, which has been read already.
    """
    buffer, position = "", 0
    line = 1 + wrapper.count("\n")
    number, in_array = 0, False

    def read_more() -> bool:
        nonlocal buffer, position
        block = file.read(max(_JSON_BLOCK_CHARACTERS, len(buffer) - position))
        buffer, position = buffer[position:] + block, 0
        return bool(block)

    while position < len(buffer) or read_more():
        if gap := _BETWEEN_ROWS.match(buffer, position):
            end = gap.end()
        elif buffer[position] == ("]" if in_array else "["):
            in_array, end = not in_array, position + 1
            if wrapper and not in_array:
                if _SQUAD_CLOSING.fullmatch(buffer[end:] + file.read(_JSON_BLOCK_CHARACTERS)):
                    return
                bad_row = BadRow('more follows the list "data"', "Save each such object as a file of its own")
                raise bad_row.at(f"{name}, line {line}")
        else:
            try:
                value, end = DECODER.raw_decode(buffer, position)
            except RecursionError:
                raise too_deep().at(f"{name}, line {line}") from None
            except json.JSONDecodeError as error:
                place = f"{name}, line " + str(line + buffer.count("\n", position, error.pos))
                maybe_cut_short = error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16
                if maybe_cut_short and len(buffer) - position > MAX_ROW_CHARACTERS:
                    raise too_large().at(f"{name}, line {line}") from None
                if maybe_cut_short and read_more():
                    continue
                if has_undecoded_bytes(buffer[position : error.pos + 1]):
                    raise undecoded_row().at(place) from None
                raise BadRow(f"not valid JSON ({explain_json_error(error)})", "Fix the file there").at(place) from None
            if has_undecoded_bytes(buffer[position:end]):
                value = undecoded_row()
            number += 1
            yield Row(f"line {line} (row {number})", value, line)
        line += buffer.count("\n", position, end)
        position = end
    if in_array:
        bad_row = BadRow("the file ends inside its array", "It was probably cut short; copy it again")
        raise bad_row.at(f"{name}, line {line}")


def explain_json_error(error: json.JSONDecodeError) -> str:
    """Return the likely cause of a JSON syntax error in plain words, or else the decoder's message."""
    rest = error.doc[error.pos :]
    if rest.startswith(("}", "]")) and error.doc[: error.pos].rstrip().endswith(","):
        return "a comma follows the last item"
    causes = (cause for start, cause in _COMMON_MISTAKES.items() if rest.startswith(start))
    return next(causes, error.msg.removesuffix(" at"))


def read_arrow(file: IO[bytes], start: bytes) -> Iterator[Row]:
    """Return the rows of a Parquet, Arrow or Arrow stream file. `start`, its first bytes, tells which it is."""
    if start.startswith(b"PAR1"):
        batches = pq.ParquetFile(file).iter_batches(_BATCH_ROWS)
    elif start.startswith(b"ARROW1"):
        reader = pa.ipc.open_file(file)
        batches = (reader.get_batch(index) for index in range(reader.num_record_batches))
    else:
        batches = pa.ipc.open_stream(file)
    return number_columnar_rows(
        row
        for batch in batches
        for offset in range(0, len(batch), _BATCH_ROWS)
        for row in batch.slice(offset, _BATCH_ROWS).to_pylist(maps_as_pydicts="lossy")
    )


def number_columnar_rows(rows: Iterable[dict[str, Any]]) -> Iterator[Row]:
    """Yield the dicts as numbered rows, without the null keys that Arrow adds to nested objects."""
    for number, row in enumerate(rows, 1):
        yield Row(f"row {number}", without_null_keys(row), number)


def unnest_questions(rows: Iterable[Row]) -> Iterator[Row]:
    """Yield each question with the other keys of its paragraph and article, and any other row as it is."""
    for row in rows:
        if (depth := _find_depth(row.value)) is None:
            yield row
        else:
            for number, question in enumerate(_questions(row.value, depth), 1):
                yield Row(f"{row.place}, question {number}", question, row.start)


def _find_depth(value: Any) -> int | None:
    """Return which of SQuAD's `_LEVELS` the value holds, as an index, or None if it is not in that format."""
    if not isinstance(value, Mapping):
        return None
    for depth, key in enumerate(_LEVELS):
        items = value.get(key)
        if not isinstance(items, list):
            continue
        if key != "qas" and items and _holds(items[0], depth + 1):
            return depth
        if key == "qas" and "context" in value and all(isinstance(q, Mapping) and "question" in q for q in items[:1]):
            return depth
    return None


def _holds(value: Any, depth: int) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get(_LEVELS[depth]), list)


def _questions(value: Any, depth: int) -> Iterator[Any]:
    """Yield the questions at or below `value`. A malformed part is yielded itself, to be reported as a bad row."""
    if depth == len(_LEVELS) or not _holds(value, depth):
        yield value
        return
    shared = {key: item for key, item in value.items() if key != _LEVELS[depth]}
    for inner in value[_LEVELS[depth]]:
        for question in _questions(inner, depth + 1):
            yield shared | dict(question) if isinstance(question, Mapping) else question


def read_tags(path: Path) -> dict[str, str]:
    """Return the unusual tags that the nearest dataset_info.json to list this file, or a folder above it, gives it."""
    path = path.absolute()
    for folder in path.parents:
        # Another tool's file of that name has another shape.
        with suppress(OSError, ValueError, AttributeError, TypeError):
            for entry in json.loads((folder / "dataset_info.json").read_bytes()).values():
                if entry.get("file_name") and path.is_relative_to(folder / entry["file_name"]):
                    tags = entry.get("tags") or {}
                    usual = _KEYS | _ROLES
                    return {tag: str(tags[tag]) for tag in usual if tag in tags and tags[tag] not in usual[tag]}
    return {}


def with_standard_names(row: Any, tags: Mapping[str, str]) -> Any:
    """Return the row with the usual keys and roles in each of its lists of messages."""
    keys = {tags[tag]: usual[0] for tag, usual in _KEYS.items() if tag in tags}
    roles = {tags[tag]: usual[0] for tag, usual in _ROLES.items() if tag in tags}

    def standard(message: Any) -> Any:
        if not isinstance(message, Mapping):
            return message
        renamed = {keys.get(key, key): value for key, value in message.items()}
        return renamed | {key: roles[str(renamed[key])] for key in _KEYS["role_tag"] if str(renamed.get(key)) in roles}

    if not isinstance(row, Mapping):
        return row
    return {column: [*map(standard, value)] if isinstance(value, list) else value for column, value in row.items()}
