"""Reading values out of a row: names without their case, text as it was typed, lists however they were stored."""

import ast
import datetime
import json
import math
import numbers
import re
import warnings
from collections.abc import Mapping
from typing import Any

from adaptgrit.dataset.examples import BadRow
from adaptgrit.dataset.rows import Cell, Number, check_limits, plain_name, too_deep
from adaptgrit.dataset.sources.json_rows import DECODER

# A string or a closing bracket as Python prints it, and any gap with no comma between it and a next item.
_PRINTED_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[\]}])(\s+(?=['"\[{]))?""")


class Fields(dict[str, Any]):
    """An object's values by plain name. Of names that are then equal, the one with a value counts."""

    def __init__(self, value: Any, what: str) -> None:
        if not isinstance(value, Mapping):
            raise BadRow(f"{what} is {describe(value)}", "Make it an object with named fields")
        for key, item in value.items():
            name = plain_name(key)
            if self.get(name) is None:
                self[name] = item
            elif item is not None and item != self[name]:
                raise BadRow(f'{what} has two fields named "{name}"', "Rename or remove one of them")

    def first(self, *names: str) -> Any:
        return next((self[name] for name in names if self.get(name) is not None), None)


def describe(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    kinds = {Number: "a number", numbers.Number: "a number", str: "text", Mapping: "an object", list: "a list"}
    return next((wording for kind, wording in kinds.items() if isinstance(value, kind)), type(value).__name__)


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def optional_text(value: Any, what: str) -> str:
    """Numbers, dates and booleans count as text, spelled as they were typed where the format kept that."""
    if isinstance(value, bytes):
        value = value.decode("utf-8", "surrogateescape")
    if isinstance(value, str):
        if not value.isascii():
            _check_encodable(value, what)
        return str(value)
    if is_blank(value):
        return ""
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, numbers.Number | datetime.date | datetime.time):
        return str(value)
    raise BadRow(f"{what} is {describe(value)}", "Make it text")


def required_text(value: Any, what: str) -> str:
    text = optional_text(value, what)
    if not text.strip():
        raise BadRow(f"{what} is empty", "Give it some text")
    return text


def _check_encodable(text: str, what: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(
            f"{what} has a broken character at position {error.start + 1}", "Mend it, and save the file as UTF-8"
        ) from None


def as_list(value: Any) -> list[Any] | None:
    """None for anything that is not a list, a tuple or an array."""
    if isinstance(value, list | tuple):
        return list(value)
    return value.tolist() if getattr(value, "ndim", 0) else None


def parse_spelled(text: str) -> Any:
    """The list or object that a text spells, as JSON or as Python or NumPy prints it; otherwise the text itself."""
    if not text.lstrip().startswith(("[", "{")):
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
        return ast.literal_eval(source)


def unspell(value: Any) -> Any:
    """A cell is a list only if it spells one of texts, so that a passage such as [1] stays a passage."""
    if isinstance(value, Cell) and re.match(r"""\s*\[\s*(["'\[{]|\]\s*$)""", value):
        return parse_spelled(value)
    return value


def quoted(text: Any) -> str:
    """For a message, in which a whole passage that stands where a name should would bury the rest."""
    return f'"{text}"' if len(text := str(text)) <= 40 else f'"{text[:40]}…"'


def structured(value: Any) -> Any:
    """For fields that are never plain text, and that tables and some exports store as a string."""
    return parse_spelled(value) if isinstance(value, str) else value


def list_of(value: Any, what: str) -> list[Any]:
    items = [] if is_blank(value) else as_list(structured(value))
    if items is None:
        raise BadRow(f"{what} is {describe(value)}", "Make it a list")
    return items


def plain_json(value: Any, what: str) -> Any:
    """Tool schemas and arguments as a program would hold them, with numbers as numbers."""
    if isinstance(value, Number):
        return int(value) if value.lstrip("-").isdigit() and len(value) < 1000 else float(value)
    if isinstance(value, Mapping):
        return {optional_text(key, what): plain_json(item, what) for key, item in value.items()}
    if (items := as_list(value)) is not None:
        return [plain_json(item, what) for item in items]
    return value if value is None or isinstance(value, int | float) else optional_text(value, what)


def as_boolean(value: Any) -> bool | None:
    """True or False for 1, 0, true and false however they are typed; otherwise None."""
    return {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}.get(
        str(value).strip().lower()
    )
