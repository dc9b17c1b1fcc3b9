"""Each adapter has its own rank and scale, from training to every export."""

import dataclasses
import json
import math
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

import adaptgrit
from adaptgrit.dataset.tokens import pack
from adaptgrit.model.adapters import lora
from adaptgrit.model.adapters.lora import AdapterSpec
from adaptgrit.model.reference_outputs import encode_reference_texts
from adaptgrit.runs import rebuilding
from adaptgrit.runs.checkpoint import read_checkpoint
from tests.support import tiny
from tests.support.formats import as_format_1
from tests.support.reference import cases, distance, load_stock, start_run

OPTIONS = {
    "lora": {},
    "pissa": {"init": "pissa"},
    "rslora": {"use_rslora": True, "lora_alpha": 6},
    "dora": {"use_dora": True},
    "pissa-dora": {"init": "pissa", "use_dora": True},
    "vocabulary": {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
    "gpt2": {"family": "gpt2", "init": "pissa"},
}


@torch.no_grad()
def logits_of(run, other=None):
    """The run's own logits on a reference text, or those of another, stock model."""
    batch = pack(encode_reference_texts(run.base.tokenizer)[:1], "cpu")
    return run.model.stock_logits(batch) if other is None else other(batch.ids[None]).logits[0]


@pytest.fixture
def mixed(monkeypatch):
    """q_proj gets rank 2 and scale 3, where the flags give the rest rank 4 and scale 1."""
    uniform = lora.spec_for

    def spec_for(name, *rest):
        spec = uniform(name, *rest)
        return dataclasses.replace(spec, rank=2, scale=3.0) if name.endswith("q_proj") else spec

    monkeypatch.setattr(lora, "spec_for", spec_for)
    monkeypatch.setattr(rebuilding, "spec_for", spec_for)


@pytest.mark.parametrize("init", ["lora", "pissa"])
def test_mixed_ranks_and_scales_reach_every_export(init, mixed, flags, tmp_path):
    run, stock = start_run(**flags, init=init), load_stock(flags["model"])
    assert distance(logits_of(run), logits_of(run, stock)) < 1e-5
    run.train()
    assert distance(logits_of(run), logits_of(run, stock)) > 1e-2

    stored = json.loads((run.folder / "adaptgrit.json").read_text())["adapters"]
    assert {(spec["rank"], spec["scale"]) for spec in stored.values()} == {(2, 3.0), (4, 1.0)}
    assert run.adapters.factors["model.layers.0.self_attn.q_proj"].a.shape == (2, 32)
    merged = adaptgrit.merge(run.folder, tmp_path / "merged")
    assert merged.verified
    assert distance(logits_of(run, load_stock(merged.output_dir)), logits_of(run)) < 1e-5
    assert distance(logits_of(run, PeftModel.from_pretrained(stock, run.folder / "adapter")), logits_of(run)) < 1e-5


def test_parameters_are_counted_as_peft_counts_them(mixed, flags):
    config = LoraConfig(r=4, rank_pattern={"q_proj": 2}, use_dora=True, target_modules="all-linear")
    expected, _ = get_peft_model(load_stock(flags["model"]), config).get_nb_trainable_parameters()
    assert start_run(**flags, use_dora=True).spec.count_trainable_parameters() == expected


def test_a_stack_of_matrices_has_factors_for_each():
    spec = AdapterSpec("linear", (8, 64, 32), rank=2, scale=1.0)
    assert (spec.parameter_shapes, spec.num_parameters) == ([(8, 2, 32), (8, 64, 2)], 8 * 2 * (32 + 64))


@pytest.mark.parametrize("name", cases(OPTIONS, keep=["pissa", "vocabulary"]))
def test_every_exported_adapter_comes_back_through_init_from(name, flags, model_of, tmp_path):
    options = dict(OPTIONS[name])
    run = start_run(**flags | {"model": model_of(options.pop("family", "llama"))} | options)
    run.train()
    again = start_run(init_from=run.folder / "adapter", train_data=tiny.chat_rows(), output_dir=tmp_path / "again")
    assert distance(logits_of(again), logits_of(run)) < 1e-5


def test_a_manifest_without_specs_gives_the_same_ones(flags):
    checkpoint = adaptgrit.train(**flags | OPTIONS["vocabulary"] | OPTIONS["rslora"]).output_dir / "checkpoint-2"
    recorded = read_checkpoint(checkpoint).adapters
    as_format_1(checkpoint, without=["adapters"])
    assert read_checkpoint(checkpoint).adapters == recorded
    assert {spec.kind for spec in recorded.values()} == {"linear", "embedding", "head"}


@pytest.mark.parametrize(("family", "sizes"), [("phi3", {}), ("llama", {"hidden_size": 64})])
def test_a_base_of_other_shapes_is_refused(family, sizes, trained, refusal, tmp_path):
    other = tiny.save_model(tmp_path / "other", family, **sizes)
    assert "not those that the run was trained on" in refusal("generate", trained, prompt="why", base_model=other)
    assert "--base_model" in refusal("merge", trained, output_dir=tmp_path / "merged", base_model=other)


@pytest.mark.parametrize(
    "edit", [{"rank": 2}, {"rank": math.inf}, {"dora": True}, {"shape": []}, {"shape": "ab"}, {"kind": "x"}], ids=str
)
def test_an_edited_spec_is_damage(edit, trained, refusal, tmp_path):
    checkpoint = shutil.copytree(trained / "checkpoint-2", tmp_path / "checkpoint")
    manifest = json.loads((checkpoint / "adaptgrit.json").read_text())
    manifest["adapters"]["model.layers.0.self_attn.q_proj"] |= edit
    (checkpoint / "adaptgrit.json").write_text(json.dumps(manifest))
    assert "is damaged" in refusal("generate", checkpoint, prompt="why")
