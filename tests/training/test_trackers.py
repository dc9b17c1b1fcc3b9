import json
import sys

import pytest
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

import adaptgrit
from tests.support.ranks import steps_of


def test_tensorboard_gets_every_step_across_a_resume(flags):
    adaptgrit.train(**flags, report_to="tensorboard", eval_fraction=0.3)
    result = adaptgrit.train(output_dir=flags["output_dir"], resume=True, max_steps=3)
    events = EventAccumulator(str(result.output_dir / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(
        [line["loss"] for line in steps_of(result.output_dir)]
    )
    assert [event.step for event in events.Scalars("eval/ndcg@10")] == [0, 2, 3]


def test_wandb_gets_the_metrics_offline(flags, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    try:
        folder = adaptgrit.train(**flags, report_to="wandb").output_dir
    finally:
        wandb.teardown()
    (log,) = folder.glob("wandb/offline-run-*/*.wandb")
    assert all(json.dumps(line["loss"]).encode() in log.read_bytes() for line in steps_of(folder))


def test_an_absent_or_failing_tracker_warns_once_and_the_run_goes_on(flags, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setattr(SummaryWriter, "add_scalar", lambda *_: 1 / 0)
    status, _, errors = cli("train", **flags, report_to=["wandb", "tensorboard"])
    assert (status, errors.count("wandb is not installed"), errors.count("tensorboard failed")) == (0, 1, 1)
