"""Tool calls and reasoning, under real chat templates, from a model whose tokens are scripted."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from trl import chat_template_utils

from adaptgrit.inference.engine import TextStream
from adaptgrit.model.generation import Sampler
from adaptgrit.serving.chat import ReplyParser, closes_calls
from tests.support import tiny
from tests.support.serving import serving

TOOLS = [
    {
        "type": "function",
        "function": {"name": "look_up", "parameters": {"type": "object", "properties": {"n": {"type": "integer"}}}},
    }
]
QUESTION = [{"role": "user", "content": "why"}]
CALL = '<tool_call>\n{"name": "look_up", "arguments": {"n": %d}}\n</tool_call>'
BACKEND = tiny.build_tokenizer().backend_tokenizer


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    tokenizer = tiny.build_tokenizer(template=chat_template_utils.qwen3_chat_template)
    with serving(tiny.save_model(tmp_path_factory.mktemp("qwen"), "qwen3", tokenizer)) as (_, client):
        yield client


@pytest.fixture
def say(client, monkeypatch):
    """A function that has the model write a text. It returns the choice, which a stream must give too."""

    def run(text, messages=QUESTION, **options):
        options = {"model": "tiny", "messages": messages, "tools": TOOLS} | options
        script, left = [*BACKEND.encode(text, add_special_tokens=False).ids, 0], {}
        monkeypatch.setattr(Sampler, "choose", lambda self, _: [next(left.setdefault(self, iter(script)))])
        whole = client.chat.completions.create(**options).choices[0]
        chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**options, stream=True)]
        for field in ("content", "reasoning_content"):
            assert "".join(getattr(each.delta, field, None) or "" for each in chunks) == (
                getattr(whole.message, field, None) or ""
            )
        calls = [call.function.model_dump() for each in chunks for call in each.delta.tool_calls or []]
        assert calls == [call.function.model_dump() for call in whole.message.tool_calls or []]
        assert chunks[-1].finish_reason == whole.finish_reason
        return whole

    return run


def test_reasoning_and_calls_come_apart_and_go_back_in(say):
    choice = say(f"<think>\nhmm\n</think>\n\n{CALL % 1}\n{CALL % 2}")
    assert (choice.finish_reason, choice.message.content, choice.message.reasoning_content.strip()) == (
        "tool_calls",
        None,
        "hmm",
    )
    calls = choice.message.tool_calls
    assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == [
        ("look_up", {"n": 1}),
        ("look_up", {"n": 2}),
    ]
    results = [{"role": "tool", "tool_call_id": call.id, "content": "green"} for call in calls]
    answer = say(
        "It is green.",
        [*QUESTION, choice.message.model_dump(), *results],
        extra_body={"chat_template_kwargs": {"enable_thinking": False}},
    )
    assert (answer.finish_reason, answer.message.content) == ("stop", "It is green.")


def test_one_call_if_parallel_ones_are_off(say):
    assert len(say(f"{CALL % 1}\n{CALL % 2}", parallel_tool_calls=False).message.tool_calls) == 1


@pytest.mark.parametrize(
    "call",
    ['<tool_call>\n{"name": oops}\n</tool_call> then', '<tool_call>\n{"name": "look', "<tool_call>\n[1]\n</tool_call>"],
)
def test_a_broken_call_comes_as_content(call, say):
    choice = say(f"Well. {call}")
    assert (choice.message.tool_calls, choice.message.content) == (None, f"Well. {call}")


def test_without_tools_a_call_is_text(say):
    assert say(CALL % 1, tool_choice="none").message.content == CALL % 1


def parsed(template, text, is_cut):
    parser = ReplyParser(tiny.build_tokenizer().get_response_parser(template, prefix="", tools=TOOLS))
    closing = "<|eot_id|>" * closes_calls(template, "<|eot_id|>")
    return [*(delta for letter in text for delta in parser.feed(letter)), *parser.finish(is_cut, closing)]


def test_a_call_that_its_end_of_turn_token_closes_is_parsed():
    [delta] = parsed(chat_template_utils.llama3_template, '{"name": "look_up", "parameters": {"n": 1}}', False)
    assert delta["tool_calls"][0]["function"] == {"name": "look_up", "arguments": '{"n": 1}'}


def test_a_call_that_is_cut_off_is_not_completed():
    text = "<tool_call>\n<function=look_up>\n<parameter=n>\n1\n</parameter>\n<parameter=m>"
    assert parsed(chat_template_utils.qwen3_5_template, text, True) == [{"content": text}]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.text("ab é日", max_size=14), st.lists(st.text("ab é日", min_size=1, max_size=3), max_size=2))
def test_a_stream_is_the_text_before_the_first_stop_to_be_complete(text, stops):
    stream, sent = TextStream(BACKEND, stops, False), ""
    for token in BACKEND.encode(text, add_special_tokens=False).ids:
        sent += stream.add(token)
        if stream.has_stopped:
            break
    seen = BACKEND.decode(stream.ids)
    assert stream.has_stopped == any(stop in text for stop in stops)
    assert sent + stream.finish() == seen[: min((seen.find(stop) for stop in stops if stop in seen), default=None)]
