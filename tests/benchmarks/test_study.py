"""The study's logic, at toy size."""

import math
from types import SimpleNamespace

import pytest

from benchmarks.study.__main__ import run_study
from benchmarks.study.questions import sweep_rates
from benchmarks.study.trials import Trials, read_splits
from tests.support import tiny


@pytest.fixture
def splits(tmp_path):
    for name, rows in (("xquad", tiny.pair_rows), ("taskmaster", tiny.chat_rows)):
        (tmp_path / name).mkdir()
        tiny.write_jsonl(tmp_path / name / "train.jsonl", rows(16))
        tiny.write_jsonl(tmp_path / name / "test.jsonl", rows(6, seed=1))
    return read_splits(tmp_path)


def test_validation_rows_are_not_trained_on(splits):
    assert [[len(rows) for rows in splits[name]] for name in ("train", "validation")] == [[12, 14], [4, 2]]
    assert not [row for rows in splits["validation"] for row in rows if any(row in each for each in splits["train"])]


@pytest.mark.parametrize(
    ("peak", "tried"),
    [(1e-3, [5e-4, 1e-3, 2e-3]), (2e-4, [1e-4, 2e-4, 5e-4, 1e-3, 2e-3]), (2e-2, [5e-4, 1e-3, 2e-3, 5e-3, 1e-2, 2e-2])],
)
def test_the_sweep_follows_the_scores_until_the_best_is_enclosed(peak, tried):
    trials = SimpleNamespace(
        untrained=lambda *_, **__: {"loss_gen": 2},
        trained=lambda _, learning_rate, **__: {"ndcg@10": 0.5, "loss_gen": abs(math.log(learning_rate / peak))},
    )
    best, found = sweep_rates(trials, {}, 1e-3)
    assert (best, list(found)) == (peak, tried)


def test_a_specialist_is_judged_on_its_own_skill():
    trials = SimpleNamespace(
        untrained=lambda *_, **__: {"loss_gen": 2},
        trained=lambda _, learning_rate, **__: {"ndcg@10": learning_rate, "loss_gen": 100 * learning_rate},
    )
    assert [sweep_rates(trials, {"mode": mode}, 1e-3)[0] for mode in ("embedding", "unified")] == [2e-2, 5e-5]


@pytest.mark.slow
def test_the_study_writes_its_table_and_repeats_no_work(llama, splits, tmp_path, monkeypatch):
    common = {"model": str(llama), "max_steps": 1, "warmup_ratio": 0, "lora_r": 4, "passage_max_len": 32}
    run_study(Trials(tmp_path / "study", splits, common), [1])
    table = (tmp_path / "study" / "table.md").read_text()
    assert len(table.splitlines()) == 19
    assert (tmp_path / "study" / "rates.png").read_bytes().startswith(b"\x89PNG")

    for command in ("train", "eval", "merge"):
        monkeypatch.setattr(f"adaptgrit.{command}", lambda *_, **__: pytest.fail("work was repeated"))
    run_study(Trials(tmp_path / "study", splits, common), [1])
    assert (tmp_path / "study" / "table.md").read_text() == table
    with pytest.raises(SystemExit, match="other settings"):
        Trials(tmp_path / "study", splits, common | {"max_steps": 2})
