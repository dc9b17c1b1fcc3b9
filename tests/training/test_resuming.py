"""A resume with other held-out rows, or in another dtype."""

import json

import pytest

import adaptgrit
from tests.support import tiny
from tests.support.formats import as_format_1


@pytest.fixture
def held_out(flags, tmp_path):
    flags |= {"eval_data": tmp_path / "held_out.jsonl", "eval_steps": 1}
    return lambda seed: tiny.write_jsonl(flags["eval_data"], tiny.pair_rows(12, seed) + tiny.chat_rows(seed=seed))


@pytest.mark.parametrize("is_old", [False, True])
def test_before_and_after_are_scored_on_the_same_rows(is_old, held_out, flags, tmp_path, capsys):
    held_out(5)
    first = adaptgrit.train(**flags)
    if is_old:
        as_format_1(first.output_dir, without=["held_out_fingerprints"])
    held_out(6)
    resumed = adaptgrit.train(**flags, resume=True)
    assert "held-out rows are not those" in capsys.readouterr().err
    fresh = adaptgrit.train(**flags | {"output_dir": tmp_path / "fresh"})
    assert (resumed.before, resumed.after) == (fresh.before, fresh.after) != (first.before, first.after)
    assert (first.output_dir / "samples.json").read_text() == (fresh.output_dir / "samples.json").read_text()
    lines = tiny.read_jsonl(first.output_dir / "metrics.jsonl")
    assert [line["step"] for line in lines if "earlier_eval_loss_gen" in line] == [0, 1, 2]
    assert [line["step"] for line in lines if "eval_loss_gen" in line] == [0, 2]


@pytest.mark.parametrize("is_old", [False, True])
def test_the_same_rows_in_another_place_keep_their_scores(is_old, held_out, flags, tmp_path):
    held_out(5)
    first = adaptgrit.train(**flags)
    if is_old:
        as_format_1(first.output_dir, without=["held_out_fingerprints"])
    moved = flags["eval_data"].rename(tmp_path / "moved.jsonl")
    assert adaptgrit.train(**flags | {"eval_data": moved, "max_steps": 3}, resume=True).before == first.before
    lines = tiny.read_jsonl(first.output_dir / "metrics.jsonl")
    assert [line["step"] for line in lines if "eval_loss_gen" in line] == [0, 1, 2, 3]


def test_scores_on_earlier_rows_do_not_stop_the_run(held_out, flags, tmp_path):
    tiny.write_jsonl(flags["eval_data"], tiny.pair_rows())
    adaptgrit.train(**flags | {"max_steps": 4})
    held_out(6)
    assert adaptgrit.train(**flags | {"max_steps": 5}, resume=True, early_stopping_patience=1).num_steps == 5


@pytest.mark.slow
def test_a_continued_run_shows_no_before_on_rows_that_it_cannot_rescore(held_out, flags, tmp_path):
    held_out(5)
    flags |= {"init_from": adaptgrit.train(**flags).output_dir, "output_dir": tmp_path / "next"}
    assert adaptgrit.train(**flags).before
    held_out(6)
    resumed = adaptgrit.train(**flags, resume=True)
    assert (resumed.before, len(resumed.after)) == ({}, 4)


def test_a_run_goes_on_in_another_dtype_and_says_so(cli, flags, tmp_path):
    run = adaptgrit.train(**flags, dtype="bf16", bits=4, init="pissa").output_dir
    status, _, errors = cli("train", output_dir=run, resume=True, dtype="fp16", max_steps=3)
    assert (status, "was trained in bf16 and goes on in fp16" in errors) == (0, True)
    assert json.loads((run / "checkpoint-3" / "state.json").read_text())["loss_scale"] > 1
    assert adaptgrit.merge(run, tmp_path / "merged").verified


def test_other_chats_are_noticed_in_an_old_bf16_run_though_their_loss_is_close(flags, tmp_path):
    flags |= {"train_data": flags["train_data"][1], "dtype": "bf16", "eval_data": tmp_path / "held_out.jsonl"}
    tiny.write_jsonl(flags["eval_data"], tiny.chat_rows(seed=5))
    as_format_1((first := adaptgrit.train(**flags)).output_dir, without=["held_out_fingerprints"])
    tiny.write_jsonl(flags["eval_data"], tiny.chat_rows(seed=6))
    assert 0 < abs(adaptgrit.train(**flags, resume=True).before["loss_gen"] / first.before["loss_gen"] - 1) < 0.06
