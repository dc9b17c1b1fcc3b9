"""Reasoning, variables and tool calls reach a template in the form that it reads."""

import copy

import pytest

from adaptgrit.dataset.examples import BadRow, Conversation
from tests.dataset.support import assistant, decode, encode_chat, encoder_for, replies, template_text, user
from tests.dataset.tokenization.test_chat import TOOL_TURNS, TOOLS
from tests.dataset.tokenization.test_template_matrix import MUSING, TOOL_ROWS, tool_turns


def template_with(reply, result="{{ m.content }}"):
    return (
        "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}" + reply + "{{ eos_token }}"
        "{% elif m.role == 'tool' %}" + result + "{% else %}{{ m.content }}{% endif %};{% endfor %}"
        "{{ 'assistant:' if add_generation_prompt }}"
    )


def trained(template, messages, tools=()):
    _, encoder = encoder_for(template)
    return replies(encoder, encode_chat(encoder, messages, tools))


def texts(name, messages, **variables):
    _, encoder = encoder_for(template_text(name))
    sequences = encoder.encode_supervised(Conversation(tuple(messages), (), variables), 10_000)
    return [decode(encoder, sequence.tokens.ids) for sequence in sequences]


REASONED = [user("late?"), assistant("Yes.", **MUSING)]
INLINE = [user("late?"), assistant("<think>\nMusing.\n</think>\n\nYes.")]
PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '[' + part.thinking + ']' if part.type == 'thinking' else part.text }}{% endfor %}{% endif %}"
)


@pytest.mark.parametrize("messages", [REASONED, INLINE])
@pytest.mark.parametrize(
    "reply",
    [PARTS, *(f"{{{{ '[' + m.{key} + ']' if m.{key} }}}}{{{{ m.content }}}}" for key in ("thinking", "reasoning"))],
)
def test_reasoning_goes_through_the_field_that_the_template_reads(reply, messages):
    assert trained(template_with(reply), messages) == ["[Musing.]Yes.<|endoftext|>"]


def test_the_answer_after_a_call_is_in_its_channel_though_the_template_drops_earlier_reasoning():
    call, answer = trained(template_text("gptoss"), TOOL_ROWS["reasoning"], TOOLS)
    assert call.startswith("<|channel|>analysis<|message|>Musing.<|end|>")
    assert answer == (
        "<|channel|>analysis<|message|>Pondering.<|end|><|start|>assistant<|channel|>final<|message|>Fill it.<|return|>"
    )


@pytest.mark.parametrize("messages", [REASONED, INLINE])
@pytest.mark.parametrize("name", ["gemma4_v10", "gemma4_v7"])
def test_thinking_is_switched_on_for_a_reply_with_reasoning(name, messages):
    (text,) = texts(name, messages)
    assert "<|think|>" in text
    assert text.endswith("<|turn>model\n<|channel>thought\nMusing.\n<channel|>Yes.<turn|>")
    assert "<|think|>" not in texts(name, [user("late?"), assistant("Yes.")])[0]
    _, encoder = encoder_for(template_text(name))
    assert text.startswith(encoder.chat.prompt(Conversation(tuple(messages[:1])), messages[1]))


def test_a_thought_that_the_prompt_opens_is_closed_by_a_reply_without_reasoning():
    assert texts("gemma4_v10", TOOL_TURNS, enable_thinking=True)[-1].endswith("thought\n\n<channel|>needs water<turn|>")


@pytest.mark.parametrize("name", ["gemma4_v10", "qwen3"])
def test_reasoning_in_a_row_that_switches_thinking_off_is_refused(name):
    with pytest.raises(BadRow, match="thinking switched off"):
        texts(name, REASONED, enable_thinking=False)
    assert "Musing." in texts(name, REASONED)[0]
    assert texts(name, [user("late?"), assistant("Yes.")], enable_thinking=False)


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1"])
def test_reasoning_with_no_place_is_a_think_block_before_the_call(name):
    # This reasoning is also a part of the call, where it must not count as written.
    for messages in (tool_turns(first={"reasoning_content": "level"}), tool_turns("<think>\nlevel\n</think>")):
        call, _ = trained(template_text(name), messages, TOOLS)
        assert call.startswith("<think>\nlevel\n</think>\n")
        assert '{"tank": 70}' in call


@pytest.mark.parametrize(("name", "text"), [("gptoss", "Looking."), ("llama3_1", "Looking."), ("llama3_1", "level")])
def test_text_that_cannot_stand_beside_a_call_is_refused_with_remedies_that_work(name, text):
    with pytest.raises(BadRow, match=r"Remove the text beside the call.*qwen2_5"):
        trained(template_text(name), tool_turns(text, first=MUSING), TOOLS)
    assert "Musing." in trained(template_text(name), tool_turns(first=MUSING), TOOLS)[0]
    assert f"Musing.\n</think>\n\n{text}" in trained(template_text("qwen2_5"), tool_turns(text, first=MUSING), TOOLS)[0]


def test_parallel_calls_that_a_template_would_cut_are_refused_with_a_remedy_that_works():
    question, called, *results, answer = TOOL_ROWS["parallel"]
    with pytest.raises(BadRow, match="Follow each call with its result"):
        trained(template_text("gptoss"), TOOL_ROWS["parallel"], TOOLS)
    first, second = (assistant("", tool_calls=[call]) for call in called["tool_calls"])
    assert len(trained(template_text("gptoss"), [question, first, results[0], second, results[1], answer], TOOLS)) == 3


def test_variables_reach_every_rendering_and_the_prompt():
    tokenizer, encoder = encoder_for(template_text("qwen3_8"))
    messages, variables = [user("a"), assistant("b"), user("c"), assistant("d")], {"enable_thinking": False}
    options = {"chat_template": encoder.template, "tokenize": False, **variables}
    assert texts("qwen3_8", messages, **variables)[-1] + "\n" == tokenizer.apply_chat_template(messages, **options)
    assert texts("qwen3_8", messages, **variables) != texts("qwen3_8", messages)
    prompt = tokenizer.apply_chat_template(messages[:3], add_generation_prompt=True, **options)
    assert encoder.chat.prompt(Conversation(tuple(messages[:3]), (), variables)) == prompt


@pytest.mark.parametrize(
    "key", ["tokenize", "chat_template", "add_generation_prompt", "tools", "messages", "return_tensors", "eos_token"]
)
def test_a_variable_that_is_not_the_templates_is_refused(key):
    _, encoder = encoder_for(template_text("qwen2_5"))
    with pytest.raises(BadRow, match=f'"{key}" in "chat_template_kwargs"'):
        encoder.encode_supervised(Conversation(tuple(REASONED), (), {key: "x"}), 100)
    with pytest.raises(BadRow, match=f'"{key}" in "chat_template_kwargs"'):
        encoder.encode_prompt(Conversation(tuple(REASONED[:1]), (), {key: "x"}))


PRINTED = "{% for c in m.tool_calls %}{{ c.function.name }} {{ c.function.arguments }}{% endfor %}{{ m.content }}"


@pytest.mark.parametrize("template", [template_text("deepseekv3"), template_with(PRINTED)], ids=["joins", "prints"])
def test_a_template_that_wants_string_arguments_gets_json(template):
    call = {"function": {"name": "level", "arguments": {"tank": "café", "full": True}}}
    assert '{"tank": "café", "full": true}' in trained(template, [user("q"), assistant("", tool_calls=[call])])[0]


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        ([{}, {}], "call00001=a call00002=b |call00001=a|call00002=b"),
        ([{"name": "b"}, {}], "call00002=a call00001=b |call00001=b|call00002=a"),
        ([{"tool_call_id": "call00001"}, {}], "call00001=a call00002=b |call00001=a|call00002=b"),
    ],
)
def test_calls_and_results_get_the_ids_and_names_that_they_lack(results, expected):
    calls = "{% for c in m.tool_calls %}{{ c.id + '=' + c.function.name }} {% endfor %}{{ m.content }}"
    _, encoder = encoder_for(template_with(calls, "|{{ m.tool_call_id + '=' + m.name + m.content }}"))
    called = assistant("", tool_calls=[{"function": {"name": name, "arguments": {}}} for name in "ab"])
    messages = [user("q"), called, *({"role": "tool", "content": ""} | result for result in results), assistant("ok")]
    before = copy.deepcopy(messages)
    (tokens,) = encode_chat(encoder, messages)
    assert expected in decode(encoder, tokens.ids).replace("<|endoftext|>", "").replace(";tool:", "")
    assert messages == before


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("gptoss", "<|call|>"),
        ("gemma4_v10", "<|tool_response>"),
        ("glm4moe", "<|observation|>"),
        ("qwen3", "<|im_end|>"),
    ],
)
def test_a_call_ends_in_the_token_that_ends_such_a_turn(name, end):
    _, encoder = encoder_for(template_text(name))
    assert replies(encoder, encode_chat(encoder, TOOL_TURNS, TOOLS))[0].endswith(end)
    assert encoder.chat.call_terminator == end
