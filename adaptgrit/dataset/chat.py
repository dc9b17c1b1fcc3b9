"""Finds the replies in a rendered conversation, under any chat template.

No marker is searched for. A reply is what the template adds when that message follows the prompt that inference
would send, so text that quotes a marker cannot move it.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from adaptgrit.dataset.examples import BadRow, Conversation
from adaptgrit.errors import InputError, summarise

Message = dict[str, Any]

_MARK = "Xq7Zk"
_QUESTION = {"role": "user", "content": "Question"}
_OTHER_TEMPLATE = "Mend the row, or choose another --chat_template"


@dataclass(frozen=True)
class Transcript:
    """A text, and the (start, end) character spans of its supervised replies."""

    text: str
    replies: tuple[tuple[int, int], ...]


class ChatFormat:
    """A template, and what a few trial renderings show about it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: str) -> None:
        self.tokenizer = tokenizer
        self.template = template
        exchange = [_QUESTION, {"role": "assistant", "content": _MARK}]
        try:
            _, found, at_end = self._render(exchange).partition(_MARK)
            midway = self._render([*exchange, _QUESTION]).partition(_MARK)[2]
        except BadRow as fault:
            raise InputError(f"{fault.cause}, even for a plain exchange.\nChoose another --chat_template.") from None
        if not found:
            raise InputError("the chat template leaves out the assistant's reply.\nChoose another --chat_template.")
        self.terminator = self._find_terminator(at_end, os.path.commonprefix([at_end, midway]))  # noqa: RUF071
        before, self._writes_terminator, after = at_end.partition(self.terminator)
        # What a reply ends in, and what the template writes after that, which the model never has to produce.
        self._closing = (before if self._writes_terminator else "") + self.terminator
        self._trailer = after if self._writes_terminator else at_end
        self._takes_system = self._shows([{"role": "system", "content": _MARK}, _QUESTION])

    def transcribe(self, conversation: Conversation) -> list[Transcript]:
        """Usually one transcript. A template that rewrites earlier turns, as Qwen3's does, needs one per reply."""
        transcripts: list[Transcript] = []
        for turn in conversation.supervised_turns:
            *context, message = self._for_template(conversation.messages[: turn + 1])
            if not context:
                continue
            prompt = self._render(context, conversation.tools, as_prompt=True)
            reply = self._reply(prompt, self._render([*context, message], conversation.tools), message)
            earlier = transcripts.pop().replies if transcripts and prompt.startswith(transcripts[-1].text) else ()
            transcripts.append(Transcript(prompt + reply, (*earlier, (len(prompt), len(prompt) + len(reply)))))
        if transcripts:
            _check_tools_shown(conversation, transcripts[-1].text)
        return transcripts

    def _render(self, messages: Sequence[Message], tools: Sequence[Any] = (), as_prompt: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                list(messages),
                tools=list(tools) or None,
                chat_template=self.template,
                add_generation_prompt=as_prompt,
                tokenize=False,
            )
        except Exception as error:
            raise BadRow(f"the chat template fails ({summarise(error)})", _OTHER_TEMPLATE) from None

    def _shows(self, messages: Sequence[Message]) -> bool:
        try:
            return _MARK in self._render(messages, as_prompt=True)
        except BadRow:
            return False

    def _find_terminator(self, at_end: str, always: str) -> str:
        """The EOS if every reply ends in it, else the first special token after a reply, else the EOS after all."""
        if self.tokenizer.eos_token in always:
            return self.tokenizer.eos_token
        special = [token for token in self.tokenizer.get_added_vocab() if token.strip() and token in at_end]
        return min(special, key=lambda token: (at_end.index(token), -len(token)), default=self.tokenizer.eos_token)

    def _for_template(self, messages: Sequence[Message]) -> list[Message]:
        if self._takes_system:
            return list(messages)
        # Gemma and early Mistral have no system turn, so its text opens the next turn of the user.
        kept: list[Message] = []
        pending: list[str] = []
        for message in messages:
            if message["role"] == "system":
                pending.append(message["content"])
            elif pending and message["role"] == "user":
                kept.append(message | {"content": "\n\n".join(filter(None, [*pending, message["content"]]))})
                pending = []
            else:
                kept.append(message)
        return kept

    def _reply(self, prompt: str, rendered: str, message: Message) -> str:
        reasoning, content = message.get("reasoning_content", ""), message["content"]
        reply = rendered[len(os.path.commonprefix([prompt, rendered])) :]  # noqa: RUF071
        reply = reply.removesuffix(self._trailer) if reply.endswith(self._trailer) else reply.rstrip()
        if not self._writes_terminator:
            reply += self.terminator
        opens_reasoning = prompt.rstrip().endswith("<think>")
        # Templates trim and re-space a reply, which is no loss.
        shown = _squeezed("<think>" * opens_reasoning + reply)
        complete = _squeezed(reasoning) in shown and _squeezed(content) in shown
        if "tool_calls" in message or (complete and rendered.startswith(prompt)):
            return reply
        # This template strips reasoning, or prompts otherwise than it records, so the reply is taken as written.
        if reasoning or (opens_reasoning and "</think>" not in content):
            content = f"<think>\n{reasoning}\n</think>\n\n{content}"
        return (re.sub(r"^\s*<think>\n?", "", content) if opens_reasoning else content) + self._closing


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _check_tools_shown(conversation: Conversation, text: str) -> None:
    """Templates without tools skip what they do not know, which would teach an empty reply."""
    messages = conversation.messages[: conversation.supervised_turns[-1] + 1]
    functions = [tool.get("function") for tool in conversation.tools]
    functions += [call["function"] for message in messages for call in message.get("tool_calls", ())]
    names = [str(function.get("name", "")) for function in functions if isinstance(function, dict)]
    # Some templates escape a result, so only its plain words are looked for.
    results = [re.findall(r"[A-Za-z0-9]+", message["content"])[:1] for message in messages if message["role"] == "tool"]
    if any(word not in text for words in (names, *results) for word in words):
        raise BadRow(
            "the chat template leaves out the conversation's tools, tool calls or tool results",
            "Choose a --chat_template that has tools, such as qwen2_5",
        )
