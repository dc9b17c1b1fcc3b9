"""Runs on a base that is stored or multiplied in int8."""

import json
import shutil

import pytest
import torch

import adaptgrit
from adaptgrit.config.files import resolve_train_config
from adaptgrit.kernels import activations, int8
from adaptgrit.model import defaults
from adaptgrit.model.base.pretrained import open_base
from adaptgrit.model.fastpaths import kernel_tests
from adaptgrit.objectives.runner import MicrobatchPlan
from tests.kernels.test_int8 import rotation, rounded
from tests.support import tiny
from tests.support.ranks import in_ranks, stored
from tests.support.reference import (
    PlainModel,
    cases,
    compute_gradients,
    distance,
    disturb_adapters,
    gradients_of,
    load_stock,
    start_run,
)
from tests.training.test_module import PLANS, assert_step_equals


def stock_with_int8_weights(folder, names):
    """The named weights take the values that NumPy gives them in rotated int8."""
    base = load_stock(folder)
    for name, parameter in base.named_parameters():
        if name.removesuffix(".weight") in names:
            rows = parameter.data.mT if base.config.model_type == "gpt2" else parameter.data
            rotate = rotation(rows.shape[-1])
            codes, scales = rounded(rows.flatten(0, -2).double().numpy() @ rotate, 127)
            rows.copy_(torch.tensor(scales * codes @ rotate.T).view(rows.shape))
    return base


def gradient_of_step(run):
    compute_gradients(run, run.schedule.batch(1))
    return gradients_of(run)


@pytest.mark.parametrize("family", cases(tiny.FAMILIES, keep=["qwen2", "mixtral"]))
def test_dense_matmuls_equal_plain_peft_on_the_dequantised_weights(family, flags, model_of, monkeypatch):
    """No width of these models is a multiple of 64."""
    monkeypatch.setattr(activations, "TILE_TOKENS", 16)
    run = start_run(**flags | {"model": model_of(family)}, bits=8, matmul="dense")
    disturb_adapters(run)
    plain = PlainModel(stock_with_int8_weights(model_of(family), run.spec.quantised), model_of(family), run)
    assert_step_equals(run, plain, plain.loss_emb(tiny.pair_rows()), plain.loss_gen(tiny.chat_rows()))


@pytest.mark.parametrize(
    "options",
    [
        {"bits": 8, "init": "pissa"},
        {"bits": 4, "matmul": "int8"},
        {"bits": 8, "target_modules": ["v_proj"], "dtype": "bf16"},
        {"bits": 8, "use_dora": True, "lora_dropout": 0.1},
    ],
    ids=str,
)
def test_an_int8_gradient_is_near_the_dense_one_under_every_plan(options, flags, model_of, monkeypatch):
    monkeypatch.setattr(activations, "TILE_TOKENS", 16)
    run = start_run(**flags | {"model": model_of("qwen2"), "temperature": 0.5}, **options)
    disturb_adapters(run)
    products = []
    monkeypatch.setattr(int8, "_multiply", lambda *given, real=int8._multiply: products.append(1) or real(*given))
    for plan in PLANS:
        run.memory.plans = dict.fromkeys(run.memory.plans, plan)
        found = gradient_of_step(run)
        with monkeypatch.context() as patch:
            patch.delitem(run.model.fused, "matmul")
            assert 1e-3 < distance(found, gradient_of_step(run)) < 0.1
    products.clear()
    run.module.evaluate(run.data.train)
    assert not products


def test_micro_batches_and_a_kept_copy_move_an_int8_gradient_less_than_int8_does(flags):
    run = start_run(**flags, bits=4, matmul="int8")
    disturb_adapters(run)
    kept = gradient_of_step(run)
    assert run.model.operands.int8_weights._held
    run.model.operands.int8_weights.keep(False)
    assert torch.equal(gradient_of_step(run), kept)
    run.memory.plans = dict.fromkeys(run.memory.plans, MicrobatchPlan(1))
    moved = distance(gradient_of_step(run), kept)
    del run.model.fused["matmul"]
    assert moved < distance(gradient_of_step(run), kept) / 5


@pytest.mark.parametrize("family", cases(["llama", "gpt2", *tiny.RECENT_FAMILIES], keep=["llama"]))
def test_a_run_is_sharded_resumed_merged_and_loaded(family, flags, model_of, tmp_path):
    flags |= {"model": model_of(family), "bits": 8, "init": "pissa", "lr_scheduler_type": "constant"}
    whole = adaptgrit.train(**flags | {"output_dir": tmp_path / "whole", "save_steps": 1})
    shutil.copytree(whole.output_dir, flags["output_dir"], ignore=shutil.ignore_patterns("checkpoint-2"))
    resumed = adaptgrit.train(**flags, resume=True)
    assert all(map(torch.equal, *(stored(run.output_dir, 2, "factors").values() for run in (whole, resumed))))

    merged = adaptgrit.merge(whole, tmp_path / "merged")
    assert merged.verified
    assert merged.int8_gap.keys() == {"logits", "embeddings"}
    assert all(merged.deviation[kind] < 1e-4 < gap < 0.1 for kind, gap in merged.int8_gap.items())
    assert distance(*(adaptgrit.load(each).encode("a leaf", convert_to_tensor=True) for each in (whole, merged))) < 1e-5

    sharded = flags | {"output_dir": tmp_path / "sharded", "parallel": "shard", "max_steps": 1}
    assert in_ranks(2, lambda _: adaptgrit.train(**sharded).num_steps) == [1, 1]
    moments = (stored(each["output_dir"], 1, "optimizer")["first_moment"] for each in (sharded, flags))
    assert distance(*moments) < min(merged.int8_gap.values())


def test_a_dense_model_loads_in_8_bits(llama):
    texts = [row["pos"][0] for row in tiny.pair_rows()]
    exact, in_int8 = (adaptgrit.load(llama, bits=bits) for bits in (16, 8))
    assert 1e-4 < distance(*(model.encode(texts, convert_to_tensor=True) for model in (in_int8, exact))) < 0.05
    assert in_int8.fingerprint != exact.fingerprint


def test_another_trainer_trains_an_8_bit_model(llama, tmp_path):
    model, ids = adaptgrit.load_peft_model(llama, bits=8, init="pissa", lora_r=4), torch.arange(12)[None]
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=1).step()
    merged = adaptgrit.merge(model, tmp_path / "merged")
    assert merged.verified
    assert not merged.int8_gap
    assert distance(load_stock(merged.output_dir)(ids).logits, model(ids).logits) < 1e-5


@pytest.mark.parametrize(
    ("width", "features", "is_gpu", "given", "expected"),
    [
        (512, {}, False, {"bits": 4}, "int8"),
        (512, {}, False, {"bits": 4, "dtype": "fp32"}, "dense"),
        (512, {"avx512_f": True}, False, {"bits": 4}, "dense"),
        (1024, {"avx512_f": True, "avx512_vnni": True}, False, {"bits": 4}, "dense"),
        (2048, {"avx512_f": True, "avx512_vnni": True}, False, {"bits": 4}, "int8"),
        (2048, {"avx512_f": True, "avx512_vnni": True, "amx_bf16": True}, False, {"bits": 4}, "dense"),
        (512, {}, True, {"bits": 4}, "dense"),
        (64, {}, False, {"bits": 4}, "dense"),
        (64, {}, True, {"bits": 8}, "int8"),
        (512, {"avx2": False}, False, {"bits": 8}, "dense"),
        (512, {}, False, {}, "dense"),
    ],
)
def test_auto_is_int8_at_8_bits_and_where_it_has_gained(
    width, features, is_gpu, given, expected, tmp_path, monkeypatch
):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "hidden_size": width}))
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True} | features)
    config = resolve_train_config(None, {"model": tmp_path, "output_dir": "run"} | given)
    assert defaults.pick_matmul(config, open_base(str(tmp_path)), is_gpu) == expected


def test_int8_matmuls_are_refused_where_they_cannot_run(refusal, flags, monkeypatch):
    assert "--bits 8" in refusal("train", **flags, matmul="int8")
    monkeypatch.setattr(defaults, "has_cpu_kernel", lambda: False)
    assert "--matmul dense" in refusal("train", **flags, matmul="int8", bits=8)


def test_a_wrong_int8_kernel_is_turned_off(cli, flags, monkeypatch):
    monkeypatch.setattr(kernel_tests, "int8_forward", lambda x, weight: 1.1 * int8.int8_forward(x, weight))
    status, _, errors = cli("train", **flags, load_in_8bit="true")
    assert status == 0
    assert "multiplied densely and not in int8" in errors


def test_a_peft_model_trains_under_autocast(llama):
    model = adaptgrit.load_peft_model(llama, bits=8)
    ids = torch.arange(50, 60)[None]

    def gradient(autocasts):
        with torch.autocast("cpu", torch.bfloat16, autocasts):
            loss = model(ids, labels=ids).loss
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss, trained)])

    assert torch.cosine_similarity(gradient(True), gradient(False), 0) > 0.99
