"""Ranking and metrics, against pytrec_eval."""

import json
import math

import numpy as np
import pytest
import pytrec_eval
import torch
from sentence_transformers import SentenceTransformer

import adaptgrit
from adaptgrit.dataset.examples import Text
from adaptgrit.objectives.evaluator import Collection, Score, interval
from adaptgrit.retrieval import search
from adaptgrit.retrieval.bm25 import rank_by_bm25
from adaptgrit.retrieval.metrics import ranking_scores
from tests.support import tiny


def trec_scores(qrels, run):
    found = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut.10", "recall.10", "recip_rank"}).evaluate(run)
    rows = [found[query] for query in qrels]
    return {
        "ndcg@10": [row["ndcg_cut_10"] for row in rows],
        "recall@10": [row["recall_10"] for row in rows],
        "mrr@10": [row["recip_rank"] * (row["recip_rank"] >= 0.1) for row in rows],
    }


@pytest.mark.parametrize("num_passages", [4, 60])
def test_metrics_equal_trec_evals_with_ties_and_grades(num_passages, monkeypatch):
    monkeypatch.setattr(search, "_SCORES_PER_TILE", 100)
    random = np.random.RandomState(0)
    queries, passages = (torch.tensor(random.randint(-1, 2, (n, 3))).float() for n in (200, num_passages))
    ids = [f"d{number}" for number in random.permutation(num_passages)]
    judged = [
        {int(n): random.randint(4) for n in random.randint(num_passages, size=random.randint(1, 25))} for _ in queries
    ]
    ranking = Collection([Text("")] * 200, judged, [Text("")] * num_passages, ids).new_ranking()
    for chunk in passages.split(7):
        ranking.add_passages(queries, chunk)

    scores = queries @ passages.T
    np.testing.assert_array_equal(ranking.scores, scores.topk(min(10, num_passages)).values)
    qrels = {str(row): {ids[n]: grade for n, grade in grades.items()} for row, grades in enumerate(judged)}
    expected = trec_scores(qrels, {str(row): dict(zip(ids, x, strict=True)) for row, x in enumerate(scores.tolist())})
    for name, values in ranking_scores(ranking.passages, judged).items():
        np.testing.assert_allclose(values, expected[name], atol=1e-12)


def test_bm25_equals_a_hand_calculation():
    ranking = search.Ranking(2, 3, 10)
    rank_by_bm25(ranking, ["The LAMP?", "unknown"], ["seed pod", "lamp, lamp water", "pump"])
    assert ranking.passages[0, 0] == 1
    expected = math.log(1 + 2.5 / 1.5) * 2 / (2 + 1.5 * (0.25 + 0.75 * 3 / 2))
    np.testing.assert_allclose(ranking.scores, [[expected, 0, 0], [0, 0, 0]], rtol=1e-6)


def test_an_interval_is_as_wide_as_the_standard_error_says():
    score = Score.mean_of(np.arange(400) % 2.0)
    assert interval(score.resampled) == pytest.approx([0.5 - 1.96 * 0.025, 0.5 + 1.96 * 0.025], abs=0.006)


def test_a_beir_folder_is_scored_against_its_whole_corpus(trained, llama, cli, tmp_path):
    rows, folder = tiny.pair_rows(20), tmp_path / "beir"
    corpus = {f"d{n}": text for n, text in enumerate(text for row in rows for text in row["pos"] + row["neg"])}
    queries = {f"q{n}": row["query"] for n, row in enumerate(rows[:8])}
    qrels = {f"q{n}": {f"d{2 * n}": 2, f"d{2 * n + 1}": n % 2, "gone": 1} for n in range(7)}
    (folder / "qrels").mkdir(parents=True)
    for name, texts in (("corpus", corpus), ("queries", queries)):
        tiny.write_jsonl(folder / f"{name}.jsonl", [{"_id": key, "text": text} for key, text in texts.items()])
    judgements = "".join(f"{q}\t{d}\t{grade}\n" for q in qrels for d, grade in qrels[q].items())
    (folder / "qrels" / "test.tsv").write_text("query-id\tcorpus-id\tscore\n" + judgements)

    result = json.loads(cli("eval", trained, trained / "merged", "--json", eval_data=folder, truncate_dim=[32, 8])[1])
    assert (result["num_queries"], result["num_passages"], result["rows"][-1]["model"]) == (7, 40, "BM25")
    stock = SentenceTransformer(str(trained / "merged"), device="cpu")
    for row, dim in ((result, 32), (result["rows"][1], 8)):
        scores = stock.similarity(
            stock.encode_query(list(queries.values()), truncate_dim=dim),
            stock.encode_document(list(corpus.values()), truncate_dim=dim),
        )
        run = {q: dict(zip(corpus, x, strict=True)) for q, x in zip(queries, scores.tolist(), strict=True)}
        for name, values in trec_scores(qrels, run).items():
            assert row[name] == pytest.approx(np.mean(values))
    assert result["rows"][2]["difference_intervals"]["ndcg@10"] == [0, 0]
    sliced = adaptgrit.eval(llama, f"{folder}@test[:3]")
    assert (sliced["num_queries"], sliced["num_passages"]) == (3, 40)


def test_eval_gives_the_scores_of_training(flags, cli):
    run = adaptgrit.train(**flags, eval_data=flags["train_data"])
    before, after, _ = adaptgrit.eval([flags["model"], run], flags["train_data"])["rows"]
    for found, expected in ((before, run.before), (after, run.after)):
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert after["perplexity"] == pytest.approx(math.exp(after["loss_gen"]))
    table = cli("eval", flags["model"], run.output_dir, eval_data=flags["train_data"])[1]
    low, high = after["difference_intervals"]["loss_gen"]
    assert f"{run.after['loss_gen'] - run.before['loss_gen']:+.3f} [{low:+.3f}, {high:+.3f}]*\n" in table
    against_itself = cli("eval", run.output_dir, run.output_dir, eval_data=flags["train_data"])[1]
    assert "+0.000 [+0.000, +0.000]\n" in against_itself


def test_a_query_that_is_in_the_corpus_does_not_find_itself(tmp_path):
    """As in ArguAna. The second query is numbered after its own answer, which has to stay."""
    texts = {"a": "red fox den", "b": "red fox", "c": "blue sea", "d": "blue sea wave"}
    tiny.write_jsonl(tmp_path / "corpus.jsonl", [{"_id": name, "text": text} for name, text in texts.items()])
    tiny.write_jsonl(tmp_path / "queries.jsonl", [{"_id": name, "text": texts[name]} for name in "ac"])
    (tmp_path / "qrels").mkdir()
    (tmp_path / "qrels" / "test.tsv").write_text("query-id\tcorpus-id\tscore\na\tb\t1\nc\tc\t1\n")
    assert adaptgrit.eval("bm25", tmp_path)["mrr@10"] == 1
