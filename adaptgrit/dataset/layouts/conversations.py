"""Parses the layouts of conversations and raw text."""

from collections.abc import Mapping
from typing import Any

from adaptgrit.dataset.examples import BadRow, Completion, Conversation, DroppedRow
from adaptgrit.dataset.layouts.fields import (
    Fields,
    as_list,
    describe,
    is_blank,
    is_empty,
    list_of,
    optional_text,
    parse_if_string,
    parse_list_cell,
    parse_serialised,
    plain_json,
    required_text,
)
from adaptgrit.dataset.layouts.messages import Message, is_trained, new_message, parse_messages
from adaptgrit.dataset.rows import Cell

# The marks that can switch off a whole row. Beside a row, "weight" or "train" may well mean something else.
_ROW_MARKS = dict.fromkeys(("loss_weight", "loss_scale", "loss_mask", "label_mask", "sample_weight"), True)


def read_messages(fields: Fields, column: str) -> Conversation:
    """Parse a column of messages, in any of their spellings."""
    return _conversation(fields, parse_messages(fields.use("messages", column), column, fields.opener(column)))


def read_alpaca(fields: Fields) -> Conversation:
    parts = [optional_text(fields.use("prompt", column), f'"{column}"') for column in ("instruction", "input")]
    prompt = required_text("\n\n".join(part for part in parts if part.strip()), '"instruction"')
    column = "output" if "output" in fields else "response"
    return build_exchange(fields, prompt, required_text(fields.use("reply", column), f'"{column}"'), has_history=True)


def read_exchange(fields: Fields, prompt: str, response: str) -> Conversation:
    """Parse two columns as a user's message and the assistant's reply."""
    user = required_text(fields.use("prompt", prompt), f'"{prompt}"')
    assistant = required_text(fields.use("reply", response), f'"{response}"')
    # Only beside these names is "history" known to mean earlier turns.
    return build_exchange(fields, user, assistant, has_history=(prompt, response) == ("query", "response"))


def build_exchange(fields: Fields, prompt: str, reply: str, has_history: bool) -> Conversation:
    """Return a prompt and its reply as a conversation, after the row's "history" if it `has_history`."""
    history = _history(fields) if has_history else []
    return _conversation(fields, [*history, new_message("user", prompt), new_message("assistant", reply)])


def read_prompt_completion(fields: Fields) -> Conversation | Completion:
    """Parse TRL's layout: two strings are raw text, and messages are a chat with only the completion supervised."""
    prompt = _messages_or_text(fields.use("prompt", "prompt"))
    completion = _messages_or_text(fields.use("reply", "completion"))
    if not isinstance(prompt, list) and not isinstance(completion, list):
        return _completion(fields, optional_text(prompt, '"prompt"'), required_text(completion, '"completion"'))

    def messages_of(value: Any, column: str, role: str) -> list[Message]:
        if isinstance(value, list):
            return parse_messages(value, column, fields.opener(column))
        return [new_message(role, required_text(value, f'"{column}"'))]

    context = [
        message | {"weight": 0} if message["role"] == "assistant" else message
        for message in messages_of(prompt, "prompt", "user")
    ]
    return _conversation(fields, context + messages_of(completion, "completion", "assistant"))


def read_text(fields: Fields, column: str = "text") -> Conversation | Completion:
    """Parse a column as raw text or, if it lists several texts, as alternating user and assistant turns."""
    turns = as_list(parse_list_cell(fields.use("text", column)))
    # Raw text may well be JSON, so a cell counts as turns only if it holds a serialised list of texts.
    if turns is None or (isinstance(fields[column], Cell) and {type(turn) for turn in turns} != {str}):
        return _completion(fields, None, required_text(fields[column], f'"{column}"'))
    if len(turns) == 1:
        return _completion(fields, None, required_text(turns[0], f'"{column}"'))
    return _conversation(fields, _alternating(turns, column))


def read_open_conversation(fields: Fields, column: str) -> str | Conversation:
    """Parse a prompt that awaits a reply: a text, or messages, less any reply that they end with."""
    value = _messages_or_text(fields[column])
    if isinstance(value, list):
        messages = parse_messages(value, column, fields.opener(column))
        while len(messages) > 1 and messages[-1]["role"] == "assistant":
            messages.pop()
        return _with_context(fields, messages)
    columns = (column, "input") if column == "instruction" else (column,)
    text = "\n\n".join(part for name in columns if (part := optional_text(fields.get(name), f'"{name}"')).strip())
    conversation = _with_context(fields, [new_message("user", text)])
    return conversation if text and conversation != Conversation((new_message("user", text),)) else text


def _history(fields: Fields) -> list[Message]:
    """Return the messages of Alpaca's "history", a list of [instruction, reply] pairs."""
    messages = []
    for exchange in list_of(fields.use("earlier turns", "history"), '"history"'):
        turns = as_list(exchange)
        if turns is None or len(turns) != 2:
            raise BadRow('an entry of "history" is not a pair', "Write each as [instruction, reply]")
        messages += _alternating(turns, "history")
    return messages


def _alternating(turns: list[Any], column: str) -> list[Message]:
    return [
        new_message("assistant" if number % 2 else "user", required_text(turn, f'turn {number + 1} of "{column}"'))
        for number, turn in enumerate(turns)
    ]


def _messages_or_text(value: Any) -> Any:
    """Return the value as a list if it is one, and otherwise unchanged.

    A table cell counts as a list only if it holds serialised messages, since a completion may well be JSON.
    """
    if not isinstance(value, Cell):
        return value if (items := as_list(value)) is None else items
    items = as_list(parse_serialised(value))
    return items if items and all(isinstance(item, Mapping) and "role" in item for item in items) else value


def _check_row_marks(fields: Fields) -> None:
    if not is_trained(fields, "the row", _ROW_MARKS):
        raise DroppedRow("every reply has weight 0")


def _completion(fields: Fields, prompt: str | None, completion: str) -> Completion:
    _check_row_marks(fields)
    return Completion(prompt, completion)


def _conversation(fields: Fields, messages: list[Message]) -> Conversation:
    """Build a conversation from the messages and the row's system prompt and tools, and check that it has a reply."""
    for column in ("image", "images", "audios", "videos"):
        if not is_empty(media := fields.get(column)) and as_list(media) != []:
            raise BadRow(f'the row has "{column}", and only text can be trained on', "Remove such rows")
    _check_row_marks(fields)
    conversation = _with_context(fields, messages)
    if not conversation.supervised_turns:
        if any(message.get("weight") == 0 for message in messages):
            raise DroppedRow("every reply has weight 0")
        raise BadRow("the conversation has no reply from the assistant, so there is nothing to learn", "Add one")
    return conversation


def _with_context(fields: Fields, messages: list[Message]) -> Conversation:
    """Return the messages with the row's system prompt, tools and template variables."""
    if not (messages and messages[0]["role"] == "system"):
        system = optional_text(fields.use("system", "system", "system_prompt"), '"system"')
        messages = [new_message("system", system), *messages] if system.strip() else messages
    tools = [_parse_tool(tool) for tool in list_of(fields.use("tools", "tools", "functions"), '"tools"')]
    return Conversation(tuple(messages), tuple(tools), _template_kwargs(fields))


def _template_kwargs(fields: Fields) -> dict[str, Any]:
    value = parse_if_string(fields.use("template variables", "chat_template_kwargs"))
    if is_blank(value):
        return {}
    if not isinstance(value, Mapping):
        raise BadRow(f'"chat_template_kwargs" is {describe(value)}', "Make it an object with named fields")
    return plain_json(value, '"chat_template_kwargs"')


def _parse_tool(value: Any) -> dict[str, Any]:
    """Return a tool's schema, wrapped as {"type": "function", ...} if it has no type."""
    tool = parse_if_string(value)
    if not isinstance(tool, Mapping):
        raise BadRow(f'an entry of "tools" is {describe(tool)}', "Make each a JSON schema of a function")
    schema = plain_json(tool, '"tools"')
    return schema if "type" in schema else {"type": "function", "function": schema.get("function", schema)}
