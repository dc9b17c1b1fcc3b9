"""A rebuilt model is compared with the outputs that its checkpoint recorded."""

import dataclasses

import pytest

import adaptgrit
from adaptgrit.runs.rebuilding import check_rebuilt
from adaptgrit.utils.errors import RunError
from tests.support import tiny
from tests.support.reference import start_run


def check_with_outputs_off_by(run, share):
    live = run.trainer.saver.live
    outputs = {name: (1 + share) * tensor for name, tensor in live.reference_outputs.trained.items()}
    check_rebuilt(
        run.model,
        dataclasses.replace(live, reference_outputs=dataclasses.replace(live.reference_outputs, trained=outputs)),
        "RUN",
    )


def test_in_bf16_only_the_models_own_rounding_is_allowed(flags):
    run = start_run(**flags, dtype="bf16")
    check_with_outputs_off_by(run, 0.002)
    with pytest.raises(RunError, match="beyond rounding"):
        check_with_outputs_off_by(run, 0.03)


@pytest.mark.parametrize(("trained", "loaded"), [("bf16", "fp32"), ("fp32", "bf16"), ("bf16", "fp16")])
def test_a_mixture_whose_routers_are_near_ties_loads_and_merges_in_any_dtype(trained, loaded, flags, tmp_path):
    model = tiny.build_model("qwen3-moe", norm_topk_prob=True)
    for block in model.model.layers:
        block.mlp.gate.weight.data = block.mlp.gate.weight.data[:1] + 0.003 * block.mlp.gate.weight.data
        block.mlp.experts.down_proj.data *= 10
    model.save_pretrained(tmp_path / "base")
    tiny.build_tokenizer().save_pretrained(tmp_path / "base")
    run = adaptgrit.train(**flags | {"model": tmp_path / "base", "learning_rate": 0.03}, dtype=trained)
    assert adaptgrit.load(run, dtype=loaded).encode(["basil"]).shape == (1, 32)
    merged = adaptgrit.merge(run, tmp_path / "merged", dtype="bf16")
    assert merged.verified
    # Tokens at other experts would move the outputs further than this.
    assert max(merged.deviation.values()) < 0.02


def test_fp32_has_no_such_allowance(flags):
    with pytest.raises(RunError, match="beyond rounding"):
        check_with_outputs_off_by(start_run(**flags), 0.002)


def test_outputs_that_are_not_finite_are_no_rounding(flags):
    run = start_run(**flags, dtype="bf16")
    run.model.decoder.norm.register_forward_hook(lambda _, __, states: states * float("nan"))
    with pytest.raises(RunError, match="inf from the saved one"):
        check_with_outputs_off_by(run, 0)


def test_a_fast_path_that_is_wrong_only_on_the_loaded_model_is_refused(flags):
    run = start_run(**flags, dtype="bf16")
    mlp = run.model.decoder.layers[0].mlp
    fused = mlp.forward
    mlp.forward = lambda states: -fused(states)
    with pytest.raises(RunError, match="the fast paths' outputs are off by"):
        check_with_outputs_off_by(run, 0)
