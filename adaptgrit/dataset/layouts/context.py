"""What a row is read with, besides its own values, and the record of what became of each of its columns."""

import re
import shlex
from dataclasses import dataclass, field

from adaptgrit.dataset.examples import GroundedQuestion
from adaptgrit.dataset.rows import Hints, plain_name

# Columns that describe a row and are no part of its example. Leaving them out is listed, and gets no warning.
_HARMLESS = re.compile(
    r"(\w*_)?(id|ids|idx|index|uuid|url|hash|source|category|language|lang|split|license|timestamp|date)|(doc|q|p|u)id"
    r"|unnamed:_\d+|title|topic|domain|task|type|tags|dataset|subset|model|meta|metadata|version|created_at"
    r"|(pos|neg)_scores|answer_start|plausible_answers|model_written"
)


@dataclass
class RowContext:
    """`ignored` holds the names of --ignore_columns, and `hints` what the source's other rows say about this one.

    A key of a nested object is named by its path, as in messages.name.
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


def plain_path(name: str) -> str:
    """Normalise each part of a column's or nested key's name."""
    return ".".join(map(plain_name, name.split(".")))


def is_harmless(name: str) -> bool:
    return bool(_HARMLESS.fullmatch(plain_path(name).rpartition(".")[2]))


def ignoring(*names: str) -> str:
    """Return the flag that leaves these columns out, as it is typed in a shell."""
    return shlex.join(["--ignore_columns", *names])
