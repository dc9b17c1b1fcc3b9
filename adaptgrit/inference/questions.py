"""The question that `ask` answers, with any conversation that led up to it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from adaptgrit.config.flags import InMemory
from adaptgrit.dataset.examples import BadRow, Text
from adaptgrit.dataset.layouts.messages import Message, parse_messages
from adaptgrit.dataset.layouts.queries import conversation_query
from adaptgrit.errors import InputError, summarise


@dataclass(frozen=True)
class Question:
    text: str
    # The messages before it.
    history: tuple[Message, ...] = ()

    @classmethod
    def of_messages(cls, value: Any, prompt: str | None = None) -> Self:
        """Take the question from `prompt`, or else from the last of the messages."""
        try:
            messages = parse_messages(value, "messages")
        except BadRow as error:
            raise InputError(f"{error.cause}.\n{error.remedy}.") from None
        if prompt:
            return cls(prompt, tuple(messages))
        if messages[-1]["role"] != "user":
            raise InputError("the last message is not the user's.\nEnd the messages with the question.")
        return cls(messages[-1]["content"], tuple(messages[:-1]))

    @property
    def query(self) -> Text:
        asked = {"role": "user", "content": self.text}
        return conversation_query([*self.history, asked], "messages") if self.history else Text(self.text)


def read_question(prompt: str | None, messages: str | None) -> Question:
    """Return the question of --prompt and --messages."""
    if messages is None:
        return Question(prompt or "")
    if isinstance(messages, InMemory):
        return Question.of_messages(messages.value, prompt)
    try:
        content = json.loads(Path(messages).expanduser().read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(
            f"--messages {messages} cannot be read ({summarise(error)}).\n"
            'Give a JSON list of objects with "role" and "content".'
        ) from None
    return Question.of_messages(content.get("messages") if isinstance(content, dict) else content, prompt)
