"""Renders messages with a chat template, after rewriting them into the form that the template reads.

That form is learned from trial renderings, never from a template's name, so edited and future templates work too.
"""

import inspect
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from adaptgrit.dataset.examples import BadRow
from adaptgrit.dataset.tokenization.default_system import default_system_of, prefix_of, without_default_system
from adaptgrit.utils.errors import summarise

Message = dict[str, Any]
_Variables = Mapping[str, Any]

# The place of reasoning that a template takes as a part of a message's content, and not in a field of its own.
_CONTENT_PART = "content"
_INLINE_REASONING = re.compile(r"\s*<think>(.*?)</think>\n*", re.DOTALL)
# Text that no template contains, used to find where a trial message is rendered.
MARKER = "Xq7Zk"
QUESTION = {"role": "user", "content": "Question"}
REPLY = {"role": "assistant", "content": MARKER}
# What goes before and after reasoning where a template has no place for it.
THINK_TAGS = ("<think>\n", "\n</think>\n\n")
_ANSWER = {"role": "assistant", "content": "Answer"}
_SYSTEM = {"role": "system", "content": MARKER}
_TOOL = {
    "type": "function",
    "function": {"name": "look_up", "description": "Looks up.", "parameters": {"type": "object", "properties": {}}},
}
# Limits on the orders of roles that `check_writes_all` remembers.
_LONGEST_ORDER_KEPT, _MAX_ORDERS_KEPT = 64, 1000
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", _CONTENT_PART)
_THINKING_NAME = re.compile(r"\b(?:[a-z]+_)*(?:think|reason)[a-z_]*")


class Renderer:
    """Applies a chat template to standard messages, with reasoning and arguments in the form that it reads."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: str) -> None:
        self._tokenizer, self._template = tokenizer, without_default_system(template)
        self._default_system = default_system_of(template)
        self._tools_template = template_for_tools(tokenizer, self._template)
        self.takes_system = MARKER in self._try([_SYSTEM, QUESTION])
        # The orders of roles in which the template has been seen to write every message.
        self._complete_orders: set[tuple[str, ...]] = set()

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Any] = (),
        variables: _Variables | None = None,
        as_prompt: bool = False,
    ) -> str:
        """Return the text of the messages, with the generation prompt if `as_prompt` is set."""
        if any("reasoning_content" in message for message in messages) and self._reasoning_field:
            messages = [_with_reasoning_in(self._reasoning_field, message) for message in messages]
        if any("tool_calls" in message for message in messages) and self._wants_string_arguments:
            messages = [_with_string_arguments(message) for message in messages]
        return self._apply(messages, tools, variables, as_prompt)

    def adapt(self, messages: Sequence[Message]) -> list[Message]:
        """Return the messages with their <think> blocks and system turns in the form that this template supports.

        Messages that open without a system message get the one of --system, if the template has it.
        """
        if self._default_system and not (messages and messages[0]["role"] == "system"):
            messages = [{"role": "system", "content": self._default_system}, *messages]
        if self._reasoning_field:
            messages = [with_reasoning_apart(message) for message in messages]
        if not self.takes_system:
            return _without_system_turns(messages)
        has_later_system = any(message["role"] == "system" for message in messages[1:])
        return _with_one_system_turn(messages) if has_later_system and not self._takes_later_system else list(messages)

    def check_writes_all(self, messages: Sequence[Message], tools: Sequence[Any]) -> None:
        """Raise BadRow if the prompt for these adapted messages would leave one of them out.

        Templates escape and trim texts, so it is markers in their places that are looked for.
        """
        order = tuple("" if "tool_calls" in each or not each["content"].strip() else each["role"] for each in messages)
        key = (*order, str(bool(tools)))
        if key in self._complete_orders:
            return
        markers = {number: f"{MARKER}{number}{MARKER}" for number, role in enumerate(order) if role}
        marked = [each | {"content": markers.get(number, each["content"])} for number, each in enumerate(messages)]
        text = self.render(marked, tools, as_prompt=True)
        for number, marker in markers.items():
            if marker not in text:
                raise BadRow(
                    f"the chat template leaves out message {number + 1}, of the role {order[number]}",
                    "Join it to another message, or choose another --chat_template",
                )
        if len(order) <= _LONGEST_ORDER_KEPT and len(self._complete_orders) < _MAX_ORDERS_KEPT:
            self._complete_orders.add(key)

    @property
    def loses_system_with_tools(self) -> bool:
        """Whether the template takes a prompt with tools, and then refuses or drops its system message."""
        takes_tools = bool(self._try([QUESTION], [_TOOL]))
        return takes_tools and MARKER not in self._try(self.adapt([_SYSTEM, QUESTION]), [_TOOL])

    @cached_property
    def plain_chat(self) -> str:
        """What the template writes for a conversation without tools or reasoning."""
        return self._try(self.adapt([_SYSTEM, QUESTION, _ANSWER, QUESTION, _ANSWER])) or self._try([QUESTION, _ANSWER])

    def check_variables(self, variables: _Variables) -> None:
        """Raise BadRow if a row's variable would steer `apply_chat_template` itself or replace a special token."""
        for name in variables:
            if name in self._reserved_names:
                raise BadRow(
                    f'"{name}" in "chat_template_kwargs" is set by the trainer or the tokenizer, and not by a row',
                    "Remove it, and keep only variables of the template, such as enable_thinking",
                )

    def variables_for(self, reply: Message, variables: _Variables) -> _Variables:
        """Return a row's variables, with thinking switched on if the reply needs that and the row does not set it."""
        return {**self.thinking_on, **variables} if has_reasoning(reply) else variables

    def closes_thought(self, prompt: str) -> bool:
        """Return whether a generation prompt ends with the thought closed, which leaves no room for reasoning."""
        if prompt.rstrip().endswith("</think>"):
            return True
        return bool(self.thinking_on) and prompt.endswith(self._default_prompt)

    @cached_property
    def thinking_on(self) -> dict[str, bool]:
        """The variable without which the generation prompt closes an empty thought, or nothing if there is none."""
        default = self._default_prompt.rstrip()
        if default.endswith("<think>"):
            return {}
        for name in sorted(set(_THINKING_NAME.findall(self._template))):
            switched = self._generation_prompt({name: True}).rstrip()
            if switched and switched != default and (default.startswith(switched) or switched.endswith("<think>")):
                return {name: True}
        return {}

    @cached_property
    def reasoning_tags(self) -> tuple[str, str]:
        """What goes before and after reasoning that the template itself does not write into a reply.

        These are the markers of the template's own channel if it has one. Early Gemma 4 templates write that channel
        only beside a tool call, though the model uses it before every reply.
        """
        prompt = self._try([QUESTION], variables=self.thinking_on)
        for reply in (_ANSWER, trial_call("look_up")):
            with suppress(BadRow):
                bare = self.render([QUESTION, reply], (), self.thinking_on).removeprefix(prompt)
                exchange = [QUESTION, reply | {"reasoning_content": MARKER}]
                reasoned = self.render(exchange, (), self.thinking_on).removeprefix(prompt)
                opening, found, closing = reasoned.removesuffix(bare).partition(MARKER)
                if found and reasoned.endswith(bare) and opening.strip() and "</think>" not in closing:
                    return opening, closing
        return THINK_TAGS

    @cached_property
    def max_calls(self) -> float:
        """How many tool calls of one turn the template writes: none, one or any number."""
        if f"{MARKER}1" not in self.try_with_tools([QUESTION, trial_call(f"{MARKER}1")]):
            return 0
        parallel = self.try_with_tools([QUESTION, trial_call(f"{MARKER}1", f"{MARKER}2")])
        return float("inf") if f"{MARKER}1" in parallel and f"{MARKER}2" in parallel else 1

    @cached_property
    def takes_results(self) -> bool:
        """Whether the template writes the results of tool calls."""
        return MARKER in self.try_with_tools([QUESTION, trial_call("look_up"), {"role": "tool", "content": MARKER}])

    def try_with_tools(self, messages: Sequence[Message]) -> str:
        """Return the text of a trial conversation that uses a tool, or "" if the template refuses it."""
        for tools in ([_TOOL], []):
            with suppress(BadRow):
                return self.render(with_calls_linked(messages), tools, as_prompt=messages[-1]["role"] != "assistant")
        return ""

    @cached_property
    def _takes_later_system(self) -> bool:
        trials = [_SYSTEM, _SYSTEM, QUESTION], [_SYSTEM, QUESTION, _ANSWER, _SYSTEM, QUESTION]
        return all(self._try(messages).count(MARKER) == 2 for messages in trials)

    @cached_property
    def _reasoning_field(self) -> str | None:
        """The field from which the template reads a reply's reasoning, or None if it has no place for reasoning."""
        # The newline would be escaped by a template that merely prints a list of content parts.
        reasoning = f"{MARKER}\n{MARKER}"
        for reply in (_ANSWER, trial_call("look_up")):
            for field in _REASONING_FIELDS:
                message = _with_reasoning_in(field, reply | {"reasoning_content": reasoning})
                if reasoning in self._try([QUESTION, message], variables=self.thinking_on):
                    return field
        return None

    @cached_property
    def _wants_string_arguments(self) -> bool:
        """Whether the template writes a string of arguments, and refuses a dict or prints it as Python does."""
        arguments = {"key": MARKER}
        call = trial_call("look_up", arguments=arguments)
        for tools in ([_TOOL], []):
            as_dict = self._try([QUESTION, call], tools)
            if MARKER in as_dict and repr(arguments) not in as_dict:
                return False
            if json.dumps(arguments) in self._try([QUESTION, _with_string_arguments(call)], tools):
                return True
        return False

    @cached_property
    def _reserved_names(self) -> set[str]:
        """The arguments of `apply_chat_template`, the names it gives the messages, and the special tokens' names."""
        arguments = inspect.signature(self._tokenizer.apply_chat_template).parameters
        special_tokens = {*self._tokenizer.SPECIAL_TOKENS_ATTRIBUTES, *self._tokenizer.special_tokens_map}
        return {*arguments, "self", "messages", "conversations", *special_tokens}

    @cached_property
    def _default_prompt(self) -> str:
        return self._generation_prompt({})

    def _generation_prompt(self, variables: _Variables) -> str:
        """Return what follows the last question in a prompt."""
        return self._try([QUESTION | {"content": MARKER}], variables=variables).rpartition(MARKER)[2]

    def _try(self, messages: Sequence[Message], tools: Sequence[Any] = (), variables: _Variables | None = None) -> str:
        """Return the text of trial messages exactly as they are given, or "" if the template refuses them."""
        try:
            return self._apply(messages, tools, variables, as_prompt=messages[-1]["role"] != "assistant")
        except BadRow:
            return ""

    def _apply(
        self, messages: Sequence[Message], tools: Sequence[Any], variables: _Variables | None, as_prompt: bool
    ) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                list(messages),
                tools=list(tools) or None,
                chat_template=self._tools_template if tools else self._template,
                add_generation_prompt=as_prompt,
                tokenize=False,
                **(variables or {}),
            )
        except Exception as error:
            cause = f"the chat template fails ({summarise(error)})"
            raise BadRow(cause, "Fix the row, or choose another --chat_template") from None


def template_for_tools(tokenizer: PreTrainedTokenizerBase, template: str) -> str:
    """Return the template for rows with tools. As in transformers, a model's `tool_use` one replaces its default.

    It has the same default system message as `template`.
    """
    named = tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else {}
    if "tool_use" in named and without_default_system(named.get("default", "")) == without_default_system(template):
        return prefix_of(template) + without_default_system(named["tool_use"])
    return template


def trial_call(*names: str, arguments: Mapping[str, Any] | None = None) -> Message:
    """Return a trial reply that calls each of these functions."""
    calls = [{"function": {"name": name, "arguments": arguments or {}}} for name in names]
    return with_calls_linked([{"role": "assistant", "content": "", "tool_calls": calls}])[0]


def with_reasoning_apart(message: Message) -> Message:
    """Return the message with an opening <think> block moved to `reasoning_content`.

    A template with a place for reasoning would otherwise write an empty block before the one in the text.
    """
    if message["role"] != "assistant" or "reasoning_content" in message:
        return message
    block = _INLINE_REASONING.match(message["content"])
    if not block:
        return message
    return message | {"reasoning_content": block[1].strip("\n"), "content": message["content"][block.end() :]}


def has_reasoning(message: Message) -> bool:
    """Return whether a reply has reasoning, in its field or in a <think> block."""
    return bool(with_reasoning_apart(message).get("reasoning_content", "").strip())


def without_reasoning(message: Message) -> Message:
    """Return the message without its `reasoning_content`."""
    return {key: value for key, value in message.items() if key != "reasoning_content"}


def _with_reasoning_in(field: str, message: Message) -> Message:
    """Return the message with its `reasoning_content` moved to another field, or to a content part."""
    if field == "reasoning_content" or "reasoning_content" not in message:
        return message
    reasoning, bare = message["reasoning_content"], without_reasoning(message)
    if not reasoning:
        return bare
    if field != _CONTENT_PART:
        return bare | {field: reasoning}
    return bare | {"content": [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": bare["content"]}]}


def _with_string_arguments(message: Message) -> Message:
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
    turns = [turn for turn, message in enumerate(messages) if message.get("tool_calls")]
    if not turns:
        return linked
    taken = {str(call.get("id")) for turn in turns for call in messages[turn]["tool_calls"]}
    taken |= {str(message.get("tool_call_id")) for message in messages}
    # Mistral's templates demand an id of nine letters or digits.
    new_ids = (new for number in itertools.count(1) if (new := f"call{number:05}") not in taken)
    for turn in turns:
        end = next((later for later in range(turn + 1, len(linked)) if linked[later]["role"] != "tool"), len(linked))
        calls, results = _link(linked[turn]["tool_calls"], linked[turn + 1 : end], new_ids)
        linked[turn:end] = [linked[turn] | {"tool_calls": calls}, *results]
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
            call = next((call for call in unanswered if matches(call, result)), None)
            if call is not None:
                unanswered.remove(call)
                unpaired.remove(result)
                call["id"] = call.get("id") or result.get("tool_call_id") or next(new_ids)
                result["tool_call_id"] = result.get("tool_call_id") or call["id"]
                result["name"] = result.get("name") or call["function"]["name"]
    for call in unanswered:
        call["id"] = call.get("id") or next(new_ids)
    return linked, results


def _without_system_turns(messages: Sequence[Message]) -> list[Message]:
    """Return the messages with each system text put before the user's next turn, or made a user turn itself.

    Gemma and early Mistral have no system turn.
    """
    kept: list[Message] = []
    pending: list[str] = []
    for message in messages:
        if message["role"] == "system":
            pending += filter(None, [message["content"]])
            continue
        if pending and message["role"] == "user":
            message = message | {"content": "\n\n".join([*pending, message["content"]])}
        elif pending:
            kept.append({"role": "user", "content": "\n\n".join(pending)})
        kept.append(message)
        pending = []
    return [*kept, {"role": "user", "content": "\n\n".join(pending)}] if pending else kept


def _with_one_system_turn(messages: Sequence[Message]) -> list[Message]:
    """Return the messages with their opening system texts joined, and any later one put into the user's turn.

    gpt-oss's template, for one, reads a system message only at the start.
    """
    opening = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    rest = _without_system_turns(messages[len(opening) :])
    if len(opening) < 2:
        return opening + rest
    return [opening[0] | {"content": "\n\n".join(each["content"] for each in opening if each["content"])}, *rest]
