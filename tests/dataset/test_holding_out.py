"""Which rows --eval_fraction holds out, as data grows and runs follow one another."""

import json
import random
import shutil
from pathlib import Path

import pytest

import adaptgrit
from tests.support import tiny
from tests.support.reference import cases


def chats(count):
    return [{"instruction": f"why {number}", "output": "lamp"} for number in range(count)]


def pairs(count):
    return [{"query": f"how {number}", "pos": [f"soil {number % (count // 2)}"]} for number in range(count)]


def held_out(run):
    return {row["line"] for row in tiny.read_jsonl(Path(run) / "held_out.jsonl")}


@pytest.fixture
def trained_texts(flags, tmp_path):
    def dump(rows, **options):
        adaptgrit.data(**flags | {"train_data": rows} | options, dump=tmp_path / "dump.jsonl", overwrite=True)
        return {row.get("query") or row["messages"][0]["content"] for row in tiny.read_jsonl(tmp_path / "dump.jsonl")}

    return dump


def test_a_row_keeps_its_side_however_its_file_grows(trained_texts):
    old, new = chats(300) + pairs(300), chats(600)[300:] + pairs(300)[:50]
    texts = {row.get("query") or row["instruction"] for row in old}
    before = trained_texts(old, eval_fraction=0.1)
    assert 30 < len(texts - before) < 90
    grown = random.Random(0).sample(old + new, len(old + new))
    assert trained_texts(grown, eval_fraction=0.1, seed=1, generative_max_len=100) & texts == before


@pytest.mark.parametrize("route", cases(["run", "checkpoint-1", "adapter", "merged"], keep=["run", "merged"]))
def test_no_ancestors_rows_are_held_out(route, flags, tmp_path):
    flags |= {"max_steps": 1, "retention_weight": 0}
    first = adaptgrit.train(**flags | {"train_data": chats(40)}, merge_and_save=route == "merged").output_dir
    start = {"model": first / route} if route == "merged" else {"init_from": first if route == "run" else first / route}
    second = adaptgrit.train(**flags | start | {"train_data": chats(60)[40:], "output_dir": tmp_path / "second"})
    options = {"train_data": chats(120), "eval_fraction": 0.3, "max_steps": 1, "generative_max_len": 99}
    third = adaptgrit.train(init_from=second, output_dir=tmp_path / "third", **options)
    lines = held_out(third)
    assert min(lines) > 60
    shutil.rmtree(second)
    adaptgrit.train(output_dir=third, resume=True, **options | {"max_steps": 2})
    assert held_out(third) == lines
    assert adaptgrit.eval(third, chats(130))["trained_on"] == {str(third.output_dir): 120 - len(lines)}


@pytest.mark.slow
def test_rows_that_were_all_trained_on_give_a_warning_and_no_score(flags, tmp_path, capsys):
    first = adaptgrit.train(**flags)
    second = adaptgrit.train(**flags | {"output_dir": tmp_path / "b"}, init_from=first, eval_fraction=0.3)
    assert second.after == {}
    assert "No pairs are held out, since 6 of the 6" in capsys.readouterr().err
    adaptgrit.train(init_from=first, train_data=chats(4), eval_data=flags["train_data"], output_dir=tmp_path / "c")
    assert "An earlier run trained on 10 of the held-out examples" in capsys.readouterr().err


def test_a_run_of_format_1_keeps_its_split_and_its_child_respects_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "runs" / "format-1-split", tmp_path / "old"))
    expected = json.loads(Path("expected.json").read_text())
    more = tiny.write_jsonl(Path("more.jsonl"), chats(5))
    child = adaptgrit.train(init_from="run", train_data=["rows.jsonl", more], eval_fraction=0.25, output_dir="child")
    rows = tiny.read_jsonl(child.output_dir / "held_out.jsonl")
    assert {row["line"] for row in rows if row["file"].endswith("rows.jsonl")} == set(expected["held_out_lines"])
    assert "has no record of its rows" not in capsys.readouterr().err
    adaptgrit.train(init_from="run", train_data=more, eval_fraction=0.25, output_dir="other")
    assert "has no record of its rows" in capsys.readouterr().err
    adaptgrit.train(init_from="other", train_data=more, eval_fraction=0.25, output_dir="last")
    assert "has no record of its rows" in capsys.readouterr().err
    assert adaptgrit.eval("last", chats(9)[5:])["trained_on"] == {"last": None}
    for steps in (3, 4):
        run = adaptgrit.train(output_dir="run", resume=True, max_steps=steps)
        assert held_out(run) == set(expected["held_out_lines"])
        assert run.before == pytest.approx(expected["before"], rel=1e-5)


def test_data_names_rows_that_contradict_one_another(flags, cli, tmp_path):
    rows = [
        {"query": "why", "pos": ["lamp"]},
        {"query": "how", "pos": ["soil"]},
        {"query": "how", "pos": ["soil"]},
        {"query": "Why ", "pos": ["root"], "neg": ["lamp"]},
        {"query": "when", "pos": ["leaf"]},
        {"query": "when", "pos": ["water"]},
        {"instruction": "why", "output": "lamp"},
        {"instruction": "why", "output": "lamp"},
        {"instruction": "why", "output": "soil", "system": "slowly"},
        {"instruction": "why", "output": "root"},
    ]
    flags["train_data"] = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    found = adaptgrit.data(**flags)["contradictions"]
    assert [[row["line"] for case in each["rows"] for row in case] for each in found] == [[1, 4], [5, 6], [7, 10]]
    assert f"line 7 and {tmp_path}/rows.jsonl, line 10" in cli("data", **flags)[1]
