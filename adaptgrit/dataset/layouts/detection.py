"""Chooses a row's layout from its field names."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

from adaptgrit.config.settings import ReadingConfig
from adaptgrit.dataset.examples import BadRow, DroppedRow, Example, Pair
from adaptgrit.dataset.layouts import conversations, pairs
from adaptgrit.dataset.layouts.fields import Fields, as_boolean, is_blank, quoted
from adaptgrit.dataset.rows import Row, check_limits, plain_name
from adaptgrit.dataset.tokenization.store import Summary

DATASET_FIELD = "--dataset_field"
RETRIEVAL_FIELD = "--retrieval_field"
TEXT_FIELD = "--text_field"


@dataclass(frozen=True)
class Layout:
    """A data layout: the columns that identify it, and the function that parses a row of it."""

    name: str
    columns: tuple[str, ...]
    read: Callable[[Fields], Example]


def _pair_layout(name: str, query: str, positive: str) -> Layout:
    return Layout(name, (query, positive), partial(pairs.read_labelled, query=query, positive=positive))


def _exchange_layout(name: str, prompt: str, response: str) -> Layout:
    return Layout(name, (prompt, response), partial(conversations.read_exchange, prompt=prompt, response=response))


# Order matters: a row gets the first layout whose columns it has.
LAYOUTS = (
    Layout("ms-swift", ("messages", "positive_messages"), pairs.read_swift),
    Layout("query/pos", ("query", "pos"), pairs.read_standard),
    _pair_layout("Tevatron", "query", "positive_passages"),
    _pair_layout("sentence-transformers", "anchor", "positive"),
    _pair_layout("sentence-transformers", "query", "positive"),
    Layout("messages", ("messages",), partial(conversations.read_messages, column="messages")),
    Layout("ShareGPT", ("conversations",), partial(conversations.read_messages, column="conversations")),
    Layout("Alpaca", ("instruction", "output"), conversations.read_alpaca),
    Layout("prompt/completion", ("prompt", "completion"), conversations.read_prompt_completion),
)
_AMBIGUOUS = (("query", "response"), ("query", "answer"), ("question", "answer"))
_TEXT = Layout("text", ("text",), conversations.read_text)
# Beside one of these, "text" is more likely half of an example than the whole.
_PARTNERS_OF_TEXT = {"query", "question", "anchor", "prompt", "instruction", "pos", "positive", "answer", "summary"}


@dataclass(frozen=True)
class LayoutReader:
    """Detects each row's layout and parses it into examples.

    `mode` settles layouts that could serve either objective. The `*_field` values are the column names from the flags
    of the same names.
    """

    mode: str = "auto"
    dataset_field: tuple[str, ...] = ()
    retrieval_field: tuple[str, ...] = ()
    text_field: str | None = None
    # Whether a pair comes with its teacher's scores. Otherwise those columns are not looked at.
    reads_scores: bool = False

    @classmethod
    def for_flags(cls, mode: str, reading: ReadingConfig, reads_scores: bool = False) -> Self:
        return cls(mode, reading.dataset_field, reading.retrieval_field, reading.text_field, reads_scores)

    def read_examples(self, row: Row, summary: Summary) -> list[Example]:
        """Return the row's examples that the mode trains on, and count its layouts and drops in `summary`."""
        if isinstance(row.value, DroppedRow):
            summary.dropped[str(row.value)] += 1
            return []
        fields, layouts = self.detect(row)
        examples: list[Example] = []
        for layout in layouts:
            summary.layouts[layout.name] += 1
            try:
                example = layout.read(fields)
            except DroppedRow as reason:
                summary.dropped[str(reason)] += 1
                continue
            mode_that_skips_it = "generative" if isinstance(example, Pair) else "embedding"
            if self.mode == mode_that_skips_it:
                summary.dropped[f"not used by --mode {self.mode}"] += 1
            elif self.reads_scores and isinstance(example, Pair):
                examples.append(pairs.with_teacher_scores(example, fields))
            else:
                examples.append(example)
        return examples

    def detect(self, row: Row) -> tuple[Fields, list[Layout]]:
        """Return the row's fields and its layout, or several layouts if several flags map its columns."""
        if isinstance(row.value, BadRow):
            raise row.value
        check_limits(row.value)
        fields = Fields(row.value, "the row")
        _refuse_table_by_columns(fields)
        mapped = self._matching(self._flag_layouts, fields)
        # As in TRL, "text" is ignored in a row that also has messages or a completion.
        if self.text_field == "text" and fields.first("messages", "conversations", "completion") is not None:
            mapped = [layout for layout in mapped if layout.name != TEXT_FIELD]
        if mapped:
            return fields, mapped
        _refuse_preferences(fields)
        if known := self._matching(LAYOUTS, fields):
            # A table that holds rows of several layouts has every layout's columns in every row.
            filled = [layout for layout in known if not any(is_blank(fields[name]) for name in layout.columns)]
            others = [name for layout in known for name in layout.columns]
            if not is_blank(fields.get("text")) and all(is_blank(fields[name]) for name in others):
                return fields, [_TEXT]
            return fields, (filled or known)[:1]
        return fields, [self._resolve_unclear(fields)]

    def score_header(self, names: Sequence[str]) -> int:
        """Return the column count of the widest layout that these names complete, or 0 if they complete none."""
        present = {plain_name(name) for name in names}
        known = [layout.columns for layout in (*self._flag_layouts, *LAYOUTS, _TEXT)] + [
            *_AMBIGUOUS,
            ("chosen", "rejected"),
        ]
        return max((len(columns) for columns in known if present.issuperset(columns)), default=0)

    @cached_property
    def _flag_layouts(self) -> list[Layout]:
        """The layouts that --retrieval_field, --dataset_field and --text_field define."""
        layouts = []
        if self.retrieval_field:
            query, positive, *negatives = columns = tuple(map(plain_name, self.retrieval_field))
            read = partial(pairs.read_labelled, query=query, positive=positive, negatives=negatives)
            layouts.append(Layout(RETRIEVAL_FIELD, columns, read))
        if self.dataset_field:
            layouts.append(_exchange_layout(DATASET_FIELD, *map(plain_name, self.dataset_field)))
        if self.text_field:
            column = plain_name(self.text_field)
            layouts.append(Layout(TEXT_FIELD, (column,), partial(conversations.read_text, column=column)))
        return layouts

    @staticmethod
    def _matching(layouts: Sequence[Layout], names: Collection[str]) -> list[Layout]:
        return [layout for layout in layouts if all(column in names for column in layout.columns)]

    def _resolve_unclear(self, fields: Fields) -> Layout:
        """Return the layout of a row that matches none in LAYOUTS, or raise a BadRow that says what to change."""
        found = ", ".join(map(quoted, list(fields)[:12])) or "none"
        for first, second in _AMBIGUOUS:
            if first in fields and second in fields:
                if self.mode in ("embedding", "generative"):
                    return (_pair_layout if self.mode == "embedding" else _exchange_layout)(
                        f"{first}/{second}", first, second
                    )
                raise BadRow(
                    f"the columns ({found}) could teach answering or retrieval",
                    f"Pass {DATASET_FIELD} {first} {second} to answer, "
                    f"{RETRIEVAL_FIELD} {first} {second} to retrieve, or both",
                )
        if "text" in fields and _PARTNERS_OF_TEXT.isdisjoint(fields):
            return _TEXT
        if fields.keys() == {"query_id", "corpus_id", "score"}:
            raise BadRow("the row is a BEIR judgement, which holds no text", "Give the folder that holds qrels/")
        for name in ("data", "rows", "examples", "train"):
            if isinstance(inner := fields.get(name), list) and inner and isinstance(inner[0], Mapping):
                raise BadRow(f'the rows seem to be inside "{name}"', "Save that list alone, or one row per line")
        raise BadRow(
            f"the columns ({found}) match no known layout{self._near_miss(fields)}",
            f'Use "query" and "pos", or "messages", or name yours with {DATASET_FIELD} PROMPT RESPONSE or '
            f"{RETRIEVAL_FIELD} QUERY POSITIVE",
        )

    def _near_miss(self, fields: Fields) -> str:
        """Return a hint that names a column missing from a partly matched layout, or "" if there is none."""
        for layout in (*self._flag_layouts, *LAYOUTS):
            present = [column for column in layout.columns if column in fields]
            if absent := [column for column in layout.columns if present and column not in fields]:
                return f': "{absent[0]}" is missing beside "{present[0]}"'
        return ""


def _refuse_table_by_columns(fields: Fields) -> None:
    """Raise BadRow for the default form of pandas' `to_json`: per column, an object from row number to value."""
    if fields and all(isinstance(cells, dict) and str(next(iter(cells), "")).isdigit() for cells in fields.values()):
        raise BadRow(
            "the row is a whole table, stored column by column", 'Save it with to_json(orient="records", lines=True)'
        )


def _refuse_preferences(fields: Fields) -> None:
    """Raise BadRow for preference data: a "chosen" column, or a boolean "label" on a reply."""
    label = fields.get("label")
    # Beside whole conversations, a label of 0 or 1 is as likely a class as a preference.
    is_labelled = as_boolean(label) is not None and (
        not is_blank(fields.get("completion"))
        or (str(label).strip().isalpha() and fields.first("messages", "conversations", "output") is not None)
    )
    if is_labelled or not is_blank(fields.get("chosen")):
        raise BadRow(
            f'"{"label" if is_labelled else "chosen"}" marks preference data, which adaptgrit does not train on',
            'Keep the good replies only, as "messages" or as "prompt" and "completion"',
        )
