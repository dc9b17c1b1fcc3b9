"""What happens when fp16 overflows: the scale falls as far as it helps, and a run that cannot work says why."""

import math

import pytest
import torch

from adaptgrit.training import step as loss_scale
from adaptgrit.training.step import LossScaler, TrainModule
from tests.support.reference import start_run


def test_a_gradient_that_overflows_at_scale_one_is_computed_at_a_lower_scale(flags, tmp_path):
    norms = {}
    for dtype in ("fp16", "fp32"):
        options = {"output_dir": tmp_path / dtype, "dtype": dtype, "train_data": flags["train_data"][1]}
        run = start_run(**flags | options)
        run.scaler.scale = 1.0
        run.model.register_forward_hook(lambda _, __, output: output * 2.0**26)
        norms[dtype] = run.module.train_step(run.schedule.batch(1), 0.01).grad_norm
        assert (run.scaler.scale < 1) == (dtype == "fp16")
    assert norms["fp16"] == pytest.approx(norms["fp32"], rel=0.02)


def test_the_scale_has_a_floor_and_is_soon_back_at_one():
    scaler = LossScaler(torch.float16)
    while scaler.lower_after_overflow(1, loss=1.0, grad_norm=math.inf):
        pass
    assert scaler.scale == 2.0**-10
    for step in range(1, 200):
        scaler.grow_if_due(step)
    assert scaler.scale == 1


def test_other_dtypes_are_never_scaled():
    scaler = LossScaler(torch.bfloat16)
    assert not scaler.lower_after_overflow(1, loss=1.0, grad_norm=math.inf)
    assert scaler.scale == 1


@pytest.mark.parametrize(
    ("where", "half", "cause", "remedy"),
    [
        ("forward", "fp16", "fp16 overflows in the forward pass", "--dtype fp32, or on a GPU that has bf16"),
        ("backward", "bf16", "fp16 overflows in the backward pass", "--dtype bf16"),
    ],
)
def test_a_run_that_cannot_work_in_fp16_says_why(where, half, cause, remedy, cli, flags, monkeypatch):
    compute = TrainModule.compute_gradients

    def overflow(module, inputs, output):
        if where == "forward":
            return output * math.inf
        output.register_hook(lambda gradient: gradient * math.inf)
        return None

    def compute_with_overflow(module, batch):
        with module.model.register_forward_hook(overflow):
            return compute(module, batch)

    monkeypatch.setattr(TrainModule, "compute_gradients", compute_with_overflow)
    monkeypatch.setattr(loss_scale, "half_dtype", lambda _: half)
    status, _, errors = cli("train", **flags | {"train_data": flags["train_data"][1]}, dtype="fp16")
    first_line, second_line = errors[errors.index("error: ") :].splitlines()
    assert status == 1
    assert cause in first_line
    assert remedy in second_line
