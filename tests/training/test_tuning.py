"""`adaptgrit tune`. The search is tested on scores that are given, and the trials on a tiny model."""

import json
import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import adaptgrit
from adaptgrit.training import set_up
from adaptgrit.training.step import TrainModule
from adaptgrit.training.trials import Trial, TrialRunner
from tests.support import tiny


@pytest.fixture
def job(flags, tmp_path):
    files = {"train_data": tiny.chat_rows(40), "eval_data": tiny.chat_rows(4, seed=9)}
    paths = {name: tiny.write_jsonl(tmp_path / f"{name}.jsonl", rows) for name, rows in files.items()}
    return flags | paths | {"retention_weight": 0, "batch_size": 2, "max_steps": 9}


def factors_of(result):
    return load_file(result.output_dir / f"checkpoint-{result.num_steps}" / "factors.safetensors")


def assert_same_factors(first, second):
    torch.testing.assert_close(factors_of(first), factors_of(second), rtol=0, atol=0)


def spy_on(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **more: calls.append(given) or original(*given, **more))
    return calls


@pytest.mark.parametrize("options", [{}, {"bits": 4, "init": "pissa", "retention_weight": 1, "optim": "adamw_8bit"}])
def test_the_base_loads_once_and_the_winner_is_the_run_that_train_gives(options, job, monkeypatch, tmp_path):
    loads = spy_on(monkeypatch, set_up, "load_model")
    tuned = adaptgrit.tune(**job | options, search={"learning_rate": [0.001, 0.02], "weight_decay": "0.1,0.5"})
    assert len(loads) == 1
    winner = tuned.findings["tuning"]["winner"]
    assert_same_factors(tuned, adaptgrit.train(**job | options | winner | {"output_dir": tmp_path / "plain"}))
    repeated = adaptgrit.train(config=tuned.output_dir / "config.yaml", output_dir=tmp_path / "repeated")
    assert repeated.after == tuned.after


def test_trials_see_neither_their_validation_rows_nor_the_held_out_ones(job, monkeypatch):
    steps, evaluations = (spy_on(monkeypatch, TrainModule, name) for name in ("train_step", "evaluate"))
    result = adaptgrit.tune(
        **job | {"eval_data": None, "max_steps": 60}, eval_fraction=0.2, search="learning_rate=1e-3,1e-2"
    )
    validation, held_out = (
        {int(key) for key in corpus.parts[0].sequence_keys("conversations")} for _, corpus in evaluations[::5]
    )
    keys = [{int(tokens.key) for tokens in batch.batches["sft"].sequences} for _, batch, _ in steps]
    # Round 2 goes on from round 1, so each candidate takes a third of the steps.
    assert len(keys) == 2 * 20 + 60
    in_trials, in_run = set().union(*keys[:40]), set().union(*keys[40:])
    assert len(validation) == result.findings["tuning"]["num_validation_examples"] > 0
    assert not validation & (in_trials | held_out)
    assert in_run == in_trials | validation
    assert not held_out & in_run


@pytest.mark.slow
def test_a_stopped_search_repeats_no_finished_trial_and_ends_the_same(job, monkeypatch, refusal, tmp_path):
    job |= {"search": ["lora_r=2,8", "learning_rate=1e-3,1e-2"]}
    whole = adaptgrit.tune(**job | {"output_dir": tmp_path / "whole"})
    original, trained = TrialRunner.train, []

    def stopping(*given, **more):
        trained.append(given)
        if len(trained) == 3:
            raise KeyboardInterrupt
        return original(*given, **more)

    def stop_the_winner(line):
        if line["step"] == 3:
            raise ZeroDivisionError

    monkeypatch.setattr(TrialRunner, "train", stopping)
    with pytest.raises(KeyboardInterrupt):
        adaptgrit.tune(**job)
    assert "holds another search" in refusal("tune", **job)
    assert "other flags or data" in refusal("tune", **job, resume=True, seed=1)
    with pytest.raises(ZeroDivisionError):
        adaptgrit.tune(**job, resume=True, callback=stop_the_winner)
    resumed = adaptgrit.tune(**job, resume=True)
    assert len(trained) == 1 + len(whole.findings["tuning"]["trials"])
    assert resumed.findings["tuning"] == whole.findings["tuning"]
    assert_same_factors(resumed, whole)
    settings = json.loads((resumed.output_dir / "adaptgrit.json").read_text())["settings"]
    assert settings["lora_alpha"] == settings["lora_r"] != job["lora_r"]


@pytest.fixture
def landscape(monkeypatch):
    """Gives each trial the scores of a function of its rate, with noise of its own on each resample."""

    def install(scores_at, noise=0.0):
        generator = np.random.RandomState(0)

        def train(self, flags, round_number, num_steps, scores_task):
            scores = {
                name: value
                for name, value in scores_at(flags["learning_rate"]).items()
                if scores_task or name == "loss_gen"
            }
            resampled = {name: generator.normal(value, noise, 100).tolist() for name, value in scores.items()}
            return Trial(flags, round_number, num_steps, scores, resampled)

        monkeypatch.setattr(TrialRunner, "train", train)

    return install


def bowl(rate):
    return {"loss_gen": 1 + math.log(rate / 1e-3) ** 2} if rate < 0.02 else {}


@pytest.mark.parametrize(("start", "winner"), [(1e-3, 1e-3), (1e-2, 1.1e-3), (1e-4, 9e-4), (1e-1, 1.2e-3)])
def test_the_search_walks_to_the_best_rate(start, winner, job, landscape):
    landscape(bowl)
    found = adaptgrit.tune(**job | {"learning_rate": start, "max_steps": 1}).findings["tuning"]
    assert (found["winner"], found["notes"]) == ({"learning_rate": winner}, [])


@pytest.mark.parametrize(
    ("options", "noise", "note"),
    [
        ({"learning_rate": 1e-8}, 0, "edge of the range, so a higher one"),
        ({"search": "learning_rate=2e-3,9e-3"}, 0, "--learning_rate 0.002 is at the edge of the range, so a lower one"),
        ({"learning_rate": 1e-3}, 5, "cannot tell the winner from"),
    ],
)
def test_an_edge_or_a_tie_is_said(options, noise, note, job, landscape, cli):
    landscape(bowl, noise)
    assert note in cli("tune", **job | options | {"max_steps": 1})[1]


@pytest.mark.parametrize(("stable_below", "winner"), [(1e-3, 1e-4), (0, None)])
def test_a_candidate_that_diverges_late_never_wins(stable_below, winner, job, monkeypatch, cli):
    def train(self, flags, round_number, num_steps, scores_task):
        rate = flags["learning_rate"]
        scores = bowl(rate) if round_number == 1 or rate < stable_below else {}
        return Trial(flags, round_number, num_steps, scores, {name: [value] for name, value in scores.items()})

    monkeypatch.setattr(TrialRunner, "train", train)
    status, output, errors = cli("tune", "--json", **job | {"max_steps": 1}, search="learning_rate=1e-4,1e-3,2e-3")
    if winner:
        assert json.loads(output)["findings"]["tuning"]["winner"] == {"learning_rate": winner}
    else:
        assert (status, "every candidate diverged" in errors) == (1, True)


def test_candidates_with_other_warm_ups_take_the_same_steps(job, landscape):
    landscape(bowl)
    result = adaptgrit.tune(**job, search=["learning_rate=1e-3,2e-3", "warmup_steps=0,3"])
    assert {trial["steps"] for trial in result.findings["tuning"]["trials"] if trial["round"] == 1} == {7}


def test_candidates_are_not_judged_on_rows_that_the_parent_trained_on(job, monkeypatch, refusal, tmp_path):
    earlier = tiny.write_jsonl(tmp_path / "earlier.jsonl", tiny.read_jsonl(job["train_data"])[:37])
    job |= {"max_steps": 1}
    parent = adaptgrit.train(**job | {"train_data": earlier, "output_dir": tmp_path / "parent"}).output_dir
    job |= {"init_from": parent, "search": "learning_rate=1e-3,2e-3"}
    assert "new to this model" in refusal("tune", **job | {"train_data": earlier})
    evaluations = spy_on(monkeypatch, TrainModule, "evaluate")
    adaptgrit.tune(**job)
    assert evaluations[0][1].parts[0].conversations["row"].tolist() in ([37], [38], [39])


@pytest.mark.parametrize(("lead", "enough_rows", "winner"), [(0.5, 8, 2e-3), (0.5, 9, 1e-3), (0.001, 8, 1e-3)])
def test_the_tasks_score_overrules_the_loss_only_beyond_noise(lead, enough_rows, winner, job, landscape, monkeypatch):
    monkeypatch.setattr("adaptgrit.training.tuning._ROWS_TO_OVERRULE", enough_rows)
    landscape(lambda rate: bowl(rate) | {"exact_match": lead * (rate > 1e-3)}, noise=0.01)
    result = adaptgrit.tune(**job | {"max_steps": 1}, match="exact", max_new_tokens=1, search="learning_rate=1e-3,2e-3")
    assert result.findings["tuning"]["winner"] == {"learning_rate": winner}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"search": "lora_rank=1,2"}, "cannot vary 'lora_rank'"),
        ({"search": "output_dir=a,b"}, "cannot vary"),
        ({"search": "lora_r=8"}, "two values or more"),
        ({"search": "lora_r=8,x"}, "--lora_r cannot be 'x'"),
        ({"search": "lora_r=" + ",".join(map(str, range(1, 70)))}, "more than 64"),
        ({"learning_rate": 0}, "cannot start from"),
        ({"source_max_rows": 1}, "too few distinct rows"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_search_that_cannot_work_is_refused_before_the_model_loads(options, message, job, refusal, monkeypatch):
    monkeypatch.delattr(set_up, "load_model")
    assert message in refusal("tune", **job | options)


def test_a_file_of_the_users_is_not_taken_for_the_record(job, refusal):
    job["output_dir"].mkdir()
    (job["output_dir"] / "tune.json").write_text('{"trials": []}')
    assert "is not as adaptgrit wrote it" in refusal("tune", **job)


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["replicate", "shard"])
def test_two_processes_choose_as_one_does(parallel, job, tmp_path):
    job |= {"search": "init=lora,gaussian"}
    alone = adaptgrit.tune(**job | {"output_dir": tmp_path / "alone"})
    together = adaptgrit.tune(**job, num_processes=2, parallel=parallel)
    assert together.findings["tuning"]["winner"] == alone.findings["tuning"]["winner"]
    assert together.after == pytest.approx(alone.after, rel=1e-3)
