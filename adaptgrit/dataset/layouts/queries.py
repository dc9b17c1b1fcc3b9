"""Parses a query, which may be a whole conversation. Rows, `encode_query` and `ask` all do so here."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from adaptgrit.dataset.examples import BadRow, Text
from adaptgrit.dataset.layouts.fields import Fields, Opener, as_list, optional_text
from adaptgrit.dataset.layouts.messages import Message, parse_messages
from adaptgrit.dataset.rows import plain_name


def is_conversation(value: Any) -> bool:
    """Return whether the value is a list of chat messages."""
    first = next(iter(as_list(value) or ()), None)
    return isinstance(first, Mapping) and not {"role", "from"}.isdisjoint(map(plain_name, first))


def parse_conversation(value: Any, column: str, opener: Opener = Fields) -> Text | None:
    """Return the query of a list of messages, or of [instruction, messages]. Return None for any other value."""
    items, instruction = as_list(value) or [], ""
    if len(items) == 2 and is_conversation(items[1]):
        instruction, value = optional_text(items[0], f'the instruction in "{column}"'), items[1]
    if not is_conversation(value):
        return None
    return replace(conversation_query(parse_messages(value, column, opener), column), instruction=instruction)


def conversation_query(messages: Sequence[Message], column: str) -> Text:
    """Return what the user and the assistant have said, as a query. System messages and tool calls are left out."""
    turns = [(each["role"], each["content"]) for each in messages if each["role"] in ("user", "assistant")]
    if not (turns := [turn for turn in turns if turn[1].strip()]):
        raise BadRow(f'"{column}" has no message of the user', "Give it a question")
    return Text.of_turns(turns)
