"""A merged folder, loaded by the stock libraries, against the model that was trained."""

import itertools
import json
import re
import shutil

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForCausalLM, AutoTokenizer

import adaptgrit
from adaptgrit.dataset.examples import Text
from adaptgrit.dataset.tokens import pack
from adaptgrit.export import weights
from tests.support import tiny
from tests.support.reference import cases, distance, load_stock, start_run

TEXTS = [
    "why the lamp turns green",
    "water",
    "basil needs light and the pump fills the tank slowly when the soil holds seed",
]


def train(flags):
    """The run, with the trained model still in memory."""
    run = start_run(**flags)
    run.train()
    return run


def tokens_of(run, text, instruction="", max_length=512):
    return pack([run.data.encoder.encode_text(Text(text, instruction), max_length).tokens], "cpu")


@torch.no_grad()
def logits_distance(run, model):
    batch = tokens_of(run, TEXTS[2])
    return distance(model(batch.ids[None]).logits[0], run.model.stock_logits(batch))


@torch.no_grad()
def embed(run, **options):
    return torch.cat([run.model(tokens_of(run, text, **options), "embed") for text in TEXTS]).numpy()


def tensors_of(folder):
    return {key: tensor for path in sorted(folder.glob("*.safetensors")) for key, tensor in load_file(path).items()}


def layout_of(folder):
    return {key: (tensor.shape, tensor.dtype) for key, tensor in tensors_of(folder).items()}


@pytest.mark.parametrize(
    "case",
    cases(
        itertools.product(tiny.FAMILIES, [4, 16], ["pissa", "lora"]),
        keep=[("llama", 4, "pissa"), ("gemma3", 4, "pissa"), ("gpt2", 4, "lora"), ("gpt2", 16, "pissa")],
    ),
    ids=lambda case: "-".join(map(str, case)),
)
def test_merged_folder_is_the_trained_model(case, model_of, flags, tmp_path):
    family, bits, init = case
    base = model_of(family)
    run = train(flags | {"model": base, "bits": bits, "init": init, "lora_alpha": 6})
    result = adaptgrit.merge(run.folder, tmp_path / "merged")

    assert result.verified
    assert max(result.deviation.values()) < 1e-5 < 1e-2 < min(result.training_change.values())
    assert layout_of(result.output_dir) == layout_of(base)
    assert logits_distance(run, load_stock(result.output_dir)) < 1e-5 < 1e-2 < logits_distance(run, load_stock(base))
    encoder = SentenceTransformer(str(result.output_dir), device="cpu")
    for batch_size in (1, 3):
        np.testing.assert_allclose(encoder.encode(TEXTS, batch_size=batch_size), embed(run), atol=1e-5)

    original = load_stock(adaptgrit.merge(run.folder, tmp_path / "original", base="original").output_dir)
    with_adapter = PeftModel.from_pretrained(load_stock(base), run.folder / "adapter")
    ids = tokens_of(run, TEXTS[2]).ids[None]
    assert distance(with_adapter(ids).logits, original(ids).logits) < 1e-5
    assert (logits_distance(run, original) < 1e-5) == (bits == 16)


@pytest.mark.parametrize(
    "way",
    cases(
        itertools.product(["mean", "weightedmean", "lasttoken", "cls"], ["bbcc", "cccc"]),
        keep=[("weightedmean", "bbcc"), ("lasttoken", "cccc"), ("cls", "bbcc"), ("cls", "cccc")],
    ),
    ids="-".join,
)
def test_sentence_transformers_pools_prompts_and_cuts_as_training_did(way, flags, tmp_path):
    pooling, attn = way
    if (pooling, attn) == ("cls", "cccc"):
        with pytest.raises(adaptgrit.InputError, match="sees none of the text"):
            adaptgrit.train(**flags, pooling_method=pooling, attn=attn)
        return
    options = {"query_instruction": "why a leaf", "query_max_len": 12, "passage_max_len": 14}
    run = train(flags | options | {"pooling_method": pooling, "attn": attn})
    merged = adaptgrit.merge(run.folder, tmp_path / "merged").output_dir
    encoder = SentenceTransformer(str(merged), device="cpu")
    np.testing.assert_allclose(
        encoder.encode_query(TEXTS), embed(run, instruction="why a leaf", max_length=12), atol=1e-5
    )
    np.testing.assert_allclose(encoder.encode_document(TEXTS), embed(run, max_length=14), atol=1e-5)
    # The EOS of lasttoken must not reach the prompts of a chat.
    assert AutoTokenizer.from_pretrained(merged)("water") == AutoTokenizer.from_pretrained(flags["model"])("water")


def test_instructions_that_all_rows_share_are_exported(flags, tmp_path):
    rows = [row | {"query": ["how the", row["query"]]} for row in tiny.pair_rows()]
    merged = adaptgrit.merge(adaptgrit.train(**flags | {"train_data": rows}), tmp_path / "merged").output_dir
    assert SentenceTransformer(str(merged), device="cpu").prompts == {"query": "how the\n", "document": ""}


def test_pissa_adapter_has_twice_the_rank_and_checkpoints_pass_for_no_adapter(flags):
    folder = adaptgrit.train(**flags, init="pissa", lora_alpha=6).output_dir
    config = json.loads((folder / "adapter" / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"]) == (8, 12)
    assert {path.suffix for path in (folder / "checkpoint-2").iterdir()} == {".json", ".safetensors"}
    with pytest.raises(ValueError, match="adapter_config"):
        PeftModel.from_pretrained(load_stock(flags["model"]), folder / "checkpoint-2")


def test_projections_without_an_adapter_are_merged_as_they_were_quantised(flags, tmp_path):
    run = train(flags | {"bits": 4, "init": "pissa", "target_modules": ["q_proj", "layers.1.mlp.up_proj"]})
    assert logits_distance(run, load_stock(adaptgrit.merge(run.folder, tmp_path / "merged").output_dir)) < 1e-5
    adapted = PeftModel.from_pretrained(load_stock(flags["model"]), run.folder / "adapter")
    assert sum(name.endswith("lora_A") for name, _ in adapted.named_modules()) == 3


def test_shards_load_and_a_checkpoint_merges_alone(flags, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "MAX_SHARD_BYTES", 30_000)
    run = train(flags)
    shutil.move(run.folder / "checkpoint-2", tmp_path / "moved")
    shutil.rmtree(run.folder)
    merged = adaptgrit.merge(tmp_path / "moved", tmp_path / "merged").output_dir
    assert len(list(merged.glob("model-*-of-*.safetensors"))) > 2
    assert logits_distance(run, AutoModelForCausalLM.from_pretrained(merged)) < 1e-5


def test_chat_stops_on_the_end_of_turn_token_and_serving_commands_run(cli, trained, tmp_path):
    status, output, _ = cli("merge", trained, output_dir=tmp_path / "merged")
    assert status == 0
    assert json.loads((tmp_path / "merged" / "generation_config.json").read_text())["eos_token_id"] == [3, 0]
    assert f"vllm serve {tmp_path / 'merged'} --runner generate" in output
    card = (tmp_path / "merged" / "README.md").read_text()
    assert "vllm serve merged --runner generate" in card
    assert str(tmp_path.parent) not in card
    python = [
        line.strip()
        for line in output.splitlines()
        if line.startswith("    ") and not re.search("vllm|adaptgrit serve", line)
    ]
    assert len(python) == 5
    exec("\n".join(python))


@pytest.mark.parametrize(("mode", "chat_only"), [("unified", True), ("generative", False)])
def test_a_folder_for_chat_has_no_embedding_files(mode, chat_only, flags, tmp_path):
    result = adaptgrit.merge(adaptgrit.train(**flags, mode=mode), tmp_path / "merged", chat_only=chat_only)
    assert not {"modules.json", "sentence_bert_config.json", "1_Pooling"} & {
        p.name for p in result.output_dir.iterdir()
    }
    assert "--runner" not in result.serving


def test_rounding_to_the_stored_type_happens_once(cli, flags, tmp_path):
    base = tiny.save_model(tmp_path / "base", "llama", dtype=torch.bfloat16)
    adaptgrit.train(**flags | {"model": base, "learning_rate": 1e-4})
    _, _, errors = cli("merge", flags["output_dir"], output_dir=tmp_path / "stored")
    assert "warning" not in errors
    _, _, errors = cli("merge", flags["output_dir"], output_dir=tmp_path / "wide", dtype="fp32")
    assert "warning" not in errors
    wide = tensors_of(tmp_path / "wide")
    assert all(torch.equal(tensor, wide[key].bfloat16()) for key, tensor in tensors_of(tmp_path / "stored").items())
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "wide").dtype == torch.float32


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_a_half_precision_run_verifies(dtype, flags, tmp_path):
    result = adaptgrit.train(**flags, dtype=dtype, bits=4, init="pissa", merge_and_save=True)
    assert result.merged.verified
    assert result.merged.output_dir == flags["output_dir"] / "merged"
    assert 0 < result.merged.deviation["logits"] < result.merged.training_change["logits"] / 10


def test_a_wrong_merge_fails_and_leaves_nothing(cli, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "add_product", lambda weight, factors, scale: weight)
    status, output, errors = cli("merge", trained, output_dir=tmp_path / "merged")
    assert (status, output) == (1, "")
    assert "from the trained model's" in errors
    assert not list(tmp_path.iterdir())


def test_a_moved_base_is_accepted_and_a_changed_one_refused(refusal, flags, tmp_path):
    base = shutil.copytree(flags["model"], tmp_path / "base")
    run = adaptgrit.train(**flags | {"model": base}).output_dir
    moved = base.rename(tmp_path / "moved")
    assert "--base_model" in refusal("merge", run, output_dir=tmp_path / "merged")
    assert adaptgrit.merge(run, tmp_path / "merged", base_model=moved).verified
    tensors = {key: tensor.clone() for key, tensor in tensors_of(moved).items()}
    tensors["model.norm.weight"][0] += 1e-3
    save_file(tensors, moved / "model.safetensors")
    assert "not those that the run was trained on" in refusal("merge", run, output_dir=tmp_path / "other", model=moved)
    assert not (tmp_path / "other").exists()


def test_merge_replaces_only_an_earlier_merge_and_only_when_asked(refusal, trained, flags, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    merged, notes = tmp_path / "merged", tmp_path / "notes"
    merged.mkdir()
    adaptgrit.merge(run, merged)
    assert "--overwrite" in refusal("merge", run, output_dir=merged)
    adaptgrit.merge(run, merged, overwrite=True, chat_only=True)
    assert not (merged / "modules.json").exists()

    second = adaptgrit.train(**flags | {"model": merged, "output_dir": tmp_path / "second"}).output_dir
    notes.mkdir()
    (notes / "letter.txt").write_text("keep")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for target, cause in (
        (merged, "the base model"),
        (second, "the run"),
        (notes, "not empty"),
        (notes / "letter.txt", "a file"),
    ):
        assert cause in refusal("merge", second, output_dir=target, overwrite=True)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_what_is_no_whole_run_is_refused(refusal, trained, flags, tmp_path):
    target = {"output_dir": tmp_path / "merged"}
    assert "is not a folder" in refusal("merge", tmp_path / "absent", **target)
    assert "has no adaptgrit.json" in refusal("merge", flags["model"], **target)
    run = shutil.copytree(trained, tmp_path / "run")
    factors = run / "checkpoint-2" / "factors.safetensors"
    factors.write_bytes(factors.read_bytes()[:-9])
    assert "is damaged" in refusal("merge", run, **target)
    (run / "checkpoint-2" / "adaptgrit.json").write_text('{"format_version": 99}')
    assert "Upgrade adaptgrit" in refusal("merge", run, **target)
    shutil.rmtree(run / "checkpoint-2")
    assert "no checkpoint yet" in refusal("merge", run, **target)


def test_a_large_offset_in_the_logits_does_not_fail_a_bf16_run(flags, tmp_path):
    model = tiny.build_model("gpt2")
    model.transformer.wte.weight.data[:, 0] = -2.0
    model.transformer.ln_f.bias.data[0] = 128.0
    for part in (model, tiny.build_tokenizer()):
        part.save_pretrained(tmp_path / "base")
    run = adaptgrit.train(**flags | {"model": tmp_path / "base"}, dtype="bf16", mode="generative")
    assert adaptgrit.merge(run, tmp_path / "merged").verified
