"""Reads a BEIR folder, in its original form or as MTEB's Parquet shards, as rows of the standard retrieval layout."""

import contextlib
import logging
import math
import re
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from adaptgrit.dataset.examples import BadRow, DroppedRow, Row, plain_name
from adaptgrit.dataset.layouts.fields import Fields, optional_text, quoted, required_text
from adaptgrit.dataset.readers.source import (
    DATA_SUFFIXES,
    FileSource,
    ReadOptions,
    Source,
    combine_fingerprints,
    data_suffix,
)
from adaptgrit.utils.errors import InputError

logger = logging.getLogger(__name__)

_QRELS_COLUMNS = ("query-id", "corpus-id", "score")
_CONTENTS = "A BEIR folder holds corpus.jsonl, queries.jsonl and qrels/, or Parquet in corpus/, queries/ and qrels/."
# The Hub's name for a shard of a split. Older uploads end it with a hash.
_SHARD = re.compile(r"(?P<split>.+)-(?P<index>\d{5})-of-(?P<total>\d{5})(-\w+)?\.parquet")


def is_beir(folder: Path) -> bool:
    """Return whether the folder has at least two of a corpus, queries and qrels.

    Two are enough, or a folder that lacks one would be trained on as raw text. Parquet files must also have an id
    column, since any data set may have a folder named corpus.
    """
    has_texts = [
        any(folder.glob(f"{part}.jsonl*")) or not _columns(_parquet_files(folder, part)).isdisjoint(("_id", "id"))
        for part in ("corpus", "queries")
    ]
    return all(has_texts) or (any(has_texts) and ((folder / "qrels").is_dir() or bool(_qrels_files(folder))))


@dataclass(frozen=True)
class BeirSource:
    """One split of a BEIR folder, with a row per query.

    A passage with a score above 0 is a positive, and one judged 0 or less is a hard negative.
    """

    name: str
    corpus: Source
    queries: Source
    qrels: Source

    @property
    def paths(self) -> Sequence[Path]:
        return [*self.corpus.paths, *self.queries.paths, *self.qrels.paths]

    def fingerprint(self) -> str:
        return combine_fingerprints(*(file.fingerprint() for file in (self.corpus, self.queries, self.qrels)))

    def rows(self) -> Iterator[Row]:
        judgements = self.read_judgements()
        # Only judged passages are kept, since a corpus can have millions.
        passages = _read_by_id(self.corpus, {passage for scores in judgements.values() for passage in scores})
        queries = _read_by_id(self.queries, judgements)
        folder = f"{self.name.rpartition('@')[0]}/"
        corpus_name, queries_name = (source.name.removeprefix(folder) for source in (self.corpus, self.queries))
        for query, scores in judgements.items():
            value: Any
            if not any(score > 0 for score in scores.values()):
                value = DroppedRow("no passage scored above 0")
            elif query not in queries:
                value = BadRow(f"{queries_name} has no such id", "Add the query, or remove it from the qrels")
            elif absent := [passage for passage in scores if passage not in passages]:
                value = BadRow(f'{corpus_name} has no id "{absent[0]}"', "Add the passage, or remove it from the qrels")
            else:
                value = {
                    "query": queries[query].get("text"),
                    "pos": [passages[passage] for passage, score in scores.items() if score > 0],
                    "neg": [passages[passage] for passage, score in scores.items() if score <= 0],
                }
            yield Row(f'query "{query}"', value)

    def read_judgements(self) -> dict[str, dict[str, float]]:
        """Return the qrels as {query id: {passage id: score}}."""
        judgements: dict[str, dict[str, float]] = {}
        for query, passage, score in _parse_rows(self.qrels, _parse_judgement):
            judgements.setdefault(query, {})[passage] = score
        return judgements


def open_beir(folder: Path, split: str | None, preferred: Sequence[str], options: ReadOptions) -> BeirSource:
    """Return the source for `split` or, without one, for the only split or the first of `preferred` that exists."""
    files = _qrels_files(folder)
    splits = _by_split(files)
    if not splits:
        raise InputError(f"{folder} has no qrels/*.tsv.\n{_CONTENTS}")
    wanted = preferred
    if split:
        wanted = [split]
        # A file's whole name also serves as a split.
        if named := [path for path in files if path.name.partition(".")[0] == split]:
            splits[split] = named[-1:]
    elif len(splits) == 1:
        wanted = list(splits)
    chosen = next((name for name in wanted if name in splits), None)
    if chosen is None:
        absent = f"split {wanted[0]}" if data_suffix(files[0].name) == ".parquet" else f"qrels/{wanted[0]}.tsv"
        raise InputError(
            f"{folder} has no {absent}; its splits are: {', '.join(splits)}.\n"
            f"Name one, as in {folder}@{next(iter(splits))}."
        )
    qrels_options = ReadOptions(_count_qrels_columns, options.data_encoding)
    # One shard that is named in full need not be complete.
    if chosen in _by_split(files):
        _check_complete(splits[chosen])
    for extra in ("instruction", "top_ranked"):
        if _parquet_files(folder, extra):
            logger.warning("%s is not used: only the corpus, the queries and the qrels are read.", folder / extra)
    corpus, queries = (open_texts(folder, part, options, chosen) for part in ("corpus", "queries"))
    return BeirSource(f"{folder}@{chosen}", corpus, queries, _open_files(splits[chosen], qrels_options))


def open_texts(folder: Path, part: str, options: ReadOptions, split: str | None = None) -> Source:
    """Return the source for a BEIR folder's "corpus" or "queries".

    MTEB stores them either once or for each split. Where several are stored and `split` is not one of them, test or
    else the first is read, with a warning.
    """
    if path := next(folder.glob(f"{part}.jsonl*"), None):
        return FileSource(str(path), path, options)
    splits = _by_split(_parquet_files(folder, part))
    if not splits:
        raise InputError(f"{folder} has no {part}.jsonl.\n{_CONTENTS}")
    chosen = next(name for name in (split, part, "test", *splits) if name and name in splits)
    if chosen not in (split, part) and len(splits) > 1:
        logger.warning("%s holds the splits %s, and only %s is read.", folder / part, ", ".join(splits), chosen)
    _check_complete(splits[chosen])
    return _open_files(splits[chosen], options)


def _parquet_files(folder: Path, part: str) -> list[Path]:
    """Return the file PART.parquet, or else the Parquet files in the folder PART."""
    return sorted(folder.glob(f"{part}.parquet")) or sorted(folder.glob(f"{part}/[!.]*.parquet"))


def _qrels_files(folder: Path) -> list[Path]:
    """Return the files of qrels/, or else the Parquet files with a qrels' columns in one of MTEB's other places."""
    if files := [path for path in sorted(folder.glob("qrels/[!.]*")) if data_suffix(path.name) in DATA_SUFFIXES]:
        return files
    places = (_parquet_files(folder, part) for part in ("qrels", "data", "default"))
    return next((files for files in places if "corpus_id" in _columns(files)), [])


def _columns(files: Sequence[Path]) -> set[str]:
    """Return the column names of the first of the Parquet files that can be read."""
    for path in files:
        with contextlib.suppress(OSError, pa.ArrowException):
            return {plain_name(name) for name in pq.read_schema(path).names}
    return set()


def _count_qrels_columns(header: Sequence[str]) -> int:
    return len({*map(plain_name, _QRELS_COLUMNS)} & {*map(plain_name, header)})


def _by_split(files: Sequence[Path]) -> dict[str, list[Path]]:
    """Group files by split. A file that is named after a split, such as test.tsv, takes the place of its shards."""
    shards: dict[str, list[Path]] = {}
    whole = {}
    for path in files:
        if match := _SHARD.fullmatch(path.name):
            shards.setdefault(match["split"], []).append(path)
        else:
            whole[path.name.partition(".")[0]] = [path]
    return shards | whole


def _check_complete(files: Sequence[Path]) -> None:
    """Raise InputError unless the files are the very shards that their names count, since a gap would skew scores."""
    shards = [match for path in files if (match := _SHARD.fullmatch(path.name))]
    for shard in shards:
        if not int(shard["total"]) == len(shards) == len({each["index"] for each in shards}):
            raise InputError(
                f"{files[0].parent} has {len(shards)} of the split {shard['split']}'s shards, "
                f"where {shard[0]} says {int(shard['total'])}.\n"
                "Download the missing shards, and remove any of another version."
            )


def _open_files(paths: Sequence[Path], options: ReadOptions) -> Source:
    """Return one source for a split's files."""
    files = tuple(FileSource(str(path), path, options) for path in paths)
    if len(files) == 1:
        return files[0]
    return _Shards(str(paths[0].with_name(_SHARD.sub(r"\g<split>-*.parquet", paths[0].name))), files)


@dataclass(frozen=True)
class _Shards:
    """The files of one split, read in order as one source."""

    name: str
    files: tuple[FileSource, ...]

    def fingerprint(self) -> str:
        return combine_fingerprints(*(file.fingerprint() for file in self.files))

    @property
    def paths(self) -> Sequence[Path]:
        return [file.path for file in self.files]

    def rows(self) -> Iterator[Row]:
        for file in self.files:
            yield from (Row(f"{row.place} of {file.path.name}", row.value, row.start) for row in file.rows())


def _parse_rows(file: Source, parse: Callable[[Fields], Any]) -> Iterator[Any]:
    """Yield what `parse` makes of each row. Raise InputError at a bad row."""
    for row in file.rows():
        try:
            if isinstance(row.value, BadRow):
                raise row.value
            yield parse(Fields(row.value, "the row"))
        except BadRow as bad_row:
            raise bad_row.at(f"{file.name}, {row.place}") from None


def _parse_judgement(fields: Fields) -> tuple[str, str, float]:
    """Return the query id, passage id and score of a qrels row."""
    if absent := [column for column in _QRELS_COLUMNS if plain_name(column) not in fields]:
        raise BadRow(f'there is no column "{absent[0]}"', "Give the file a header of query-id, corpus-id and score")
    query, passage = (required_text(fields[plain_name(name)], f'"{name}"').strip() for name in _QRELS_COLUMNS[:2])
    score = optional_text(fields["score"], '"score"')
    # NaN is neither above 0 nor at most 0, so its passage would vanish.
    with contextlib.suppress(ValueError):
        if math.isfinite(number := float(score)):
            return query, passage, number
    cause = f'"score" is {quoted(score) if score else "empty"}'
    raise BadRow(cause, "Make it a number, such as 1 for relevant and 0 for not")


def _read_by_id(file: Source, wanted: Container[str]) -> dict[str, dict[str, Any]]:
    """Return {id: {"title", "text"}} for the rows of a corpus or queries file whose id is in `wanted`."""
    found = {}
    for fields in _parse_rows(file, lambda fields: fields):
        identifier = str(fields.first("_id", "id")).strip()
        if identifier in wanted:
            found[identifier] = {"title": fields.get("title"), "text": fields.get("text")}
    return found
