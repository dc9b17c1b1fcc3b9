"""Nothing that goes wrong around a run costs what it has trained, and a diverged model replaces no good one."""

import itertools
import json
import math
import os
import resource
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import peft
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

import adaptgrit
from adaptgrit.cli.main import run_command
from adaptgrit.training.step import TrainModule
from adaptgrit.utils.files import digest_of
from tests.support import tiny
from tests.support.ranks import in_ranks, steps_of


def saved_steps(folder):
    return sorted(int(path.name.partition("-")[2]) for path in folder.glob("checkpoint-*") if "." not in path.name)


def before_step(monkeypatch, act):
    real = TrainModule.compute_gradients
    monkeypatch.setattr(TrainModule, "compute_gradients", lambda run, plan: (act(plan.step), real(run, plan))[1])


@pytest.mark.parametrize("max_steps", [2, 9])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_diverged_model_is_not_saved_and_prunes_nothing(family, max_steps, cli, flags, model_of, tmp_path):
    """The warm-up makes the first step harmless. After the second, the weights are finite and the outputs are not."""
    flags |= {"model": model_of(family), "learning_rate": 1e30, "warmup_ratio": 0.1, "max_steps": max_steps}
    status, _, errors = cli("train", **flags, save_steps=1, save_total_limit=1)
    assert (status, saved_steps(flags["output_dir"])) == (1, [1])
    assert "diverged" in errors
    assert max(t.abs().max() for t in load_file(flags["output_dir"] / "adapter/adapter_model.safetensors").values()) < 1
    assert adaptgrit.merge(flags["output_dir"], tmp_path / "merged").verified


def test_a_stored_diverged_model_is_passed_over(cli, refusal, flags, tmp_path):
    newest = adaptgrit.train(**flags, save_steps=1).output_dir / "checkpoint-2"
    probes = load_file(newest / "probes.safetensors", backend="pread")
    save_file(probes | {"trained.logits": 0 * probes["trained.logits"]}, newest / "probes.safetensors")
    state = json.loads((newest / "state.json").read_text())
    state["digests"]["probes.safetensors"] = digest_of(newest / "probes.safetensors")
    (newest / "state.json").write_text(json.dumps(state))
    assert "has diverged" in refusal("merge", newest, output_dir=tmp_path / "merged")
    status, _, errors = cli("train", **flags, resume=True)
    assert (status, "checkpoint-1." in errors) == (0, True)


def test_a_model_whose_last_gradient_was_not_finite_prunes_nothing(flags, monkeypatch):
    real = TrainModule.compute_gradients

    def spoiled(run, plan):
        losses = real(run, plan)
        run.optimizer.gradients[0] += math.nan if plan.step == 3 else 0
        return losses

    monkeypatch.setattr(TrainModule, "compute_gradients", spoiled)
    with pytest.raises(adaptgrit.RunError, match="step 3, though saved, may have diverged"):
        adaptgrit.train(**flags | {"max_steps": 3}, save_steps=1, save_total_limit=1)
    assert saved_steps(flags["output_dir"]) == [2, 3]


def test_pruning_empties_files_for_a_drives_trash_unless_one_is_mapped(flags, monkeypatch):
    monkeypatch.setattr("adaptgrit.utils.files.is_on_google_drive", lambda _: True)
    checkpoint = adaptgrit.train(**flags).output_dir / "checkpoint-2"
    mapped = load_file(checkpoint / "factors.safetensors")
    with (
        (checkpoint / "factors.safetensors").open("rb") as used,
        (checkpoint / "probes.safetensors").open("rb") as idle,
    ):
        adaptgrit.train(**flags | {"max_steps": 3}, resume=True, save_total_limit=1)
        assert (checkpoint.exists(), bool(used.read()), bool(idle.read())) == (False, True, False)
    assert all(tensor.isfinite().all() for tensor in mapped.values())


def test_a_run_needs_no_standard_streams(flags, monkeypatch):
    """Python has None for one that was closed, as by `>&-`."""
    monkeypatch.setattr(sys, "stdout", None)
    monkeypatch.setattr(sys, "stderr", None)
    words = ["--model", flags["model"], "--train_data", *flags["train_data"], "--output_dir", flags["output_dir"]]
    assert run_command(["train", *map(str, words), "--max_steps", "1"]) == 0
    assert saved_steps(flags["output_dir"]) == [1]


def test_a_failed_export_costs_no_checkpoint_and_a_resume_repeats_it(cli, flags, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(peft.LoraConfig, "save_pretrained", lambda *_: open("/"))  # noqa: PTH123, SIM115
        status, _, errors = cli("train", **flags, save_steps=1)
    assert (status, saved_steps(flags["output_dir"])) == (1, [1, 2])
    assert "Step 2 is saved, and can be merged" in errors
    assert cli("train", **flags, resume=True)[0] == 0
    whole = adaptgrit.train(**flags | {"output_dir": tmp_path / "whole"}).output_dir
    name = "adapter/adapter_model.safetensors"
    assert (flags["output_dir"] / name).read_bytes() == (whole / name).read_bytes()


def test_a_limit_on_file_size_that_only_the_tokenizer_passes(flags, tmp_path):
    (tokenizer := tiny.build_tokenizer()).add_tokens(["x" * 1_200_000])
    base = tiny.save_model(tmp_path / "base", "llama", tokenizer)

    def train(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_100_000, 1_100_000))
        adaptgrit.train(**flags | {"model": base})

    assert in_ranks(1, train)[0].startswith("RunError")
    assert saved_steps(flags["output_dir"]) == [2]


def test_a_failed_report_costs_nothing(cli, flags, monkeypatch):
    monkeypatch.setattr("adaptgrit.reporting.page.template", lambda name: 1 / 0)
    status, _, errors = cli("train", **flags | {"mode": "embedding"}, save_steps=1)
    assert (status, saved_steps(flags["output_dir"])) == (0, [1, 2])
    assert "The report could not be written" in errors


def test_an_error_in_a_step_saves_the_one_before(flags, monkeypatch):
    before_step(monkeypatch, lambda number: 1 / (number - 3))
    with pytest.raises(ZeroDivisionError):
        adaptgrit.train(**flags | {"max_steps": 5})
    assert saved_steps(flags["output_dir"]) == [2]


def test_an_update_that_was_broken_off_is_not_saved(flags, monkeypatch):
    real, calls = torch.optim.AdamW.step, itertools.count(-1)
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda self: (real(self), 1 / next(calls)))
    with pytest.raises(ZeroDivisionError):
        adaptgrit.train(**flags)
    assert saved_steps(flags["output_dir"]) == []


@pytest.mark.parametrize(
    ("options", "seen", "kept"),
    [
        ({}, [3, 6, 9], [9, 10]),
        ({"save_steps": 4}, [3, 4, 7, 8], [4, 8, 10]),
        ({"save_steps": 5, "save_total_limit": 2}, [3, 5, 8], [5, 10]),
        ({"save_steps": 5, "save_total_limit": 2, "save_minutes": 1}, [*range(1, 10)], [5, 10]),
        ({"save_minutes": 9}, [2, 4, 6, 8], [8, 10]),
        ({"save_minutes": 0}, [], [10]),
    ],
)
def test_no_more_than_save_minutes_of_training_is_ever_unsaved(options, seen, kept, flags, monkeypatch):
    """Each step takes four minutes, and the default is fifteen."""
    now, found = [0.0], set()

    def spend_four_minutes(_):
        now[0] += 240
        found.update(saved_steps(flags["output_dir"]))

    before_step(monkeypatch, spend_four_minutes)
    for clock in (time.monotonic, time.perf_counter):
        monkeypatch.setattr(time, clock.__name__, lambda real=clock: real() + now[0])
    adaptgrit.train(**flags | {"max_steps": 10}, **options)
    assert (sorted(found), saved_steps(flags["output_dir"])) == (seen, kept)


def test_ranks_save_together_by_the_first_ones_clock(flags, monkeypatch):
    def train(rank):
        now, real = [0.0], time.monotonic
        before_step(monkeypatch, lambda number: now.append(now[-1] + 1000 * (number == 2 - rank)))
        monkeypatch.setattr(
            "adaptgrit.training.trainer.time",
            SimpleNamespace(perf_counter=time.perf_counter, monotonic=lambda: real() + now[-1]),
        )
        return adaptgrit.train(**flags | {"max_steps": 3}, parallel="shard").num_steps

    assert in_ranks(2, train) == [3, 3]
    assert saved_steps(flags["output_dir"]) == [2, 3]


def test_two_checkpoints_stay_on_google_drive(flags, tmp_path, monkeypatch):
    monkeypatch.setattr(
        psutil, "disk_partitions", lambda all: [SimpleNamespace(mountpoint=tmp_path, fstype="fuse.drive")]
    )
    assert saved_steps(adaptgrit.train(**flags | {"max_steps": 3}, save_steps=1, save_total_limit=1).output_dir) == [
        2,
        3,
    ]


def test_a_run_goes_on_when_its_reader_has_left(flags, monkeypatch):
    def train(_):
        reader, writer = os.pipe()
        sys.stdout, sys.stderr = (os.fdopen(os.dup(writer), "w", buffering=size) for size in (-1, 1))
        before_step(monkeypatch, lambda number: number == 2 and os.close(reader))
        words = [
            word
            for name, value in flags.items()
            for word in (f"--{name}", *(value if name == "train_data" else [value]))
        ]
        return run_command(["train", *map(str, words), "--max_steps", "4"])

    assert in_ranks(1, train) == [141]
    assert (saved_steps(flags["output_dir"]), len(steps_of(flags["output_dir"]))) == ([4], 4)


def test_a_closed_terminal_saves_as_sigterm_does(flags, monkeypatch):
    before_step(monkeypatch, lambda number: number == 2 and os.kill(os.getpid(), signal.SIGHUP))

    def train(_):
        # Under nohup the signal is ignored, which a run respects.
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        return adaptgrit.train(**flags)

    assert in_ranks(1, train) == ["Interrupted: "]
    assert saved_steps(flags["output_dir"]) == [1]


def test_a_command_whose_reader_has_left_ends_without_a_word():
    reader, writer = os.pipe()
    os.close(reader)
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    command = [sys.executable, "-m", "adaptgrit", "merge", "--help"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=variables, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")
