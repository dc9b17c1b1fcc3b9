"""Retention: its loss against a hand calculation on stock models, its cached targets, and when it is on."""

import json
import random
import shutil
from dataclasses import replace

import pytest
import torch
import yaml
from transformers import AutoTokenizer

import adaptgrit
from adaptgrit.dataset import builtin
from adaptgrit.kernels.cross_entropy import token_divergences, top_tokens
from tests.support import tiny
from tests.support.ranks import in_ranks, steps_of, stored
from tests.support.reference import PlainModel, cases, distance, disturb_adapters, gradients_of, load_stock, start_run

CHATS = tiny.chat_rows(3, seed=9)
OWN = {"retention_data": CHATS, "retention_batch_size": 3, "retention_weight": 2}


def lumped_divergence(expected_logits, logits):
    """torch's own KL, over the reference's 20 likeliest tokens and one outcome for all the others."""
    p, q = expected_logits.double().softmax(-1), logits.double().softmax(-1)
    ids = p.topk(20).indices
    p, q = (torch.cat([each.gather(1, ids), 1 - each.gather(1, ids).sum(1, keepdim=True)], 1) for each in (p, q))
    return torch.distributions.kl_divergence(torch.distributions.Categorical(p), torch.distributions.Categorical(q))


def plain_retention(plain, start, sequences):
    divergences = []
    for tokens in sequences:
        ids, predicting = torch.tensor(tokens.ids)[None].long(), torch.tensor(tokens.mask[1:])
        expected, found = (lm(ids, use_cache=False).logits[0, :-1][predicting] for lm in (start, plain.lm))
        divergences.append(lumped_divergence(expected.detach(), found))
    return torch.cat(divergences).mean()


def settings_of(result):
    return yaml.safe_load((result.output_dir / "config.yaml").read_text())


@pytest.mark.parametrize("sharpness", [1, 6])
def test_the_divergence_and_its_gradient_are_torchs(sharpness):
    generator = torch.Generator().manual_seed(0)
    expected, logits = sharpness * torch.randn(2, 7, 90, generator=generator)
    reference = lumped_divergence(expected, logits.requires_grad_())
    gradient = torch.empty_like(logits)
    found = token_divergences(logits.detach(), top_tokens(expected), gradient)
    assert found.tolist() == pytest.approx(reference.tolist(), rel=1e-4)
    assert distance(gradient, torch.autograd.grad(reference.sum(), logits)[0]) < 1e-4


def test_a_model_that_is_certain_has_a_finite_gradient():
    logits, gradient = torch.zeros(1, 90).index_fill_(1, torch.tensor([3]), 500), torch.empty(1, 90)
    assert token_divergences(logits, top_tokens(logits), gradient).abs() < 1e-6
    assert token_divergences(logits, top_tokens(logits.roll(40)), gradient).isfinite()
    assert gradient.isfinite().all()


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {}), ("llama", {"micro_batch_tokens": 20}), ("gemma2", {}), ("llama", {"is_chunked": False})],
)
def test_with_pairs_alone_its_weighted_gradient_is_added_unbalanced(family, options, flags, model_of):
    model, is_chunked = model_of(family), options.get("is_chunked", True)
    run = start_run(
        **flags | OWN | {"model": model}, mode="embedding", micro_batch_tokens=options.get("micro_batch_tokens")
    )
    run.model.uses_chunked_loss = is_chunked
    disturb_adapters(run)
    plain, batch = PlainModel(load_stock(model), model, run), run.trainer.schedule.batch(1)
    retention = plain_retention(plain, load_stock(model), batch.batches["retention"].sequences)
    run.module.compute_gradients(type(batch)(1, {"retention": batch.batches["retention"]}))
    own = gradients_of(run)
    assert distance(own, 2 * plain.gradients(retention)) < 1e-3
    line = run.module.train_step(batch, 0.0).to_json()
    assert line["loss_retention"] == pytest.approx(retention.item(), rel=1e-3)
    assert (
        distance(
            gradients_of(run) * line["grad_norm"] / gradients_of(run).norm(),
            own + plain.gradients(plain.loss_emb(tiny.pair_rows())),
        )
        < 1e-4
    )


def test_beside_sft_a_step_reads_the_weights_once(flags):
    run = start_run(**flags | OWN, mode="generative")
    run.memory.plans, calls = {"sft": replace(run.memory.plans["sft"], concurrency=1)}, []
    run.model.lm.get_input_embeddings().register_forward_pre_hook(lambda *_: calls.append(1))
    run.module.train_step(run.schedule.batch(1), 0.0)
    assert len(calls) == 1


def test_it_runs_alone_where_no_step_has_a_conversation(flags):
    result = adaptgrit.train(**flags, source_weights=[1, 1e-12])
    line = steps_of(result.output_dir)[-1]
    assert line["loss_retention"] > 0
    assert line.get("loss_gen") is None


def test_its_chats_leave_the_plan_of_a_shared_prefix_alone(flags):
    opening = [{"role": "system", "content": tiny.sentence(random.Random(1), 200, 200)}]
    flags |= {"train_data": [{"messages": opening + row["messages"]} for row in tiny.chat_rows()]}
    alone, beside = (
        start_run(**flags | each).memory._planner.workload.loads["sft"] for each in ({"retention_weight": 0}, OWN)
    )
    assert beside.step_tokens > alone.step_tokens
    assert (beside.prefix_tokens, beside.distinct_tokens) == (alone.prefix_tokens, alone.distinct_tokens) != (0, 0)


def test_neftune_reaches_the_conversations_and_not_its_chats(flags):
    def first_step(**noise):
        run = start_run(**flags | OWN | noise, mode="generative")
        return run.module.train_step(run.schedule.batch(1), 0.0).to_json()

    plain, noisy = first_step(), first_step(neftune_noise_alpha=50)
    assert noisy["loss_gen"] != pytest.approx(plain["loss_gen"], rel=1e-4)
    assert abs(noisy["loss_retention"]) < 1e-6


@pytest.mark.parametrize("case", ["together", "apart", "shared prefix", "full logits"])
def test_beside_sft_it_takes_the_same_factor(case, flags, llama):
    opening = (
        [{"role": "system", "content": tiny.sentence(random.Random(1), 30, 30)}] if case == "shared prefix" else []
    )
    rows, own = ([{"messages": opening + row["messages"]} for row in each] for each in (tiny.chat_rows(), CHATS))
    flags |= OWN | {"train_data": [tiny.pair_rows(), rows], "retention_data": own}
    run = start_run(**flags, max_grad_norm=0, micro_batch_tokens=20 if case == "apart" else None)
    run.model.uses_chunked_loss = case != "full logits"
    disturb_adapters(run)
    plain, batch = PlainModel(load_stock(llama), llama, run), run.trainer.schedule.batch(1)
    if case == "shared prefix":
        assert run.model.can_share_prefixes
        assert run.memory._planner.workload.loads["sft"].prefix_tokens
    retention = plain_retention(plain, load_stock(llama), batch.batches["retention"].sequences)
    pairs, chats = (
        plain.gradients(plain.loss_emb(tiny.pair_rows())),
        plain.gradients(plain.loss_gen(rows) + 2 * retention),
    )
    ratio = (pairs.norm() / chats.norm()).item()
    assert ratio > 2
    line = run.module.train_step(batch, 0.0).to_json()
    assert line["grad_ratio"] == pytest.approx(ratio, rel=1e-4)
    assert line["loss_retention"] == pytest.approx(retention.item(), rel=1e-3)
    assert line["loss_gen"] == pytest.approx(plain.loss_gen(rows).item(), rel=1e-4)
    assert distance(gradients_of(run), pairs + ratio * chats) < 1e-4


@pytest.mark.parametrize("start", ["pissa", "continued"])
def test_the_target_is_the_model_that_the_run_started_from(start, flags, trained):
    flags |= {"bits": 4, "init": "pissa"} if start == "pissa" else {"init_from": trained}
    first, second = (line["loss_retention"] for line in steps_of(adaptgrit.train(**flags).output_dir))
    assert abs(first) < 1e-6 < 1e-4 < second


@pytest.mark.parametrize("is_continued", cases([False, True], keep=[False]))
def test_a_run_that_is_moved_and_lengthened_sees_the_same_targets(is_continued, flags, trained, tmp_path):
    flags |= {"lr_scheduler_type": "constant", "retention_batch_size": 3} | (
        {"init_from": trained} if is_continued else {}
    )
    whole = adaptgrit.train(**flags | {"max_steps": 4, "output_dir": tmp_path / "whole"}).output_dir
    moved = shutil.move(adaptgrit.train(**flags).output_dir, tmp_path / "moved")
    assert len(stored(moved, 2, "cached_chats")["retention.num_targets"]) == (320 if is_continued else 8)
    resumed = adaptgrit.train(output_dir=moved, resume=True, max_steps=4)
    assert [line["loss_retention"] for line in steps_of(moved)] == [line["loss_retention"] for line in steps_of(whole)]
    assert resumed.findings["chat"]["after"]["kl_from_start"] > 1e-4


def test_a_given_sft_factor_scales_it_too(flags):
    flags |= OWN | {"loss_gen_factor": 0.01, "loss_gen_type": "token"}
    line = steps_of(adaptgrit.train(**flags).output_dir)[-1]
    assert line["loss"] == pytest.approx(line["loss_emb"] + 0.01 * (line["loss_gen"] + 2 * line["loss_retention"]))
    assert line["loss_retention"] > 1e-4


def test_a_run_from_before_retention_is_repeated_without_it(flags, tmp_path):
    path = adaptgrit.train(**flags).output_dir / "config.yaml"
    path.write_text("".join(line for line in path.read_text().splitlines(True) if not line.startswith("retention")))
    assert settings_of(adaptgrit.train(config=path, output_dir=tmp_path / "again"))["retention_weight"] == 0


def test_its_chats_outlast_a_template_that_writes_the_date(flags, monkeypatch):
    folder = adaptgrit.train(**flags).output_dir
    monkeypatch.setattr("adaptgrit.training.defaults.load_retention_chats", lambda *_: pytest.fail("tokenised again"))
    adaptgrit.train(output_dir=folder, resume=True, max_steps=3)
    assert torch.equal(*(stored(folder, step, "cached_chats")["retention.ids"] for step in (2, 3)))


@pytest.mark.parametrize("parallel", ["replicate", "shard"])
def test_two_ranks_give_the_losses_of_one(parallel, flags, tmp_path):
    flags |= {"retention_batch_size": 1 if parallel == "shard" else 3, "bits": 4, "max_steps": 3}
    alone = adaptgrit.train(**flags | {"output_dir": tmp_path / "alone"})
    findings = in_ranks(2, lambda _: adaptgrit.train(**flags, parallel=parallel).findings)[0]
    found, expected = (
        [line["loss_retention"] for line in steps_of(each)] for each in (flags["output_dir"], alone.output_dir)
    )
    assert found == pytest.approx(expected, rel=2e-3, abs=1e-6)
    for name in ("kl_from_start", "kl_from_base"):
        assert findings["chat"]["after"][name] == pytest.approx(alone.findings["chat"]["after"][name], rel=2e-3)


def test_it_holds_the_model_nearer_to_its_start(flags, tmp_path):
    flags |= {"max_steps": 10, "mode": "generative", "retention_batch_size": 8}
    kept, free = (
        adaptgrit.train(**flags | {"output_dir": tmp_path / str(weight)}, retention_weight=weight).findings["chat"]
        for weight in (100, 0)
    )
    assert kept["after"]["kl_from_start"] < free["after"]["kl_from_start"] / 2


@pytest.mark.parametrize("mode", ["unified", "embedding", "generative"])
def test_it_is_on_in_every_mode_and_planned_for(mode, flags):
    result = adaptgrit.train(**flags, mode=mode)
    assert settings_of(result)["retention_weight"] > 0 < steps_of(result.output_dir)[-1]["loss_retention"]
    # Beside conversations, its chats run in their micro-batches.
    key, without = "retention" if mode == "embedding" else "language", {"retention_weight": 0}
    for data in ({"model": flags["model"]}, flags):
        plan, smaller = (adaptgrit.plan(**data | more, mode=mode, trial=False) for more in ({}, without))
        assert list(plan["passes"])[-1] == key
        assert plan["step_tokens"] > smaller["step_tokens"]
    before = smaller["phases"][key]["parts"]["activations"] if key in smaller["phases"] else 0
    assert plan["phases"][key]["parts"]["activations"] > before


def test_it_is_off_for_a_base_that_does_not_chat_in_the_runs_format(flags, cli, tmp_path):
    errors = cli("train", **flags, chat_template="alpaca")[2]
    assert "Retention is off" in errors
    assert steps_of(flags["output_dir"])[-1]["loss_retention"] is None
    bare = shutil.copytree(flags["model"], tmp_path / "bare")
    tokenizer = AutoTokenizer.from_pretrained(bare)
    tokenizer.chat_template = None
    (bare / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(bare)
    assert (
        settings_of(adaptgrit.train(**flags | {"model": bare, "output_dir": tmp_path / "off"}))["retention_weight"] == 0
    )
    asked = adaptgrit.train(**flags | {"model": bare, "output_dir": tmp_path / "on"}, retention_data=CHATS)
    assert steps_of(asked.output_dir)[-1]["loss_retention"] > 0


def test_bad_retention_data_is_refused_and_other_rows_do_not_resume(flags, refusal, tmp_path):
    chats, pairs = tiny.write_jsonl(tmp_path / "own.jsonl", CHATS), flags["train_data"][0]
    assert "absent.jsonl" in refusal("train", **flags, retention_data=tmp_path / "absent.jsonl")
    assert "--retention_data has no conversation" in refusal("train", **flags, retention_data=pairs)
    assert "--retention_weight is 0" in refusal("train", **flags, retention_data=chats, retention_weight=0)
    assert not flags["output_dir"].exists()
    adaptgrit.train(**flags, retention_data=chats)
    moved = chats.rename(tmp_path / "moved.jsonl")
    assert adaptgrit.train(**flags | {"max_steps": 3}, retention_data=moved, resume=True).num_steps == 3
    tiny.write_jsonl(moved, CHATS[:2])
    assert "rows of --retention_data are not the same" in refusal("train", output_dir=flags["output_dir"], resume=True)


def test_no_chat_that_checks_a_model_is_trained_on():
    def openings(name):
        rows = builtin._read(name)
        return {next(turn["content"] for turn in row["messages"] if turn["role"] == "user").casefold() for row in rows}

    trained = openings("retention_chats")
    assert len(trained) == len([*map(json.loads, builtin.RETENTION_CHATS.read_bytes().splitlines())]) >= 300
    assert not trained & (openings("check_chats") | openings("general_chats"))
