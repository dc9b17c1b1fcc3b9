"""Which template a run takes, and the token that ends its replies."""

import json

import pytest
import torch
import transformers

import adaptgrit
from adaptgrit.dataset.tokenization.chat import built_in_templates, with_terminator_replaced
from adaptgrit.model.base.weights import is_untrained
from tests.dataset.support import chat, encoder_for, system
from tests.support import tiny

ROW = {"messages": [system("Be brief."), *chat("why", "so", "how", "thus")["messages"]]}
PLAIN = (
    "<s>System:\nBe brief.\n\nUser:\nwhy\n\nAssistant:\n⟦so<|endoftext|>⟧\n"
    "User:\nhow\n\nAssistant:\n⟦thus<|endoftext|>⟧"
)
END_OF_TEXT, END_OF_TURN = 0, 3


def marked(report):
    spans = report["sources"][0]["samples"][0]["spans"]
    return "".join(f"⟦{span['text']}⟧" if span["marked"] else span["text"] for span in spans)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("plain", PLAIN),
        (
            "gritlm",
            "<s><|system|>\nBe brief.\n<|user|>\nwhy\n<|assistant|>\n⟦so<|endoftext|>⟧\n"
            "<|user|>\nhow\n<|assistant|>\n⟦thus<|endoftext|>⟧",
        ),
        (
            "alpaca",
            "<s>Be brief.\n\n### Instruction:\nwhy\n\n### Response:\n⟦so<|endoftext|>⟧\n\n"
            "### Instruction:\nhow\n\n### Response:\n⟦thus<|endoftext|>⟧",
        ),
    ],
)
def test_our_own_templates(name, expected, preview):
    assert marked(preview([ROW], chat_template=name)) == expected


def test_a_model_without_a_template_gets_the_plain_one(preview, tmp_path):
    model = tiny.save_model(tmp_path, "llama", tiny.build_tokenizer(template=None))
    assert marked(preview([ROW], model=model)) == PLAIN


def test_a_template_from_a_file(preview, write):
    template = tiny.CHATML.replace("assistant\n", "bot\n").replace("['role']", "['role'] | replace('assistant', 'bot')")
    files = {"a.jinja": "\ufeff" + template.replace("\n", "\r\n"), "a.json": json.dumps({"chat_template": template})}
    named = [{"name": "tool_use", "template": "x"}, {"name": "default", "template": template}]
    files |= {"b.JSON": files["a.json"], "b.txt": files["a.json"], "b.jinja": template.encode("utf-16")}
    files["tokenizer_config.json"] = json.dumps({"chat_template": named})
    for name, content in files.items():
        report = preview([chat("why", "so")], chat_template=write(name, content))
        assert marked(report) == "<|im_start|>user\nwhy<|im_end|>\n<|im_start|>bot\n⟦so<|im_end|>⟧"


def test_unusable_templates_are_refused(refused, write):
    path = write("rows.jsonl", [ROW])
    assert "Did you mean gritlm?" in refused(path, chat_template="gritml")
    assert "even for a plain exchange" in refused(path, chat_template=write("a.jinja", "{% for %}"))
    assert "leaves out the assistant's reply" in refused(path, chat_template=write("b.jinja", "{{ messages[0] }}"))
    assert "holds no chat template" in refused(path, chat_template=write("c.json", "{}"))
    assert "d.jinja holds no chat template" in refused(path, chat_template=write("d.jinja", ""))
    assert "e.json, line 2: not valid JSON" in refused(path, chat_template=write("e.json", '{"chat_template":\n x}'))
    assert "f.jinja is not UTF-8" in refused(path, chat_template=write("f.jinja", "für".encode("cp1252")))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name == "qwen3" else pytest.mark.slow)
        for name in ("qwen3", "llama3_1", "gemma3", "phi3", "gptoss", "deepseek_r1_distill")
    ],
)
def test_replacing_the_terminator_changes_nothing_else(name):
    tokenizer, encoder = encoder_for(built_in_templates()[name].read_text(encoding="utf-8"))
    old = encoder.chat.terminator
    before, after = (
        tokenizer.apply_chat_template(ROW["messages"], chat_template=template, tokenize=False)
        for template in (encoder.template, with_terminator_replaced(encoder.template, old, "<END>"))
    )
    assert after == before.replace(old, "<END>") != before


def test_which_rows_count_as_untrained():
    head = torch.randn(500, 64, generator=torch.Generator().manual_seed(0)) + 1
    head[1] = 0
    head[2:6] = head[2] + 0.01 * head[10:14]
    head[6] = head[7]
    head[8] = head.mean(0)
    assert [token for token in range(501) if is_untrained(head.bfloat16(), token)] == [*range(1, 9), 500]


def save_base(folder, spoil, **tokenizer_changes):
    model, tokenizer = tiny.build_model("qwen3"), tiny.build_tokenizer()
    # Logits need room to grow, since the adapters leave the head as it is.
    model.lm_head.weight.data *= 4
    spoil(model.lm_head.weight.data)
    for name, value in tokenizer_changes.items():
        setattr(tokenizer, name, value)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def zero_row(head):
    head[END_OF_TURN] = 0


def twin_rows(head):
    head[[2, END_OF_TURN, -1]] = head[2].clone()


@pytest.mark.parametrize(
    ("spoil", "eos_token", "stop"),
    [
        (twin_rows, "<|im_end|>", "<|endoftext|>"),
        pytest.param(zero_row, "<|endoftext|>", "<|endoftext|>", marks=pytest.mark.slow),
        pytest.param(lambda head: None, "<|endoftext|>", "<|im_end|>", marks=pytest.mark.slow),
    ],
)
def test_the_merged_model_stops(spoil, eos_token, stop, tmp_path, capsys):
    exchanges = {"why": "the root needs water", "how": "slowly"}
    run = adaptgrit.train(
        model=save_base(tmp_path / "base", spoil, eos_token=eos_token),
        train_data=[chat(*exchange) for exchange in exchanges.items()],
        output_dir=tmp_path / "run",
        learning_rate=0.01,
        max_steps=60,
    )
    said = "The base never learned <|im_end|>, so replies end in <|endoftext|> instead" in capsys.readouterr().err
    assert said == (stop == "<|endoftext|>")
    adaptgrit.merge(run, tmp_path / "merged")

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")
    for question, answer in exchanges.items():
        prompt = tokenizer.apply_chat_template(
            chat(question)["messages"], add_generation_prompt=True, return_tensors="pt"
        )
        output = model.generate(**prompt, max_new_tokens=30, do_sample=False)
        assert tokenizer.decode(output[0, prompt["input_ids"].shape[1] :]) == answer + stop


def test_the_report_shows_the_replacement(preview, tmp_path):
    report = preview([chat("why", "so")], model=save_base(tmp_path, zero_row))
    assert report["stop_tokens"] == ["<|endoftext|>"]
    assert marked(report) == "<|im_start|>user\nwhy<|endoftext|>\n<|im_start|>assistant\n⟦so<|endoftext|>⟧"


def test_a_base_with_no_trained_terminator_is_refused(refusal, write, tmp_path):
    model = save_base(tmp_path / "base", lambda head: head[END_OF_TEXT : END_OF_TURN + 1].zero_())
    assert "could not learn to stop" in refusal("data", model=model, train_data=write("rows.jsonl", [ROW]))
