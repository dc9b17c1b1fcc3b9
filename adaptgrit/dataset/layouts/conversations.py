"""Parses the layouts of conversations and raw text."""

from collections.abc import Mapping
from typing import Any

from adaptgrit.dataset.examples import BadRow, Completion, Conversation, DroppedRow
from adaptgrit.dataset.layouts.fields import (
    Fields,
    as_boolean,
    as_list,
    describe,
    is_blank,
    list_of,
    optional_text,
    parse_if_string,
    parse_list_cell,
    parse_serialised,
    plain_json,
    quoted,
    required_text,
)
from adaptgrit.dataset.rows import Cell, plain_name

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(
        ("assistant", "gpt", "chatgpt", "bing", "bard", "model", "function_call", "tool_call"), "assistant"
    ),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}


def read_messages(fields: Fields, column: str) -> Conversation:
    """Parse a row in OpenAI's or ShareGPT's layout. Either may use the other's key names in its messages."""
    return _conversation(fields, parse_messages(fields[column], column))


def read_alpaca(fields: Fields) -> Conversation:
    parts = [optional_text(fields.get(column), f'"{column}"') for column in ("instruction", "input")]
    prompt = required_text("\n\n".join(part for part in parts if part.strip()), '"instruction"')
    reply = required_text(fields["output"], '"output"')
    return _conversation(fields, [*_history(fields), _message("user", prompt), _message("assistant", reply)])


def read_exchange(fields: Fields, prompt: str, response: str) -> Conversation:
    """Parse two columns as a user's message and the assistant's reply."""
    user, assistant = (required_text(fields[column], f'"{column}"') for column in (prompt, response))
    # Only beside these names is "history" known to mean earlier turns.
    history = _history(fields) if (prompt, response) == ("query", "response") else []
    return _conversation(fields, [*history, _message("user", user), _message("assistant", assistant)])


def read_prompt_completion(fields: Fields) -> Conversation | Completion:
    """Parse TRL's layout: two strings are raw text, and messages are a chat with only the completion supervised."""
    prompt, completion = (_messages_or_text(fields[column]) for column in ("prompt", "completion"))
    if not isinstance(prompt, list) and not isinstance(completion, list):
        return Completion(optional_text(prompt, '"prompt"'), required_text(completion, '"completion"'))

    def messages_of(value: Any, column: str, role: str) -> list[Message]:
        if isinstance(value, list):
            return parse_messages(value, column)
        return [_message(role, required_text(value, f'"{column}"'))]

    context = [
        message | {"weight": 0} if message["role"] == "assistant" else message
        for message in messages_of(prompt, "prompt", "user")
    ]
    return _conversation(fields, context + messages_of(completion, "completion", "assistant"))


def read_text(fields: Fields, column: str = "text") -> Conversation | Completion:
    """Parse a column as raw text or, if it lists several texts, as alternating user and assistant turns."""
    turns = as_list(parse_list_cell(fields[column]))
    # Raw text may well be JSON, so a cell counts as turns only if it holds a serialised list of texts.
    if turns is None or (isinstance(fields[column], Cell) and {type(turn) for turn in turns} != {str}):
        return Completion(None, required_text(fields[column], f'"{column}"'))
    if len(turns) == 1:
        return Completion(None, required_text(turns[0], f'"{column}"'))
    return _conversation(fields, _alternating(turns, column))


def parse_messages(value: Any, column: str) -> list[Message]:
    """Return a column's messages with standard roles and keys. Raise BadRow if there are none."""
    items = list_of(value, f'"{column}"')
    if not items:
        raise BadRow(f'"{column}" is empty', "Give it at least a question and a reply")
    return [_parse_message(item, f'message {number} of "{column}"') for number, item in enumerate(items, 1)]


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _history(fields: Fields) -> list[Message]:
    """Return the messages of Alpaca's "history", a list of [instruction, reply] pairs."""
    messages = []
    for exchange in list_of(fields.get("history"), '"history"'):
        turns = as_list(exchange)
        if turns is None or len(turns) != 2:
            raise BadRow('an entry of "history" is not a pair', "Write each as [instruction, reply]")
        messages += _alternating(turns, "history")
    return messages


def _alternating(turns: list[Any], column: str) -> list[Message]:
    return [
        _message("assistant" if number % 2 else "user", required_text(turn, f'turn {number + 1} of "{column}"'))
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


def _conversation(fields: Fields, messages: list[Message]) -> Conversation:
    """Build a conversation from the messages and the row's system prompt and tools, and check that it has a reply."""
    for column in ("image", "images", "audios", "videos"):
        if not is_blank(media := fields.get(column)) and as_list(media) != []:
            raise BadRow(f'the row has "{column}", and only text can be trained on', "Remove such rows")
    system = optional_text(fields.first("system", "system_prompt"), '"system"')
    if system.strip() and not (messages and messages[0]["role"] == "system"):
        messages = [_message("system", system), *messages]
    tools = [_parse_tool(tool) for tool in list_of(fields.first("tools", "functions"), '"tools"')]
    conversation = Conversation(tuple(messages), tuple(tools))
    if not conversation.supervised_turns:
        if any(message.get("weight") == 0 for message in messages):
            raise DroppedRow("every reply has weight 0")
        raise BadRow("the conversation has no reply from the assistant, so there is nothing to learn", "Add one")
    return conversation


def _parse_message(value: Any, what: str) -> Message:
    fields = Fields(parse_if_string(value), what)
    speaker = plain_name(optional_text(fields.first("role", "from"), f"the role in {what}"))
    if speaker not in _ROLES:
        cause = f"{what} has the unknown role {quoted(speaker)}" if speaker else f"{what} has no role"
        raise BadRow(cause, "Use system, user, assistant or tool")
    role, content = _ROLES[speaker], fields.first("content", "value")
    if speaker in ("function_call", "tool_call"):
        content, calls = None, parse_if_string(content)
    else:
        calls = parse_if_string(fields.first("tool_calls", "function_call"))
    if role == "tool" and isinstance(content, Mapping):
        raise BadRow(f"the content of {what} is an object", "Give the tool's result as a JSON string")

    message = _message(role, _parse_content(content, f"the content of {what}"))
    if role == "tool":
        message |= {key: optional_text(fields[key], what) for key in ("name", "tool_call_id") if fields.get(key)}
    elif role == "user":
        required_text(message["content"], f"the content of {what}")
    elif role == "assistant":
        message |= _reply_details(fields, calls, what)
        if not message["content"].strip() and "tool_calls" not in message and message.get("weight") != 0:
            raise BadRow(f"{what} is an empty reply", 'Give it some text, or "weight": 0')
    return message


def _reply_details(fields: Fields, calls: Any, what: str) -> Message:
    """Return an assistant message's optional keys: its reasoning, tool calls and a weight of 0."""
    details: Message = {}
    if reasoning := optional_text(
        fields.first("reasoning_content", "reasoning", "thinking"), f"the reasoning in {what}"
    ):
        details["reasoning_content"] = reasoning
    if calls := [calls] if isinstance(calls, Mapping) else list_of(calls, f"the tool call in {what}"):
        details["tool_calls"] = [_parse_call(call, f"a tool call in {what}") for call in calls]
    if not is_blank(weight := fields.get("weight")):
        if as_boolean(weight) is None:
            raise BadRow(
                f"{what} has the weight {quoted(weight)}", "Use 1 to train on a reply, or 0 to keep it as context"
            )
        if not as_boolean(weight):
            details["weight"] = 0
    return details


def _parse_content(value: Any, what: str) -> str:
    """Return a message's content as a string, joining its text parts if it is a list."""
    if (parts := as_list(value)) is None:
        return optional_text(value, what)
    texts = []
    for part in parts:
        fields = Fields({"text": part} if isinstance(part, str) else part, f"a part of {what}")
        kind = plain_name(optional_text(fields.get("type"), f"the type of a part of {what}") or "text")
        if kind not in ("text", "input_text", "output_text"):
            cause = f"{what} has a part of type {quoted(kind)}, and only text can be trained on"
            raise BadRow(cause, "Remove the part")
        if fields.get("text") is None and fields.first(*fields.keys() - {"type"}) is not None:
            raise BadRow(f'{what} has a part with no "text"', 'Make it text, or parts of "type" and "text"')
        texts.append(optional_text(fields.get("text"), what))
    return "".join(texts)


def _parse_call(value: Any, what: str) -> dict[str, Any]:
    """Return a tool call in OpenAI's form, with its arguments as an object.

    Templates write the arguments as JSON, so a string would be encoded twice.
    """
    call = Fields(parse_if_string(value), what)
    function = Fields(parse_if_string(call["function"]), what) if call.get("function") else call
    arguments = parse_if_string(function.first("arguments", "parameters"))
    if not is_blank(arguments) and not isinstance(arguments, Mapping):
        raise BadRow(f"the arguments of {what} are {describe(arguments)}", "Make them a JSON object")
    name = required_text(function.get("name"), f"the name of {what}")
    identifier = {"id": optional_text(call["id"], what)} if call.get("id") else {}
    arguments = {} if is_blank(arguments) else plain_json(arguments, what)
    return identifier | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _parse_tool(value: Any) -> dict[str, Any]:
    """Return a tool's schema, wrapped as {"type": "function", ...} if it has no type."""
    tool = parse_if_string(value)
    if not isinstance(tool, Mapping):
        raise BadRow(f'an entry of "tools" is {describe(tool)}', "Make each a JSON schema of a function")
    schema = plain_json(tool, '"tools"')
    return schema if "type" in schema else {"type": "function", "function": schema.get("function", schema)}
