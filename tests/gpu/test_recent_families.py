"""Wrappers, mixtures of experts and hybrids on a GPU, against stock PEFT and transformers on the CPU."""

import pytest

import adaptgrit
from adaptgrit.kernels import activations
from tests.gpu.test_training import TOLERANCE
from tests.model.test_families import FAMILIES, PLANS
from tests.support import tiny
from tests.support.ranks import steps_of
from tests.support.reference import (
    PlainModel,
    compute_gradients,
    distance,
    disturb_adapters,
    gradients_of,
    load_stock,
    start_run,
)


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_gradients_equal_stock_peft(family, model_of, flags, monkeypatch, caplog):
    """In fp32, since a token that rounding sends to another expert changes the gradient by more than rounding."""
    monkeypatch.setattr(activations, "TILE_TOKENS", 16)
    base = model_of(family)
    run = start_run(**flags | {"model": base, "attn": "bbcc", "attention_sink": "off"}, dtype="fp32")
    assert "turned off" not in caplog.text
    disturb_adapters(run)
    plain = PlainModel(load_stock(base), base, run)
    expected = plain.gradients(plain.loss_emb(tiny.pair_rows()) + plain.loss_gen(tiny.chat_rows()))
    for plan in PLANS[1::2]:
        run.memory.plans = {"contrastive": plan, "sft": plan}
        compute_gradients(run, run.schedule.batch(1))
        assert distance(gradients_of(run), expected) < TOLERANCE["fp32"], plan


@pytest.mark.parametrize("family", ["qwen3.5-moe", "gemma4-moe", "gpt-oss", "ministral3", "lfm2", "granite4"])
def test_a_four_bit_run_in_half_precision_learns_and_merges(family, half, model_of, flags, capsys):
    flags |= {"model": model_of(family), "dtype": half, "bits": 4, "init": "pissa", "max_steps": 4, "num_processes": 1}
    # The model has to move this far for the change to stand clear of rounding.
    flags["learning_rate"] *= 4
    run = adaptgrit.train(**flags, merge_and_save=True)
    assert "turned off" not in capsys.readouterr().err
    assert run.merged.verified
    assert steps_of(run.output_dir)[-1]["loss"] < steps_of(run.output_dir)[0]["loss"]
