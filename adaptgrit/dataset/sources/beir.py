"""Reads a BEIR folder as rows of the standard retrieval layout."""

import contextlib
import dataclasses
import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from adaptgrit.dataset.examples import BadRow, DroppedRow
from adaptgrit.dataset.layouts.fields import Fields, optional_text, quoted, required_text
from adaptgrit.dataset.rows import Row, plain_name
from adaptgrit.dataset.sources.source import DATA_SUFFIXES, FileSource, ReadOptions, combine_fingerprints, data_suffix
from adaptgrit.errors import InputError

_QRELS_COLUMNS = ("query-id", "corpus-id", "score")
_CONTENTS = "A BEIR folder holds corpus.jsonl, queries.jsonl and qrels/."


def is_beir(folder: Path) -> bool:
    """Return whether the folder has at least two of corpus.jsonl, queries.jsonl and qrels/.

    Two are enough, or a folder that lacks one would be trained on as raw text.
    """
    has_files = [any(folder.glob(f"{name}.jsonl*")) for name in ("corpus", "queries")]
    return all(has_files) or (any(has_files) and (folder / "qrels").is_dir())


@dataclass(frozen=True)
class BeirSource:
    """One split of a BEIR folder, with a row per query.

    A passage with a score above 0 is a positive, and one judged 0 or less is a hard negative.
    """

    name: str
    corpus: FileSource
    queries: FileSource
    qrels: FileSource

    def fingerprint(self) -> str:
        return combine_fingerprints(*(file.fingerprint() for file in (self.corpus, self.queries, self.qrels)))

    def rows(self) -> Iterator[Row]:
        judgements = self.read_judgements()
        # Only judged passages are kept, since a corpus can have millions.
        passages = read_by_id(self.corpus, {passage for scores in judgements.values() for passage in scores})
        queries = read_by_id(self.queries, judgements)
        for query, scores in judgements.items():
            value: Any
            if not any(score > 0 for score in scores.values()):
                value = DroppedRow("no passage scored above 0")
            elif query not in queries:
                value = BadRow("queries.jsonl has no such id", "Add the query, or remove it from the qrels")
            elif absent := [passage for passage in scores if passage not in passages]:
                value = BadRow(f'corpus.jsonl has no id "{absent[0]}"', "Add the passage, or remove it from the qrels")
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
        for place, fields in _fields_of(self.qrels):
            try:
                query, passage, score = _parse_judgement(fields)
            except BadRow as bad_row:
                raise InputError(f"{self.qrels.name}, {place}: {bad_row.cause}.\n{bad_row.remedy}.") from None
            judgements.setdefault(query, {})[passage] = score
        return judgements


def open_beir(folder: Path, split: str | None, preferred: Sequence[str], options: ReadOptions) -> BeirSource:
    """Return the source for `split` or, without one, for the only split or the first of `preferred` that exists."""
    files = [path for path in sorted(folder.glob("qrels/[!.]*")) if data_suffix(path.name) in DATA_SUFFIXES]
    if not (splits := {path.name.partition(".")[0]: path for path in files}):
        raise InputError(f"{folder} has no qrels/*.tsv.\n{_CONTENTS}")
    wanted = preferred
    if split:
        wanted = [split]
    elif len(splits) == 1:
        wanted = list(splits)
    chosen = next((name for name in wanted if name in splits), None)
    if chosen is None:
        raise InputError(
            f"{folder} has no qrels/{wanted[0]}.tsv; its splits are: {', '.join(splits)}.\n"
            f"Name one, as in {folder}@{next(iter(splits))}."
        )

    def find(name: str) -> FileSource:
        if (path := next(folder.glob(f"{name}*"), None)) is None:
            raise InputError(f"{folder} has no {name}.\n{_CONTENTS}")
        return FileSource(str(path), path, options)

    qrels_options = dataclasses.replace(
        options, score_header=lambda names: len({*map(plain_name, _QRELS_COLUMNS)} & {*map(plain_name, names)})
    )
    qrels = FileSource(str(splits[chosen]), splits[chosen], qrels_options)
    return BeirSource(f"{folder}@{chosen}", find("corpus.jsonl"), find("queries.jsonl"), qrels)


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
    raise BadRow(
        f'"score" is {quoted(score) if score else "empty"}', "Make it a number, such as 1 for relevant and 0 for not"
    )


def _fields_of(file: FileSource) -> Iterator[tuple[str, Fields]]:
    """Yield each row's location and fields. Raise InputError at a bad row."""
    for row in file.rows():
        try:
            if isinstance(row.value, BadRow):
                raise row.value
            fields = Fields(row.value, "the row")
        except BadRow as bad_row:
            raise InputError(f"{file.name}, {row.place}: {bad_row.cause}.\n{bad_row.remedy}.") from None
        yield row.place, fields


def read_by_id(file: FileSource, wanted: Container[str]) -> dict[str, dict[str, Any]]:
    """Return {id: {"title", "text"}} for the rows of a corpus or queries file whose id is in `wanted`."""
    found = {}
    for _, fields in _fields_of(file):
        if (identifier := str(fields.get("_id", fields.get("id"))).strip()) in wanted:
            found[identifier] = {"title": fields.get("title"), "text": fields.get("text")}
    return found
