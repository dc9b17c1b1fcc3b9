"""The examples that rows are parsed into, whatever their file format or layout, and the errors that reject a row."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


class BadRow(Exception):
    """An error in one row. The caller that knows the file and the line adds them to the message."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy


class DroppedRow(Exception):
    """Raised for a valid row that has nothing to train on. The message is the reason it is counted under."""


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
        """What BM25 searches for. Of a conversation, that is the user's last two messages, lest the rest drown them."""
        return "\n".join([content for role, content in self.turns if role == "user"][-2:]) or self.text

    def instructed(self, default: str) -> "Text":
        """Return the text with this instruction, unless it has its own."""
        return Text(self.text, self.instruction or default, self.turns)

    def to_json(self) -> Any:
        content = [{"role": role, "content": content} for role, content in self.turns] or self.text
        return [self.instruction, content] if self.instruction else content


def join_turns(turns: Sequence[tuple[str, str]]) -> str:
    """Return a conversation as the text that is embedded. Models are trained on this form, so it must not change."""
    return "\n".join(f"{role.capitalize()}: {content}" for role, content in turns)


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

    def to_json(self) -> dict[str, Any]:
        row: dict[str, Any] = {
            "query": self.query.to_json(),
            "pos": [text.to_json() for text in self.positives],
            "neg": [text.to_json() for text in self.negatives],
        }
        if self.scores:
            edge = len(self.positives)
            row |= {"pos_scores": list(self.scores[:edge]), "neg_scores": list(self.scores[edge:])}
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


@dataclass(frozen=True)
class GroundedQuestion:
    """What a grounded row asks, the contexts that answer it, and the accepted answers. Without answers, it has none."""

    question: str
    contexts: tuple[str, ...]
    answers: tuple[str, ...]
    # The passages that an unanswerable row shows.
    unhelpful: tuple[str, ...] = ()


Example = Pair | Conversation | Completion
