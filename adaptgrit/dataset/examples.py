"""The raw rows that readers yield, the examples that they are parsed into, and the errors for rows that give none."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import xxhash

from adaptgrit.utils.errors import InputError

# Matches some thousands of whole words. A list of all the words of a huge text would take ten times its memory.
_BLOCK = re.compile(r".{1,65536}\S*", re.DOTALL)

MAX_ROW_CHARACTERS = 16 * 2**20
MAX_NESTING = 64


@dataclass(frozen=True)
class Text:
    """A query or passage, with its embedding instruction if it has one.

    A query that is a conversation also has its `turns`, as (role, content). `text` then has a line for each.
    """

    text: str
    instruction: str = ""
    turns: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of_turns(cls, turns: Sequence[tuple[str, str]]) -> "Text":
        """A lone message is its bare text, so that a first question gets the vector that a plain query would."""
        return cls(turns[0][1]) if len(turns) == 1 else cls(join_turns(turns), turns=tuple(turns))

    @property
    def keywords(self) -> str:
        """What BM25 searches for. In a conversation, only the user's last two messages: the rest would be noise."""
        return "\n".join([content for role, content in self.turns if role == "user"][-2:]) or self.text

    def instructed(self, default: str) -> "Text":
        """Return the text with this instruction, unless it has its own."""
        return Text(self.text, self.instruction or default, self.turns)

    def to_json(self) -> Any:
        content = [{"role": role, "content": content} for role, content in self.turns] or self.text
        return [self.instruction, content] if self.instruction else content


@dataclass(frozen=True)
class Pair:
    """A retrieval example: a query, its positive passages and any hard negatives."""

    query: Text
    positives: tuple[Text, ...]
    negatives: tuple[Text, ...] = ()
    # A teacher's score for each positive and then each negative, if the row has them and they are used.
    scores: tuple[float, ...] = ()
    # For each positive of a grounded row, the offset at which the answer ends in it, if it is quoted there.
    evidence: tuple[int | None, ...] = ()

    @property
    def question(self) -> str:
        return self.query.text

    def instructed(self, query_instruction: str, passage_instruction: str) -> "Pair":
        """Return the pair with these instructions on the texts that have none of their own."""
        positives = tuple(text.instructed(passage_instruction) for text in self.positives)
        negatives = tuple(text.instructed(passage_instruction) for text in self.negatives)
        return Pair(self.query.instructed(query_instruction), positives, negatives, self.scores, self.evidence)

    def to_json(self) -> dict[str, Any]:
        row: dict[str, Any] = {
            "query": self.query.to_json(),
            "pos": [text.to_json() for text in self.positives],
            "neg": [text.to_json() for text in self.negatives],
        }
        if self.scores:
            row["pos_scores"] = list(self.scores[: len(self.positives)])
            row["neg_scores"] = list(self.scores[len(self.positives) :])
        return row


@dataclass(frozen=True)
class Conversation:
    """A chat example, in the form that chat templates take. An assistant message with `"weight": 0` is context only."""

    messages: tuple[dict[str, Any], ...]
    tools: tuple[dict[str, Any], ...] = ()
    # Variables for the chat template, such as enable_thinking, from the row's "chat_template_kwargs".
    template_kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def question(self) -> str:
        """All the user's messages, joined. The first alone would not do, since dialogues often open alike."""
        return " ".join(message["content"] for message in self.messages if message["role"] == "user")

    @property
    def supervised_turns(self) -> list[int]:
        """The indices of the assistant messages to train on.

        An assistant message that opens the conversation answers nothing, so it is context only.
        """
        return [
            number
            for number, message in enumerate(self.messages)
            if number and message["role"] == "assistant" and message.get("weight") != 0
        ]

    def to_json(self) -> dict[str, Any]:
        extras = {"tools": list(self.tools), "chat_template_kwargs": self.template_kwargs}
        return {"messages": list(self.messages)} | {name: value for name, value in extras.items() if value}


@dataclass(frozen=True)
class Completion:
    """A raw-text example, to which no chat template is applied. Without a prompt, all of it is supervised."""

    prompt: str | None
    completion: str

    @property
    def question(self) -> str:
        return self.prompt or self.completion

    def to_json(self) -> dict[str, Any]:
        if self.prompt is None:
            return {"text": self.completion}
        return {"prompt": self.prompt, "completion": self.completion}


Example = Pair | Conversation | Completion


@dataclass(frozen=True)
class GroundedQuestion:
    """What a grounded row asks, the contexts that answer it, and the accepted answers. An unanswerable one has none."""

    question: str
    contexts: tuple[str, ...]
    answers: tuple[str, ...]
    # All the passages that its prompt shows, whether they answer it or not.
    shown: tuple[str, ...]


@dataclass(frozen=True)
class Distraction:
    """Other rows' passages for a grounded row's prompt, and the index among them of its own, which None leaves out."""

    passages: tuple[str, ...]
    own_index: int | None


@dataclass(frozen=True)
class Hints:
    """What the rest of a source says about one row. See `layouts.detection.hinted_rows`."""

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
    """One unparsed row.

    A reader may give a BadRow or DroppedRow as `value`, to report that row and go on reading.
    """

    # Its location in words, for messages: "line 12", "row 3, question 2" or 'query "q7"'.
    place: str
    value: Any
    # The line on which it begins in its file or, in a format without lines, its number there. Both count from 1.
    start: int | None = None
    hints: Hints = Hints()

    @classmethod
    def at_line(cls, line: int, value: Any) -> "Row":
        return cls(f"line {line}", value, line)

    def line(self, index: int) -> int:
        """Return the "line" that results give for the row. One that has no `start` is counted by its `index`."""
        return self.start or index + 1


class Number(str):
    """A JSON number as it was typed, so that 1.50 stays 1.50 where text is wanted."""


class Cell(str):
    """The text of a CSV or TSV cell, which may be a serialised list."""


class BadRow(Exception):
    """An error in one row. It is raised by code that does not know where the row is."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy

    def at(self, place: str) -> InputError:
        """Return the error to show the user for the row at `place`, such as "rows.jsonl, line 12"."""
        return InputError(f"{place}: {self.cause}.\n{self.remedy}.")


class DroppedRow(Exception):
    """Raised for a valid row that has nothing to train on. The message is the reason it is counted under."""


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
        if not below:
            return num_characters
        level = below
    raise too_deep()


def too_large() -> BadRow:
    return BadRow(f"the row is longer than {MAX_ROW_CHARACTERS:,} characters", "Split it into several rows")


def too_deep() -> BadRow:
    return BadRow(f"the row is nested more than {MAX_NESTING} levels deep", "Flatten it")


def join_turns(turns: Sequence[tuple[str, str]]) -> str:
    """Return a conversation as the text that is embedded. Models are trained on this form, so it must not change."""
    return "\n".join(f"{role.capitalize()}: {content}" for role, content in turns)


def is_joined_turns(text: str) -> bool:
    return bool(re.match(r"(System|User|Assistant): .*\nUser: ", text, re.DOTALL))


def normalise_spacing(text: str, separator: str = " ") -> str:
    """Return the text's whitespace-separated words, joined by `separator`."""
    return separator.join(filter(None, (separator.join(block.split()) for block in _BLOCK.findall(text))))


def gist(text: str) -> str:
    """Return a form of the text that is equal for texts that differ only in letter case or spacing."""
    return normalise_spacing(text.casefold())


def text_key(text: str) -> int:
    """Return a 64-bit hash of the text's `gist`. Checkpoints store these, so it must not change."""
    return xxhash.xxh3_64_intdigest(gist(text).encode())


@lru_cache(maxsize=4096)
def plain_name(name: Any) -> str:
    """Normalise a column or role name: lower case, trimmed, with underscores for spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", str(name).replace("\ufeff", "").replace("\u200b", "").strip().lower())
