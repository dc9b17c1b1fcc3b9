"""Rewrites of a conversation's messages, for the chat templates that need them. None changes its input."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

Message = dict[str, Any]

# The place of reasoning that a template takes as a part of a message's content, and not in a field of its own.
CONTENT_PART = "content"
_INLINE_REASONING = re.compile(r"\s*<think>(.*?)</think>\n*", re.DOTALL)


def with_reasoning_apart(message: Message) -> Message:
    """Return the message with an opening <think> block moved to `reasoning_content`.

    A template with a place for reasoning would otherwise write an empty block before the one in the text.
    """
    if message["role"] != "assistant" or "reasoning_content" in message:
        return message
    if not (block := _INLINE_REASONING.match(message["content"])):
        return message
    return message | {"reasoning_content": block[1].strip("\n"), "content": message["content"][block.end() :]}


def has_reasoning(message: Message) -> bool:
    """Return whether a reply has reasoning, in its field or in a <think> block."""
    return bool(with_reasoning_apart(message).get("reasoning_content", "").strip())


def without_reasoning(message: Message) -> Message:
    """Return the message without its `reasoning_content`."""
    return {key: value for key, value in message.items() if key != "reasoning_content"}


def with_reasoning_in(field: str, message: Message) -> Message:
    """Return the message with its `reasoning_content` moved to another field, or to a content part."""
    if field == "reasoning_content" or "reasoning_content" not in message:
        return message
    reasoning, bare = message["reasoning_content"], without_reasoning(message)
    if not reasoning:
        return bare
    if field != CONTENT_PART:
        return bare | {field: reasoning}
    return bare | {"content": [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": bare["content"]}]}


def with_string_arguments(message: Message) -> Message:
    """Return the message with the arguments of its tool calls as JSON text."""
    if not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls}


def with_calls_linked(messages: Sequence[Message]) -> list[Message]:
    """Return the messages with an id on every tool call, and its call's id and name on every result.

    Some templates demand these, and others find a result's function by them. What the row gives is kept.
    """
    linked = list(messages)
    if not (turns := [turn for turn, message in enumerate(messages) if message.get("tool_calls")]):
        return linked
    taken = {str(call.get("id")) for turn in turns for call in messages[turn]["tool_calls"]}
    taken |= {str(message.get("tool_call_id")) for message in messages}
    # Mistral's templates demand an id of nine letters or digits.
    new_ids = (new for number in itertools.count(1) if (new := f"call{number:05}") not in taken)
    for turn in turns:
        end = next((later for later in range(turn + 1, len(linked)) if linked[later]["role"] != "tool"), len(linked))
        calls, linked[turn + 1 : end] = _link(linked[turn]["tool_calls"], linked[turn + 1 : end], new_ids)
        linked[turn] = linked[turn] | {"tool_calls": calls}
    return linked


def _link(
    calls: Sequence[Message], results: Sequence[Message], new_ids: Iterator[str]
) -> tuple[list[Message], list[Message]]:
    """Return one turn's calls and results, completed from each other. They are paired by id, name and then order."""
    linked: list[Message] = [{"type": "function", **call} for call in calls]
    results = [dict(result) for result in results]
    unanswered, unpaired = list(linked), list(results)
    for matches in (
        lambda call, result: call.get("id") and call["id"] == result.get("tool_call_id"),
        lambda call, result: call["function"]["name"] == result.get("name"),
        lambda call, result: True,
    ):
        for result in list(unpaired):
            if (call := next((call for call in unanswered if matches(call, result)), None)) is not None:
                unanswered.remove(call)
                unpaired.remove(result)
                call["id"] = call.get("id") or result.get("tool_call_id") or next(new_ids)
                result["tool_call_id"] = result.get("tool_call_id") or call["id"]
                result["name"] = result.get("name") or call["function"]["name"]
    for call in unanswered:
        call["id"] = call.get("id") or next(new_ids)
    return linked, results


def without_system_turns(messages: Sequence[Message]) -> list[Message]:
    """Return the messages with each system text put before the user's next turn, or made a user turn itself.

    Gemma and early Mistral have no system turn.
    """
    kept: list[Message] = []
    pending: list[str] = []
    for message in messages:
        if message["role"] == "system":
            pending += filter(None, [message["content"]])
        elif not pending:
            kept.append(message)
        elif message["role"] == "user":
            kept.append(message | {"content": "\n\n".join([*pending, message["content"]])})
            pending = []
        else:
            kept += [{"role": "user", "content": "\n\n".join(pending)}, message]
            pending = []
    return [*kept, {"role": "user", "content": "\n\n".join(pending)}] if pending else kept


def with_one_system_turn(messages: Sequence[Message]) -> list[Message]:
    """Return the messages with their opening system texts joined, and any later one put into the user's turn.

    gpt-oss's template, for one, reads a system message only at the start.
    """
    opening = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    rest = without_system_turns(messages[len(opening) :])
    if len(opening) < 2:
        return opening + rest
    return [opening[0] | {"content": "\n\n".join(each["content"] for each in opening if each["content"])}, *rest]
