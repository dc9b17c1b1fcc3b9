"""Concurrent micro-batches on a CPU's threads."""

import threading
import time

import pytest
import torch

import adaptgrit
from adaptgrit.model.grit import GritModel
from adaptgrit.objectives.runner import MicrobatchPlan
from adaptgrit.system.cpu import ThreadedExecutor
from adaptgrit.utils.errors import Interrupted
from tests.support import tiny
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

PAIRS, CHATS = tiny.pair_rows(24), tiny.chat_rows(24)


@pytest.fixture(autouse=True)
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.fixture
def flags(flags):
    return flags | {"train_data": [PAIRS, CHATS], "batch_size": 24}


@pytest.fixture
def microbatches_seen(monkeypatch):
    """Of each micro-batch: whether a worker thread ran it, on how many threads, and its tokens."""
    seen, forward = [], GritModel.forward

    def watched(model, batch, *rest):
        seen.append((threading.current_thread() != threading.main_thread(), torch.get_num_threads(), len(batch.ids)))
        return forward(model, batch, *rest)

    monkeypatch.setattr(GritModel, "forward", watched)
    return seen


@pytest.mark.parametrize("mode", ["embedding", "generative"])
@pytest.mark.parametrize("family", cases([f for f in tiny.FAMILIES if f not in ("bloom", "falcon")], keep=["llama"]))
def test_concurrent_microbatches_give_plain_pefts_gradient(family, mode, model_of, flags, microbatches_seen):
    run = start_run(**flags | {"model": model_of(family), "mode": mode})
    assert [plan.concurrency for plan in run.memory.plans.values()] == [2]
    disturb_adapters(run)
    plain = PlainModel(load_stock(model_of(family)), model_of(family), run)
    loss = plain.loss_emb(PAIRS) if mode == "embedding" else plain.loss_gen(CHATS)
    expected = plain.gradients(loss)
    for kept_tokens in (0, 300, 10_000):
        microbatches_seen.clear()
        run.memory.plans = dict.fromkeys(run.memory.plans, MicrobatchPlan(200, kept_tokens=kept_tokens, concurrency=2))
        assert pytest.approx(loss.item(), rel=1e-5) in compute_gradients(run, run.schedule.batch(1))
        assert distance(gradients_of(run), expected) < 1e-5
        assert {(in_worker, threads, tokens <= 100) for in_worker, threads, tokens in microbatches_seen} == {
            (True, 1, True)
        }
    assert torch.get_num_threads() == 2


def test_gradients_are_added_in_order_whichever_microbatch_ends_first():
    """In fp32, (1e8 + 1) - 1e8 is 0, and (1e8 - 1e8) + 1 is 1."""
    value = torch.ones((), requires_grad=True)
    value.grad = torch.zeros(())
    last_has_run = threading.Event()

    def slow():
        assert last_has_run.wait(30)
        time.sleep(0.05)
        return value * 1

    passes = [lambda: value * 1e8, slow, lambda: last_has_run.set() or value * -1e8]
    assert ThreadedExecutor(2, [value]).backward(passes, [torch.tensor(1.0)] * 3) == [1e8, 1, -1e8]
    assert value.grad == 0


@pytest.mark.parametrize("option", [{"lora_dropout": 0.1}, {"neftune_noise_alpha": 5}, {"micro_batch_tokens": 300}])
def test_noise_and_small_microbatches_run_one_at_a_time(option, flags):
    assert {plan.concurrency for plan in start_run(**flags | option).memory.plans.values()} == {1}


def test_a_rotation_that_changes_with_the_length_rules_out_concurrency(flags, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = tiny.save_model(tmp_path / "model", "llama", rope_parameters=rope)
    assert {plan.concurrency for plan in start_run(**flags | {"model": model}).memory.plans.values()} == {1}


def test_a_step_that_divides_unevenly_runs_on_all_threads(flags, microbatches_seen):
    run = start_run(**flags | {"train_data": [CHATS[:1] * 3]})
    run.memory.plans = {"sft": MicrobatchPlan(1000, concurrency=2)}
    microbatches_seen.clear()
    compute_gradients(run, run.schedule.batch(1))
    assert [seen[:2] for seen in microbatches_seen] == [(False, 2)]


def test_a_stop_ends_every_thread(flags, monkeypatch):
    run, before = start_run(**flags), threading.active_count()
    monkeypatch.setattr(GritModel, "packing", lambda *_, real=GritModel.packing: stop() or real(*_))

    def stop():
        run.world.stop_signal = 2

    with pytest.raises(Interrupted):
        compute_gradients(run, run.schedule.batch(1))
    assert (threading.active_count(), torch.get_num_threads()) == (before, 2)


@pytest.mark.slow
def test_a_resume_is_the_same_bit_for_bit_and_drops_concurrency_that_it_cannot_have(flags, tmp_path):
    flags |= {"max_steps": 3, "lr_scheduler_type": "constant", "retention_weight": 0}
    whole = adaptgrit.train(**flags | {"output_dir": tmp_path / "whole"}).output_dir
    adaptgrit.train(**flags | {"max_steps": 1})
    resumed = adaptgrit.train(**flags, resume=True).output_dir
    assert len({(run / "checkpoint-3" / "factors.safetensors").read_bytes() for run in (whole, resumed)}) == 1
    assert {plan.concurrency for plan in start_run(**flags, resume=True).memory.plans.values()} == {2}
    torch.set_num_threads(1)
    assert {plan.concurrency for plan in start_run(**flags, resume=True).memory.plans.values()} == {1}
