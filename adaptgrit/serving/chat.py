"""/v1/chat/completions. A reply's tokens become the deltas of OpenAI's chunks: content, reasoning and tool calls."""

import asyncio
import copy
import json
import re
import time
import uuid
from collections.abc import AsyncIterator, Iterable
from contextlib import ExitStack, suppress
from typing import Any

from starlette.responses import JSONResponse, Response, StreamingResponse

from adaptgrit.config.commands import SamplingConfig
from adaptgrit.dataset.examples import BadRow, Conversation
from adaptgrit.dataset.layouts.conversations import parse_messages
from adaptgrit.dataset.layouts.fields import parse_serialised
from adaptgrit.dataset.tokenization.default_system import without_default_system
from adaptgrit.inference.engine import TextStream
from adaptgrit.inference.model import prompt_tokens
from adaptgrit.inference.opening import PromptTooLong
from adaptgrit.serving.schemas import ApiError, ChatBody
from adaptgrit.serving.service import Reply, Service
from adaptgrit.utils.errors import InputError

Delta = dict[str, Any]
# From the fields of transformers' response templates to those of a message.
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_TEXT_FIELDS = {"content": "content"} | dict.fromkeys(_REASONING_FIELDS, "reasoning_content")
_MESSAGE_KEYS = {"role", "content", "name", "cache_control"}
_KEYS_BY_ROLE = {
    "assistant": {"tool_calls", "function_call", "reasoning_content", "reasoning", "refusal", "annotations"},
    "tool": {"tool_call_id"},
}


async def complete_chat(service: Service, body: ChatBody, cleanup: ExitStack) -> Response:
    service.check_name(body.model)
    if body.stream_options and not body.stream:
        raise ApiError(400, "stream_options needs stream to be true. Set that, or leave it out.", "stream_options")
    sampling = body.sampling(service.config.limits.max_new_tokens)
    prompt, parser = await asyncio.to_thread(_prepare, service, body)
    completion = _Completion(service, body, prompt, parser, service.start_reply(prompt, sampling, cleanup))
    if body.stream:
        return StreamingResponse(completion.events(), media_type="text/event-stream")
    message = await completion.message()
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": completion.finish_reason}
    return JSONResponse(completion.header("chat.completion") | {"choices": [choice], "usage": completion.usage})


class _Completion:
    """One request's reply, which is read once: as a whole `message`, or as `events`."""

    def __init__(self, service: Service, body: ChatBody, prompt: list[int], parser: Any, reply: Reply) -> None:
        stops = [body.stop] if isinstance(body.stop, str) else body.stop or []
        self._text = TextStream(service.engine.opened.encoder.backend, stops, keeps_special=parser is not None)
        self._body, self._num_prompt, self._parser, self._reply = body, len(prompt), ReplyParser(parser), reply
        self._service = service
        self._identity = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": service.name}

    def header(self, kind: str) -> dict[str, Any]:
        return self._identity | {"object": kind}

    @property
    def finish_reason(self) -> str:
        if self._reply.finish == "length" and not self._text.has_stopped:
            return "length"
        return "tool_calls" if self._parser.num_calls else "stop"

    @property
    def usage(self) -> dict[str, int]:
        num_new = len(self._text.ids) + (self._reply.finish == "stop")
        return {
            "prompt_tokens": self._num_prompt,
            "completion_tokens": num_new,
            "total_tokens": self._num_prompt + num_new,
        }

    async def _deltas(self) -> AsyncIterator[Delta]:
        async for deltas in self._parsed():
            for delta in deltas:
                yield delta
                if "tool_calls" in delta and self._body.parallel_tool_calls is False:
                    return

    async def _parsed(self) -> AsyncIterator[list[Delta]]:
        async for token in self._reply:
            yield self._parser.feed(self._text.add(token))
            if self._text.has_stopped:
                self._reply.generation.cancel()
                break
        is_cut = self._text.has_stopped or self._reply.finish == "length"
        yield self._parser.feed(self._text.finish()) + self._parser.finish(is_cut, self._closing_text())

    def _closing_text(self) -> str:
        """Return the reply's end-of-turn token, if the parser needs it in order to end a tool call."""
        template, token = self._service.response_template, self._reply.generation.stop_token
        text = "" if token is None else self._service.engine.opened.encoder.backend.id_to_token(token)
        return text if template and closes_calls(template, text) else ""

    async def message(self) -> dict[str, Any]:
        """Return the message that a client would build from the deltas."""
        message: dict[str, Any] = {"role": "assistant", "content": ""}
        async for delta in self._deltas():
            for field, value in delta.items():
                message[field] = message[field] + value if field in message else value
        for call in message.get("tool_calls", []):
            del call["index"]
            message["content"] = message["content"] or None
        return message

    async def events(self) -> AsyncIterator[str]:
        """Yield server-sent events. An error after the first can only be one more of them."""

        def event(choices: list[dict[str, Any]], **more: Any) -> str:
            return f"data: {json.dumps(self.header('chat.completion.chunk') | {'choices': choices} | more)}\n\n"

        def chunk(delta: Delta, finish_reason: str | None = None) -> str:
            return event([{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}])

        yield chunk({"role": "assistant", "content": ""})
        try:
            async for delta in self._deltas():
                yield chunk(delta)
        except ApiError as error:
            yield f"data: {json.dumps(error.to_json())}\n\n"
            return
        yield chunk({}, self.finish_reason)
        if self._body.stream_options and self._body.stream_options.include_usage:
            yield event([], usage=self.usage)
        yield "data: [DONE]\n\n"


def _prepare(service: Service, body: ChatBody) -> tuple[list[int], Any]:
    """Return the prompt's tokens and, if this model's replies can be parsed, a parser that has seen them."""
    opened, tools = service.engine.opened, _tools(service, body)
    try:
        conversation = Conversation(tuple(_messages(body)), tuple(tools), _template_variables(service, body))
        opened.encoder.chat.check_shows_tools(conversation)
        prompt = prompt_tokens(opened, conversation, SamplingConfig())
    except BadRow as fault:
        raise ApiError(400, f"{fault.cause}. Fix the request.", "messages") from None
    except InputError as error:
        code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
        raise ApiError(400, str(error), "messages", code) from None
    if not service.response_template:
        return prompt, None
    prefix = opened.encoder.backend.decode(prompt, skip_special_tokens=False)
    template = service.response_template
    if not tools:
        # The reply is then text, even where it looks like a call.
        template = template | {"fields": {key: each for key, each in template["fields"].items() if key != "tool_calls"}}
    return prompt, opened.tokenizer.get_response_parser(template, prefix=prefix, tools=tools or None)


def _messages(body: ChatBody) -> list[dict[str, Any]]:
    for number, message in enumerate(body.messages):
        known = _MESSAGE_KEYS | _KEYS_BY_ROLE.get(str(message.get("role")), set())
        if unknown := [key for key, value in message.items() if value and key not in known]:
            raise ApiError(400, f"messages[{number}].{unknown[0][:64]} is not supported. Leave it out.", "messages")
    marked = [_as_context(each) if each.get("role") == "assistant" else each for each in body.messages]
    return parse_messages(marked, "messages")


def _as_context(reply: dict[str, Any]) -> dict[str, Any]:
    """Return an earlier reply as context, which may be empty, and may hold a call that the model got wrong."""
    calls = reply.get("tool_calls")
    for call in calls if isinstance(calls, list) else []:
        match call:
            case {"function": {"arguments": str(text)}} if text.strip():
                parsed = parse_serialised(text)
                # Templates take an object.
                call["function"]["arguments"] = parsed if isinstance(parsed, dict) else {"arguments": text}
    return reply | {"weight": 0, "content": reply.get("content") or reply.get("refusal")}


def _tools(service: Service, body: ChatBody) -> list[dict[str, Any]]:
    if not body.tools or body.tool_choice == "none":
        return []
    if "tool_calls" not in (service.response_template or {}).get("fields", {}):
        raise ApiError(400, "transformers cannot parse this model's tool calls. Leave tools out.", "tools")
    for tool in body.tools:
        match tool:
            case {"type": "function", "function": {"name": str(), "strict": strict}} if strict:
                message = "Arguments are not held to their schema, so strict cannot be true. Leave it out."
                raise ApiError(400, message, "tools")
            case {"type": "function", "function": {"name": str()}}:
                continue
        raise ApiError(400, 'A tool needs "type": "function", and a "function" with a "name".', "tools")
    return body.tools


def _template_variables(service: Service, body: ChatBody) -> dict[str, Any]:
    variables = dict(body.chat_template_kwargs or {})
    if body.reasoning_effort:
        variables["reasoning_effort"] = body.reasoning_effort
    words = set(re.findall(r"\w+", without_default_system(service.engine.opened.encoder.template)))
    if unused := sorted(variables.keys() - words):
        param = "reasoning_effort" if unused[0] == "reasoning_effort" else "chat_template_kwargs"
        raise ApiError(400, f"This model's chat template has no {unused[0][:64]}. Leave it out.", param)
    return variables


def find_response_template(tokenizer: Any) -> Any:
    """Return what transformers parses this model's replies by: its own template, or TRL's for its chat template."""
    from trl.chat_template_utils import add_response_schema

    if not getattr(tokenizer, "response_template", None):
        tokenizer = copy.copy(tokenizer)
        # TRL knows a template by its exact text.
        if isinstance(tokenizer.chat_template, str):
            tokenizer.chat_template = without_default_system(tokenizer.chat_template)
        with suppress(ValueError):
            tokenizer = add_response_schema(tokenizer)
    return getattr(tokenizer, "response_template", None)


def closes_calls(template: dict[str, Any], token: str) -> bool:
    """Return whether an end-of-turn token is part of the marker that ends a tool call, as Llama 3's is."""
    field = template["fields"].get("tool_calls", {})
    return token in f"{field.get('close')} {field.get('close_pattern')}".replace("\\", "")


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
        field = _TEXT_FIELDS.get(event["field"])
        if event["type"] == "region_chunk" and field:
            # The space between the template's markers and a field's text is not part of the text.
            text = event["text"] if field in self._started else event["text"].lstrip()
            if text:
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
