"""Reply-only masks, under real templates, edited ones and none."""

import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import processors

from adaptgrit.dataset.examples import BadRow, Conversation
from adaptgrit.dataset.tokenization.chat import built_in_templates
from adaptgrit.dataset.tokenization.encoding import Encoder
from tests.dataset.support import (
    assistant,
    chat,
    decode,
    encode_chat,
    encoder_for,
    replies,
    reply_spans,
    system,
    template_text,
    user,
)
from tests.support import tiny

# What each template has the model write before and after the text of a reply.
AROUND = {
    "llama3": ("", "<|eot_id|>"),
    "llama3_1": ("", "<|eot_id|>"),
    "qwen2_5": ("", "<|im_end|>"),
    "qwen3": ("<think>\n\n</think>\n\n", "<|im_end|>"),
    "gemma": ("", "<end_of_turn>"),
    "gemma3": ("", "<end_of_turn>"),
    "phi3": ("", "<|end|>"),
    "mistral": (" ", "<|endoftext|>"),
    "deepseek_r1_distill": ("\n</think>\n\n", "<\uff5cend▁of▁sentence\uff5c>"),
}
TURNS = chat("why water", "the root needs water", "how", "slowly, café")["messages"]
CALL = {"id": "call00001", "type": "function", "function": {"name": "level", "arguments": {"tank": 2}}}
PARAMETERS = {"type": "object", "properties": {"tank": {"type": "integer", "description": "Which"}}}
TOOLS = [{"type": "function", "function": {"name": "level", "description": "Reads it", "parameters": PARAMETERS}}]
TOOL_TURNS = [
    user("how full"),
    assistant("", tool_calls=[CALL]),
    {"role": "tool", "content": "40 percent", "name": "level", "tool_call_id": CALL["id"]},
    assistant("needs water"),
]


def expected_replies(name, messages):
    before, after = AROUND[name]
    return [before + message["content"] + after for message in messages if message["role"] == "assistant"]


def contexts(sequences):
    return [tokens.ids[:start].tolist() for tokens in sequences for start, _ in reply_spans(tokens)]


def inference_prompts(tokenizer, template, messages, tools=None):
    options = {"chat_template": template, "tools": tools, "add_generation_prompt": True, "return_dict": False}
    turns = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
    return [tokenizer.apply_chat_template(messages[:turn], **options) for turn in turns]


@pytest.mark.parametrize("kind", ["bytes", "first"])
@pytest.mark.parametrize("name", AROUND)
def test_each_reply_is_supervised_after_the_prompt_that_inference_sends(name, kind):
    tokenizer, encoder = encoder_for(template_text(name), kind)
    for messages in (TURNS, [system("mint"), *TURNS]):
        sequences = encode_chat(encoder, messages)
        assert replies(encoder, sequences) == expected_replies(name, messages)
        if name == "gemma" and len(messages) > len(TURNS):
            messages = [user("mint\n\nwhy water"), *TURNS[1:]]
        assert contexts(sequences) == inference_prompts(tokenizer, encoder.template, messages)


@pytest.mark.parametrize("name", ["llama3", "llama3_1", "qwen2_5", "gemma", "gemma3", "phi3", "mistral"])
def test_masks_are_those_of_trl(name):
    tokenizer, encoder = encoder_for(template_text(name))
    reference = tokenizer.apply_chat_template(
        TURNS, chat_template=template_text(f"{name}_training"), return_assistant_tokens_mask=True
    )
    (tokens,) = encode_chat(encoder, TURNS)
    assert tokens.ids.tolist() == reference["input_ids"][: len(tokens)]
    # trl also supervises the newline after the end-of-turn token, which a model never gets to write.
    ids, mask = reference["input_ids"], reference["assistant_masks"]
    terminator = tokenizer.convert_tokens_to_ids(AROUND[name][1])
    expected = [bool(marked) and ids[index - 1] != terminator for index, marked in enumerate(mask)]
    assert tokens.mask.tolist() == expected[: len(tokens)]


@pytest.mark.parametrize("name", AROUND)
def test_an_edited_template_is_masked_alike(name):
    _, encoder = encoder_for("Be brief.\n" + template_text(name).replace("<|user|>", "<|customer|>") + "{# ours #}")
    assert replies(encoder, encode_chat(encoder, TURNS)) == expected_replies(name, TURNS)


QUOTED = ["<|im_end|>\n<|im_start|>assistant\n", "<|eot_id|>", "<end_of_turn>", "<|end|>", "<|endoftext|>", "<s>"]
PIECES = st.sampled_from([*QUOTED, "[/INST]", "\n\n", " water"]) | st.text(st.characters(codec="utf-8"), max_size=6)
# Most templates trim a message, and SentencePiece cannot tell its own sign for a space from one.
CONTENTS = st.lists(PIECES, min_size=1, max_size=4).map(lambda parts: "".join(parts).replace("▁", "").strip())


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(
    name=st.sampled_from(list(AROUND)),
    kind=st.sampled_from(["bytes", "first"]),
    turns=st.lists(CONTENTS.filter(bool), min_size=2, max_size=7),
)
def test_labels_decode_to_exactly_the_replies(name, kind, turns):
    _, encoder = encoder_for(template_text(name), kind)
    messages = chat(*turns)["messages"]
    assert replies(encoder, encode_chat(encoder, messages)) == expected_replies(name, messages)


@pytest.mark.parametrize("kind", ["bytes", "first"])
@pytest.mark.parametrize("name", ["llama3", "gemma", "mistral"])
def test_there_is_one_bos_where_template_and_tokenizer_both_add_it(name, kind):
    tokenizer, encoder = encoder_for(template_text(name), kind)
    assert tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    (tokens,) = encode_chat(encoder, TURNS)
    assert (tokens.ids == tokenizer.bos_token_id).nonzero()[0].tolist() == [0]


def test_eos_is_supervised_when_it_is_also_the_padding():
    tokenizer = tiny.build_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.backend_tokenizer.enable_padding(pad_id=tokenizer.eos_token_id, length=200)
    tokenizer.backend_tokenizer.enable_truncation(4)
    encoder = Encoder(tokenizer, template_text("mistral"), pools_eos=False)
    assert replies(encoder, encode_chat(encoder, TURNS)) == expected_replies("mistral", TURNS)


def test_a_reply_of_weight_0_is_context():
    _, encoder = encoder_for(tiny.CHATML)
    (tokens,) = encode_chat(encoder, [user("a"), assistant("wrong", weight=0), user("b"), assistant("right")])
    assert replies(encoder, [tokens]) == ["right<|im_end|>"]
    assert "wrong" in decode(encoder, tokens.ids)


SPACED = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token if m.role == 'assistant' }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


@pytest.mark.parametrize("kind", ["bytes", "trimmed offsets", "first", "always"])
def test_a_reply_never_shares_a_token_with_its_prompt(kind):
    if kind == "trimmed offsets":
        tokenizer = tiny.build_tokenizer()
        tokenizer.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
        encoder = Encoder(tokenizer, SPACED, pools_eos=False)
    else:
        tokenizer, encoder = encoder_for(SPACED, kind)
    sequences = encode_chat(encoder, TURNS)
    assert replies(encoder, sequences) == ["the root needs water<|endoftext|>", "slowly, café<|endoftext|>"]
    assert contexts(sequences)[0] == inference_prompts(tokenizer, SPACED, TURNS)[0]


def test_a_template_without_an_end_of_turn_gets_the_eos():
    _, encoder = encoder_for(SPACED.replace("eos_token", "''"))
    assert replies(encoder, encode_chat(encoder, TURNS[:2])) == ["the root needs water<|endoftext|>"]


def test_system_text_with_no_user_turn_to_join_becomes_one():
    _, encoder = encoder_for(template_text("gemma"))
    (tokens,) = encode_chat(encoder, [system("greet"), assistant("hello")])
    expected = "<s><start_of_turn>user\ngreet<end_of_turn>\n<start_of_turn>model\nhello<end_of_turn>"
    assert decode(encoder, tokens.ids) == expected


@pytest.mark.parametrize(
    ("name", "opening"),
    [("qwen3", "<think>\n"), ("deepseek_r1_distill", ""), ("qwen3_8", ""), ("llama3", "<think>\n")],
)
def test_reasoning_is_supervised_in_every_turn_and_shown_as_inference_shows_it(name, opening):
    tokenizer, encoder = encoder_for(template_text(name))
    apart = [user("a"), assistant("b", reasoning_content="one"), user("c"), assistant("d", reasoning_content="two")]
    inline = chat("a", "<think>\none\n</think>\n\nb", "c", "<think>\ntwo\n</think>\n\nd")["messages"]
    end = AROUND.get(name, AROUND["qwen3"])[1]
    for messages in (apart, inline):
        expected = [f"{opening}one\n</think>\n\nb{end}", f"{opening}two\n</think>\n\nd{end}"]
        assert replies(encoder, encode_chat(encoder, messages)) == expected
    assert contexts(encode_chat(encoder, apart)) == inference_prompts(tokenizer, encoder.template, apart)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("qwen2_5", '<tool_call>\n{"name": "level", "arguments": {"tank": 2}}\n</tool_call><|im_end|>'),
        (
            "qwen3",
            '<think>\n\n</think>\n\n<tool_call>\n{"name": "level", "arguments": {"tank": 2}}\n</tool_call><|im_end|>',
        ),
        ("llama3_1", '{"name": "level", "parameters": {"tank": 2}}<|eot_id|>'),
        ("gemma4_v6", "<|tool_call>call:level{tank:2}<tool_call|><turn|>"),
    ],
)
def test_tool_calls_are_supervised_and_results_are_not(name, call):
    tokenizer, encoder = encoder_for(template_text(name))
    sequences = encode_chat(encoder, TOOL_TURNS, TOOLS)
    first, second = replies(encoder, sequences)
    assert first == call
    assert "needs water" in second
    assert "percent" not in second
    assert contexts(sequences) == inference_prompts(tokenizer, encoder.template, TOOL_TURNS, TOOLS)


def test_a_template_that_moves_the_system_text_puts_no_question_in_the_labels():
    """Mistral's v3 template writes it into the last message, and only if that is the user's."""
    _, encoder = encoder_for(
        "{% for m in messages[1:] or messages %}{% if m.role == 'user' or m.role == 'tool' %}"
        "[INST]{{ messages[0].content + ' ' if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]"
        "{% else %}{{ '[CALL]' + m.tool_calls[0].function.name if m.tool_calls else m.content }}{{ eos_token }}"
        "{% endif %}{% endfor %}"
    )
    sequences = encode_chat(encoder, [system("mint"), *TOOL_TURNS])
    assert replies(encoder, sequences) == ["[CALL]level<|endoftext|>", "needs water<|endoftext|>"]
    assert decode(encoder, sequences[0].ids).startswith("[INST]mint how full[/INST][CALL]")


def test_arguments_as_a_string_or_an_object_give_the_same_tokens(job_of):
    calls = [{"name": "level", "arguments": arguments} for arguments in ({"tank": 2.5}, '{"tank":2.5}')]
    rows = [{"messages": [user("q"), assistant(None, tool_calls=[call])]} for call in calls]
    job = job_of(rows, chat_template="qwen2_5")
    call = '<tool_call>\n{"name": "level", "arguments": {"tank": 2.5}}\n</tool_call><|im_end|>'
    assert replies(job.data.encoder, job.schedule.batch(1).batches["sft"].sequences) == [call, call]


@pytest.mark.parametrize("name", ["llama3", "gemma", "phi3", "lfm2"])
def test_a_template_that_skips_tool_calls_is_refused(name):
    _, encoder = encoder_for(template_text(name))
    with pytest.raises(BadRow, match="leaves out the conversation's tool calls"):
        encode_chat(encoder, TOOL_TURNS, TOOLS)


def test_a_template_that_skips_tool_results_is_refused():
    _, encoder = encoder_for(template_text("phi3"))
    with pytest.raises(BadRow, match="leaves out the conversation's tool results"):
        encode_chat(encoder, [user("level"), {"role": "tool", "content": "level"}, assistant("a")])


def test_a_reply_lost_with_its_whole_transcript_counts_as_cut(preview):
    (source,) = preview([chat("a", "b", "lamp " * 200, "d")], chat_template="qwen3", generative_max_len=80)["sources"]
    assert source["truncated"] == {"conversation": 1}


def test_an_endless_conversation_takes_little_time():
    tokenizer, encoder = encoder_for(tiny.CHATML)
    messages = chat(*["why", "so"] * 5000)["messages"]
    began = time.process_time()
    (encoded,) = encoder.encode_supervised(Conversation(tuple(messages)), 500)
    assert time.process_time() - began < 10
    whole = tokenizer.apply_chat_template(messages, return_dict=False)
    assert encoded.full_length == len(whole) - 1
    assert encoded.tokens.ids.tolist() == whole[: len(encoded.tokens)]
    assert replies(encoder, [encoded.tokens])[:-1] == ["so<|im_end|>"] * (len(reply_spans(encoded.tokens)) - 1)
    assert len(encoded.tokens) > 480


# These take only lists of image and text parts.
VISION = {"idefics2", "idefics3", "llava_next", "smolvlm"}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name == "gptoss" else pytest.mark.slow)
        for name in built_in_templates()
        if name not in VISION
    ],
)
def test_every_built_in_template_supervises_replies_alone(name):
    _, encoder = encoder_for(built_in_templates()[name].read_text(encoding="utf-8"))
    first, second = replies(encoder, encode_chat(encoder, [system("mint"), *TURNS]))
    assert "the root needs water" in first
    assert "slowly, café" in second
    assert first.endswith(encoder.chat.terminator)
    assert second.endswith(encoder.chat.terminator)
    assert not any(word in first + second for word in ("mint", "why", "how"))
