"""What other code can use: PEFT's config and model, `TrainConfig`, and the contrastive loss."""

import dataclasses
import inspect
import json
import math
import runpy
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset, DatasetDict
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from trl import DPOConfig, DPOTrainer

import adaptgrit
from adaptgrit import InputError
from adaptgrit.api import _resolve
from adaptgrit.config.commands import AskConfig, EmbedConfig, GenerateConfig, ServeConfig, SynthesizeConfig
from adaptgrit.config.flags import flags_of
from adaptgrit.dataset.readers.source import PythonSource
from tests.support import tiny
from tests.support.reference import distance, load_stock

EXAMPLES = Path(__file__).parents[1] / "examples"
IDS = torch.arange(5, 25)[None]


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


@torch.no_grad()
def logits_of(model):
    return model.eval()(input_ids=IDS).logits


@pytest.mark.parametrize(
    "options", [{}, {"r": 4, "lora_alpha": 12, "target_modules": ["k_proj", "up_proj"], "use_rslora": True}], ids=str
)
def test_a_lora_config_gives_the_adapters_that_peft_builds(options, llama):
    def adapters(model):
        layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "lora_A")}
        return {name: (layer.r["default"], pytest.approx(layer.scaling["default"])) for name, layer in layers.items()}

    found = adaptgrit.load_peft_model(llama, peft_config=LoraConfig(**options))
    assert adapters(found) == adapters(get_peft_model(load_stock(llama), LoraConfig(**options)))


@pytest.mark.parametrize(
    "options",
    [
        {"bias": "all"},
        {"modules_to_save": ["lm_head"]},
        {"layers_to_transform": 0},
        {"rank_pattern": {"q_proj": 2}},
        {"init_lora_weights": "olora"},
        {"init_lora_weights": False},
        {"target_modules": ".*proj"},
        {"task_type": "SEQ_CLS"},
    ],
    ids=str,
)
def test_what_a_config_asks_in_vain_is_refused_by_name(options, llama):
    with pytest.raises(InputError, match=f"peft_config has {next(iter(options))}="):
        adaptgrit.plan(model=llama, peft_config=LoraConfig(**options))


def test_a_config_of_another_method_or_beside_its_flags_is_refused(llama):
    with pytest.raises(InputError, match="cannot be a IA3Config"):
        adaptgrit.plan(model=llama, peft_config=IA3Config())
    with pytest.raises(InputError, match="lora_r is given beside peft_config"):
        adaptgrit.plan(model=llama, peft_config=LoraConfig(), lora_r=2)


def test_a_train_config_is_checked_and_overrides_only_what_it_was_given(trained, data_files, tmp_path):
    with pytest.raises(InputError, match="--lora_r cannot be 0"):
        adaptgrit.TrainConfig(model="m", output_dir="run", lora_r=0)
    base = json.loads((trained / "adaptgrit.json").read_text())["settings"]["model"]
    rows = tiny.chat_rows()
    config = adaptgrit.TrainConfig(model=base, init_from=trained, train_data=rows, output_dir=tmp_path, max_steps=5)
    assert dataclasses.replace(config, max_steps=7).optimizer.max_steps == 7
    # The parent's rank is 4, and the default of 16 would be refused.
    assert adaptgrit.data(config=config)["num_steps"] == 5
    assert adaptgrit.data(config=config, max_steps=6)["num_steps"] == 6


def test_replace_gives_the_config_that_the_flags_would(trained):
    flags = {"model": "m", "output_dir": "run"}
    config = adaptgrit.TrainConfig(**flags, max_steps=3)
    assert dataclasses.replace(config, lora_r=64, max_steps=None) == adaptgrit.TrainConfig(**flags, lora_r=64)
    adapter = dataclasses.replace(config.adapter, lora_r=64, lora_alpha=16.0)
    assert dataclasses.replace(config, adapter=adapter).adapter == adapter

    config = dataclasses.replace(config, init_from=trained, learning_rate="auto")
    config = dataclasses.replace(config, base=dataclasses.replace(config.base, tf32=True))
    expected = _resolve(
        None, None, flags | {"max_steps": 3, "init_from": trained, "learning_rate": "auto", "tf32": True}
    )
    assert _resolve(config, None, {}) == expected
    assert expected.base.bits == 4


@pytest.mark.parametrize("kind", ["TrainConfig", "YAML", "recipe"])
def test_a_lora_config_overrides_nothing_that_config_sets(kind, tmp_path):
    def resolve(**flags):
        flags |= {"model": "m", "output_dir": "run"}
        path = tmp_path / "flags.yaml"
        path.write_text(json.dumps(flags | ({"per_device_train_batch_size": 2} if kind == "recipe" else {})))
        config = adaptgrit.TrainConfig(**flags) if kind == "TrainConfig" else path
        return _resolve(config, LoraConfig(r=8, target_modules="all-linear"), {}).adapter

    found = resolve(init="pissa", expert_lora_r=4)
    assert (found.init, found.expert_lora_r, found.lora_r) == ("pissa", 4, 8)
    assert resolve().expert_lora_r == 0
    with pytest.raises(InputError, match="lora_dropout is set in config, beside peft_config"):
        resolve(lora_dropout=0.1)


def test_a_lora_config_may_describe_the_adapters_that_are_continued(trained):
    lora = LoraConfig(r=4, lora_alpha=4, target_modules="all-linear")
    flags = {"init_from": trained, "output_dir": "run"}
    assert _resolve(None, lora, flags) == _resolve(None, None, flags)
    with pytest.raises(InputError, match=r"peft_config has r=8, and the adapters of .* have 4"):
        _resolve(None, dataclasses.replace(lora, r=8), flags)


def test_a_table_is_read_as_rows_wherever_texts_are_taken():
    rows = [{"text": "a leaf"}, {"text": "a stone"}]
    frame, dataset = pd.DataFrame(rows), Dataset.from_list(rows)
    names = {AskConfig: "corpus", ServeConfig: "corpus", EmbedConfig: "input", GenerateConfig: "input"}
    for table in (frame, dataset, dataset.to_iterable_dataset(), DatasetDict(train=dataset)):
        entries = [flags_of(settings)[name].convert(table) for settings, name in names.items()]
        for entry in (*entries, *flags_of(SynthesizeConfig)["documents"].convert(table)):
            assert [row.value for row in PythonSource("", entry.value).rows()] == rows
    assert flags_of(AskConfig)["vectors"].convert(frame).value is frame


def test_encode_refuses_a_table(llama):
    with pytest.raises(InputError, match="Give one column"):
        adaptgrit.load(llama).encode(pd.DataFrame({"text": ["a leaf"]}))


def test_a_function_lists_its_flags():
    assert inspect.signature(adaptgrit.train).parameters["lora_r"].default == 16
    assert "chat_only" in inspect.signature(adaptgrit.merge).parameters


def test_pissa_starts_as_the_base_and_is_nearer_to_it_at_4_bits_than_lora(llama):
    expected = logits_of(load_stock(llama))
    assert distance(logits_of(adaptgrit.load_peft_model(llama, init="pissa")), expected) < 1e-5
    errors = [
        distance(logits_of(adaptgrit.load_peft_model(llama, bits=4, init=i)), expected) for i in ("pissa", "lora")
    ]
    assert 0 < errors[0] < errors[1]


def test_a_run_goes_through_dpo_and_comes_back_able_to_embed(trained, tmp_path):
    model = adaptgrit.load_peft_model(trained)
    before = logits_of(model)
    assert isinstance(model, PeftModel)
    assert distance(before, logits_of(load_stock(trained / "merged"))) < 1e-4
    settings = DPOConfig(str(tmp_path / "trl"), max_steps=2, learning_rate=1e-2, use_cpu=True, bf16=False)
    rows = Dataset.from_list(example("continue_in_trl")["PREFERENCES"])
    trainer = DPOTrainer(model, args=settings, train_dataset=rows)
    # The reference is the run itself, and not PiSSA's residual, so no reply is preferred at first.
    assert trainer.evaluate(trainer.train_dataset)["eval_loss"] == pytest.approx(math.log(2), abs=1e-4)
    trainer.train()

    run = adaptgrit.save_run(model, tmp_path / "run")
    assert adaptgrit.merge(run, tmp_path / "merged").verified
    assert (
        distance(logits_of(load_stock(tmp_path / "merged")), logits_of(model))
        < 1e-4
        < distance(logits_of(model), before)
    )
    for name in ("config_sentence_transformers.json", "1_Pooling/config.json"):
        assert (tmp_path / "merged" / name).read_text() == (trained / "merged" / name).read_text()
    assert adaptgrit.load(run).encode_query("why").shape == (32,)
    with pytest.raises(InputError, match="holds another run"):
        adaptgrit.save_run(model, run)
    with pytest.raises(InputError, match="would be wrong on the base"):
        adaptgrit.load_peft_model(tmp_path / "trl" / "checkpoint-2")


@pytest.mark.parametrize("has_record", [True, False])
def test_a_base_that_embeds_comes_back_able_to_embed(has_record, trained, tmp_path):
    base = shutil.copytree(trained / "merged", tmp_path / "base")
    if not has_record:
        (base / "adaptgrit_merge.json").unlink()
    again = adaptgrit.merge(adaptgrit.load_peft_model(base), tmp_path / "again").output_dir
    for name in ("config_sentence_transformers.json", "sentence_bert_config.json", "1_Pooling/config.json"):
        assert (again / name).read_text() == (base / name).read_text()


def test_a_change_outside_the_adapters_fails_the_merge(llama, tmp_path):
    model = adaptgrit.load_peft_model(llama)
    model.get_base_model().model.norm.weight.data *= 1.5
    with pytest.raises(adaptgrit.RunError):
        adaptgrit.merge(model, tmp_path / "merged")
    assert not (tmp_path / "merged").exists()


@pytest.mark.parametrize("kind", ["sink", "mixtral"])
def test_a_sink_and_the_experts_adapters_survive(kind, flags, model_of, tmp_path):
    flags["model"] = tiny.save_model_with_sink(tmp_path / "base") if kind == "sink" else model_of(kind)
    run = adaptgrit.train(**flags, merge_and_save=True).output_dir
    model = adaptgrit.load_peft_model(run)
    assert distance(logits_of(model), logits_of(load_stock(run / "merged"))) < 1e-4
    for parameter in model.parameters():
        parameter.data += 0.02 * parameter.requires_grad
    assert adaptgrit.merge(model, tmp_path / "again").verified
    assert distance(logits_of(model), logits_of(load_stock(tmp_path / "again"))) < 1e-4
    model.save_pretrained(tmp_path / "peft")
    with pytest.raises(InputError, match="would be wrong on the base"):
        adaptgrit.plan(init_from=tmp_path / "peft")


def test_what_cannot_go_through_peft_is_refused(llama, tmp_path):
    with pytest.raises(InputError, match="does not support use_dora"):
        adaptgrit.load_peft_model(llama, peft_config=LoraConfig(use_dora=True))
    with pytest.raises(InputError, match="does not come from load_peft_model"):
        adaptgrit.merge(get_peft_model(load_stock(llama), LoraConfig()), tmp_path / "merged")


def test_the_cached_loss_has_the_gradient_of_the_whole_batch_under_dropout():
    torch.manual_seed(0)
    model, queries, passages = torch.nn.Sequential(torch.nn.Linear(6, 5), torch.nn.Dropout(0.3)), *torch.randn(2, 8, 6)
    positives, batches = [3, 1, 0, 7, 2, 2, 5, 6], [queries.split(3), passages.split(5)]
    torch.manual_seed(1)
    vectors = [F.normalize(torch.cat([model(batch) for batch in side])) for side in batches]
    expected = F.cross_entropy(vectors[0] @ vectors[1].T / 0.1, torch.tensor(positives))
    torch.manual_seed(1)
    found = adaptgrit.cached_contrastive_loss(model, *batches, positives, temperature=0.1)
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)
    assert distance(*(torch.autograd.grad(loss, model[0].weight)[0] for loss in (found, expected))) < 1e-5
    with pytest.raises(InputError, match="do not each have a positive"):
        adaptgrit.contrastive_loss(queries, passages[:4])


@pytest.mark.parametrize("name", ["train_from_python", "continue_in_trl"])
def test_an_example_ends_in_a_verified_merge(name, llama, tmp_path):
    assert example(name)["main"](str(llama), tmp_path).verified


def test_the_example_of_a_loop_learns(llama):
    losses = example("own_training_loop")["main"](str(llama))
    assert losses[-1] < losses[0] / 2
