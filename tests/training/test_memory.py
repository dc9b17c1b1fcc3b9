"""Running out of memory, and the ways of fitting, in real steps."""

import json
import shutil
from collections import namedtuple

import pytest
import torch
from safetensors.torch import load_file

import adaptgrit
from adaptgrit.kernels import activations as tiling
from adaptgrit.kernels import cross_entropy as language
from adaptgrit.kernels import lora_linear
from adaptgrit.kernels.lora_linear import LoraGroup
from adaptgrit.model.grit import GritModel
from adaptgrit.objectives import contrastive
from adaptgrit.objectives.runner import MicrobatchPlan
from adaptgrit.planning.forecast import Machine
from adaptgrit.runs.checkpoint import plan_to_json
from adaptgrit.training import memory, set_up
from adaptgrit.training.optimizer import FlatAdamW
from adaptgrit.training.step import TrainModule
from tests.support import tiny
from tests.support.reference import compute_gradients, distance, disturb_adapters, gradients_of, start_run


def learned(folder):
    tensors = load_file(folder / "adapter" / "adapter_model.safetensors")
    return torch.cat([tensor.flatten() for key, tensor in sorted(tensors.items()) if "lora_B" in key])


def fail_once(monkeypatch, owner, name, is_armed, after=0, error=None):
    """Raises in the call that comes `after` others, counted from when `is_armed` first holds."""
    real, calls = getattr(owner, name), []

    def failing(*arguments, **options):
        if is_armed() and len(calls) <= after:
            calls.append(name)
            if len(calls) > after:
                raise error or torch.OutOfMemoryError("CUDA out of memory")
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, failing)


@pytest.mark.parametrize(
    ("owner", "name", "after"),
    [
        pytest.param(GritModel, "hidden_states", 1, id="first-pass"),
        pytest.param(contrastive, "contrastive_loss", 0, id="similarity"),
        pytest.param(lora_linear._LoraLinear, "backward", 5, id="backward"),
        pytest.param(lora_linear._LoraLinear, "backward", 20, id="replay"),
        pytest.param(GritModel, "head", 1, id="language-loss"),
        pytest.param(language._ChunkedCrossEntropy, "backward", 1, id="language-backward"),
        pytest.param(FlatAdamW, "gradient_norm", 0, id="norm"),
        pytest.param(torch.optim.AdamW, "step", 0, id="update"),
        pytest.param(contrastive.Contrastive, "evaluate", 0, id="evaluation"),
    ],
)
def test_running_out_of_memory_leaves_the_result_as_it_was(owner, name, after, flags, tmp_path, monkeypatch, caplog):
    flags |= {"max_steps": 3, "micro_batch_tokens": 64, "learning_rate": 1e-3, "eval_data": flags["train_data"]}
    flags["retention_weight"] = 0
    expected = learned(adaptgrit.train(**flags | {"output_dir": tmp_path / "undisturbed"}).output_dir)
    run = start_run(**flags)
    # The language passes come first, and would take every failure that is meant for the contrastive ones.
    waits = name == "hidden_states" or owner is lora_linear._LoraLinear
    fail_once(
        monkeypatch,
        owner,
        name,
        lambda: run.trainer.step >= 1 and (not waits or run.memory._active == "contrastive"),
        after,
    )
    run.train()

    assert caplog.text.count("Memory ran out") == 1
    assert distance(learned(run.folder), expected) < 1e-4
    assert [line["step"] for line in tiny.read_jsonl(run.folder / "metrics.jsonl")] == [0, 1, 2, 3, 3]
    saved = json.loads((run.folder / "checkpoint-3" / "state.json").read_text())["plans"]
    assert (
        saved
        == dict(zip(("contrastive", "sft"), map(plan_to_json, run.memory.plans.values()), strict=True))
        != dict.fromkeys(saved, plan_to_json(MicrobatchPlan(64)))
    )


def test_a_resumed_run_repeats_the_shrunken_fit(flags, tmp_path, monkeypatch):
    run = start_run(**flags, save_steps=1)
    first_fit = run.memory.plans
    fail_once(monkeypatch, GritModel, "hidden_states", lambda: True, error=RuntimeError("can't allocate memory"))
    run.train()
    stopped = shutil.copytree(run.folder, tmp_path / "stopped", ignore=shutil.ignore_patterns("checkpoint-2"))
    assert start_run(output_dir=stopped, resume=True).memory.plans == run.memory.plans != first_fit
    assert start_run(output_dir=stopped, resume=True, micro_batch_tokens=7).memory.plans["sft"].max_tokens == 7


@pytest.mark.slow
def test_memory_that_never_suffices_ends_in_one_message(cli, flags, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(TrainModule, "compute_gradients", exhausted)
    status, _, errors = cli("train", **flags)
    assert status == 1
    assert "memory ran out in step 1, even under the leanest memory strategy" in errors


def test_the_dry_run_before_the_first_step_shrinks_the_fit_and_leaves_no_trace(flags, tmp_path, monkeypatch, caplog):
    expected = learned(adaptgrit.train(**flags | {"output_dir": tmp_path / "undisturbed"}).output_dir)
    monkeypatch.setattr(memory, "this_machine", lambda *_: Machine("cuda", 2**33, 2**33, 0))
    monkeypatch.setattr(set_up, "limit_memory", lambda *_: None)
    fail_once(monkeypatch, memory, "pack", lambda: True, after=1)
    run = start_run(**flags, retention_weight="auto")
    run.train()
    assert "a dry run of the largest micro-batch" in caplog.text
    assert distance(learned(run.folder), expected) < 1e-4


@pytest.mark.parametrize(
    ("fit", "gate_passes", "down_passes", "tile"),
    [
        (MicrobatchPlan(60, "none", 10_000), 2, 2, None),
        (MicrobatchPlan(60, "blocks", 10_000), 4, 2, None),
        (MicrobatchPlan(60, "blocks", 10_000, plain_blocks=1), 3, 2, None),
        (MicrobatchPlan(60, "offload", 10_000), 4, 4, 16),
        (MicrobatchPlan(60, "offload", 10_000, tile_tokens=24), 4, None, 24),
    ],
)
def test_only_what_the_backward_pass_needs_runs_again(fit, gate_passes, down_passes, tile, flags, monkeypatch):
    """The model has two blocks."""
    monkeypatch.setattr(tiling, "TILE_TOKENS", 16)
    run, forward = start_run(**flags, mode="embedding"), LoraGroup.forward
    width, gate_rows, down_rows = run.model.config.intermediate_size, [], []

    def watched(group, x, u):
        gate_rows.extend([len(x)] * (group.widths == [width, width]))
        down_rows.extend([len(x)] * (group.in_features == width))
        return forward(group, x, u)

    monkeypatch.setattr(LoraGroup, "forward", watched)
    run.memory.plans, batch = {"contrastive": fit}, run.schedule.batch(1)
    compute_gradients(run, batch)
    assert sum(gate_rows) == gate_passes * batch.num_tokens
    assert down_passes is None or sum(down_rows) == down_passes * batch.num_tokens
    assert tile - 8 < max(gate_rows) <= tile if tile else max(gate_rows) > 24


@pytest.mark.parametrize("recompute", ["blocks", "offload"])
def test_recomputing_sees_the_dropout_of_the_first_pass(recompute, flags, monkeypatch):
    """The gradient must be that of the loss that was reported, which a step along it shows."""
    monkeypatch.setattr(tiling, "TILE_TOKENS", 16)
    run = start_run(**flags, mode="generative", lora_dropout=0.5, target_modules=["up_proj", "down_proj"])
    run.memory.plans, plan = {"sft": MicrobatchPlan(10_000, recompute)}, run.schedule.batch(1)
    disturb_adapters(run)
    compute_gradients(run, plan)
    norm, direction = gradients_of(run).norm().item(), run.optimizer.gradients / run.optimizer.gradient_norm()
    losses = []
    for distance_along in (0.02, -0.04):
        run.optimizer.parameters += distance_along * direction
        losses.append(compute_gradients(run, plan)[1])
    assert (losses[0] - losses[1]) / 0.04 == pytest.approx(norm, rel=2e-3)


def test_a_job_that_cannot_fit_is_refused(refusal, flags):
    assert "and 1.0 MiB is available" in refusal("train", **flags, max_memory="1MiB")
    assert "such as 24GiB" in refusal("train", **flags, max_memory="24")
    assert not flags["output_dir"].exists()


def test_free_disk_is_checked_first(refusal, flags, tmp_path, monkeypatch):
    run = adaptgrit.train(**flags | {"output_dir": tmp_path / "done"})
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(100_000))
    assert "--save_total_limit" in refusal("train", **flags, save_steps=1)
    assert "the merged model needs" in refusal("merge", run.output_dir, output_dir=tmp_path / "merged")
    assert [path.name for path in tmp_path.iterdir()] == ["done"]


def test_only_the_objective_that_ran_out_shrinks(flags, monkeypatch):
    run = start_run(**flags)
    before = run.memory.plans
    fail_once(monkeypatch, GritModel, "head", lambda: True)
    run.train()
    assert [run.memory.plans[task] == before[task] for task in ("contrastive", "sft")] == [True, False]
