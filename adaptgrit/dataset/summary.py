"""The counts that describe a source: its rows, its columns and its lengths."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from adaptgrit.dataset.examples import BadRow
from adaptgrit.dataset.layouts.fields import Use

# Rows may have keys without end, as where ids are keys. Past this many, the rest are counted under `_MORE_COLUMNS`.
_MAX_COLUMNS_NAMED = 200
_MORE_COLUMNS = "(others)"
# The one note that `train` also warns of.
LOST_EVIDENCE = "whose answer is cut out of its passage by --passage_max_len"


@dataclass
class Summary:
    """Counts of a source's rows: read, bad, dropped and truncated.

    `lengths` counts the sequences of each kind by their length before truncation.
    """

    num_rows: int = 0
    num_bad_rows: int = 0
    # Conversations that went through the chat template, as opposed to raw text.
    num_chats: int = 0
    num_with_calls: int = 0
    # Conversations that were dropped because --generative_max_len ends before their first reply.
    num_too_long: int = 0
    # Sequences so long that only their start was tokenised.
    num_estimated_lengths: int = 0
    # The location, cause and remedy of the first bad row.
    first_bad_row: list[str] = field(default_factory=list)
    layouts: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    truncated: Counter[str] = field(default_factory=Counter)
    # Other facts about rows, in the words of the report.
    notes: Counter[str] = field(default_factory=Counter)
    # What each column is used as, and in how many rows each is no part of the example.
    used_columns: dict[str, str] = field(default_factory=dict)
    ignored_columns: Counter[str] = field(default_factory=Counter)
    lengths: dict[str, Counter[int]] = field(default_factory=dict)
    # Up to two per role, which is enough to tell whether all texts share one.
    instructions: dict[str, list[str]] = field(default_factory=dict)

    @property
    def left_out(self) -> dict[str, int]:
        """The number of rows that are left out for each reason, bad rows included."""
        return dict(self.dropped + Counter({"bad row": self.num_bad_rows}))

    @property
    def is_model_written(self) -> bool:
        """Whether any row is marked as written by a model, as `synthesize` marks its own."""
        return Use.MODEL_WRITTEN in self.used_columns.values()

    def note_bad_row(self, place: str, bad_row: BadRow) -> None:
        """Count a bad row, and keep its details if it is the first."""
        self.num_bad_rows += 1
        self.first_bad_row = self.first_bad_row or [place, bad_row.cause, bad_row.remedy]

    def note_columns(self, used: Mapping[str, str], ignored: Iterable[str] | Mapping[str, int]) -> None:
        """Record the uses of a row's columns, and count those that it leaves out."""
        for name, purpose in used.items():
            if len(self.used_columns) < _MAX_COLUMNS_NAMED:
                self.used_columns.setdefault(name, purpose)
        for name, count in Counter(ignored).items():
            has_room = name in self.ignored_columns or len(self.ignored_columns) < _MAX_COLUMNS_NAMED
            self.ignored_columns[name if has_room else _MORE_COLUMNS] += count

    def note_instruction(self, role: str, instruction: str) -> None:
        seen = self.instructions.setdefault(role, [])
        if len(seen) < 2 and instruction not in seen:
            seen.append(instruction)

    def add(self, other: "Summary") -> None:
        """Add another summary's counts to this one."""
        self.num_rows += other.num_rows
        self.num_bad_rows += other.num_bad_rows
        self.num_chats += other.num_chats
        self.num_with_calls += other.num_with_calls
        self.num_too_long += other.num_too_long
        self.num_estimated_lengths += other.num_estimated_lengths
        self.first_bad_row = self.first_bad_row or other.first_bad_row
        self.layouts.update(other.layouts)
        self.dropped.update(other.dropped)
        self.truncated.update(other.truncated)
        self.notes.update(other.notes)
        self.note_columns(other.used_columns, other.ignored_columns)
        for kind, counts in other.lengths.items():
            self.lengths.setdefault(kind, Counter()).update({int(length): n for length, n in counts.items()})
        for role, instructions in other.instructions.items():
            for instruction in instructions:
                self.note_instruction(role, instruction)
