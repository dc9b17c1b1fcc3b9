"""The `Source` interface, and the sources for one file, for rows held in Python, and for a slice of others."""

import errno
import hashlib
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa
import xxhash

from adaptgrit.dataset.examples import BadRow, Row, check_limits
from adaptgrit.dataset.readers import files
from adaptgrit.dataset.readers.tables import ScoreHeader, read_table
from adaptgrit.utils.errors import InputError, summarise

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
DATA_SUFFIXES = (*_JSON_SUFFIXES, ".csv", ".tsv", ".parquet", ".arrow", ".feather")

# Slice bounds are clamped to this, which is past the end of any source and still a valid Python index.
_MAX_SLICE_BOUND = 2**53

_UNREADABLE = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"%PDF-": "a PDF",
    b"version https://git-lfs": "a Git LFS pointer, not the data itself",
}


class Source(Protocol):
    """A named sequence of rows that can be read more than once."""

    @property
    def name(self) -> str: ...

    @property
    def paths(self) -> Sequence[Path]:
        """The files that its rows come from."""

    def fingerprint(self) -> str:
        """Return a hash that changes when the rows do, and not when the file is only moved."""

    def rows(self) -> Iterator[Row]: ...


@dataclass(frozen=True)
class ReadOptions:
    """How to read text files. `column_names` is None for a command that has no --column_names."""

    score_header: ScoreHeader
    data_encoding: str | None = None
    column_names: tuple[str, ...] | None = None


@dataclass(frozen=True)
class FileSource:
    """One data file.

    Its content decides the format; the suffix only settles text that begins like neither JSON nor a table.
    """

    name: str
    path: Path
    options: ReadOptions

    @property
    def paths(self) -> Sequence[Path]:
        return [self.path]

    def fingerprint(self) -> str:
        # The suffix changes how a table of one column is read.
        digest = xxhash.xxh3_128(b"tsv" if data_suffix(self.name) == ".tsv" else b"")
        try:
            with self.path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        except OSError as error:
            raise self._unreadable(error) from None
        if tags := files.read_tags(self.path):
            digest.update(json.dumps(tags).encode())
        return digest.hexdigest()

    def rows(self) -> Iterator[Row]:
        rows = files.unnest_questions(self._read(as_lines=False))
        if tags := files.read_tags(self.path):
            return (replace(row, value=files.with_standard_names(row.value, tags)) for row in rows)
        return rows

    def rows_or_lines(self) -> Iterator[Row]:
        """Return the rows or, for a text file without a data suffix, its lines, blank ones included."""
        return self._read(as_lines=data_suffix(self.name) not in DATA_SUFFIXES)

    def _read(self, as_lines: bool) -> Iterator[Row]:
        """Yield the rows, and turn read and decompression errors into an InputError that names the file."""
        try:
            yield from self._read_by_format(as_lines)
        except UnicodeError as error:
            cause = f"{self.name} cannot be decoded ({summarise(error)})"
            raise InputError(f"{cause}.\n{files.NAME_THE_ENCODING}.") from None
        except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
            # Libraries report a corrupt file with no errno, or with EINVAL if it made them seek to an invalid offset.
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise self._unreadable(error) from None
            raise InputError(f"{self.name} is damaged: {summarise(error)}.\nCopy or export it again.") from None

    def _unreadable(self, error: OSError) -> InputError:
        return system_refusal(f"{self.name} cannot be read", error, "Check its permissions, and its disk")

    def _read_by_format(self, as_lines: bool) -> Iterator[Row]:
        with files.open_bytes(self.path) as raw:
            start = raw.read(32)
            if start.startswith(files.ARROW_MAGIC):
                raw.seek(0)
                yield from files.read_arrow(raw, start)
                return
        if kind := next((kind for magic, kind in _UNREADABLE.items() if start.startswith(magic)), None):
            raise InputError(f"{self.name} is {kind}.\nGive the rows as JSON, JSONL, CSV, TSV, Parquet or Arrow.")
        with files.open_text(self.path, self.options.data_encoding) as file:
            opening = file.read(4096)
            file.seek(0)
            if "\0" in opening.rstrip("\0").partition("\n")[0]:
                raise InputError(
                    f"{self.name} is not UTF-8 text: its first line has NULs, as UTF-16 has.\n"
                    "Save the file as UTF-8, or name its encoding, as in --data_encoding utf-16-le."
                )
            is_json = re.match(r'[\s\ufeff]*(\{\s*["}]|\[\s*[{\]])', opening)
            suffix = data_suffix(self.name)
            if as_lines:
                yield from (Row.at_line(number, line.rstrip("\r\n")) for number, line in enumerate(file, 1))
            elif is_json or suffix in _JSON_SUFFIXES:
                yield from files.read_json(file, self.name)
            else:
                yield from read_table(file, self.name, self.options.score_header, suffix, self.options.column_names)


@dataclass(frozen=True)
class PythonSource:
    """Rows held in Python: a list of dicts, or a `datasets.Dataset`."""

    name: str
    items: Any
    paths: Sequence[Path] = ()

    def fingerprint(self) -> str:
        # A Dataset's own fingerprint is random after some transforms, so the rows themselves are hashed.
        digest = xxhash.xxh3_128()
        for row in self.rows():
            try:
                check_limits(row.value)
                digest.update(json.dumps(row.value, default=_to_jsonable).encode())
            except BadRow as bad_row:
                digest.update(bad_row.cause.encode())
            except (ValueError, TypeError):
                digest.update(ascii(row.value).encode())
        return digest.hexdigest()

    def rows(self) -> Iterator[Row]:
        if hasattr(self.items, "with_format"):
            rows = files.number_columnar_rows(_dataset_rows(self.items))
        else:
            rows = (Row(f"row {number}", item, number) for number, item in enumerate(self.items, 1))
        return files.unnest_questions(rows)


def _dataset_rows(dataset: Any) -> Iterable[dict[str, Any]]:
    # A format such as torch's only re-types the values, but `with_transform` decides what the rows are.
    if dataset.format["type"] != "custom":
        dataset = dataset.with_format(None)
    for columns in dataset.iter(batch_size=512):
        yield from (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))


def _to_jsonable(value: Any) -> Any:
    """Return a stand-in for a value that `json` cannot serialise: a list for an array, else a string."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def number_python_sources(sources: Sequence[Source]) -> list[Source]:
    """Return the sources with distinct names, if several of them are held in Python."""
    if sum(isinstance(source, PythonSource) for source in sources) < 2:
        return list(sources)
    return [
        replace(source, name=f"{source.name} {number}") if isinstance(source, PythonSource) else source
        for number, source in enumerate(sources, 1)
    ]


@dataclass(frozen=True)
class SlicedSource:
    """Rows `start` to `stop` of the concatenated parts. Each bound is a count, a negative count or a percentage."""

    name: str
    parts: tuple[Source, ...]
    start: str = ""
    stop: str = ""

    @property
    def paths(self) -> Sequence[Path]:
        return [path for part in self.parts for path in part.paths]

    def fingerprint(self) -> str:
        return combine_fingerprints([part.fingerprint() for part in self.parts], self.start, self.stop)

    def rows(self) -> Iterator[Row]:
        needs_count = re.search("[%-]", self.start + self.stop)
        span = self.span(sum(1 for _ in self._all_rows()) if needs_count else 0)
        return itertools.islice(self._all_rows(), span.start, span.stop)

    def span(self, num_rows: int) -> slice:
        """Return the bounds as row indices. `num_rows` matters only for percentages and negative counts."""

        def position(bound: str) -> int | None:
            if not bound:
                return None
            number = max(-_MAX_SLICE_BOUND, min(float(bound.removesuffix("%")), _MAX_SLICE_BOUND))
            count = min(round(number * num_rows / 100 if bound.endswith("%") else number), _MAX_SLICE_BOUND)
            return max(0, num_rows + count) if count < 0 else count

        return slice(position(self.start), position(self.stop))

    def _all_rows(self) -> Iterator[Row]:
        for part in self.parts:
            for row in part.rows():
                yield replace(row, place=f"{part.name}, {row.place}") if len(self.parts) > 1 else row


def data_suffix(name: str) -> str:
    """Return the file name's lower-case suffix, ignoring a final .gz."""
    return Path(name.lower().removesuffix(".gz")).suffix


def system_refusal(what: str, error: OSError, remedy: str) -> InputError:
    """Return an InputError that quotes the operating system's message.

    `remedy` is used unless the cause is the limit on open files.
    """
    if error.errno in (errno.EMFILE, errno.ENFILE):
        remedy = "Close some files, or raise the limit with `ulimit -n`"
    return InputError(f"{what}: {error.strerror or summarise(error)}.\n{remedy}.")


def combine_fingerprints(*parts: Any) -> str:
    """Return one hash of several JSON-serialisable values."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())
