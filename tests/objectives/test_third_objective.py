"""An objective from outside the package trains, is planned and is reported, given one class and one line."""

import json
import shutil

import pytest
import torch

import adaptgrit
from adaptgrit.dataset.samplers import PairSampler
from adaptgrit.objectives import registry
from adaptgrit.objectives.base import Evaluation, Objective, StepSize
from adaptgrit.objectives.evaluator import Score, Window
from tests.support import tiny
from tests.support.ranks import in_ranks, steps_of
from tests.support.reference import PlainModel, distance, disturb_adapters, gradients_of, load_stock, start_run


class Spread(Objective):
    """Pushes a batch's vectors apart, by the squared norm of their mean."""

    name = "spread"
    loss_name = "loss_spread"
    title = "Spread loss"
    task = "embed"
    sequence_kinds = ("queries", "passages")
    length_flags = ("query_max_len", "passage_max_len")
    ratio_name = "grad_ratio_spread"
    weight = 1000.0

    def sampler(self, corpus):
        return PairSampler(corpus, self.config)

    def backward(self, runner, batch):
        return runner.backward_embedding_loss(batch.sequences, lambda vectors: vectors.mean(0).square().sum())

    def assumed_step_size(self):
        return StepSize(self.config.batch.passage_max_len, 3 * self.config.batch.pairs_per_step * 100, (1, 2))

    def evaluate(self, runner, corpus):
        (part, *_) = corpus.parts
        vectors = runner.embed_window(Window([part.store.read(n) for n in part.sequence_numbers("queries")]))
        return Evaluation({"loss_spread": Score.mean_of((vectors @ vectors.mean(0)).numpy())})

    @classmethod
    def checkpoint_score(cls, scores, first_scores):
        return 1000 * scores.get("loss_spread", 0)


@pytest.fixture(autouse=True)
def listed():
    registry.OBJECTIVES.append(Spread)
    yield
    registry.OBJECTIVES.remove(Spread)


def plain_losses(run, model):
    plain, rows = PlainModel(load_stock(model), model, run), tiny.pair_rows()
    texts = [text for row in rows for text in (row["query"], *row["pos"], *row["neg"])]
    spread = torch.stack([plain.embed(text) for text in texts]).mean(0).square().sum()
    return plain, {"contrastive": plain.loss_emb(rows), "sft": plain.loss_gen(tiny.chat_rows()), "spread": spread}


@pytest.mark.parametrize("micro_batch_tokens", [None, 40])
def test_its_weighted_gradient_is_added_to_the_others(micro_batch_tokens, flags):
    run = start_run(**flags, micro_batch_tokens=micro_batch_tokens)
    disturb_adapters(run)
    plain, losses = plain_losses(run, flags["model"])
    found = run.module.compute_gradients(run.schedule.batch(1))
    assert found == pytest.approx({name: loss.item() for name, loss in losses.items()}, rel=1e-5)
    total = losses["contrastive"] + losses["sft"] + 1000 * losses["spread"]
    assert distance(gradients_of(run), plain.gradients(total)) < 1e-5


def test_several_objectives_are_balanced_against_the_rest(flags, monkeypatch):
    monkeypatch.setattr(Spread, "is_balanced", True)
    monkeypatch.setattr(Spread, "weight", 1.0)
    run = start_run(**flags, max_grad_norm=0)
    disturb_adapters(run)
    plain, losses = plain_losses(run, flags["model"])
    reference, *parts = (plain.gradients(loss) for loss in losses.values())
    ratios = [(reference.norm() / part.norm()).item() for part in parts]
    assert min(ratios) > 1
    line = run.module.train_step(run.schedule.batch(1), 0.0).to_json()
    assert [line["grad_ratio"], line["grad_ratio_spread"]] == pytest.approx(ratios, rel=1e-4)
    assert distance(gradients_of(run), reference + ratios[0] * parts[0] + ratios[1] * parts[1]) < 1e-4


def test_it_is_planned_with_data_and_without(cli, flags):
    for given in (flags, {"model": flags["model"], "lora_r": 4}):
        plan = adaptgrit.plan(**given)
        assert list(plan["passes"]) == ["contrastive", "language", "spread"]
        assert plan["phases"]["spread"]["parts"]["activations"] > 0
    assert "Spread: micro-batches of up to" in cli("plan", **flags)[1]


def test_it_trains_resumes_and_is_reported(cli, flags, tmp_path):
    flags |= {"max_steps": 4, "eval_data": flags["train_data"], "eval_steps": 2, "save_steps": 2}
    status, _, errors = cli("train", **flags)
    folder = flags["output_dir"]
    losses = [line["loss_spread"] for line in steps_of(folder)]
    assert (status, f"loss_spread {losses[0]:.3f}" in errors) == (0, True)
    assert losses[-1] < losses[0]
    held_out = [line["eval_loss_spread"] for line in tiny.read_jsonl(folder / "metrics.jsonl") if "loss" not in line]
    assert held_out[0] > held_out[1] > held_out[2]
    assert "<h3>Spread loss</h3>" in (folder / "report.html").read_text()
    assert list(json.loads((folder / "checkpoint-4/state.json").read_text())["plans"]) == [
        "contrastive",
        "sft",
        "spread",
    ]

    stopped = shutil.copytree(folder, tmp_path / "stopped", ignore=shutil.ignore_patterns("checkpoint-4"))
    resumed = adaptgrit.train(output_dir=stopped, resume=True)
    assert [line["loss_spread"] for line in steps_of(stopped)] == losses
    # Its merit rewards the opposite of its loss, so that it alone can make the earlier checkpoint the best.
    assert resumed.best_checkpoint.name == "checkpoint-2"


def test_two_ranks_give_its_loss_of_one(flags, tmp_path):
    alone = adaptgrit.train(**flags | {"output_dir": tmp_path / "alone"}).output_dir
    assert in_ranks(2, lambda _: adaptgrit.train(**flags).num_steps) == [2, 2]
    found, expected = ([line["loss_spread"] for line in steps_of(each)] for each in (flags["output_dir"], alone))
    assert found == pytest.approx(expected, rel=1e-4)
