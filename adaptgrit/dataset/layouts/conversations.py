"""Parses conversations and raw text, with messages in the spellings of OpenAI, ShareGPT, LLaMA-Factory and ms-swift."""

import re
from collections.abc import Mapping
from typing import Any

from adaptgrit.dataset.examples import BadRow, Cell, Completion, Conversation, DroppedRow, plain_name
from adaptgrit.dataset.layouts.fields import (
    Fields,
    Opener,
    Use,
    as_boolean,
    as_list,
    describe,
    ignoring,
    is_blank,
    is_empty,
    list_of,
    optional_text,
    parse_list_cell,
    parse_serialised,
    plain_json,
    quoted,
    required_text,
)

Message = dict[str, Any]

_CALLERS = ("function_call", "tool_call")
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", *_CALLERS), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
# The keys of an object that holds a whole exchange, as ms-swift's and XTuner's do.
_EXCHANGE_KEYS = (("human", "assistant"), ("user", "assistant"), ("input", "output"))
# Each key that switches a turn's loss on or off, with the value that means on.
_LOSS_MARKS: dict[str, bool | None] = {
    **dict.fromkeys(("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"), True),
    **dict.fromkeys(("train", "training", "trainable", "learn", "train_on", "compute_loss"), True),
    "masked": False,
    # A mask of part of a turn, or one that trainers read in opposite ways.
    **dict.fromkeys(("mask", "train_detail", "train_details", "training_details")),
}
_NO_TRAINED_REPLY = "every reply has weight 0"
_REASONING = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)

# The marks that can switch off a whole row. Beside a row, "weight" or "train" may well mean something else.
_ROW_MARKS = dict.fromkeys(("loss_weight", "loss_scale", "loss_mask", "label_mask", "sample_weight"), True)


def read_messages(fields: Fields, column: str) -> Conversation:
    """Parse a column of messages, in any of their spellings."""
    return _conversation(fields, parse_messages(fields.use("messages", column), column, fields.opener(column)))


def read_alpaca(fields: Fields) -> Conversation:
    prompt = required_text(fields.use_with_input("prompt", "instruction"), '"instruction"')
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
    text = fields.use_with_input("prompt", column)
    conversation = _with_context(fields, [new_message("user", text)])
    has_context = len(conversation.messages) > 1 or conversation.tools or conversation.template_kwargs
    return conversation if text and has_context else text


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
        items = as_list(value)
        return value if items is None else items
    items = as_list(parse_serialised(value))
    return items if items and all(isinstance(item, Mapping) and "role" in item for item in items) else value


def _check_row_marks(fields: Fields) -> None:
    if not _is_trained(fields, "the row", _ROW_MARKS):
        raise DroppedRow(_NO_TRAINED_REPLY)


def _completion(fields: Fields, prompt: str | None, completion: str) -> Completion:
    _check_row_marks(fields)
    return Completion(prompt, completion)


def _conversation(fields: Fields, messages: list[Message]) -> Conversation:
    """Build a conversation from the messages and the row's system prompt and tools, and check that it has a reply."""
    for column in ("image", "images", "audios", "videos"):
        if not is_empty(fields.get(column)) and as_list(fields[column]) != []:
            raise BadRow(f'the row has "{column}", and only text can be trained on', "Remove such rows")
    _check_row_marks(fields)
    conversation = _with_context(fields, messages)
    if not conversation.supervised_turns:
        if any(message.get("weight") == 0 for message in messages):
            raise DroppedRow(_NO_TRAINED_REPLY)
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
    value = parse_serialised(fields.use("template variables", "chat_template_kwargs"))
    if is_blank(value):
        return {}
    if not isinstance(value, Mapping):
        raise BadRow(f'"chat_template_kwargs" is {describe(value)}', "Make it an object with named fields")
    return plain_json(value, '"chat_template_kwargs"')


def _parse_tool(value: Any) -> dict[str, Any]:
    """Return a tool's schema, wrapped as {"type": "function", ...} if it has no type."""
    tool = parse_serialised(value)
    if not isinstance(tool, Mapping):
        raise BadRow(f'an entry of "tools" is {describe(tool)}', "Make each a JSON schema of a function")
    schema = plain_json(tool, '"tools"')
    return schema if "type" in schema else {"type": "function", "function": schema.get("function", schema)}


def parse_messages(value: Any, column: str, opener: Opener = Fields) -> list[Message]:
    """Return a column's messages with standard roles and keys. Raise BadRow if there are none.

    Tool calls that follow an assistant's message join it, since a model has to make them without stopping in between.
    """
    items = list_of(value, f'"{column}"')
    if not items:
        raise BadRow(f'"{column}" is empty', "Give it at least a question and a reply")
    messages: list[Message] = []
    places: list[str] = []
    for number, item in enumerate(items, 1):
        what = f'message {number} of "{column}"'
        fields = opener(parse_serialised(item), what)
        for message in _parse_exchange(fields, what) or [_parse_message(fields, what)]:
            if "tool_calls" in message and messages and messages[-1]["role"] == "assistant":
                messages[-1] = _joined(messages[-1], message)
            else:
                messages.append(message)
                places.append(what)
    for message, what in zip(messages, places, strict=True):
        is_silent = not message["content"].strip() and "tool_calls" not in message
        if message["role"] == "assistant" and is_silent and message.get("weight") != 0:
            raise BadRow(f"{what} is an empty reply", 'Give it some text, or "weight": 0')
    return messages


def new_message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _is_trained(fields: Fields, what: str, marks: Mapping[str, bool | None] = _LOSS_MARKS) -> bool:
    """Return whether no mark switches this turn's loss off. Raise BadRow for a mark that is neither on nor off."""
    is_on = True
    for key in filter(fields.is_unread, marks):
        value = as_boolean(fields[key])
        if marks[key] is None or value is None:
            how = 'Write "weight": 1 in its place' if marks[key] is None else "Use 1"
            raise BadRow(
                f"{what} has the {key} {quoted(fields[key])}, which does not say whether all of a reply is trained",
                f"{how} to train on a reply or 0 to keep it as context, or pass {ignoring(fields.name_of(key))}",
            )
        fields.use(Use.LOSS_MARK, key)
        is_on &= value == marks[key]
    return is_on


def _parse_exchange(fields: Fields, what: str) -> list[Message]:
    """Return the messages of an object that holds a question and its reply, or [] for a single message."""
    keys = next((keys for keys in _EXCHANGE_KEYS if all(key in fields for key in keys)), None)
    if not keys or fields.first("role", "from") is not None:
        return []
    system = optional_text(fields.use("system", "system"), f"the system text in {what}")
    question, reply = (required_text(fields.use("content", key), f'"{key}" in {what}') for key in keys)
    return [
        *([new_message("system", system)] if system.strip() else []),
        new_message("user", question),
        new_message("assistant", reply) | ({} if _is_trained(fields, what) else {"weight": 0}),
    ]


def _parse_message(fields: Fields, what: str) -> Message:
    speaker = plain_name(optional_text(fields.use("role", "role", "from"), f"the role in {what}"))
    if speaker not in _ROLES:
        cause = f"{what} has the unknown role {quoted(speaker)}" if speaker else f"{what} has no role"
        raise BadRow(cause, "Use system, user, assistant or tool")
    role = _ROLES[speaker]
    if role == "assistant":
        return _parse_reply(fields, what, is_call=speaker in _CALLERS)
    if role == "tool" and isinstance(fields.first("content", "value"), Mapping):
        raise BadRow(f"the content of {what} is an object", "Give the tool's result as a JSON string")
    message = new_message(role, _parse_content(fields, what, is_reply=False)["content"])
    if role == "tool":
        keys = [key for key in ("name", "tool_call_id") if fields.get(key)]
        message |= {key: optional_text(fields.use("tool result", key), what) for key in keys}
    elif role == "user":
        required_text(message["content"], f"the content of {what}")
    # Only replies are trained, so a mark that says so is honoured, and one that asks for more is named as ignored.
    for key in filter(fields.is_unread, _LOSS_MARKS):
        if {as_boolean(fields[key]), _LOSS_MARKS[key]} == {True, False}:
            fields.use(Use.LOSS_MARK, key)
    return message


def _parse_reply(fields: Fields, what: str, is_call: bool) -> Message:
    """Return an assistant's message, with any reasoning, tool calls and weight of 0."""
    parts = _parse_spoken_calls(fields, what) if is_call else _parse_content(fields, what, is_reply=True)
    given = fields.use(Use.REASONING, "reasoning_content", "reasoning", "thinking")
    reasoning = _join_parts(optional_text(given, f"the reasoning in {what}"), parts["reasoning_content"])
    column = "tool_calls" if fields.get("tool_calls") is not None else "function_call"
    calls = parts["tool_calls"] + _parse_calls(fields.use("tool calls", column), what, fields.opener(column))
    details = {"reasoning_content": reasoning, "tool_calls": calls}
    message = new_message("assistant", parts["content"]) | {key: value for key, value in details.items() if value}
    return message if _is_trained(fields, what) else message | {"weight": 0}


def _joined(first: Message, second: Message) -> Message:
    """Return two assistant messages as one turn. It is context only if either is."""
    joined = first | second | {"tool_calls": [*first.get("tool_calls", ()), *second["tool_calls"]]}
    for key in joined.keys() & {"content", "reasoning_content"}:
        joined[key] = "\n\n".join(text for message in (first, second) if (text := message.get(key, "")).strip())
    return joined


def _parse_content(message: Fields, what: str, is_reply: bool) -> Message:
    """Return a message's text, and the reasoning and tool calls that are among its parts, if it is a list of them."""
    column = "content" if message.get("content") is not None else "value"
    what = f"the content of {what}"
    value = message.use("content", column)
    found: Message = {"content": "", "reasoning_content": "", "tool_calls": []}
    parts = as_list(value)
    if parts is None:
        return found | {"content": optional_text(value, what)}
    for part in parts:
        fields = message.opener(column)({"text": part} if isinstance(part, str) else part, f"a part of {what}")
        kind = plain_name(optional_text(fields.use("content", "type"), f"the type of a part of {what}") or "text")
        if is_reply and kind in ("tool_call", "tool_use"):
            inner = fields.use("tool calls", "value", "tool_call")
            calls = _parse_calls(inner, what, fields.opener("value")) if inner else [_parse_call(fields, what)]
            found["tool_calls"] += calls
        elif is_reply and kind in ("reasoning", "thinking"):
            reasoning = optional_text(fields.use(Use.REASONING, kind, "text", "value"), what)
            found["reasoning_content"] = _join_parts(found["reasoning_content"], reasoning)
        elif kind not in ("text", "input_text", "output_text"):
            cause = f"{what} has a part of type {quoted(kind)}, and only text can be trained on"
            raise BadRow(cause, "Remove the part")
        elif fields.first("text", "value") is None and any(map(fields.is_unread, fields)):
            raise BadRow(f'{what} has a part with no "text"', 'Make it text, or parts of "type" and "text"')
        else:
            text = optional_text(fields.use("content", "text", "value"), what)
            found["content"] = _join_parts(found["content"], text)
    return found


def _join_parts(first: str, second: str) -> str:
    """Put a line break between two parts of a message that would otherwise run together."""
    return f"{first}\n{second}" if first[-1:].strip() and second[:1].strip() else first + second


def _parse_spoken_calls(message: Fields, what: str) -> Message:
    """Parse a message whose content is its calls, as JSON. Reasoning may come first, and tags may enclose each call."""
    column = "content" if message.get("content") is not None else "value"
    value = message.use("tool calls", column)
    text = reasoning = ""
    if isinstance(value, str):
        if block := _REASONING.match(value):
            reasoning, value = block[1].strip("\n"), value[block.end() :]
        if not value.lstrip().startswith(("{", "[")) and (tagged := _TAGGED_CALL.findall(value)):
            text, value = _TAGGED_CALL.sub("", value).strip(), tagged
    return {
        "content": optional_text(text, what),
        "reasoning_content": optional_text(reasoning, what),
        "tool_calls": _parse_calls(value, what, message.opener(column)),
    }


def _parse_calls(value: Any, what: str, opener: Opener) -> list[dict[str, Any]]:
    value = parse_serialised(value)
    calls = [value] if isinstance(value, Mapping) else list_of(value, f"the tool call in {what}")
    what = f"a tool call in {what}"
    return [_parse_call(opener(parse_serialised(call), what), what) for call in calls]


def _parse_call(call: Fields, what: str) -> dict[str, Any]:
    """Return a tool call in OpenAI's form, with its arguments as an object, whichever way the row gives them."""
    call.use("tool calls", "type")
    inner = call.use("tool calls", "function")
    function = call.opener("function")(parse_serialised(inner), what) if inner else call
    arguments = parse_serialised(function.use("tool calls", "arguments", "parameters", "input", "args"))
    if not is_blank(arguments) and not isinstance(arguments, Mapping):
        raise BadRow(f"the arguments of {what} are {describe(arguments)}", "Make them a JSON object")
    name = required_text(function.use("tool calls", "name"), f"the name of {what}")
    identifier = {"id": optional_text(call.use("tool calls", "id"), what)} if call.get("id") else {}
    arguments = {} if is_blank(arguments) else plain_json(arguments, what)
    return identifier | {"type": "function", "function": {"name": name, "arguments": arguments}}
