"""Signals, deaths and faults, in real processes."""

import multiprocessing
import os
import signal
import time
import weakref

import pytest
import torch

import adaptgrit
from adaptgrit.model import build
from adaptgrit.model.grit import GritModel
from adaptgrit.objectives.runner import Microbatches
from adaptgrit.training import trainer
from adaptgrit.training.step import TrainModule
from tests.support import tiny
from tests.support.ranks import in_ranks, started_ranks, steps_of, stored, wait_until
from tests.support.reference import cases
from tests.training.test_saving import before_step

DEMANDING = {"max_steps": 5, "batch_size": 4, "init": "pissa", "bits": 4, "lora_dropout": 0.2, "optim": "adamw_8bit"}


def during_step(monkeypatch, number, act):
    """After its first micro-batch."""
    real, steps = Microbatches.pack, []
    before_step(monkeypatch, steps.append)

    def pack(*arguments):
        if steps and steps[-1] == number:
            steps.append(number)
            if steps.count(number) == 3:
                act()
        return real(*arguments)

    monkeypatch.setattr(Microbatches, "pack", pack)


@pytest.mark.parametrize(
    "case",
    cases(
        [f"{name}-{way}" for name in ("SIGINT", "SIGTERM", "SIGKILL") for way in ("alone", "replicate", "shard")],
        keep=["SIGINT-alone", "SIGTERM-replicate", "SIGKILL-shard"],
    ),
)
def test_a_run_that_is_signalled_and_resumed_is_the_same_bit_for_bit(case, flags, tmp_path, monkeypatch):
    """Only the last rank gets the signal. An epoch ends with step 2."""
    name, way = case.split("-")
    size, folder = 1 + (way != "alone"), flags["output_dir"]
    flags |= DEMANDING | {
        "micro_batch_tokens": 50,
        "save_steps": 2,
        "resume": True,
        "parallel": way if size > 1 else None,
    }
    assert (
        in_ranks(size, lambda _: adaptgrit.train(**flags | {"output_dir": tmp_path / "whole"}).num_steps) == [5] * size
    )

    def train(rank):
        if rank == size - 1:
            during_step(monkeypatch, 4, lambda: os.kill(os.getpid(), signal.Signals[name]))
        adaptgrit.train(**flags)

    outcomes = in_ranks(size, train)
    if name == "SIGKILL":
        assert all("another process of the run was killed" in outcome for outcome in outcomes[:-1])
    else:
        assert outcomes == ["Interrupted: "] * size
    assert max(folder.glob("checkpoint-*")).name == ("checkpoint-2" if name == "SIGKILL" else "checkpoint-3")

    assert in_ranks(size, lambda _: adaptgrit.train(**flags).num_steps) == [5] * size
    for part in ("factors", "optimizer"):
        torch.testing.assert_close(stored(folder, 5, part), stored(tmp_path / "whole", 5, part), rtol=0, atol=0)
    assert [line["loss"] for line in steps_of(folder)] == [line["loss"] for line in steps_of(tmp_path / "whole")]


def test_a_stop_does_not_wait_for_the_end_of_a_pass(cli, flags, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer

    real, blocks_run = LlamaDecoderLayer.forward, []

    def forward(self, *arguments, **options):
        if torch.is_grad_enabled() and steps_of(flags["output_dir"]):
            blocks_run.append(self)
            os.kill(os.getpid(), signal.SIGTERM)
        return real(self, *arguments, **options)

    monkeypatch.setattr(LlamaDecoderLayer, "forward", forward)
    handler = signal.getsignal(signal.SIGTERM)
    status, _, errors = cli("train", **flags)
    assert (status, len(blocks_run), signal.getsignal(signal.SIGTERM)) == (143, 1, handler)
    assert "Step 1 is saved" in errors


@pytest.mark.parametrize("parallel", cases(["replicate", "shard"], keep=["replicate"]))
def test_a_rank_that_fails_ends_the_others_with_its_cause(parallel, flags, monkeypatch):
    def train(rank):
        if rank == 1:
            during_step(monkeypatch, 2, lambda: 1 / 0)
        adaptgrit.train(**flags, parallel=parallel)

    assert in_ranks(2, train) == [
        "RunError: on rank 1: ZeroDivisionError: division by zero.",
        "ZeroDivisionError: division by zero",
    ]


def test_a_gradient_that_is_not_finite_on_one_rank_is_skipped_on_all(flags, monkeypatch):
    real, steps = GritModel.forward, [0]
    before_step(monkeypatch, steps.append)

    def train(rank):
        spoiled = lambda *inputs: real(*inputs) * (torch.nan if steps[-1] == 2 else 1)  # noqa: E731
        monkeypatch.setattr(GritModel, "forward", spoiled if rank else real)
        return adaptgrit.train(**flags | {"max_steps": 3}, mode="generative").num_steps

    assert in_ranks(2, train) == [3, 3]
    assert [line["grad_norm"] is None for line in steps_of(flags["output_dir"])] == [False, True, False]
    assert stored(flags["output_dir"], 3, "optimizer")["num_updates"] == 2


def test_ranks_with_other_data_are_refused(flags):
    outcomes = in_ranks(2, lambda rank: adaptgrit.train(**flags | {"train_data": tiny.pair_rows(seed=rank)}))
    assert all(outcome.startswith("InputError: ranks 0 and 1 differ in the rows") for outcome in outcomes)
    assert not flags["output_dir"].exists()


def test_a_second_process_is_refused_and_a_checkpoint_merges_meanwhile(refusal, flags, tmp_path, monkeypatch):
    def train(_):
        during_step(monkeypatch, 2, lambda: time.sleep(600))
        adaptgrit.train(**flags, save_steps=1)

    with started_ranks(1, train):
        wait_until((flags["output_dir"] / "checkpoint-1").exists)
        assert "another process is training in" in refusal("train", **flags, resume=True)
        assert adaptgrit.merge(flags["output_dir"], tmp_path / "merged").verified


def test_a_signal_during_the_last_save_spares_it_and_starts_no_merge(flags, monkeypatch):
    real = trainer.write_peft_adapter

    def write_slowly(*arguments):
        time.sleep(0.5)
        for pid in pids:
            os.kill(pid, signal.SIGTERM)
        time.sleep(0.5)
        real(*arguments)

    def train(rank):
        pids[rank] = os.getpid()
        adaptgrit.train(**flags, merge_and_save=True)

    pids = multiprocessing.Array("i", 2)
    monkeypatch.setattr(trainer, "write_peft_adapter", write_slowly)
    assert in_ranks(2, train) == ["Interrupted: "] * 2
    assert [(flags["output_dir"] / name).exists() for name in ("checkpoint-2", "merged")] == [True, False]


@pytest.mark.parametrize(
    "case",
    cases(
        [f"{place}-{rank}-{number}" for place in ("forward", "backward", "loss") for rank in "01" for number in "14"],
        keep=[],
    ),
)
def test_a_sharded_run_that_runs_out_of_memory_restarts_with_less(case, flags, tmp_path, monkeypatch):
    """On one rank, between two blocks' gathers or after the last, and before the first checkpoint or after one."""
    place, failing_rank, failing_step = case.split("-")
    flags |= {"max_steps": 5, "save_steps": 2, "learning_rate": 1e-3, "init": "pissa", "bits": 4}
    # SFT runs first in a step, with retention's chats, so it is the one that runs out.
    flags["retention_batch_size"] = 4
    whole = adaptgrit.train(**flags | {"output_dir": tmp_path / "whole"}).output_dir

    def train(rank):
        real, models, steps, budgets, hooks = TrainModule.compute_gradients, [], [], [], []

        def fail(*_):
            raise torch.OutOfMemoryError("CUDA out of memory")

        def compute_gradients(run, plan):
            assert all(model() in (None, run.model.lm) for model in models), "the first model is still in memory"
            models.append(weakref.ref(run.model.lm))
            steps.append(plan.step)
            budgets.append(run.memory.plans["sft"].max_tokens)
            if (str(rank), str(plan.step)) == (failing_rank, failing_step) and not hooks:
                module = run.model.lm.model.norm if place == "loss" else run.model.lm.model.layers[1].mlp
                in_backward = lambda _, __, output: output.register_hook(fail) and None  # noqa: E731
                hooks.append(module.register_forward_hook(in_backward if place == "backward" else fail).id)
            return real(run, plan)

        monkeypatch.setattr(TrainModule, "compute_gradients", compute_gradients)
        adaptgrit.train(**flags, parallel="shard")
        assert budgets[-1] < budgets[0]
        return steps

    assert in_ranks(2, train) == [[1, 1, 2, 3, 4, 5] if failing_step == "1" else [1, 2, 3, 4, 3, 4, 5]] * 2
    losses = [[line["loss"] for line in steps_of(folder)] for folder in (flags["output_dir"], whole)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_no_weights_are_gathered_until_the_slowest_rank_has_loaded(flags, tmp_path, monkeypatch):
    """NCCL's collectives time out, which a rank on a slow disk would cause."""
    loaded, finish, gather = tmp_path / "loaded", build.finish_sharding, torch.distributed.all_gather

    def train(rank):
        seen = []
        if rank:
            monkeypatch.setattr(build, "finish_sharding", lambda *a: (time.sleep(1), finish(*a), loaded.touch()))

        def all_gather(pieces, own, host_group=None):
            seen.extend([] if host_group else [loaded.exists()])
            gather(pieces, own, host_group)

        monkeypatch.setattr(torch.distributed, "all_gather", all_gather)
        adaptgrit.train(**flags | {"max_steps": 1}, parallel="shard")
        return set(seen)

    assert in_ranks(2, train) == [{True}, {True}]
