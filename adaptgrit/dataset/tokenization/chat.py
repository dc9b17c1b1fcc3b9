"""Finds the chat template of a run, and the replies in a conversation that it has rendered.

No turn marker is searched for. A reply is what the template adds when that message follows the prompt that inference
would send, so text that quotes a marker cannot move it.
"""

import importlib.util
import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from adaptgrit.dataset.examples import BadRow, Conversation, normalise_spacing
from adaptgrit.dataset.readers.files import explain_json_error
from adaptgrit.dataset.readers.source import system_refusal
from adaptgrit.dataset.tokenization.default_system import prefix_of, system_prefix, without_default_system
from adaptgrit.dataset.tokenization.rendering import (
    MARKER,
    QUESTION,
    REPLY,
    THINK_TAGS,
    Message,
    Renderer,
    has_reasoning,
    trial_call,
    with_calls_linked,
    with_reasoning_apart,
    without_reasoning,
)
from adaptgrit.dataset.tokenization.special_tokens import ChatQuoting
from adaptgrit.utils.errors import InputError, suggest

# Renders messages with one conversation's tools and variables, and takes `as_prompt`.
_Render = Callable[..., str]

_BUNDLED_FOLDER = Path(__file__).parent / "chat_templates"
_REPLIES_PER_LENGTH_CHECK = 16


def resolve_template(choice: str | None, tokenizer: PreTrainedTokenizerBase) -> str:
    """Return the Jinja source for --chat_template. The default is the model's template, or else `plain`."""
    if choice is None:
        named = tokenizer.chat_template
        if isinstance(named, dict) and "default" not in named:
            raise InputError(
                f"the model has the chat templates {', '.join(named)}, and none is its default.\n"
                "Give --chat_template the file of one."
            )
        if tokenizer.chat_template:
            return tokenizer.get_chat_template()
        choice = "plain"
    built_in = built_in_templates()
    path = built_in.get(choice, Path(choice).expanduser())
    if not path.is_file():
        raise InputError(
            f"--chat_template {choice} is neither a file nor a built-in name.{suggest(choice, built_in)}\n"
            "Give a Jinja file, or a name such as plain, gritlm, alpaca, llama3, qwen2_5 or qwen3."
        )
    template = _read_template(path)
    adds_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    return "{{- bos_token }}\n" + template if path.parent == _BUNDLED_FOLDER and adds_bos else template


def own_template(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return the tokenizer's default chat template, or "" if it has none."""
    own = tokenizer.chat_template
    return own.get("default", "") if isinstance(own, dict) else own or ""


def built_in_templates() -> dict[str, Path]:
    """Return the paths, by name, of adaptgrit's templates and the models' templates that trl ships.

    trl is located and not imported, which would take seconds.
    """
    trl = importlib.util.find_spec("trl")
    folders = [Path(trl.origin).parent / "chat_templates"] if trl and trl.origin else []
    paths = [path for folder in (*folders, _BUNDLED_FOLDER) for path in sorted(folder.glob("*.jinja"))]
    return {path.stem: path for path in paths if not path.stem.endswith("_training")}


def absolute_template(choice: str | None) -> str | None:
    """Return --chat_template with a file's path made absolute, so that the run can resume from any folder."""
    if choice and choice not in built_in_templates() and Path(choice).expanduser().is_file():
        return str(Path(choice).expanduser().absolute())
    return choice


def _read_template(path: Path) -> str:
    try:
        text = path.read_text(encoding=json.detect_encoding(path.read_bytes()))
    except OSError as error:
        raise system_refusal(f"{path} cannot be read", error, "Check its permissions") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text.\nSave it as UTF-8.") from None
    # JSON is valid Jinja too, and would be trained on with its braces and escapes.
    is_json = path.suffix.lower() == ".json" or re.match(r'\s*\{\s*"', text)
    template = _template_in_json(text, path) if is_json else text
    if not template.strip():
        raise InputError(
            f'{path} holds no chat template.\nGive a Jinja file, or a JSON file with a "chat_template" text.'
        )
    return template


def _template_in_json(text: str, path: Path) -> str:
    """Return the "chat_template" of a JSON file, or "" if it has none."""
    try:
        template = json.loads(text)["chat_template"]
        # A tokenizer's config may list several by name.
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}["default"]
    except json.JSONDecodeError as error:
        cause = explain_json_error(error)
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({cause}).\nFix the file there.") from None
    except (KeyError, TypeError, RecursionError):
        return ""
    return template if isinstance(template, str) else ""


def with_terminator_replaced(template: str, old: str, new: str) -> str:
    """Return a template that writes the token `new` wherever this one writes `old`."""
    opening = f"{{%- filter replace({json.dumps(old)}, {json.dumps(new)}) %}}\n"
    # Jinja drops a template's last newline, but not one before a closing tag.
    return prefix_of(template) + opening + without_default_system(template).removesuffix("\n") + "{% endfilter %}"


def with_default_system(tokenizer: PreTrainedTokenizerBase, template: str, text: str, splits_special: bool) -> str:
    """Return a template that gives `text` to each conversation that opens without a system message.

    Args:
        tokenizer: The model's tokenizer.
        template: A chat template. Any message that an earlier --system put into it is replaced.
        text: The message. One that quotes a special token is refused, since other tools could not keep that as text.
        splits_special: Whether all special tokens are text in a message, and not only those that mark turns.
    """
    template = without_default_system(template)
    renderer = Renderer(tokenizer, template)
    if renderer.loses_system_with_tools:
        raise InputError(
            "the chat template takes no system message beside tools, so --system would not always apply.\n"
            "Choose another --chat_template, or leave --system out and write the message into the rows."
        )
    plain_chat = renderer.plain_chat + tokenizer.eos_token
    quoting = ChatQuoting(tokenizer.backend_tokenizer, template, plain_chat, splits_special)
    for token in tokenizer.get_added_vocab():
        quoted = Conversation(({"role": "system", "content": token},))
        if token in text and quoting.in_conversation(quoted) != quoted:
            raise InputError(
                f"--system holds the special token {token}, which a chat template cannot keep as text.\n"
                "Give the message's words alone."
            )
    return system_prefix(text, renderer.takes_system) + template


@dataclass(frozen=True)
class Transcript:
    """A text, and the (start, end) character spans of its supervised replies."""

    text: str
    replies: list[tuple[int, int]]


class ChatFormat:
    """Locates the replies under a chat template, whose features it learns from a few trial renderings."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: str) -> None:
        self._tokenizer = tokenizer
        self.renderer = Renderer(tokenizer, template)
        exchange = [QUESTION, REPLY]
        try:
            prompt = self.renderer.render([QUESTION], as_prompt=True)
            head, found, at_end = self.renderer.render(exchange).partition(MARKER)
            midway = self.renderer.render([*exchange, QUESTION]).partition(MARKER)[2]
        except BadRow as bad_row:
            raise InputError(f"{bad_row.cause}, even for a plain exchange.\nChoose another --chat_template.") from None
        if not found:
            raise InputError("the chat template leaves out the assistant's reply.\nChoose another --chat_template.")
        self.terminator = self._find_terminator(at_end, _common_prefix(at_end, midway))
        self._writes_terminator = self.terminator in at_end
        before, _, after = at_end.partition(self.terminator) if self._writes_terminator else ("", "", at_end)
        # `_closing` ends a reply. `_trailer` is what the template writes after it, which the model never produces.
        self._closing, self._trailer = before + self.terminator, after
        # Some templates put a space between the prompt and the reply.
        gap = head.removeprefix(prompt)
        self._opening = gap if gap.isspace() else ""

    def transcribe(self, conversation: Conversation, is_too_long: Callable[[str], bool]) -> list[Transcript]:
        """Render the conversation, and return its transcripts with the supervised replies located.

        There is usually one. A template that rewrites earlier turns, as Qwen3's does, needs one per reply. Each reply
        renders all turns before it again, so once a prompt is too long only the last reply is added, for its length.
        """
        transcripts: list[Transcript] = []
        turns, tools, past_limit = conversation.supervised_turns, conversation.tools, False
        self.renderer.check_variables(conversation.template_kwargs)
        messages = with_calls_linked(conversation.messages[: turns[-1] + 1])
        self._check_tool_use(messages)
        for number, turn in enumerate(turns, 1):
            if past_limit and turn != turns[-1]:
                continue
            *context, message = self.renderer.adapt(messages[: turn + 1])
            if not context:
                raise BadRow("the first reply follows nothing but an empty system message", "Give it a question")
            variables = self.renderer.variables_for(message, conversation.template_kwargs)
            render = partial(self.renderer.render, tools=tools, variables=variables)
            prompt = render(context, as_prompt=True)
            reply = self._reply(prompt, context, message, render)
            _check_names_shown(message.get("tool_calls", ()), reply, "tool calls")
            spans = [(len(prompt), len(prompt) + len(reply))]
            if transcripts and prompt.startswith(transcripts[-1].text):
                spans = transcripts.pop().replies + spans
            transcripts.append(Transcript(prompt + reply, spans))
            past_limit = number % _REPLIES_PER_LENGTH_CHECK == 0 and is_too_long(prompt)
        self.renderer.check_writes_all(context, tools)
        _check_prompt_shows(tools, context, prompt)
        return transcripts

    def prompt(self, context: Conversation, reply: Message | None = None) -> str:
        """Render the conversation with the generation prompt, as inference sends it.

        Given the expected `reply`, thinking is switched on if it would be in training on that reply.
        """
        self.renderer.check_variables(context.template_kwargs)
        variables = self.renderer.variables_for(reply, context.template_kwargs) if reply else context.template_kwargs
        messages = self.renderer.adapt(with_calls_linked(context.messages))
        self.renderer.check_writes_all(messages, context.tools)
        return self.renderer.render(messages, context.tools, variables, as_prompt=True)

    def check_shows_tools(self, context: Conversation) -> None:
        """Raise BadRow if the prompt would leave out the conversation's tools or its calls of them."""
        if context.tools or any(message.get("tool_calls") for message in context.messages):
            _check_prompt_shows(context.tools, context.messages, self.prompt(context))

    @cached_property
    def call_terminator(self) -> str:
        """The token that ends a reply with tool calls, such as gpt-oss's <|call|>. It is usually `terminator`."""
        exchange = [QUESTION, trial_call("look_up")]
        called = self._without_trailer(self.renderer.try_with_tools(exchange))
        special = [token for token in self._tokenizer.get_added_vocab() if token.strip()]
        if self._writes_terminator:
            found = [token for token in special if called.endswith(token)]
        else:
            # GLM's templates close no turn. The model stops at the token that opens the result.
            answered = self.renderer.try_with_tools([*exchange, {"role": "tool", "content": MARKER}])
            found = [token for token in special if answered.startswith(called + token)]
        return max(found, key=len) if found and self.renderer.max_calls else self.terminator

    @cached_property
    def end_of_reasoning(self) -> str:
        """What the template writes between a reply's reasoning and its answer, or "" if it has no place for one."""
        with suppress(BadRow):
            exchange = [QUESTION, REPLY | {"reasoning_content": MARKER}]
            pieces = self.renderer.render(exchange, (), self.renderer.thinking_on).split(MARKER)
            if len(pieces) == 3:
                return pieces[1].strip()
        tags = self.renderer.reasoning_tags
        return "" if tags == THINK_TAGS else tags[1].strip()

    def _find_terminator(self, at_end: str, always: str) -> str:
        """Return the end-of-turn token: the EOS if every reply ends in it, else the first special token after a reply.

        If there is none, the EOS is used after all. `at_end` is the text after a final reply, and `always` is the start
        of it that follows earlier replies too.
        """
        if self._tokenizer.eos_token in always:
            return self._tokenizer.eos_token
        special = [token for token in self._tokenizer.get_added_vocab() if token.strip() and token in at_end]
        return min(special, key=lambda token: (at_end.index(token), -len(token)), default=self._tokenizer.eos_token)

    def _check_tool_use(self, messages: Sequence[Message]) -> None:
        """Raise BadRow if the template would skip a tool call or result, as most do with what they do not know."""
        num_calls = max(len(message.get("tool_calls", ())) for message in messages)
        if num_calls and not self.renderer.max_calls:
            raise _left_out_error("tool calls")
        if any(message["role"] == "tool" for message in messages) and not self.renderer.takes_results:
            raise _left_out_error("tool results")
        if num_calls and num_calls > self.renderer.max_calls:
            raise BadRow(
                f"a reply makes {num_calls} tool calls at once, and the chat template writes only one",
                "Follow each call with its result, or choose a --chat_template with parallel calls, such as qwen2_5",
            )

    def _reply(self, prompt: str, context: list[Message], message: Message, render: _Render) -> str:
        """Return the text to supervise for `message`: what follows `prompt`, with the end-of-turn token."""
        apart = with_reasoning_apart(message)
        if "reasoning_content" in apart and self.renderer.closes_thought(prompt):
            if has_reasoning(message):
                raise BadRow(
                    "a reply has reasoning, but the chat template's prompt has thinking switched off",
                    'Remove the reasoning, or whatever switches thinking off in "chat_template_kwargs" or the template',
                )
            message = without_reasoning(apart)
        if reply := self._reply_as_rendered(prompt, context, message, render):
            return reply
        # Some templates drop the reasoning of earlier turns once this reply is added, as gpt-oss's does. If the
        # reply opens as a first one would, it is rendered as a first one.
        if any("reasoning_content" in other or "tool_calls" in other for other in context):
            first_prompt = render([QUESTION], as_prompt=True)
            header = first_prompt.removeprefix(render([QUESTION]))
            opens_alike = header and prompt.endswith(header)
            if opens_alike and (reply := self._reply_as_rendered(first_prompt, [QUESTION], message, render)):
                return reply
        return self._reply_as_written(prompt, context, message, render)

    def _reply_as_rendered(self, prompt: str, context: list[Message], message: Message, render: _Render) -> str | None:
        """Return what the template adds to `prompt` for the message, or None if it changes one or cuts the other."""
        rendered = _render_reply(context, message, render)
        if not rendered.startswith(prompt):
            return None
        reply = self._with_terminator(rendered[len(prompt) :], message)
        shown = f"<think>{reply}" if prompt.rstrip().endswith("<think>") else reply
        keys = ("reasoning_content", "content")
        return reply if all(_is_written(key, [*context, message], shown, rendered, render) for key in keys) else None

    def _reply_as_written(self, prompt: str, context: list[Message], message: Message, render: _Render) -> str:
        """Put the reply together, for a template that strips reasoning or whose prompt differs from its history."""
        if message.get("tool_calls"):
            message = with_reasoning_apart(message)
            opening, reply = "", self._recorded_calls(context, without_reasoning(message), render)
        else:
            opening, reply = self._opening, message["content"] + self._closing
        reasoning = message.get("reasoning_content", "")
        before, after = self.renderer.reasoning_tags
        opens_reasoning = prompt.rstrip().endswith(before.strip())
        if reasoning or (opens_reasoning and after.strip() not in reply):
            reply = before + reasoning + after + reply
        return re.sub(rf"^\s*{re.escape(before.strip())}\n?", "", reply) if opens_reasoning else opening + reply

    def _recorded_calls(self, context: list[Message], message: Message, render: _Render) -> str:
        """Return what the template writes for a tool-call message, from where a plain reply's text would start."""
        rendered = render([*context, message])
        head = _common_prefix(rendered, render([*context, REPLY]).rpartition(MARKER)[0])
        # Two different tags may begin alike, so the common prefix must not end inside a tag.
        reply = rendered[len(re.sub(r"<[^<>\s]*\Z", "", head)) :]
        if not _is_written("content", [*context, message], reply, rendered, render):
            raise _text_beside_call_error("the chat template leaves out the text beside a tool call")
        return self._with_terminator(reply, message)

    def _without_trailer(self, text: str) -> str:
        return text.removesuffix(self._trailer) if text.endswith(self._trailer) else text.rstrip()

    def _with_terminator(self, reply: str, message: Message) -> str:
        """Return the reply ending in its end-of-turn token, without what the template writes after that."""
        reply = self._without_trailer(reply)
        if message.get("tool_calls"):
            return reply.removesuffix(self.call_terminator) + self.call_terminator
        return reply if self._writes_terminator else reply + self.terminator


def _common_prefix(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071


def _render_reply(context: list[Message], message: Message, render: _Render) -> str:
    """Render a reply after its context. If only the text beside a call makes the template fail, the BadRow says so."""
    try:
        return render([*context, message])
    except BadRow as bad_row:
        if not (message.get("tool_calls") and message["content"]):
            raise
        render([*context, message | {"content": ""}])
        raise _text_beside_call_error(bad_row.cause) from None


def _is_written(key: str, messages: list[Message], reply: str, rendered: str, render: _Render) -> bool:
    """Return whether the last message's text under `key` is in `reply`, which is the end of `rendered`."""
    *context, message = messages
    # Templates trim and re-space a reply, which is no loss.
    text = normalise_spacing(message.get(key, ""), "")
    if not text:
        return True
    if text not in normalise_spacing(reply, ""):
        return False
    if key == "content" and not message.get("tool_calls"):
        return True
    # A short text may be there by chance, as a part of the answer or of a call.
    try:
        return render([*context, message | {key: ""}]) != rendered
    except BadRow:
        return True


def _check_prompt_shows(tools: Sequence[dict[str, Any]], messages: Sequence[Message], prompt: str) -> None:
    _check_names_shown(tools, prompt, "tools")
    _check_names_shown([call for message in messages for call in message.get("tool_calls", ())], prompt, "tool calls")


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


def _text_beside_call_error(cause: str) -> BadRow:
    return BadRow(cause, "Remove the text beside the call, or choose a --chat_template that writes it, such as qwen2_5")
