"""Reads values out of a row, however they are named and typed, and records what became of each column."""

import ast
import datetime
import json
import math
import numbers
import re
import shlex
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial
from typing import Any

from adaptgrit.dataset.examples import BadRow, Cell, GroundedQuestion, Hints, Number, check_limits, plain_name, too_deep
from adaptgrit.dataset.readers.files import DECODER, NAME_THE_ENCODING, has_undecoded_bytes

_BOOLEANS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
_SURROGATE = re.compile("[\ud800-\udfff]")
# Matches a string or closing bracket as Python prints it, then any whitespace that alone parts it from the next item.
_PRINTED_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[\]}])(\s+(?=['"\[{]))?""")

# Columns that describe a row and are no part of its example. Leaving them out is listed, and gets no warning.
_METADATA = re.compile(
    r"(\w*_)?(id|ids|idx|index|uuid|url|hash|source|category|language|lang|split|license|timestamp|date)|(doc|q|p|u)id"
    r"|unnamed:_\d+|title|topic|domain|task|type|tags|dataset|subset|model|meta|metadata|version|created_at"
    r"|(pos|neg)_scores|answer_start|plausible_answers|model_written"
)


class Use(StrEnum):
    """The uses of a column that code acts on. Any other use is only shown in the report, and is a plain string."""

    NEGATIVE = "negative"
    LABEL = "label"
    SCORE = "score"
    LOSS_MARK = "loss mark"
    REASONING = "reasoning"
    MODEL_WRITTEN = "a mark of model-written rows"


@dataclass
class RowContext:
    """What the parsers of one row share: the reading flags and hints that they need, and what they have found.

    `ignored` holds the names of --ignore_columns. A key of a nested object is named by its path, as in messages.name.
    """

    ignored: frozenset[str] = frozenset()
    score_threshold: float | None = None
    hints: Hints = field(default_factory=Hints)
    # What each column that has been read is used as.
    uses: dict[str, str] = field(default_factory=dict)
    # For each object of the row, its keys that hold something and have not been read, by their plain names.
    unread: list[dict[str, str]] = field(default_factory=list)
    # Facts about the row that the report counts, such as why it trains one skill only.
    notes: list[str] = field(default_factory=list)
    # Set for a grounded row that has a known positive and an answer, or that is unanswerable.
    grounded: GroundedQuestion | None = None

    @property
    def left_out(self) -> list[str]:
        """The names of the columns and keys that are no part of the row's examples."""
        return list(dict.fromkeys(name for names in self.unread for name in names.values()))


class Fields(dict[str, Any]):
    """An object's values, keyed by `plain_name`. Where two keys normalise alike, the one that is not null counts.

    A parser takes what goes into an example with `use`. Whatever it does not take is named to the user as ignored.
    """

    def __init__(self, value: Any, what: str, context: RowContext | None = None, path: str = "") -> None:
        """`path` leads from the row to a nested object, and ends in a dot."""
        if not isinstance(value, Mapping):
            raise BadRow(f"{what} is {describe(value)}", "Make it an object with named fields")
        self.context, self._path = context or RowContext(), path
        self._typed_names: dict[str, str] = {}
        self._unread: dict[str, str] = {}
        self.context.unread.append(self._unread)
        for key, item in value.items():
            name, typed = plain_name(key), path + str(key).strip("\ufeff\u200b \t")
            if not is_empty(item):
                self._unread[name] = typed
            if self.context.ignored and plain_path(typed) in self.context.ignored:
                continue
            if self.get(name) is None:
                self[name], self._typed_names[name] = item, typed
            elif item is not None and item != self[name]:
                raise BadRow(f'{what} has two fields named "{name}"', "Rename or remove one of them")

    def first(self, *names: str) -> Any:
        """Return the value of the first of these fields that is present and not null; otherwise None."""
        return next((self[name] for name in names if self.get(name) is not None), None)

    def use(self, purpose: str, *names: str) -> Any:
        """Return `first(*names)`, and record that its field is used as `purpose`."""
        name = next((name for name in names if self.get(name) is not None), None)
        if name in self._unread:
            self.context.uses[self._unread.pop(name)] = purpose
        return self.get(name) if name else None

    def is_unread(self, name: str) -> bool:
        """Return whether the field holds something, and has been neither used nor ignored on purpose."""
        return name in self and name in self._unread

    def use_with_input(self, purpose: str, column: str) -> str:
        """Return the column's text, or "" if it has none. As in Alpaca, an "instruction" is followed by any "input"."""
        columns = [column, "input"] if column == "instruction" else [column]
        parts = [optional_text(self.use(purpose, name), f'"{name}"') for name in columns]
        return "\n\n".join(part for part in parts if part.strip())

    def list_names(self) -> str:
        """Return the first few field names, for an error message."""
        return ", ".join(quoted(self.name_of(name)) for name in list(self)[:12]) or "none"

    def name_of(self, name: str) -> str:
        """Return a field's name as the user typed it, after the path to its object."""
        return self._typed_names[name]

    def opener(self, name: str) -> "Opener":
        """Return the function that opens the objects which are nested in a field."""
        return partial(Fields, context=self.context, path=f"{self._typed_names.get(name, name)}.")


# Takes an object and its description for error messages.
Opener = Callable[[Any, str], Fields]


def is_blank(value: Any) -> bool:
    """Return whether the value is None, NaN, or text of only whitespace."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_empty(value: Any) -> bool:
    """Return whether the value is blank, or an empty list or object, also as a table cell spells those."""
    if isinstance(value, list | tuple | dict):
        return not value
    return is_blank(value) or (isinstance(value, Cell) and value in ("[]", "{}"))


def optional_text(value: Any, what: str) -> str:
    """Return the value as text, or "" if it is missing. `what` names the value in error messages.

    Numbers, dates and booleans count as text, written as they were typed where the format kept that.
    """
    if isinstance(value, bytes):
        value = value.decode("utf-8", "surrogateescape")
    if isinstance(value, str):
        # An undecodable byte is read as a lone surrogate.
        if not value.isascii() and (broken := _SURROGATE.search(value)):
            remedy = NAME_THE_ENCODING if has_undecoded_bytes(value) else "Fix it"
            raise BadRow(f"{what} has a broken character at position {broken.start() + 1}", remedy)
        return str(value)
    if is_blank(value):
        return ""
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, numbers.Number | datetime.date | datetime.time):
        return str(value)
    raise BadRow(f"{what} is {describe(value)}", "Make it text")


def required_text(value: Any, what: str) -> str:
    """Return the value as text, as `optional_text` does, but raise BadRow if it is blank."""
    text = optional_text(value, what)
    if not text.strip():
        raise BadRow(f"{what} is empty", "Give it some text")
    return text


def as_boolean(value: Any) -> bool | None:
    """Return True or False for 1, 0, true and false, whether text or not; otherwise None."""
    return _BOOLEANS.get(str(value).strip().lower())


def as_list(value: Any) -> list[Any] | None:
    """Return a list, a tuple or an array as a list, and None for anything else."""
    if isinstance(value, list | tuple):
        return list(value)
    return value.tolist() if getattr(value, "ndim", 0) else None


def as_items(value: Any) -> list[Any]:
    """Return a list's items, one other value as a list of it, and [] for a blank."""
    items = [] if is_blank(value) else as_list(value)
    return [value] if items is None else items


def list_of(value: Any, what: str) -> list[Any]:
    """Return the value as a list, which is empty if the value is blank. Raise BadRow if it is no list."""
    items = [] if is_blank(value) else as_list(parse_serialised(value))
    if items is None:
        raise BadRow(f"{what} is {describe(value)}", "Make it a list")
    return items


def plain_json(value: Any, what: str) -> Any:
    """Convert a tool schema or arguments to ordinary JSON values, with each `Number` as an int or a float."""
    if isinstance(value, Number):
        return int(value) if value.lstrip("-").isdigit() and len(value) < 1000 else float(value)
    if isinstance(value, Mapping):
        return {optional_text(key, what): plain_json(item, what) for key, item in value.items()}
    if (items := as_list(value)) is not None:
        return [plain_json(item, what) for item in items]
    return value if value is None or isinstance(value, int | float) else optional_text(value, what)


def parse_serialised(text: Any) -> Any:
    """Return the list or object in a text, written as JSON or as Python or NumPy prints it; else the value as it is.

    Use it for fields that are never plain text, and that tables and some exports store as a string.
    """
    if not isinstance(text, str) or not text.lstrip().startswith(("[", "{")):
        return text
    try:
        value = DECODER.decode(text)
    except RecursionError:
        raise too_deep() from None
    except ValueError:
        try:
            value = _evaluate_printed(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return text
    check_limits(value)
    return value


def _evaluate_printed(text: str) -> Any:
    # NumPy prints no commas, and Python would read ['a' 'b'] as one text.
    source = _PRINTED_ITEM.sub(lambda item: f"{item[1]}, " if item[2] else item[1], text.strip())
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(_WithoutArrays().visit(ast.parse(source, mode="eval")))


class _WithoutArrays(ast.NodeTransformer):
    """Replaces `array([...], dtype=...)`, as pandas prints a list within an object, with its list."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_array = isinstance(node.func, ast.Name) and node.func.id == "array" and node.args
        return self.visit(node.args[0]) if is_array else node


def parse_list_cell(value: Any) -> Any:
    """Return the list that a table cell holds in serialised form, and any other value unchanged.

    Only a list of texts counts, so that a passage such as [1] stays a passage.
    """
    if isinstance(value, Cell) and re.match(r"""\s*\[\s*(["'\[{]|\]\s*$)""", value):
        return parse_serialised(value)
    return value


def parse_structured_cell(value: Any) -> Any:
    """As `parse_list_cell`, but also return an object whose values are all lists, which is several passages."""
    if isinstance(value, Cell) and isinstance(parsed := parse_serialised(value), Mapping):
        return parsed if parsed and all(isinstance(item, list) for item in parsed.values()) else value
    return parse_list_cell(value)


def plain_path(name: str) -> str:
    """Normalise each part of a column's or nested key's name."""
    return ".".join(map(plain_name, name.split(".")))


def is_metadata(name: str) -> bool:
    return bool(_METADATA.fullmatch(plain_path(name).rpartition(".")[2]))


def describe(value: Any) -> str:
    """Return the value's type in words for an error message, such as "a list"."""
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    kinds = {Number: "a number", numbers.Number: "a number", str: "text", Mapping: "an object", list: "a list"}
    return next((wording for kind, wording in kinds.items() if isinstance(value, kind)), type(value).__name__)


def quoted(text: Any) -> str:
    """Quote a value for an error message, cut to 40 characters so that a whole passage cannot bury the rest."""
    text = str(text)
    return f'"{text}"' if len(text) <= 40 else f'"{text[:40]}…"'


def ignoring(*names: str) -> str:
    """Return the flag that leaves these columns out, as it is typed in a shell."""
    return shlex.join(["--ignore_columns", *names])
