"""Each option through training, resuming and merging, against stock PEFT and transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.optimizers import create_loraplus_optimizer
from sentence_transformers import SentenceTransformer
from transformers import AutoTokenizer
from transformers.integrations.neftune import neftune_post_forward_hook

import adaptgrit
from adaptgrit.dataset.tokens import pack
from adaptgrit.objectives.sft import noisy_embeddings
from tests.support import tiny
from tests.support.ranks import in_ranks, steps_of, stored
from tests.support.reference import (
    PlainModel,
    PlainObjective,
    cases,
    compute_gradients,
    distance,
    disturb_adapters,
    load_stock,
    start_run,
)

TEXT = "why the <tool> lamp turns green"
CHATS = [*tiny.chat_rows(), {"instruction": "why <tool> lamp", "output": "the <call> basil <tool>"}]
OPTIONS = {
    "rslora": {"use_rslora": True, "init": "pissa"},
    "dora": {"use_dora": True, "init": "gaussian"},
    "dora_pissa": {"use_dora": True, "init": "pissa", "lora_alpha": 6},
    "dora_nf4": {"use_dora": True, "bits": 4, "lora_dropout": 0.1},
    "loraplus": {"loraplus_lr_ratio": 4, "optim": "adamw_8bit"},
    "neftune": {"neftune_noise_alpha": 5},
    "head": {"target_modules": ["lm_head"], "mode": "generative"},
    "vocabulary": {"target_modules": ["embed_tokens", "v_proj", "lm_head"], "init": "pissa"},
    "tokens": {"add_tokens": ["<tool>", "<call>"], "bits": 4},
    "many_tokens": {
        "add_tokens": ["<tool>", *(f"<{n}>" for n in range(80)), "<call>"],
        "target_modules": ["embed_tokens"],
    },
}
MATRIX = [f"{family}-{option}" for family in ("llama", "qwen2", "gemma3") for option in OPTIONS]
MATRIX += ["gpt2-dora_pissa", "gpt2-head", "gpt2-tokens", "bloom-neftune", "bloom-tokens"]
QUICK = ["llama-dora_pissa", "llama-loraplus", "llama-neftune", "qwen2-many_tokens", "gemma3-vocabulary"]


@pytest.mark.parametrize("case", cases(MATRIX, keep=QUICK))
def test_an_option_resumes_and_merges_exactly(case, model_of, flags, tmp_path):
    family, option = case.split("-")
    flags |= {"model": model_of(family), "train_data": [tiny.pair_rows(), CHATS], "max_steps": 3} | OPTIONS[option]
    run = start_run(**flags, save_steps=2)
    run.train()
    copy = shutil.copytree(run.folder, tmp_path / "copy", ignore=shutil.ignore_patterns("checkpoint-3"))
    adaptgrit.train(**flags | {"output_dir": copy}, resume=True)
    for path in run.folder.glob("checkpoint-3/*.safetensors"):
        assert path.read_bytes() == (copy / "checkpoint-3" / path.name).read_bytes(), path.name

    merged = adaptgrit.merge(run.folder, tmp_path / "merged").output_dir
    ids = AutoTokenizer.from_pretrained(merged)(TEXT, return_tensors="pt")["input_ids"]
    batch = pack([run.data.encoder.encode_prefixed("", TEXT, 99).tokens], "cpu")
    assert ids[0].tolist() == batch.ids.tolist()
    expected = run.model.stock_logits(batch)
    assert distance(load_stock(merged)(ids).logits[0], expected) < 1e-5
    if run.config.objective.embeds:
        np.testing.assert_allclose(
            SentenceTransformer(str(merged)).encode(TEXT), adaptgrit.load(run.folder).encode(TEXT), atol=1e-5
        )
    was_tied = json.loads((flags["model"] / "config.json").read_text())["tie_word_embeddings"]
    is_tied = json.loads((merged / "config.json").read_text())["tie_word_embeddings"]
    assert is_tied == (was_tied and "target_modules" not in flags)
    if "add_tokens" not in flags and "bits" not in flags:
        with_adapter = PeftModel.from_pretrained(load_stock(flags["model"]), run.folder / "adapter")
        assert (
            distance(with_adapter(ids).logits[0], expected)
            < 1e-5
            < distance(load_stock(flags["model"])(ids).logits[0], expected)
        )


def plain_loss(model, folder):
    plain = PlainObjective(model.base_model.model, folder)
    return plain.loss_emb(tiny.pair_rows()) + plain.loss_gen(tiny.chat_rows())


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "target_modules": ["q_proj", "down_proj"], "layers_to_transform": [1]},
        {"use_dora": True, "target_modules": "all-linear"},
        {"target_modules": ["embed_tokens", "up_proj", "lm_head", "absent"]},
        {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 3}},
    ],
    ids=["rslora", "dora", "vocabulary", "patterns"],
)
def test_a_peft_adapter_is_continued_with_pefts_gradients(options, model_of, flags, tmp_path, monkeypatch):
    monkeypatch.setattr("adaptgrit.kernels.cross_entropy.LOGITS_PER_CHUNK", 3 * tiny.VOCAB_SIZE)
    base = model_of("qwen2")
    model = get_peft_model(load_stock(base), LoraConfig(r=4, lora_alpha=6, **options)).eval()
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    for parameter in trained.values():
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "peft")
    (loss := plain_loss(model, base)).backward()

    run = start_run(init_from=tmp_path / "peft", train_data=flags["train_data"], output_dir=flags["output_dir"])
    assert sum(compute_gradients(run, run.schedule.batch(1))) == pytest.approx(loss.item(), rel=1e-5)
    assert len(run.adapters.parameters) == len(trained)
    for name, parameter in trained.items():
        layer, _, end = name.removeprefix("base_model.model.").partition(".lora_")
        live = run.adapters.factors[layer]
        ours = {"A": live.a.grad, "B": live.b.grad, "embedding_A": live.b.grad.T, "embedding_B": live.a.grad.T}
        assert (
            distance(
                ours.get(end.partition(".")[0], live.magnitude is not None and live.magnitude.grad), parameter.grad
            )
            < 1e-4
        )


def test_new_rows_get_the_gradient_of_a_resized_stock_model(flags, tmp_path):
    run = start_run(**flags | {"train_data": CHATS, "learning_rate": 0}, add_tokens=["<tool>", "<call>"], batch_size=32)
    run.train()
    merged = adaptgrit.merge(run.folder, tmp_path / "merged").output_dir
    plain = PlainObjective(load_stock(merged), merged)
    turns = [
        {"role": "user", "content": CHATS[-1]["instruction"]},
        {"role": "assistant", "content": CHATS[-1]["output"]},
    ]
    plain.loss_gen([*CHATS[:-1], {"messages": turns}]).backward()
    compute_gradients(run, run.schedule.batch(1))
    (rows,) = run.adapters.added_rows.values()
    assert distance(rows.grad, plain.lm.get_input_embeddings().weight.grad[run.base.added_ids]) < 1e-5


def test_loraplus_follows_pefts_optimizer(flags):
    run = start_run(**flags, loraplus_lr_ratio=8, max_grad_norm=0, lr_scheduler_type="constant", mode="generative")
    disturb_adapters(run)
    plain = PlainModel(load_stock(flags["model"]), flags["model"], run)
    optimizer = create_loraplus_optimizer(plain.lm, torch.optim.AdamW, lr=0.01, loraplus_lr_ratio=8, weight_decay=0)
    for _ in range(2):
        optimizer.zero_grad()
        plain.loss_gen(tiny.chat_rows()).backward()
        optimizer.step()
    run.train()
    assert (
        distance(*(torch.cat([p.flatten() for p in side]) for side in (run.adapters.parameters, plain.parameters)))
        < 1e-3
    )


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_neftune_bounds_each_sequences_noise_as_transformers_does_alone(family, model_of, flags):
    run = start_run(**flags | {"model": model_of(family)})
    embedding, seen = run.model.lm.get_input_embeddings(), []
    texts = [*run.model.dummy_sequences(100, 100), *run.model.dummy_sequences(25, 25)]
    with (
        noisy_embeddings(run.model, [100, 25], 5.0),
        embedding.register_forward_hook(lambda *call: seen.append(call[2])),
    ):
        run.model(pack(texts, "cpu"), "lm_loss")
    noise = (seen[0] - embedding.weight[0]).flatten(0, 1)
    embedding.neftune_noise_alpha = 5.0
    for ours in (noise[:100], noise[100:125]):
        stock = neftune_post_forward_hook(embedding.train(), None, torch.zeros(1, len(ours), 32))
        assert ours.abs().max().item() == pytest.approx(stock.abs().max().item(), rel=0.02)


def test_neftune_reaches_training_alone(flags, tmp_path):
    flags |= {"learning_rate": 0, "eval_fraction": 0.3}
    quiet, noisy = (adaptgrit.train(**flags | {"output_dir": tmp_path / str(x)}, neftune_noise_alpha=x) for x in (0, 9))
    first, second = (steps_of(result.output_dir)[0] for result in (quiet, noisy))
    assert (quiet.after, first["loss_emb"]) == (noisy.after, second["loss_emb"])
    assert first["loss_gen"] != second["loss_gen"]


def test_a_run_starts_where_an_earlier_one_ended_and_then_needs_it_no_more(flags, refusal, tmp_path):
    options = {"bits": 4, "init": "pissa", "add_tokens": ["<tool>"], "pooling_method": "lasttoken", "seed": 1}
    data = {"train_data": [tiny.pair_rows(), CHATS], "eval_data": [tiny.pair_rows(seed=1), CHATS]}
    first = adaptgrit.train(**flags | data, **options)
    second = adaptgrit.train(init_from=first, **data, output_dir=tmp_path / "second", max_steps=1)
    assert second.before == pytest.approx(first.after, rel=1e-6)
    faults = {
        "has --lora_r 4, which cannot change": {"lora_r": 8},
        "has --init pissa": {"init": "lora"},
        "does not match this run's adapters": {"target_modules": "q_proj"},
        "not those that the run was trained on": {
            "model": tiny.save_model(tmp_path / "b", "llama", initializer_range=0.1)
        },
    }
    common = {"init_from": first.output_dir, "train_data": flags["train_data"], "output_dir": tmp_path / "third"}
    for cause, wrong in faults.items():
        assert cause in refusal("train", **common, **wrong)
    shutil.rmtree(first)
    assert adaptgrit.train(**data, output_dir=second, resume=True, max_steps=2, merge_and_save=True).merged.verified


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"use_dora": True, "target_modules": "lm_head"}, "--use_dora does not cover lm_head"),
        ({"mode": "embedding", "target_modules": "lm_head"}, "plays no part in embedding"),
        ({"mode": "embedding", "neftune_noise_alpha": 5}, "no conversations are trained on"),
        ({"target_modules": "lm_head"}, "cannot learn to retrieve"),
        ({"add_tokens": "<s>"}, "is already a token"),
        ({"init_from": "."}, "neither a run nor a PEFT adapter"),
    ],
)
def test_what_cannot_be_exact_is_refused_by_name(wrong, cause, refusal, flags):
    assert cause in refusal("train", **flags | wrong)


@pytest.mark.parametrize("options", [{"init_lora_weights": "pissa"}, {"modules_to_save": ["norm"]}])
def test_a_peft_adapter_that_is_more_than_lora_is_refused(options, refusal, flags, tmp_path):
    get_peft_model(load_stock(flags["model"]), LoraConfig(r=4, **options)).save_pretrained(tmp_path / "peft")
    assert next(iter(options)) in refusal("train", **flags, init_from=tmp_path / "peft")


@pytest.mark.parametrize("option", cases(["dora_pissa", "vocabulary", "tokens"], keep=["vocabulary"]))
def test_a_sharded_run_has_the_same_gradients(option, flags, tmp_path):
    flags |= {"train_data": [tiny.pair_rows(), CHATS], "learning_rate": 0, "max_grad_norm": 0} | OPTIONS[option]
    alone = adaptgrit.train(**flags | {"output_dir": tmp_path / "alone"}).output_dir
    assert in_ranks(2, lambda _: adaptgrit.train(**flags, parallel="shard").num_steps) == [2, 2]
    assert distance(*(stored(f, 2, "optimizer")["first_moment"] for f in (flags["output_dir"], alone))) < 1e-5


def test_pissas_own_start_is_taken_with_its_residual_model_only(flags, refusal, tmp_path):
    residual = shutil.copytree(flags["model"], tmp_path / "residual")
    get_peft_model(load_stock(flags["model"]), LoraConfig(r=4)).save_pretrained(residual / "pissa_init")
    assert "belongs to the residual model" in refusal("train", **flags, init_from=residual / "pissa_init")
    config = start_run(**flags | {"model": None, "learning_rate": None}, init_from=residual / "pissa_init").config
    assert (config.base.model, config.optimizer.learning_rate) == (str(residual), 2e-4)


@pytest.mark.slow
def test_a_continued_run_keeps_its_rate_and_says_so(flags, cli, tmp_path):
    first = adaptgrit.train(**flags | {"learning_rate": 3e-5, "max_steps": 1}).output_dir
    words = ["train", "--init_from", first, "--train_data", *flags["train_data"], "--max_steps", 1]
    assert "peak rate of 3e-05" in cli(*words, "--output_dir", tmp_path / "second")[2]
    assert "peak rate of 0.5" in cli(*words, "--output_dir", tmp_path / "third", "--learning_rate", 0.5)[2]
