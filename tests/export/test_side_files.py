"""Exports keep what their base had: side files, legacy config keys, named templates and prompts."""

import json
import shutil

import numpy as np
import pytest
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from sentence_transformers import SentenceTransformer
from transformers import AutoTokenizer

import adaptgrit
from tests.export.test_merge import TEXTS, logits_distance, tokens_of, train
from tests.support import tiny
from tests.support.reference import cases, distance, load_stock, start_run

WITH_TOOLS = "{% for tool in tools or [] %}use {{ tool.function.name }}\n{% endfor %}" + tiny.CHATML
TOOL = {"type": "function", "function": {"name": "pump", "description": "fills", "parameters": {}}}


@pytest.fixture
def base(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "base")


def read_json(path):
    return json.loads(path.read_text())


def test_side_files_and_legacy_config_keys_are_kept(base, flags):
    config = read_json(base / "config.json")
    del config["rope_parameters"], config["dtype"]
    config |= {"rope_theta": 5e5, "torch_dtype": "float32"}
    (base / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.model", "LICENSE", "preprocessor_config.json", "private_notes.md"):
        (base / name).write_text("{}")

    merged = adaptgrit.train(**flags | {"model": base}, merge_and_save=True).merged.output_dir
    assert read_json(merged / "config.json") == config | {
        "is_causal": True,
        "dtype": "float32",
        "model_max_length": 2048,
    }
    for name in ("tokenizer.model", "LICENSE", "preprocessor_config.json", "tokenizer.json"):
        assert (merged / name).read_bytes() == (base / name).read_bytes()
    assert not (merged / "private_notes.md").exists()


def test_rows_with_tools_use_the_named_template_and_exports_keep_both(base, flags):
    templates = {"default": tiny.CHATML, "tool_use": WITH_TOOLS}
    (tokenizer := tiny.build_tokenizer(template=templates)).save_pretrained(base)
    row = tiny.chat_rows(1)[0] | {"tools": [TOOL]}
    run = train(flags | {"model": base, "train_data": [row]})
    (tokens,) = run.schedule.batch(1).batches["sft"].sequences
    expected = tokenizer.apply_chat_template(row["messages"], tools=[TOOL], tokenize=False)
    assert expected.startswith("use pump")
    assert expected.strip() in tokenizer.decode(tokens.ids)
    for folder in (run.folder / "adapter", adaptgrit.merge(run.folder, run.folder.with_name("merged")).output_dir):
        assert AutoTokenizer.from_pretrained(folder).chat_template == templates


@pytest.mark.parametrize(
    "template",
    ["basil " + tiny.CHATML, {"default": "basil " + tiny.CHATML, "tool_use": WITH_TOOLS}],
    ids=["one", "named"],
)
def test_a_peft_adapter_brings_its_own_templates_and_eos(template, llama, flags, tmp_path):
    get_peft_model(load_stock(llama), LoraConfig(r=2)).save_pretrained(adapter := tmp_path / "peft")
    tokenizer = tiny.build_tokenizer(template=template)
    tokenizer.eos_token = "<|im_end|>"
    tokenizer.save_pretrained(adapter)
    options = {key: flags[key] for key in ("train_data", "output_dir", "max_steps")}
    merged = adaptgrit.train(**options, init_from=adapter, merge_and_save=True).merged.output_dir
    found = AutoTokenizer.from_pretrained(merged)
    assert (found.chat_template, found.eos_token) == (tokenizer.chat_template, "<|im_end|>")


def test_named_prompts_and_the_default_one_are_kept(flags, tmp_path):
    base = adaptgrit.train(**flags | {"output_dir": tmp_path / "first"}, merge_and_save=True).merged.output_dir
    settings = read_json(path := base / "config_sentence_transformers.json")
    prompts = {"query": "why\n", "clustering": "soil\n"}
    path.write_text(json.dumps(settings | {"prompts": prompts, "default_prompt_name": "clustering"}))
    run = adaptgrit.train(**flags | {"model": base}, merge_and_save=True)
    encoder = SentenceTransformer(str(run.merged.output_dir), device="cpu")
    assert (encoder.prompts, encoder.default_prompt_name) == (prompts | {"document": ""}, "clustering")
    for method in ("encode_query", "encode_document"):
        np.testing.assert_allclose(
            getattr(encoder, method)(TEXTS), getattr(adaptgrit.load(run), method)(TEXTS), atol=1e-5
        )


def test_weights_beside_an_adapter_are_refused(base, flags, refusal):
    get_peft_model(load_stock(base), LoraConfig(r=2)).save_pretrained(base)
    assert "both full weights and an adapter" in refusal("train", **flags | {"model": base})


@pytest.mark.parametrize(("targets", "warns"), [(["q_proj"], True), (["q_proj", "lm_head"], False)])
def test_reserved_tokens_that_cannot_be_learned_are_named(targets, warns, flags, cli, tmp_path):
    tokenizer = tiny.build_tokenizer(special_tokens=[*tiny.SPECIAL_TOKENS, "<r1>", "<r2>"])
    model, reserved = (
        tiny.build_model("llama", tie_word_embeddings=False),
        tokenizer.convert_tokens_to_ids(["<r1>", "<r2>"]),
    )
    model.lm_head.weight.data[reserved[0]] = model.lm_head.weight.data[reserved[1]]
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "base")
    row = {"messages": [{"role": "user", "content": "why"}, {"role": "assistant", "content": "<r1> water"}]}
    data = tiny.write_jsonl(tmp_path / "chats.jsonl", [row])
    status, _, errors = cli("train", **flags | {"model": tmp_path / "base", "train_data": data}, target_modules=targets)
    assert (status, "Replies hold <r1>" in errors) == (0, warns)


@pytest.mark.parametrize("family", cases(["llama", "gpt2", "gemma3", "qwen3-moe"], keep=["gpt2"]))
def test_added_tokens_decode_as_typed_and_their_adapter_loads(family, model_of, flags, tmp_path):
    # Nine tokens are one more than the embedding has spare rows for.
    tokens = ["café", "<tool call>", "größe", "日本", "a.b*", *(f"<new{number}>" for number in range(4))]
    text = "why " + " water ".join(tokens)
    rows = [{"messages": [{"role": "user", "content": "why"}, {"role": "assistant", "content": text}]}]
    run = train(flags | {"model": model_of(family), "train_data": rows, "add_tokens": tokens})
    exported = run.folder / "adapter", adaptgrit.merge(run.folder, tmp_path / "merged").output_dir
    for tokenizer in (run.base.tokenizer, *map(AutoTokenizer.from_pretrained, exported)):
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert {*run.base.added_ids} <= {*ids}
        assert tokenizer.decode(ids) == text

    batch = tokens_of(run, text)
    expected = run.model.stock_logits(batch)
    with_adapter = AutoPeftModelForCausalLM.from_pretrained(exported[0])
    assert logits_distance(run, with_adapter) < 1e-5
    assert distance(with_adapter(batch.ids[None]).logits[0], expected) < 1e-5
    again = start_run(init_from=exported[0], train_data=rows, output_dir=tmp_path / "again")
    assert distance(again.model.stock_logits(batch), expected) < 1e-5


def test_a_token_that_the_familys_tokenizer_would_garble_is_refused(model_of, flags, refusal):
    assert "café would decode as caf" in refusal("train", **flags | {"model": model_of("qwen2")}, add_tokens="café")
