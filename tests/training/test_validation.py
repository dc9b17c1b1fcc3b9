"""Held-out rows during a run."""

import random
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sentence_transformers.sentence_transformer import losses

import adaptgrit
from adaptgrit.objectives.base import Evaluation
from adaptgrit.objectives.contrastive_loss import contrastive_loss
from adaptgrit.objectives.evaluator import Score
from adaptgrit.training.step import TrainModule
from tests.support import tiny
from tests.support.ranks import steps_of
from tests.support.reference import start_run


def linked_pairs():
    """Chains of three rows that share a query or a positive, whose negatives are other rows' positives."""
    rows, generator = [], random.Random(0)
    for group in range(20):
        links = [("a", "x"), ("b", "x"), ("b", "y")]
        rows += [{"query": f"why {q} {group}", "pos": [f"lamp {p} {group}"]} for q, p in links]
    for row in rows:
        row["neg"] = [generator.choice(rows)["pos"][0], f"soil {generator.randrange(30)}"]
    return generator.sample(rows, len(rows))


def test_a_held_out_fraction_shares_no_text_with_training(flags, tmp_path):
    options = flags | {"train_data": [linked_pairs(), tiny.chat_rows(10) * 2], "eval_fraction": 0.25}
    run = start_run(**options, train_group_size=3, batch_size=64)
    held_out, plan = run.data.held_out, run.schedule.batch(1)
    assert held_out.count("pairs") + len(plan.batches["contrastive"].queries) == 60
    assert held_out.count("conversations") + len(plan.batches["sft"].sequences) == 20
    assert (held_out.count("pairs") % 3, held_out.count("conversations") % 2) == (0, 0)
    scored = set()

    def note(window):
        scored.update(tokens.key for tokens in window.sequences)
        return torch.zeros(len(window.sequences), 2)

    runner = SimpleNamespace(embed_window=note, window_losses=lambda window: note(window)[:, 0])
    for objective in run.objectives.values():
        objective.evaluate(runner, held_out)
    trained = {tokens.key for batch in plan.batches.values() for tokens in batch.sequences}
    assert len(scored) > held_out.count("pairs") + held_out.count("conversations") / 2 > 6
    assert not scored & trained

    adaptgrit.data(**options, dump=tmp_path / "dump.jsonl")
    pairs = [row for row in tiny.read_jsonl(tmp_path / "dump.jsonl") if "query" in row]
    assert {text for row in pairs for text in row["neg"] if "lamp" in text} <= {row["pos"][0] for row in pairs}


def test_rows_that_all_hang_together_cannot_be_split(refusal, flags, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [row | {"query": "why"} for row in tiny.pair_rows()])
    assert "can hold out none of the 6 pairs" in refusal("train", **flags | {"train_data": rows}, eval_fraction=0.3)


def test_a_run_stops_early_and_keeps_its_best(flags, cli, monkeypatch):
    scripted = iter([3.0, 2.5, 2.0, 2.0, 2.4])
    monkeypatch.setattr(
        TrainModule, "evaluate", lambda *_: [Evaluation({"loss_gen": Score.mean_of(np.array([next(scripted)]))})]
    )
    options = {"eval_fraction": 0.3, "eval_steps": 2, "early_stopping_patience": 2, "save_total_limit": 1}
    result = adaptgrit.train(**flags | options | {"max_steps": 50}, merge_and_save=True)
    assert (result.num_steps, result.best_checkpoint.name) == (8, "checkpoint-4")
    assert sorted(path.name for path in result.output_dir.glob("checkpoint-*")) == ["checkpoint-4", "checkpoint-8"]
    assert '"step": 4' in (result.merged.output_dir / "adaptgrit_merge.json").read_text()
    output = cli("train", output_dir=result.output_dir, resume=True, merge_and_save=False)[1]
    assert len(steps_of(result.output_dir)) == 8
    assert f"merge {result.best_checkpoint}" in output


def test_matryoshka_is_the_mean_of_sentence_transformers_losses(flags, refusal):
    run = start_run(**flags, matryoshka_dims=[8, 16], mode="embedding")
    queries, passages = torch.nn.functional.normalize(torch.randn(2, 6, 32), dim=-1)
    stock = losses.MultipleNegativesRankingLoss(None, scale=20)
    parts = [stock.compute_loss_from_embeddings([queries[:, :n], passages[:, :n]], None) for n in (8, 16, 32)]
    found = contrastive_loss(queries, passages, range(6), 0.05, dims=run.config.objective.matryoshka_dims)
    assert found.item() == pytest.approx(sum(parts).item() / 3, rel=1e-5)

    def first_loss(name, **options):
        return steps_of(adaptgrit.train(**flags | {"output_dir": run.folder.parent / name}, **options).output_dir)[0][
            "loss"
        ]

    assert first_loss("whole") == first_loss("same", matryoshka_dims=[32]) != first_loss("cut", matryoshka_dims=[8])
    assert "have 32 values" in refusal("train", **flags | {"output_dir": run.folder / "x"}, matryoshka_dims=64)


def test_a_held_out_query_is_no_prompt_in_training_either(flags, tmp_path):
    pairs = tiny.pair_rows(20)
    chats = [{"instruction": row["query"].upper(), "output": "lamp"} for row in pairs[::-1]]
    adaptgrit.data(**flags | {"train_data": [pairs, chats]}, eval_fraction=0.25, dump=tmp_path / "dump.jsonl")
    rows = tiny.read_jsonl(tmp_path / "dump.jsonl")
    assert 20 < len(rows) < 40
    queries = {row["query"].upper() for row in rows if "query" in row}
    assert queries == {row["messages"][0]["content"] for row in rows if "messages" in row}


def test_the_time_left_allows_for_the_evaluations_to_come(cli, flags, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0, now=0, perf_counter=lambda: clock.now)

    def lasting(seconds, method):
        def timed(*arguments):
            clock.now += seconds
            return method(*arguments)

        return timed

    monkeypatch.setattr(TrainModule, "train_step", lasting(1, TrainModule.train_step))
    monkeypatch.setattr(TrainModule, "evaluate", lasting(60, TrainModule.evaluate))
    for module in ("trainer", "validation"):
        monkeypatch.setattr(f"adaptgrit.training.{module}.time", clock)
    errors = cli("train", **flags | {"max_steps": 3}, eval_data=flags["train_data"], eval_steps=2, logging_steps=1)[2]
    assert re.findall(r"(\S+) left", errors) == ["0:02:02", "0:02:01", "0:01:00"]
