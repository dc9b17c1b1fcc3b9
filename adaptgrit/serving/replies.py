"""Turns a reply's tokens, as they come, into the deltas of OpenAI's chat chunks: content, reasoning and tool calls."""

import copy
import json
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

Delta = dict[str, Any]
# From the fields of transformers' response templates to those of a message.
_TEXT_FIELDS = {"content": "content"} | dict.fromkeys(
    ("reasoning_content", "reasoning", "thinking"), "reasoning_content"
)


def find_response_template(tokenizer: Any) -> Any:
    """Return what transformers parses this model's replies by: its own template, or TRL's for its chat template."""
    from trl.chat_template_utils import add_response_schema

    if not getattr(tokenizer, "response_template", None):
        with suppress(ValueError):
            tokenizer = add_response_schema(copy.copy(tokenizer))
    return getattr(tokenizer, "response_template", None)


def without_calls(template: dict[str, Any]) -> dict[str, Any]:
    """Return the template for a request without tools, whose reply is text even where it looks like a call."""
    return template | {"fields": {name: field for name, field in template["fields"].items() if name != "tool_calls"}}


def closes_calls(template: dict[str, Any], token: str) -> bool:
    """Return whether an end-of-turn token is part of the marker that ends a tool call, as Llama 3's is."""
    field = template["fields"].get("tool_calls", {})
    return token in f"{field.get('close')} {field.get('close_pattern')}".replace("\\", "")


class TextStream:
    """Decodes tokens into text that is safe to send: whole characters, which no stop string can yet claim."""

    def __init__(self, backend: Any, stops: Sequence[str], keeps_special: bool) -> None:
        self._backend, self._stops, self._skips_special = backend, stops, not keeps_special
        self.ids: list[int] = []
        self._num_sent, self.has_stopped = 0, False

    def add(self, token: int) -> str:
        self.ids.append(token)
        # A character may be spread over several tokens.
        text = self._decode().rstrip("\ufffd")
        held = max((n for stop in self._stops for n in range(len(stop)) if text.endswith(stop[:n])), default=0)
        return self._release(text, len(text) - held)

    def finish(self) -> str:
        return "" if self.has_stopped else self._release(text := self._decode(), len(text))

    def _decode(self) -> str:
        return self._backend.decode(self.ids, skip_special_tokens=self._skips_special)

    def _release(self, text: str, end: int) -> str:
        if found := [start for stop in self._stops if (start := text.find(stop, self._num_sent)) >= 0]:
            end, self.has_stopped = min(found), True
        piece, self._num_sent = text[self._num_sent : end], max(end, self._num_sent)
        return piece


class ReplyParser:
    """Splits text by transformers' `ResponseParser`. With none, all of it is content.

    A tool call that is malformed or cut off is given as content, with all that follows it, so that nothing is lost.
    """

    def __init__(self, parser: Any | None) -> None:
        self._parser, self.num_calls = parser, 0
        self._started: set[str] = set()
        # What was fed since the last delta, which holds any call that is not complete.
        self._unsent, self._is_in_call = "", False

    def feed(self, text: str) -> list[Delta]:
        if self._parser is None:
            return [{"content": text}] if text else []
        self._unsent += text
        return self._deltas(lambda: self._parser.feed(text))

    def finish(self, is_cut: bool, closing: str) -> list[Delta]:
        """End the reply. `closing` is fed first if a call is still open."""
        # Some templates would take the arguments so far for all of them.
        if self._parser and is_cut and self._is_in_call:
            self._parser = None
            return self.feed(self._unsent)
        closed = self._deltas(lambda: self._parser.feed(closing)) if self._parser and self._is_in_call else []
        return closed + (self._deltas(lambda: self._parser.finalize()[1]) if self._parser else [])

    def _deltas(self, parse: Any) -> list[Delta]:
        try:
            deltas = [delta for event in parse() for delta in self._deltas_of(event)]
        except (ValueError, KeyError, TypeError):
            self._parser = None
            return self.feed(self._unsent)
        if deltas:
            self._unsent = ""
        return deltas

    def _deltas_of(self, event: dict[str, Any]) -> Iterable[Delta]:
        self._is_in_call = event["field"] == "tool_calls" and event["type"] != "region_close"
        if event["type"] == "region_chunk" and (field := _TEXT_FIELDS.get(event["field"])):
            # The space between the template's markers and a field's text is not part of the text.
            if text := event["text"] if field in self._started else event["text"].lstrip():
                self._started.add(field)
                yield {field: text}
        elif event["type"] == "region_close" and event["field"] == "tool_calls":
            for call in event["value"] if isinstance(event["value"], list) else [event["value"]]:
                yield {"tool_calls": [self._describe(call["function"])]}

    def _describe(self, function: dict[str, Any]) -> dict[str, Any]:
        name, arguments = function["name"], dict(function).get("arguments") or {}
        if not isinstance(name, str):
            raise TypeError("a tool's name is text")
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        self.num_calls += 1
        # Mistral's templates take back only ids of nine letters and digits.
        identity = {"index": self.num_calls - 1, "id": uuid.uuid4().hex[:9], "type": "function"}
        return identity | {"function": {"name": name, "arguments": text}}


def join_deltas(deltas: Iterable[Delta]) -> dict[str, Any]:
    """Return the message that a client would build from the deltas."""
    message: dict[str, Any] = {"role": "assistant", "content": ""}
    for delta in deltas:
        for field, value in delta.items():
            message[field] = message[field] + value if field in message else value
    for call in message.get("tool_calls", []):
        del call["index"]
    return message | ({"content": None} if "tool_calls" in message and not message["content"] else {})
