"""Held-out rows are scored a window at a time, and the forecast counts what stays."""

import pytest

import adaptgrit
from adaptgrit.objectives import evaluator
from adaptgrit.objectives.runner import Microbatches
from tests.support import tiny


def test_windows_give_the_scores_of_eval_and_bound_what_is_held(flags, monkeypatch):
    monkeypatch.setattr(evaluator, "SEQUENCES_PER_WINDOW", 16)
    monkeypatch.setattr(evaluator, "QUERIES_PER_TILE", 5)
    monkeypatch.setattr("adaptgrit.training.calibration.TEXTS_WITH_STATES", 12)
    sizes, run = set(), Microbatches.pack
    monkeypatch.setattr(
        Microbatches, "pack", lambda passes, group: sizes.add(len(passes.sequences)) or run(passes, group)
    )
    rows = tiny.pair_rows(40, seed=1)
    sources = [rows[:25], [*rows[25:], *(row | {"query": "why"} for row in rows[:15])], tiny.chat_rows(40, seed=1)]
    folder = adaptgrit.train(**flags, batch_size=4, eval_data=sources).output_dir
    assert max(sizes) == 16
    scores, expected = tiny.read_jsonl(folder / "metrics.jsonl")[-1], adaptgrit.eval(folder, sources)
    for name in ("ndcg@10", "recall@10", "mrr@10", "loss_gen"):
        assert scores[f"eval_{name}"] == pytest.approx(expected[name], rel=1e-5)


def test_the_forecast_counts_a_vector_for_each_held_out_query(tmp_path):
    model = tiny.save_model(tmp_path / "wide", "llama", hidden_size=512, num_hidden_layers=1)

    def workspace(count):
        rows = [{"query": f"q{number:04}", "pos": [f"p{number:04}"]} for number in range(count)]
        forecast = adaptgrit.plan(model=model, train_data=tiny.pair_rows(), eval_data=rows)
        return forecast["phases"]["evaluation"]["parts"]["workspace"]

    assert 1 < (workspace(2500) - workspace(1500)) / (1000 * 512 * 4) < 2
