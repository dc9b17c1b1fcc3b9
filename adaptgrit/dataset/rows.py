"""The raw row that file readers yield, and the limits on its size and nesting."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from adaptgrit.dataset.examples import BadRow, Text

MAX_ROW_CHARACTERS = 16 * 2**20
MAX_NESTING = 64
_PLACE = re.compile(r"(?:^|, )(?:line|row) (\d+)")


class Number(str):
    """A JSON number as it was typed, so that 1.50 stays 1.50 where text is wanted."""


class Cell(str):
    """The text of a CSV or TSV cell, which may be a serialised list."""


@dataclass(frozen=True)
class Distraction:
    """Other rows' passages for a grounded row's prompt, and the index among them of its own, which None leaves out."""

    passages: tuple[str, ...]
    own_index: int | None


@dataclass(frozen=True)
class Hints:
    """What the rest of a source says about one row. See `layouts.survey`."""

    # Whether some row has a question, a context and an answer.
    has_contexts: bool = False
    # The lowest and the highest value of each column of graded labels or scores.
    graded: dict[str, tuple[float, float]] = field(default_factory=dict)
    # Whether the row's question is also put to many other contexts.
    is_generic: bool = False
    # Passages that other rows label as non-matches of this row's query.
    negatives: tuple[Text, ...] = ()
    # Whether the row is a non-match that another row takes as a negative.
    is_kept_as_negative: bool = False
    distraction: Distraction | None = None


@dataclass(frozen=True)
class Row:
    """One unparsed row. `place` is its location for messages, such as "line 12".

    A reader may give a BadRow or DroppedRow as `value`, to report that row and go on reading.
    """

    place: str
    value: Any
    hints: Hints = Hints()

    def line(self, number: int) -> int:
        """Return the line on which the row with this index begins or, in a source without lines, its number from 1."""
        found = _PLACE.findall(self.place)
        return int(found[-1]) if found else number + 1


def too_large() -> BadRow:
    return BadRow(f"the row is longer than {MAX_ROW_CHARACTERS:,} characters", "Split it into several rows")


def too_deep() -> BadRow:
    return BadRow(f"the row is nested more than {MAX_NESTING} levels deep", "Flatten it")


def check_limits(value: Any) -> int:
    """Return the size of the value in characters. Raise BadRow if it is too large or too deeply nested."""
    level, num_characters = [value], 0
    for _ in range(MAX_NESTING + 1):
        below: list[Any] = []
        for item in level:
            if isinstance(item, str):
                num_characters += len(item)
            elif isinstance(item, dict | list | tuple):
                below.extend(item.values() if isinstance(item, dict) else item)
        # Each nested value counts as one character, which also bounds the work on a list that contains itself.
        num_characters += len(below)
        if num_characters > MAX_ROW_CHARACTERS:
            raise too_large()
        if not (level := below):
            return num_characters
    raise too_deep()


@lru_cache(maxsize=4096)
def plain_name(name: Any) -> str:
    """Normalise a column or role name: lower case, trimmed, with underscores for spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", str(name).replace("\ufeff", "").replace("\u200b", "").strip().lower())
