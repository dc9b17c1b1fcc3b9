from decimal import Decimal

import pytest

import adaptgrit
from adaptgrit.dataset.tokenization.chat import built_in_templates
from adaptgrit.inference.engine import Engine
from adaptgrit.scoring.answers import final_number
from tests.support import tiny


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 + 4 = <<3+4=7>>7\n#### 1,250\nQuestion 2", "1250"),
        ("She has $18.00.", "18"),
        ("It falls to -3.5 degrees", "-3.5"),
        ("pages 10-12", "12"),
        ("1, 2, 3", "3"),
        ("about .5", "0.5"),
        ("#### 1. Add them\nThat is 72", "72"),
        ("none", None),
    ],
)
def test_the_final_number(text, number):
    assert final_number(text) == (number and Decimal(number))


@pytest.mark.parametrize(
    "spellings",
    [
        [
            "1/4",
            "0.25",
            "so $\\frac{1}{4}$",
            "¼",
            "#### 2 / 8",
            "1 /4",
            "(1)/(4)",
            "1\u20444",
            "\\frac14",
            "in 2020 1/4",
            "2.5e-1",
        ],
        ["-1 1/2", "\u22121.5", "-1½", "-3/2", "-\\dfrac{3}{2}"],
        ["at 3:30", "3:30."],
    ],
)
def test_a_compound_number_is_read_whole(spellings):
    assert len({*map(final_number, spellings)}) == 1
    assert final_number(spellings[0]) not in [*map(final_number, ["3/4", "4", "1/2", "2", "4:30", "30", "1/0"])]


XML_CALL = (
    "<tool_call>\n<function=water>\n<parameter=pot>\n{}\n</parameter>\n"
    '<parameter=options>\n{{"a": 1}}\n</parameter>\n</function>\n</tool_call>'
)


def call(name="water", **arguments):
    return {"content": "", "tool_calls": [{"type": "function", "function": {"name": name, "arguments": arguments}}]}


@pytest.mark.parametrize(
    ("template", "reference", "right", "wrong"),
    [
        (
            "qwen3",
            {"content": "Basil", "reasoning_content": "Hm."},
            ["<think>\nMint? No.\n</think>\n\nbasil.", "Basil"],
            ["<think>\nBasil\n</think>\n\nMint", "<think>\nBasil"],
        ),
        (
            "plain",
            {"content": "<think>Hm.</think>Basil"},
            ["Let me see.</think> Basil", "Basil"],
            ["<think>Hm.</think>"],
        ),
        (
            "qwen2_5",
            call(pot=1, plant="mint"),
            ['Sure.\n<tool_call>\n{"arguments":{"plant":"mint","pot":1},"name":"water"}\n</tool_call>'],
            ["", '<tool_call>\n{"name": "water", "arguments": {"pot": 2, "plant": "mint"}}\n</tool_call>'],
        ),
        (
            "qwen3_6",
            call(pot=1),
            ["Hm.</think><tool_call>\n<function=water>\n<parameter=pot>\n1\n</parameter>\n</function>\n</tool_call>"],
            ["</think><tool_call>\n<function=water>\n<parameter=pot>\n2\n</parameter>\n</function>\n</tool_call>"],
        ),
        (
            "qwen3_6",
            call(pot=1, options={"a": 1}),
            [f"Hm.</think>I will.\n{XML_CALL.format(1)}"],
            [f"</think>{XML_CALL.format(2)}", f"</think>{XML_CALL.format(2)}\n{XML_CALL.format(1)}"],
        ),
        ("qwen3_6", {"content": "Basil"}, ["Mint?</think>Basil"], ["Basil"]),
        (
            "gptoss",
            {"content": "Basil"},
            ["<|channel|>analysis<|message|>Mint?<|end|><|start|>assistant<|channel|>final<|message|>Basil"],
            ["<|channel|>analysis<|message|>Basil<|end|><|start|>assistant<|channel|>final<|message|>Mint"],
        ),
    ],
)
def test_the_answer_or_the_call_is_compared_and_not_the_reasoning(
    template, reference, right, wrong, monkeypatch, tmp_path
):
    markers = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>"]
    tokenizer = tiny.build_tokenizer(True, built_in_templates()[template].read_text(), tiny.SPECIAL_TOKENS + markers)
    model = tiny.save_model(tmp_path / "model", "llama", tokenizer)
    rows = [{"messages": [{"role": "user", "content": "which"}, {"role": "assistant"} | reference]}]
    for replies, share in ((right, 1), (wrong, 0)):
        ids = tokenizer(replies, add_special_tokens=False).input_ids
        monkeypatch.setattr(Engine, "generate_ids", lambda *_, sampling, ids=ids: ids)
        assert adaptgrit.eval(model, rows * len(replies), match="exact")["exact_match"] == share


@pytest.mark.slow
def test_a_model_matches_the_answers_that_it_has_learned(flags, refusal, tmp_path):
    rows = [{"question": "why lamp", "answer": "green 7"}, {"question": "how the basil grows", "answer": "mint 12"}]
    options = {"train_data": rows, "mode": "generative", "max_steps": 150, "lora_r": 16}
    run = adaptgrit.train(**flags | options)
    rows += [{"question": "why lamp", "answer": "#### 7"}, {"question": "why lamp", "answer": "green 8"}]
    for match, share in (("exact", 0.5), ("number", 0.75)):
        assert adaptgrit.eval(run, rows, mode="generative", match=match, max_new_tokens=12)["exact_match"] == share
    chats = tiny.write_jsonl(tmp_path / "chats.jsonl", tiny.chat_rows())
    assert "line 1: the reply holds no number" in refusal("eval", run.output_dir, eval_data=chats, match="number")


def test_a_fraction_with_symbols_is_more_than_its_denominator():
    answers = [r"\frac{\pi}{4}", r"\frac{3\pi}{4}", r"\frac{\sqrt{3}}{4}", r"\frac{\sqrt{5}}{4}", "x/4", "3x/4", "4"]
    assert len({*map(final_number, answers)}) == len(answers)
    assert final_number(r"After 2 turns it is $\dfrac{3 \pi}{4}$.") == final_number(answers[1])
    assert final_number(r"x/4 = 2, so x is 8") == 8
