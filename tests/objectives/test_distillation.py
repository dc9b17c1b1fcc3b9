"""--distill_weight, against the loss written out for one text at a time on stock PEFT."""

import random

import pytest
import torch

import adaptgrit
from adaptgrit.objectives.runner import MicrobatchPlan
from adaptgrit.training import set_up
from tests.support import tiny
from tests.support.ranks import in_ranks, steps_of, stored
from tests.support.reference import (
    PlainModel,
    compute_gradients,
    distance,
    disturb_adapters,
    gradients_of,
    load_stock,
    start_run,
)


def scored_rows():
    """Rows with none to three negatives, of which the last has no scores."""
    generator, rows = random.Random(3), tiny.pair_rows(5)
    for number, row in enumerate(rows[:4]):
        row["neg"] = [tiny.sentence(generator, 4, 9) for _ in range(number)]
        row |= {"pos_scores": [generator.gauss(2, 1)], "neg_scores": [generator.gauss(0, 2) for _ in row["neg"]]}
    return rows


@pytest.fixture
def flags(flags):
    options = {"distill_weight": 0.7, "teacher_temperature": 2.0, "temperature": 0.05, "train_group_size": 4}
    return flags | options | {"train_data": scored_rows()}


@pytest.mark.parametrize("micro_batch_tokens", [1000, 20])
def test_loss_and_gradient_are_infonce_plus_the_weighted_kl(micro_batch_tokens, flags, llama):
    run, rows = start_run(**flags, micro_batch_tokens=micro_batch_tokens), scored_rows()
    disturb_adapters(run)
    plain, divergence = PlainModel(load_stock(llama), llama, run), 0
    for row in rows[:4]:
        cosines = torch.stack([plain.embed(text) for text in row["pos"] + row["neg"]]) @ plain.embed(row["query"])
        teacher, student = (
            (torch.tensor(row["pos_scores"] + row["neg_scores"]) / 2).softmax(0),
            (cosines / 0.05).softmax(0),
        )
        divergence += (teacher * (teacher / student).log()).sum()
    expected = plain.loss_emb(rows, temperature=0.05) + 0.7 * divergence / len(rows)
    assert divergence > 0.1
    assert compute_gradients(run, run.schedule.batch(1))[0] == pytest.approx(expected.item(), rel=1e-5)
    assert distance(gradients_of(run), plain.gradients(expected)) < 1e-4


def test_two_processes_give_the_gradient_of_one(flags, tmp_path, monkeypatch):
    flags |= {"learning_rate": 0, "max_grad_norm": 0, "init": "pissa", "matryoshka_dims": [8]}
    alone = adaptgrit.train(**flags | {"output_dir": tmp_path / "alone"}).output_dir
    monkeypatch.setattr(
        set_up, "choose_plans", lambda planner, _: dict.fromkeys(planner.workload.loads, MicrobatchPlan(30))
    )
    assert in_ranks(2, lambda _: adaptgrit.train(**flags).num_steps) == [2, 2]
    assert distance(*(stored(run, 2, "optimizer")["first_moment"] for run in (flags["output_dir"], alone))) < 1e-5


def test_it_takes_no_more_tokens_and_scores_do_nothing_without_it(flags, tmp_path):
    bare = [{key: value for key, value in row.items() if "scores" not in key} for row in scored_rows()]
    damaged = [row | {"pos_scores": "high"} for row in scored_rows()]
    changes = [{}, {"distill_weight": 0, "train_data": damaged}, {"distill_weight": 0, "train_data": bare}]
    runs = (adaptgrit.train(**flags | each | {"output_dir": tmp_path / str(n)}) for n, each in enumerate(changes))
    distilled, ignored, plain = (steps_of(run.output_dir)[0] for run in runs)
    assert distilled["tokens"] == plain["tokens"]
    assert distilled["loss"] > ignored["loss"] == plain["loss"]


def test_scores_follow_their_passages_through_a_table_and_past_a_blank_one(flags, tmp_path):
    table = tmp_path / "rows.csv"
    table.write_text('Query;Pos;Neg;Pos Scores;neg_scores\nwhy;lamp;"[""seed"", "" "", ""pod""]";3;[1, 2, -1e-2]\n')
    adaptgrit.data(**flags | {"train_data": table}, dump=tmp_path / "dump.jsonl")
    [row] = tiny.read_jsonl(tmp_path / "dump.jsonl")
    assert (row["neg"], row["pos_scores"], row["neg_scores"]) == (["seed", "pod"], [3], [1, -0.01])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"neg_scores": [1.0]}, '"neg_scores" has 1 scores for 2 passages'),
        ({"pos_scores": None}, '"pos_scores" has 0 scores for 1 passages'),
        ({"neg_scores": [1.0, "NaN"]}, "finite numbers"),
        ({"pos_scores": [], "neg_scores": None}, "mine --teacher"),
    ],
)
def test_wrong_or_absent_scores_are_refused(change, message, flags, refusal, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [scored_rows()[2] | change])
    assert message in refusal("train", **flags | {"train_data": rows})


def test_cosines_at_the_temperature_of_logits_are_warned_of(flags, cli, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [scored_rows()[1] | {"pos_scores": [0.8], "neg_scores": [0.5]}])
    assert "--teacher_temperature 0.05" in cli("train", **flags | {"train_data": rows})[2]
