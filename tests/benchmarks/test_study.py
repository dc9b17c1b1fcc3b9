"""The study's logic, at toy size."""

import json

import pytest

from benchmarks.study import trials
from benchmarks.study.questions import QUESTIONS, Row
from benchmarks.study.tables import format_table
from benchmarks.study.tasks import read_task
from benchmarks.study.trials import Study, Trial
from tests.support import tiny


@pytest.fixture
def study(tmp_path):
    for name, rows in (("xquad", tiny.pair_rows), ("taskmaster", tiny.chat_rows), ("banking77", tiny.pair_rows)):
        (tmp_path / name).mkdir()
        tiny.write_jsonl(tmp_path / name / "train.jsonl", rows(16))
        tiny.write_jsonl(tmp_path / name / "test.jsonl", rows(6, seed=1))
    return Study(tmp_path, tmp_path / "study")


@pytest.mark.parametrize("name", ["xquad", "banking77"])
def test_validation_rows_are_not_trained_on(name, study):
    task = read_task(name, study.data)
    assert task.held_out["validation"]
    assert not [row for row in task.held_out["validation"] if any(row in source for source in task.train)]


def test_settings_are_varied_on_validation_rows_only():
    for name, rows in QUESTIONS.items():
        assert {trial.split for row in rows for trial in row.trials} == {"validation" if "tuning" in name else "test"}
        assert {row.against for row in rows} <= {None, *(row.name for row in rows)}


def test_differences_are_paired_by_example_and_by_seed(study):
    """Both vary widely, and the second row is 0.1 ahead on each, so a paired interval has no width."""
    rows = []
    for name, gain in (("first", 0), ("second", 0.1), ("unfinished", None)):
        rows.append(Row(name, tuple(Trial("t", "test", "trained", name, {"seed": n}) for n in range(3)), "first"))
        for seed, trial in enumerate(rows[-1].trials if gain is not None else ()):
            values = [gain + seed / 10 + example / 20 for example in range(9)]
            (path := study.folder / f"{trial.name}.json").parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps({"scores": {"ndcg@10": [values, [1] * 9]}}))
    assert format_table(study, rows).splitlines()[3:] == ["| second | 0.400 | +0.100 (+0.100 to +0.100) |"]


@pytest.mark.slow
@pytest.mark.parametrize("split", ["validation", "test"])
def test_a_trial_is_scored_and_never_repeated(split, llama, study, monkeypatch):
    flags, mining = {"max_steps": 1, "lora_r": 4}, {"model": "bm25", "num_negatives": 1}
    trial = Trial("xquad", split, "trained", str(llama), flags, mining)
    monkeypatch.setattr(trials, "isolated", lambda function, *arguments: function(*arguments))
    study.run_if_free(trial)
    assert study.result(trial)["scores"].keys() == {"ndcg@10", "loss_gen"}
    monkeypatch.setattr("adaptgrit.train", lambda **_: pytest.fail("work was repeated"))
    study.run_if_free(trial)
