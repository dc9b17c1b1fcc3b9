"""Replies that share decoding steps, against each prompt's reply alone."""

import json
import queue
import random

import pytest
import torch

import adaptgrit
from adaptgrit.config.commands import BatchingConfig, SamplingConfig
from adaptgrit.inference.generation import Scheduler, _collect
from adaptgrit.model import decoding
from adaptgrit.model.decoding import SeparateDecoder
from tests.support import tiny
from tests.support.ranks import wait_until
from tests.support.reference import cases

TAKE_TURNS = {"bloom", "falcon", "qwen3.5", "qwen3.5-moe", "lfm2", "granite4"}
DIVERSE = SamplingConfig(12, repetition_penalty=20.0)


def prompts(count):
    generator = random.Random(0)
    return [generator.choices(range(4, 300), k=generator.randint(1, 40)) for _ in range(count)]


def run_together(scheduler, requests):
    queues = [queue.SimpleQueue() for _ in requests]
    for (prompt, sampling), events in zip(requests, queues, strict=True):
        scheduler.submit(prompt, sampling, events.put)
    with scheduler:
        return [_collect(events)[0] for events in queues]


@pytest.fixture(scope="module")
def engine(trained):
    return adaptgrit.load(trained, micro_batch_tokens=128)._engine


@pytest.mark.parametrize(
    "family", cases([*tiny.FAMILIES, *tiny.RECENT_FAMILIES, "deepseek", "granite"], keep=["gemma2", "gpt-oss", "lfm2"])
)
def test_every_family_replies_as_it_does_alone(family, model_of):
    engine = adaptgrit.load(model_of(family), micro_batch_tokens=128, attn="cccc")._engine
    scheduler = Scheduler(engine, BatchingConfig(max_running=4))
    assert isinstance(scheduler._decoder, SeparateDecoder) == (family in TAKE_TURNS)
    found = run_together(scheduler, [(prompt, DIVERSE) for prompt in prompts(6)])
    assert found == [engine.generate_ids([prompt], DIVERSE)[0] for prompt in prompts(6)]


def test_each_reply_has_its_own_sampling_and_seed(engine):
    samplings = [
        SamplingConfig(15, 2.0, top_k=k, top_p=p, seed=seed)
        for k, p, seed in ((0, None, 1), (5, None, 1), (None, 0.7, 2))
    ]
    requests, state = list(zip(prompts(4), [*samplings, DIVERSE], strict=True)), torch.get_rng_state()
    found = run_together(Scheduler(engine, BatchingConfig()), requests)
    assert found == [engine.generate_ids([prompt], sampling)[0] for prompt, sampling in requests]
    assert torch.equal(state, torch.get_rng_state())


def test_a_full_cache_sets_replies_aside_and_changes_none(engine, monkeypatch):
    scheduler, sampling = Scheduler(engine, BatchingConfig(kv_cache_tokens=70)), SamplingConfig(25, 1.5, seed=3)
    release, set_aside = scheduler._release, []
    monkeypatch.setattr(scheduler, "_release", lambda each: (set_aside.append(not each.is_over), release(each)))
    found = run_together(scheduler, [(prompt, sampling) for prompt in prompts(8)])
    assert found == [engine.generate_ids([prompt], sampling)[0] for prompt in prompts(8)]
    assert any(set_aside)
    with pytest.raises(adaptgrit.InputError, match="--kv_cache_tokens"):
        scheduler.submit([5] * 70, sampling, print)


def test_a_long_reply_or_prompt_holds_up_nobody_and_a_cancelled_one_frees_its_cache(engine, monkeypatch):
    monkeypatch.setattr(engine, "stop_ids", ())
    scheduler, order = Scheduler(engine, BatchingConfig()), []
    endless = scheduler.submit([5], SamplingConfig(2000), lambda _: None)
    scheduler.submit([5] * 300, SamplingConfig(1), lambda event: order.append(("long", event)))
    scheduler.submit([6, 7], SamplingConfig(5), lambda event: order.append(("short", event)))
    with scheduler:
        wait_until(lambda: len(order) == 8)
        assert [name for name, event in order if event == "length"] == ["short", "long"]
        assert not endless.is_over
        endless.cancel()
        wait_until(lambda: scheduler.load == {"running": 0, "waiting": 0, "cached_tokens": 0})
    assert sorted(scheduler._decoder._free) == list(range(scheduler.capacity))


def test_a_failed_step_fails_its_replies_and_no_later_one(engine, monkeypatch):
    events = queue.SimpleQueue()
    with Scheduler(engine, BatchingConfig()) as scheduler:
        with monkeypatch.context() as patch:
            patch.setattr(decoding, "_attend", lambda *_: 1 / 0)
            scheduler.submit([5, 6], DIVERSE, events.put)
            assert isinstance(events.get(timeout=30), ZeroDivisionError)
        scheduler.submit([5, 6], DIVERSE, events.put)
        assert _collect(events)[0] == engine.generate_ids([[5, 6]], DIVERSE)[0]


def test_a_wrong_batched_decoder_gives_way(engine, monkeypatch):
    attend = decoding._attend
    monkeypatch.setattr(decoding, "_attend", lambda q, k, v, positions, *rest: attend(q, k, v, positions + 1, *rest))
    assert isinstance(Scheduler(engine, BatchingConfig())._decoder, SeparateDecoder)


def test_generate_replies_to_a_file(trained, cli, refusal, tmp_path):
    model, options = adaptgrit.load(trained), {"max_new_tokens": 8, "repetition_penalty": 20}
    turns = [{"role": "system", "content": "basil"}, {"role": "user", "content": "why green"}]
    rows = [{"ID": "a", "Prompt": "none"}, {"messages": [*turns, {"role": "assistant", "content": "mint"}]}]
    rows += [{"question": "why green", "system": "basil"}, {"instruction": "why", "input": "water"}]
    source, output = tiny.write_jsonl(tmp_path / "prompts.jsonl", rows), tmp_path / "replies.jsonl"
    assert cli("generate", trained, input=source, output=output, **options)[:2] == (0, f"{output}\n")
    written = tiny.read_jsonl(output)
    assert [row["id"] for row in written] == ["a", "line 2", "line 3", "line 4"]
    assert [row["reply"] for row in written] == [
        model.generate(each, **options) for each in ("none", turns, turns, "why\n\nwater")
    ]
    assert adaptgrit.generate(trained, "none", **options) == written[0]["reply"]
    (lines := tmp_path / "prompts.txt").write_text("none\r\n\r\nwater\r\n")
    printed = [*map(json.loads, cli("generate", trained, input=lines, **options)[1].splitlines())]
    assert [(row["id"], row["reply"]) for row in printed] == [
        ("line 1", written[0]["reply"]),
        ("line 3", model.generate("water", **options)),
    ]
    assert "--overwrite" in refusal("generate", trained, input=source, output=output)
    assert "Keep one" in refusal("generate", trained, input=source, prompt="water")
    assert "line 1: the columns" in refusal(
        "generate", trained, input=tiny.write_jsonl(tmp_path / "x.jsonl", [{"a": "b"}])
    )
