"""--match in `train`: its scores, the checkpoint that they pick, and what is kept of each reply."""

import math
import subprocess
import sys

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import adaptgrit
from adaptgrit.runs.history import find_checkpoint
from adaptgrit.training.step import TrainModule
from tests.support import tiny

MARKUP = "<script>why</script>"


def labelled(count, seed=0):
    rows = [row["messages"][0]["content"] for row in tiny.chat_rows(count, seed)]
    labels = ["lamp", "soil"]
    return [
        {
            "messages": [
                {"role": "user", "content": f"{text} {labels[n % 2]}"},
                {"role": "assistant", "content": labels[n % 2]},
            ]
        }
        for n, text in enumerate(rows)
    ]


@pytest.fixture
def task(flags, tmp_path):
    held_out = labelled(6, seed=1)
    held_out[0]["messages"][0]["content"] = MARKUP
    files = {"train_data": labelled(16), "eval_data": held_out}
    paths = {name: tiny.write_jsonl(tmp_path / f"{name}.jsonl", rows) for name, rows in files.items()}
    return flags | paths | {"retention_weight": 0, "batch_size": 8}


def by_evaluation(*values):
    """A scorer that gives every row of each evaluation the next value. A reference against itself is the dry run."""
    scores = iter([value for value in values for _ in range(6)])
    return lambda reply, reference: 1 if reply == reference else next(scores)


def test_replies_are_those_of_transformers_and_of_eval_and_can_be_read(task, cli, tmp_path):
    status, output, _ = cli("train", **task, match="label", max_new_tokens=3, merge_and_save=True)
    assert status == 0
    assert all(word in output for word in ("accuracy", "macro_f1", "change from before", "Verdict: "))
    run = task["output_dir"]
    rows = tiny.read_jsonl(run / "held_out.jsonl")
    model, tokenizer = (kind.from_pretrained(run / "merged") for kind in (AutoModelForCausalLM, AutoTokenizer))
    for row, source in zip(rows, tiny.read_jsonl(task["eval_data"]), strict=True):
        prompt = tokenizer.apply_chat_template(source["messages"][:1], add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**prompt, max_new_tokens=3, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        assert row["reply"] == tokenizer.decode(ids, skip_special_tokens=True) != ""
        assert [row["prompt"], row["reference"]] == [message["content"] for message in source["messages"]]

    adaptgrit.eval(run, task["eval_data"], match="label", max_new_tokens=3, output=tmp_path / "rows.jsonl")
    keys = ("prompt", "reply", "reference", "accuracy")
    of_eval = tiny.read_jsonl(tmp_path / "rows.jsonl")
    assert [[row[key] for key in keys] for row in of_eval] == [[row[key] for key in keys] for row in rows]

    page = (run / "report.html").read_text()
    assert all(text in page for text in ("Wrong replies", "Right label, by reply", "&lt;script&gt;why"))
    assert MARKUP not in page
    last = tiny.read_jsonl(run / "metrics.jsonl")[-1]
    assert f"| {last['eval_loss_gen']:.3f} |" in (run / "merged" / "README.md").read_text()


@pytest.mark.parametrize(
    ("options", "best", "num_steps", "verdict"),
    [
        ({}, 2, 4, "better"),
        ({"greater_is_better": False}, 1, 3, "worse"),
        ({"metric_for_best_model": "eval_loss"}, 6, 6, "better"),
    ],
)
def test_the_score_picks_the_best_checkpoint_and_stops_the_run(options, best, num_steps, verdict, task):
    task |= {
        "max_steps": 6,
        "eval_steps": 1,
        "early_stopping_patience": 2,
        "save_total_limit": 1,
        "learning_rate": 1e-3,
    }
    result = adaptgrit.train(**task, **options, match=by_evaluation(0, 1, 5, 3, 2, 2, 2), max_new_tokens=2)
    assert (result.best_checkpoint.name, result.num_steps) == (f"checkpoint-{best}", num_steps)
    assert result.best["score"] == [0, 1, 5, 3, 2, 2, 2][best]
    assert result.findings["task"]["change"]["value"] == result.after["score"]
    assert result.findings["verdict"] == verdict
    assert find_checkpoint(str(result.output_dir)).name == f"checkpoint-{num_steps}"


def test_load_best_model_at_end_makes_the_folder_its_adapter_and_its_verdict_the_best_step(task, refusal, tmp_path):
    task |= {"max_steps": 3, "eval_steps": 1, "load_best_model_at_end": True, "max_new_tokens": 2}
    result = adaptgrit.train(**task, match=by_evaluation(2, 5, 1, 1))
    run = result.output_dir
    assert (result.findings["step"], result.findings["task"]["change"]["value"]) == (1, 3)
    assert {row["score"] for row in tiny.read_jsonl(run / "held_out.jsonl")} == {5}
    compared = adaptgrit.compare([run, run], output=tmp_path / "page.html")["runs"][0]
    assert (compared["scored_step"], compared["intervals"]["score"]) == (1, [5, 5])
    assert compared["verdict"] == result.findings["verdict"] != "worse"
    exported = load_file(run / "adapter" / "adapter_model.safetensors")
    for key, factor in load_file(run / "checkpoint-1" / "factors.safetensors").items():
        assert torch.equal(exported[f"base_model.model.{key}"], factor)
    losses = [adaptgrit.eval(each, task["eval_data"])["loss_gen"] for each in (run, *sorted(run.glob("checkpoint-*")))]
    assert losses[0] == losses[1] != losses[2]
    resuming = {"output_dir": run, "resume": True, "match": "none", "max_new_tokens": "auto"}
    assert "another metric would pick" in refusal("train", **resuming)
    assert "--load_best_model_at_end is not the same" in refusal("train", **resuming, load_best_model_at_end=False)


@pytest.mark.parametrize(("loads_best", "expected"), [(True, ("checkpoint-2", 5)), (False, ("checkpoint-4", 1))])
def test_a_best_step_whose_update_was_skipped_is_saved_only_to_be_loaded(task, monkeypatch, loads_best, expected):
    real = TrainModule.compute_gradients

    def overflowing_at_step_2(module, batch):
        losses = real(module, batch)
        module.optimizer.gradients[0] += math.inf if batch.step == 2 else 0
        return losses

    monkeypatch.setattr(TrainModule, "compute_gradients", overflowing_at_step_2)
    task |= {"max_steps": 4, "eval_steps": 2, "load_best_model_at_end": loads_best, "max_new_tokens": 1}
    result = adaptgrit.train(**task, match=by_evaluation(0, 5, 1))
    assert (result.best_checkpoint.name, result.best["score"]) == expected


def test_a_score_that_is_stuck_does_not_stop_a_run_whose_loss_still_falls(task):
    task |= {"max_steps": 3, "eval_steps": 1, "early_stopping_patience": 1, "max_new_tokens": 1}
    result = adaptgrit.train(**task, match=lambda reply, reference: 0)
    assert result.best_checkpoint.name == "checkpoint-3"


def test_a_stored_run_cannot_switch_a_scorer_on(task, refusal, cli, tmp_path):
    marker, code = tmp_path / "ran", tmp_path / "scorer.py"
    code.write_text(f"open({str(marker)!r}, 'w').close()\ndef length(reply, reference):\n    return len(reference)\n")
    result = adaptgrit.train(**task, match=f"{code}:length", max_new_tokens=2)
    assert result.after["score"] == 4
    marker.unlink()
    run, new = result.output_dir, tmp_path / "new"
    assert "cannot consent" in refusal("train", output_dir=run, resume=True)
    assert "cannot consent" in refusal("train", config=run / "config.yaml", output_dir=new)
    assert "cannot consent" in refusal("tune", config=run / "config.yaml", output_dir=new)
    assert "cannot consent" in refusal("plan", config=run / "config.yaml")
    (run / "recipe.yaml").write_text((run / "config.yaml").read_text() + "run_name: mine\n")
    assert "cannot consent" in cli("train", config=run / "recipe.yaml", output_dir=new)[2]
    continued = adaptgrit.train(init_from=run, train_data=task["train_data"], output_dir=new, max_steps=1)
    assert yaml.safe_load((continued.output_dir / "config.yaml").read_text())["match"] is None
    assert cli("compare", run, new, output=tmp_path / "page.html")[0] == 0
    assert not marker.exists()

    # The scores of an edited scorer are not compared with the earlier ones.
    code.write_text("def length(reply, reference):\n    return 2\n")
    resumed = adaptgrit.train(output_dir=run, resume=True, max_steps=3, match=f"{code}:length")
    assert (resumed.before["score"], resumed.best_checkpoint.name) == (2, "checkpoint-3")


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        ({"match": "lable"}, "", "label?"),
        ({"match": "json"}, "", "line 1: the reply is not JSON"),
        ({"match": "absent.py:f"}, "", "is not a file"),
        ({"match": "s.py:f"}, "def g(): ...", "has no function f"),
        ({"match": "s.py:f"}, "def f(:", "SyntaxError"),
        ({"match": "s.py:f"}, "def f(reply): return 1", "raised TypeError"),
        ({"match": "s.py:f"}, "def f(a, b): return float('nan')", "returned nan"),
        ({"match": "label", "mode": "embedding"}, "", "no row is left"),
        ({"metric_for_best_model": "accuracy"}, "", "Give one of loss_gen"),
        ({"metric_for_best_model": "loss", "greater_is_better": True}, "", "worst loss_gen"),
        ({"match": "s.py:f", "metric_for_best_model": "loss", "greater_is_better": False}, "", "could be about"),
        ({"max_new_tokens": 3}, "", "Give --match"),
    ],
)
def test_what_cannot_be_scored_is_refused_before_the_model_loads(
    options, code, message, task, refusal, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "s.py").write_text(code)
    monkeypatch.delattr("adaptgrit.training.set_up.load_model")
    assert message in refusal("train", **task, **options)


def test_grounded_rows_beside_their_pairs_keep_their_own_prompts_and_answers(flags):
    rows = [{"question": f"why lamp {n}", "context": f"soil {n} is leaf {n}", "answer": f"leaf {n}"} for n in range(30)]
    options = {"train_data": rows, "eval_fraction": 0.3, "retention_weight": 0, "max_new_tokens": 2}
    result = adaptgrit.train(**flags | options, match="answer")
    assert {"answer_f1", "answer_em", "ndcg@10"} <= result.after.keys()
    scored = [row for row in tiny.read_jsonl(result.output_dir / "held_out.jsonl") if "reply" in row]
    assert any("[2]" in row["prompt"] for row in scored)
    for row in scored:
        assert row["prompt"].endswith(rows[row["row"] - 1]["question"])
        assert row["reference"].startswith(rows[row["row"] - 1]["answer"])


@pytest.mark.slow
def test_two_processes_give_the_replies_of_one_and_a_sharded_base_is_refused(task, refusal, tmp_path):
    found = []
    for count in (1, 2):
        run = adaptgrit.train(**task | {"output_dir": tmp_path / str(count)}, match="exact", num_processes=count)
        found.append([row["reply"] for row in tiny.read_jsonl(run.output_dir / "held_out.jsonl")])
    assert found[0] == found[1]
    assert "a sharded base" in refusal("train", **task, match="exact", num_processes=2, parallel="shard")


@pytest.mark.slow
def test_a_file_that_the_scorer_leaves_open_is_written_out(task, tmp_path):
    code = "log = open('log.txt', 'w')\ndef f(reply, reference):\n    return log.write('scored\\n')\n"
    (tmp_path / "s.py").write_text(code)
    words = ["eval", task["model"], "--eval_data", task["eval_data"], "--match", "s.py:f", "--max_new_tokens", "1"]
    subprocess.run([sys.executable, "-m", "adaptgrit", *words], cwd=tmp_path, check=True)
    assert (tmp_path / "log.txt").read_text().count("scored") >= 6
