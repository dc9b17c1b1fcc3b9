"""Results by row and by source, and equal limits."""

import json

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

import adaptgrit
from adaptgrit.retrieval.metrics import rank_of_row
from tests.support import tiny


@pytest.fixture
def files(tmp_path):
    (tmp_path / "a.jsonl").write_text("\n\n".join(map(json.dumps, tiny.pair_rows(12, seed=7))))
    return [tmp_path / "a.jsonl", tiny.write_jsonl(tmp_path / "b.jsonl", tiny.chat_rows(5, seed=7))]


def test_ranks_are_those_of_sentence_transformers_and_losses_add_up(trained, files, tmp_path):
    result = adaptgrit.eval([trained / "merged", "bm25"], files, output=tmp_path / "rows.jsonl")
    lines = tiny.read_jsonl(tmp_path / "rows.jsonl")
    assert [row["model"] for row in lines] == [str(trained / "merged")] * 17 + ["BM25"] * 12
    rows, stock = tiny.pair_rows(12, seed=7), SentenceTransformer(str(trained / "merged"))
    passages = [text for row in rows for text in row["pos"] + row["neg"]]
    cosines = stock.encode_query([row["query"] for row in rows]) @ stock.encode_document(passages).T
    for number, (line, own) in enumerate(zip(lines[:12], cosines, strict=True)):
        rank = 1 + int((own > own[2 * number]).sum())
        assert (line["file"], line["line"], line["rank"]) == (str(files[0]), 2 * number + 1, rank)
        assert line["beaten_by"] == (passages[own.argmax()] if rank > 1 else None)
    for line, chat in zip(lines[12:14], tiny.chat_rows(5, seed=7), strict=False):
        assert line["loss"] == pytest.approx(adaptgrit.eval(trained / "merged", [chat])["loss_gen"], rel=1e-5)
    by_source = [result["by_source"][str(file)][str(trained / "merged")] for file in files]
    assert (by_source[0]["ndcg@10"], by_source[1]["loss_gen"]) == pytest.approx((result["ndcg@10"], result["loss_gen"]))


def test_another_rows_positive_of_the_same_query_does_not_lower_a_rank():
    assert rank_of_row([5, 7, 3], {3}, {3, 5}) == (2, 7)
    assert rank_of_row([5, 7], {3}, {3, 5}) == (None, 7)


def test_a_run_keeps_what_eval_gives_and_spares_a_users_file(flags, files, tmp_path, capsys):
    run = adaptgrit.train(**flags, eval_data=files)
    adaptgrit.eval(run, files, output=tmp_path / "rows.jsonl")
    kept, expected = tiny.read_jsonl(run.output_dir / "held_out.jsonl"), tiny.read_jsonl(tmp_path / "rows.jsonl")
    assert [row.pop("loss", 0) for row in kept] == pytest.approx([row.pop("loss", 0) for row in expected], rel=1e-4)
    assert kept == [row | {"model": "checkpoint-2"} for row in expected]
    assert run.findings["by_source"][str(files[1])]["loss_gen"] == pytest.approx(run.after["loss_gen"])
    assert f"rows, Reply loss {run.after['loss_gen']:.3f}" in (run.output_dir / "report.html").read_text()
    own = tiny.write_jsonl(run.output_dir / "held_out.jsonl", tiny.pair_rows())
    adaptgrit.train(output_dir=run, resume=True, max_steps=3)
    assert tiny.read_jsonl(own) == tiny.pair_rows()
    assert "The results by row are not written" in capsys.readouterr().err


def test_models_are_compared_under_equal_limits(flags, files, llama, tmp_path):
    flags |= {"learning_rate": 0, "max_steps": 1, "attention_sink": "off"}
    short = adaptgrit.train(**flags, query_max_len=3, passage_max_len=4)
    longer = adaptgrit.train(**flags | {"output_dir": tmp_path / "longer"}, query_max_len=5, passage_max_len=9)
    together = adaptgrit.eval([llama, short, longer], files[0])
    alone = [adaptgrit.eval(run, files[0])["ndcg@10"] for run in (short, longer)]
    assert alone[0] != alone[1]
    np.testing.assert_allclose([row["ndcg@10"] for row in together["rows"][:3]], alone[1])
