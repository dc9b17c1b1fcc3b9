"""Reasoning and tool calls under every built-in text template, against `apply_chat_template`."""

import json
import re

import pytest

from adaptgrit.dataset.examples import BadRow
from adaptgrit.dataset.tokenization.chat import built_in_templates
from tests.dataset.support import assistant, decode, encode_chat, encoder_for, reply_spans, user
from tests.dataset.tokenization.test_chat import TOOLS, VISION
from tests.support.reference import cases

NAMES = cases([name for name in built_in_templates() if name not in VISION], {"gptoss", "gemma4_v10", "qwen2_5"})
# The generation prompts of these close an empty thought unless a variable is set.
THINKING_SWITCHES = dict.fromkeys(("deepseekv3_v5", "deepseekv3_v6"), "thinking") | dict.fromkeys(
    ("gemma4_v6", "gemma4_v7", "gemma4_v8", "gemma4_v9", "gemma4_v10", "laguna", "laguna_v2", "laguna_v3"),
    "enable_thinking",
)
THINKING_SWITCHES["qwen3_5_nothink"] = "enable_thinking"
# These mention tool calls, but write none that transformers can pass to them.
NO_CALLS = {"deepseek_r1_distill", "deepseek_r1_distill_v2", "deepseekv3_v3", "mistral_v2"}
# These take arguments as a string, and write calls but no list of tools.
STRING_ARGUMENTS = {"deepseekv3", "deepseekv3_v2", "deepseekv3_v4", "deepseekv3_v5", "deepseekv3_v6"}
ONE_CALL = {"gptoss", "llama3_1", "llama3_2"}
NO_TEXT_BESIDE_CALL = {"llama3_1", "llama3_2", "muse_glimmer", "muse_glimmer_v2"}


def tool_turns(text="", num_calls=1, first=None, second=None):
    calls = [
        {"id": f"tank0000{tank}", "type": "function", "function": {"name": "level", "arguments": {"tank": 70 + tank}}}
        for tank in range(num_calls)
    ]
    results = [{"role": "tool", "content": "dry", "name": "level", "tool_call_id": call["id"]} for call in calls]
    called, answer = assistant(text, tool_calls=calls, **first or {}), assistant("Fill it.", **second or {})
    return [user("how full"), called, *results, answer]


MUSING, PONDERING = {"reasoning_content": "Musing."}, {"reasoning_content": "Pondering."}
TOOL_ROWS = {
    "call": tool_turns(),
    "parallel": tool_turns(num_calls=2),
    "text": tool_turns("Looking."),
    "reasoning": tool_turns(first=MUSING, second=PONDERING),
}


def as_the_template_reads(name, message):
    message = dict(message)
    if "reasoning_content" in message and (name == "gptoss" or name.startswith("lfm2_2_5")):
        message["thinking"] = message.pop("reasoning_content")
    if "tool_calls" in message and name in STRING_ARGUMENTS:
        message["tool_calls"] = [
            call | {"function": {"name": "level", "arguments": json.dumps(call["function"]["arguments"])}}
            for call in message["tool_calls"]
        ]
    return message


def check_against_the_template(name, messages, tools=()):
    tokenizer, encoder = encoder_for(built_in_templates()[name].read_text(encoding="utf-8"))
    trained = [
        (decode(encoder, tokens.ids[:start]), decode(encoder, tokens.ids[start:end]))
        for tokens in encode_chat(encoder, messages, tools)
        for start, end in reply_spans(tokens)
    ]
    native = [as_the_template_reads(name, message) for message in messages]
    turns = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
    for turn, (context, reply) in zip(turns, trained, strict=True):
        message, reasoning = messages[turn], messages[turn].get("reasoning_content", "")
        options = {"chat_template": encoder.template, "tools": list(tools) or None, "tokenize": False}
        if reasoning and name in THINKING_SWITCHES:
            options[THINKING_SWITCHES[name]] = True
        prompt = tokenizer.apply_chat_template(native[:turn], add_generation_prompt=True, **options)
        whole = tokenizer.apply_chat_template(native[: turn + 1], **options)
        assert context == prompt

        calls = message.get("tool_calls", ())
        end = encoder.chat.call_terminator if calls else encoder.chat.terminator
        assert reply.endswith(end)
        pieces = [reasoning, message["content"], *(str(call["function"]["arguments"]["tank"]) for call in calls)]
        assert all(reply.count(piece) == 1 for piece in pieces if piece)
        # A template that closes no turn gets the end added, and what one writes after the end is never generated.
        body, is_prefix = reply.removesuffix(end), whole.startswith(prompt)
        if is_prefix and reasoning in whole[len(prompt) :]:
            assert whole.startswith(prompt + body)
            rest = whole.removeprefix(prompt + body)
        else:
            # The template strips this reasoning or rewrites its prompt, so only the rest of the reply can match.
            if reasoning not in whole or not reasoning:
                body = re.split(r"</think>\s*|<channel\|>", body)[-1]
            assert body in whole
            rest = whole.rpartition(body)[2]
        assert rest.startswith(end) or rest.strip() in {"", "</assistant>"}


@pytest.mark.parametrize("name", NAMES)
def test_reasoning_is_trained_as_the_template_writes_it(name):
    check_against_the_template(name, [user("a"), assistant("Wet.", **MUSING), user("b"), assistant("No.", **PONDERING)])


@pytest.mark.parametrize("name", NAMES)
def test_tool_calls_are_trained_as_the_template_writes_them_or_refused(name):
    takes_calls = "tool_calls" in built_in_templates()[name].read_text(encoding="utf-8") and name not in NO_CALLS
    for kind, messages in TOOL_ROWS.items():
        tools = () if name in STRING_ARGUMENTS else TOOLS
        if not takes_calls:
            refusal = "leaves out the conversation's tool"
        elif kind == "parallel" and name in ONE_CALL:
            refusal = "2 tool calls at once"
        elif kind == "text" and name in NO_TEXT_BESIDE_CALL:
            refusal = "leaves out the text beside a tool call"
        else:
            check_against_the_template(name, messages, tools)
            continue
        with pytest.raises(BadRow, match=refusal) as caught:
            check_against_the_template(name, messages, tools)
        assert caught.value.remedy.endswith("such as qwen2_5")
