"""Finds the replies in a rendered conversation, under any chat template.

No marker is searched for. A reply is what the template adds when that message follows the prompt that inference
would send, so text that quotes a marker cannot move it.
"""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from adaptgrit.dataset.examples import BadRow, Conversation
from adaptgrit.dataset.spacing import normalise_spacing
from adaptgrit.errors import InputError, summarise

Message = dict[str, Any]

# Text that no template contains, used to find where a trial message is rendered.
_PROBE = "Xq7Zk"
_QUESTION = {"role": "user", "content": "Question"}
_REPLY = {"role": "assistant", "content": _PROBE}
_TOOL = {
    "type": "function",
    "function": {"name": "look_up", "description": "Looks up.", "parameters": {"type": "object", "properties": {}}},
}
_INLINE_REASONING = re.compile(r"\s*<think>(.*?)</think>\n*", re.DOTALL)
_REPLIES_PER_LENGTH_CHECK = 16
_OTHER_TEMPLATE = "Mend the row, or choose another --chat_template"


@dataclass(frozen=True)
class Transcript:
    """A text, and the (start, end) character spans of its supervised replies."""

    text: str
    replies: tuple[tuple[int, int], ...]


class ChatFormat:
    """Renders conversations with a chat template, whose features it learns from a few trial renderings."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: str) -> None:
        self.tokenizer = tokenizer
        self.template = template
        self._tools_template = template_for_tools(tokenizer, template)
        exchange = [_QUESTION, _REPLY]
        try:
            prompt = self._render([_QUESTION], as_prompt=True)
            head, found, at_end = self._render(exchange).partition(_PROBE)
            midway = self._render([*exchange, _QUESTION]).partition(_PROBE)[2]
        except BadRow as bad_row:
            raise InputError(f"{bad_row.cause}, even for a plain exchange.\nChoose another --chat_template.") from None
        if not found:
            raise InputError("the chat template leaves out the assistant's reply.\nChoose another --chat_template.")
        self.terminator = self._find_terminator(at_end, _common_prefix(at_end, midway))
        before, self._writes_terminator, after = at_end.partition(self.terminator)
        # `_closing` ends a reply. `_trailer` is what the template writes after it, which the model never produces.
        self._closing = (before if self._writes_terminator else "") + self.terminator
        self._trailer = after if self._writes_terminator else at_end
        # Some templates put a space between the prompt and the reply.
        self._opening = gap if (gap := head.removeprefix(prompt)).isspace() else ""
        self._takes_system = self._renders_probe([{"role": "system", "content": _PROBE}, _QUESTION])
        self._takes_reasoning = self._renders_probe(
            [_QUESTION, _REPLY | {"content": "Answer", "reasoning_content": _PROBE}]
        )
        self._takes_results = self._renders_probe(_tool_exchange(result=_PROBE), self._tools_template != template)

    def transcribe(self, conversation: Conversation, is_too_long: Callable[[str], bool]) -> list[Transcript]:
        """Render the conversation, and return its transcripts with the supervised replies located.

        There is usually one. A template that rewrites earlier turns, as Qwen3's does, needs one per reply. Each reply
        renders all turns before it again, so once a prompt is too long only the last reply is added, for its length.
        """
        transcripts: list[Transcript] = []
        turns, tools, past_limit = conversation.supervised_turns, conversation.tools, False
        for number, turn in enumerate(turns, 1):
            if past_limit and turn != turns[-1]:
                continue
            *context, message = self._for_template(conversation.messages[: turn + 1])
            if not context:
                raise BadRow("the first reply follows nothing but an empty system message", "Give it a question")
            prompt = self._render(context, tools, as_prompt=True)
            reply = self._reply(prompt, context, message, tools)
            _check_names_shown(message.get("tool_calls", ()), reply, "tool calls")
            earlier = transcripts.pop().replies if transcripts and prompt.startswith(transcripts[-1].text) else ()
            transcripts.append(Transcript(prompt + reply, (*earlier, (len(prompt), len(prompt) + len(reply)))))
            past_limit = number % _REPLIES_PER_LENGTH_CHECK == 0 and is_too_long(prompt)
        _check_names_shown(tools, prompt, "tools")
        _check_names_shown([call for other in context for call in other.get("tool_calls", ())], prompt, "tool calls")
        if not self._takes_results and any(other["role"] == "tool" for other in context):
            raise _left_out_error("tool results")
        return transcripts

    def prompt(self, context: Conversation) -> str:
        """Render the conversation with the generation prompt, as inference sends it."""
        return self._render(self._for_template(context.messages), context.tools, as_prompt=True)

    @cached_property
    def end_of_reasoning(self) -> str:
        """What the template writes between a reply's reasoning and its answer, or "" if it has no place for one."""
        with suppress(BadRow):
            rendered = self._render([_QUESTION, _REPLY | dict.fromkeys(("reasoning_content", "thinking"), _PROBE)])
            if len(pieces := rendered.split(_PROBE)) == 3:
                return pieces[1].strip()
        return ""

    def _render(self, messages: Sequence[Message], tools: Sequence[Any] = (), as_prompt: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                list(messages),
                tools=list(tools) or None,
                chat_template=self._tools_template if tools else self.template,
                add_generation_prompt=as_prompt,
                tokenize=False,
            )
        except Exception as error:
            raise BadRow(f"the chat template fails ({summarise(error)})", _OTHER_TEMPLATE) from None

    def _renders_probe(self, messages: Sequence[Message], with_tools: bool = False) -> bool:
        """Return whether the template renders these messages and keeps the probe text in them."""
        try:
            return _PROBE in self._render(messages, [_TOOL] if with_tools else [], messages[-1]["role"] != "assistant")
        except BadRow:
            return False

    def _find_terminator(self, at_end: str, always: str) -> str:
        """Return the end-of-turn token: the EOS if every reply ends in it, else the first special token after a reply.

        If there is none, the EOS is used after all. `at_end` is the text after a final reply, and `always` is the start
        of it that follows earlier replies too.
        """
        if self.tokenizer.eos_token in always:
            return self.tokenizer.eos_token
        special = [token for token in self.tokenizer.get_added_vocab() if token.strip() and token in at_end]
        return min(special, key=lambda token: (at_end.index(token), -len(token)), default=self.tokenizer.eos_token)

    def _for_template(self, messages: Sequence[Message]) -> list[Message]:
        """Return the messages with their reasoning and system turns in the form that this template supports."""
        if self._takes_reasoning:
            messages = [_with_reasoning_apart(message) for message in messages]
        return list(messages) if self._takes_system else _without_system_turns(messages)

    def _reply(self, prompt: str, context: list[Message], message: Message, tools: Sequence[Any]) -> str:
        """Return the text to supervise for `message`: what follows `prompt`, with the end-of-turn token."""
        reasoning, content = message.get("reasoning_content", ""), message["content"]
        opens_reasoning = prompt.rstrip().endswith("<think>")
        if (rendered := self._render([*context, message], tools)).startswith(prompt):
            reply = self._with_terminator(rendered[len(prompt) :])
            # Templates trim and re-space a reply, which is no loss.
            shown = _without_spaces(f"<think>{reply}" if opens_reasoning else reply)
            if "tool_calls" in message or (_without_spaces(reasoning) in shown and _without_spaces(content) in shown):
                return reply
        # This template strips reasoning, or its generation prompt differs from its history: use the reply as written.
        if "tool_calls" in message:
            opening, reply = "", self._recorded_calls(context, message, tools)
        else:
            opening, reply = self._opening, content + self._closing
        if reasoning or (opens_reasoning and "</think>" not in reply):
            reply = f"<think>\n{reasoning}\n</think>\n\n{reply}"
        return re.sub(r"^\s*<think>\n?", "", reply) if opens_reasoning else opening + reply

    def _recorded_calls(self, context: list[Message], message: Message, tools: Sequence[Any]) -> str:
        """Return what the template writes for a tool-call message, from where a plain reply's text would start."""
        bare = {key: value for key, value in message.items() if key != "reasoning_content"}
        rendered = self._render([*context, bare], tools)
        head = _common_prefix(rendered, self._render([*context, _REPLY], tools).rpartition(_PROBE)[0])
        # Two different tags may begin alike, so the common prefix must not end inside a tag.
        return self._with_terminator(rendered[len(re.sub(r"<[^<>\s]*\Z", "", head)) :])

    def _with_terminator(self, reply: str) -> str:
        """Return the reply ending in its end-of-turn token, without what the template writes after that."""
        reply = reply.removesuffix(self._trailer) if reply.endswith(self._trailer) else reply.rstrip()
        return reply if self._writes_terminator else reply + self.terminator


def template_for_tools(tokenizer: PreTrainedTokenizerBase, template: str) -> str:
    """Return the template for rows with tools. As in transformers, a model's `tool_use` one replaces its default."""
    named = tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else {}
    return named.get("tool_use", template) if named.get("default") == template else template


def _common_prefix(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071


def _without_spaces(text: str) -> str:
    return normalise_spacing(text, "")


def _with_reasoning_apart(message: Message) -> Message:
    """Return the message with an opening <think> block moved to `reasoning_content`.

    A template with a place for reasoning would otherwise write an empty block before the one in the text.
    """
    if message["role"] != "assistant" or "reasoning_content" in message:
        return message
    if not (block := _INLINE_REASONING.match(message["content"])):
        return message
    return message | {"reasoning_content": block[1].strip("\n"), "content": message["content"][block.end() :]}


def _without_system_turns(messages: Sequence[Message]) -> list[Message]:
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
    return kept


def _tool_exchange(result: str) -> list[Message]:
    """Return a trial conversation with one tool call and its result."""
    # Mistral's templates demand an identifier of nine letters or digits.
    call = {"id": "call00001", "type": "function", "function": {"name": "look_up", "arguments": {}}}
    return [
        _QUESTION,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": result, "name": "look_up", "tool_call_id": call["id"]},
    ]


def _check_names_shown(tools: Sequence[dict[str, Any]], text: str, what: str) -> None:
    """Raise BadRow unless the name of every tool or call appears in the rendered text.

    Templates without tools skip what they do not know, which would teach an empty or groundless reply.
    """
    functions = [tool.get("function", tool) for tool in tools]
    if any(str(function.get("name", "")) not in text for function in functions if isinstance(function, dict)):
        raise _left_out_error(what)


def _left_out_error(what: str) -> BadRow:
    return BadRow(
        f"the chat template leaves out the conversation's {what}",
        "Choose a --chat_template that has tools, such as qwen2_5",
    )
