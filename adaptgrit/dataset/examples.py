"""What a row means, whatever its file or layout."""

from dataclasses import dataclass
from typing import Any


class BadRow(Exception):
    """A fault in one row. Whoever knows the file and the line adds them."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy


class DroppedRow(Exception):
    """A sound row that has nothing to teach. Its text is the reason under which it is counted."""


@dataclass(frozen=True)
class Text:
    text: str
    instruction: str = ""

    def to_json(self) -> str | list[str]:
        return [self.instruction, self.text] if self.instruction else self.text


@dataclass(frozen=True)
class Pair:
    query: Text
    positives: tuple[Text, ...]
    negatives: tuple[Text, ...] = ()

    @property
    def question(self) -> str:
        return self.query.text

    def to_json(self) -> dict[str, Any]:
        return {
            "query": self.query.to_json(),
            "pos": [text.to_json() for text in self.positives],
            "neg": [text.to_json() for text in self.negatives],
        }


@dataclass(frozen=True)
class Conversation:
    """Messages in the form that chat templates take. An assistant message with `"weight": 0` is context only."""

    messages: tuple[dict[str, Any], ...]
    tools: tuple[dict[str, Any], ...] = ()

    @property
    def question(self) -> str:
        """All that the user says, since dialogues often open alike."""
        return " ".join(message["content"] for message in self.messages if message["role"] == "user")

    @property
    def supervised_turns(self) -> list[int]:
        """An opening message of the assistant answers nothing, so it is context too."""
        return [
            number
            for number, message in enumerate(self.messages)
            if number and message["role"] == "assistant" and message.get("weight") != 0
        ]

    def to_json(self) -> dict[str, Any]:
        return {"messages": list(self.messages)} | ({"tools": list(self.tools)} if self.tools else {})


@dataclass(frozen=True)
class Completion:
    """Text that no template touches. Without a prompt it is supervised whole."""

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
