"""Reranking and abstention through each interface, against stock sentence-transformers' token embeddings."""

import json
import math
import random
import shutil
from contextlib import closing
from functools import partial

import httpx
import numpy as np
import pytest
from sentence_transformers import SentenceTransformer
from torch.nn.functional import normalize

import adaptgrit
from adaptgrit.config.run_format import CALIBRATION_FILE
from adaptgrit.dataset.answer_prompt import NO_ANSWER
from adaptgrit.dataset.cache import CacheTable, cache_folder
from adaptgrit.evaluation import ranking
from adaptgrit.inference.engine import Engine
from adaptgrit.rag import token_states
from adaptgrit.utils.errors import InputError, Interrupted
from tests.support import tiny
from tests.support.ranks import in_ranks
from tests.support.serving import serving

# int8 moves a score by less than this.
ROUNDING = 0.004
UNRELATED = "zq xj 7 9 kv"


def questions_about_passages(count, seed):
    """Each question has four words of its passage, in another order."""
    generator, rows = random.Random(seed), []
    for _ in range(count):
        words = generator.sample(tiny.WORDS, 8)
        rows.append({"query": " ".join(words[5:1:-1]), "pos": [" ".join(words)]})
    return rows


HELD_OUT = questions_about_passages(45, 1)
PASSAGES = [row["pos"][0] for row in HELD_OUT]


@pytest.fixture(scope="module")
def settings(llama):
    data = {"train_data": questions_about_passages(8, 0), "eval_data": HELD_OUT}
    return data | {"model": llama, "lora_r": 4, "max_steps": 1, "warmup_ratio": 0, "retention_weight": 0}


@pytest.fixture(scope="module")
def result(settings, tmp_path_factory):
    return adaptgrit.train(**settings, output_dir=tmp_path_factory.mktemp("calibrated") / "run", merge_and_save=True)


@pytest.fixture(scope="module")
def merged(result):
    return result.output_dir / "merged"


@pytest.fixture(scope="module")
def model(merged):
    return adaptgrit.load(merged)


@pytest.fixture(scope="module")
def stock(merged):
    """The cosines and the late-interaction scores of the held-out questions with their passages."""
    reference, queries = SentenceTransformer(str(merged), device="cpu"), [row["query"] for row in HELD_OUT]
    # The first token is the BOS.
    of_queries, of_passages = (
        [normalize(each[1:], dim=1) for each in reference.encode(texts, output_value="token_embeddings")]
        for texts in (queries, PASSAGES)
    )
    late = [[(query @ passage.T).amax(1).mean() for passage in of_passages] for query in of_queries]
    return reference.encode(queries) @ reference.encode(PASSAGES).T, np.array(late)


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.setenv("ADAPTGRIT_CACHE", str(tmp_path / "cache"))
    (tmp_path / "corpus.txt").write_text("\n".join(PASSAGES))
    return tmp_path / "corpus.txt"


@pytest.fixture
def encoded(monkeypatch):
    """The number of sequences in each window whose token states are computed."""
    counts, original = [], Engine.embed_window_with_states

    def counting(engine, window):
        counts.append(len(window.sequences))
        return original(engine, window)

    monkeypatch.setattr(Engine, "embed_window_with_states", counting)
    return counts


def stored(folder):
    return json.loads((folder / CALIBRATION_FILE).read_bytes())


def test_rank_gives_the_stock_models_scores_from_a_run_and_a_merge(result, model, stock):
    for each in (model, adaptgrit.load(result)):
        found = each.rank(HELD_OUT[0]["query"], PASSAGES)
        scores = [hit["score"] for hit in found]
        assert scores == sorted(scores, reverse=True)
        assert scores == pytest.approx(stock[1][0, [hit["corpus_id"] for hit in found]], abs=ROUNDING)
    assert model.rank("lamp", ["", "lamp"], 1, return_documents=True) == [
        {"corpus_id": 1, "score": pytest.approx(1), "text": "lamp"}
    ]
    assert model.rank("lamp", []) == []
    with pytest.raises(InputError, match="top_k"):
        model.rank("lamp", PASSAGES, top_k=-1)


def test_an_instruction_is_not_matched_and_a_shared_prefix_changes_nothing(llama):
    causal = adaptgrit.load(llama, attn="cccc", passage_instruction="why the green lamp " * 30)
    together = {hit["corpus_id"]: hit["score"] for hit in causal.rank("why green", PASSAGES[:6])}
    alone = [causal.rank("why green", [text])[0]["score"] for text in PASSAGES[:6]]
    assert [together[number] for number in range(6)] == pytest.approx(alone, abs=ROUNDING)
    assert max(alone) < 0.99


def test_eval_reranks_the_best_and_keeps_the_single_vectors_row(model, stock, cli, merged, tmp_path):
    found = adaptgrit.eval(model, HELD_OUT, rerank=5, output=tmp_path / "rows.jsonl")
    lines, gains = tiny.read_jsonl(tmp_path / "rows.jsonl"), []
    for own, (cosines, late, line) in enumerate(zip(*stock, lines, strict=True)):
        nearest = np.argsort(-cosines).tolist()
        rank = line["reranked"]["rank"]
        assert line["rank"] == nearest.index(own) + 1
        if own in nearest[:5]:
            leads = late[nearest[:5]] - late[own]
            assert (leads > ROUNDING).sum() < rank <= (leads > -ROUNDING).sum()
        else:
            assert rank == line["rank"]
        gains.append((rank <= 10) / math.log2(rank + 1))
    alone, hybrid = found["reranked_rows"]
    assert (alone["rerank"], alone["with_bm25"], hybrid["with_bm25"]) == (5, False, True)
    assert alone["ndcg@10"] == pytest.approx(np.mean(gains))
    assert alone["differences"]["ndcg@10"] == pytest.approx(np.mean(gains) - found["ndcg@10"])
    assert adaptgrit.eval(model, HELD_OUT, rerank=0)["rows"] == found["rows"]
    printed = cli("eval", merged, eval_data=tiny.write_jsonl(tmp_path / "held.jsonl", HELD_OUT), rerank=5)[1]
    assert "merged, reranked" in printed
    assert "Other rows use a single vector" in printed


def test_ask_sorts_by_late_interaction_and_names_both_scores(model, stock):
    found = adaptgrit.ask(model, PASSAGES, HELD_OUT[3]["query"], rerank=10, wrong_abstention=0, max_new_tokens=1)
    cosines, late = stock[0][3], stock[1][3]
    best = sorted(np.argsort(-cosines)[:10], key=lambda passage: -late[passage])[:3]
    assert [source["text"] for source in found["sources"]] == [PASSAGES[number] for number in best]
    assert [source["score"] for source in found["sources"]] == pytest.approx(cosines[best], abs=1e-4)
    assert [source["late_interaction"] for source in found["sources"]] == pytest.approx(late[best], abs=ROUNDING)
    assert (found["reranked"], found["confidence"]) == (True, None)


def test_the_route_has_the_shape_of_coheres(merged, model):
    with serving(merged, max_batch_size=4, corpus=PASSAGES) as (server, _):
        body = {"model": "tiny", "query": "lamp root", "documents": [PASSAGES[0], {"text": PASSAGES[1]}, PASSAGES[2]]}
        found = httpx.post(f"{server.url}/rerank", json=body | {"top_n": 2, "return_documents": True}).json()
        faults = [{"documents": PASSAGES[:5]}, {"documents": []}, {"documents": [1]}, {"query": " "}, {"model": "x"}]
        statuses = [httpx.post(f"{server.url}/rerank", json=body | fault).status_code for fault in faults]
        refused = httpx.post(f"{server.url}/ask", json={"prompt": UNRELATED}).json()
    assert found["results"] == [
        {
            "index": hit["corpus_id"],
            "relevance_score": pytest.approx(hit["score"], abs=ROUNDING),
            "truncated": False,
            "document": {"text": hit["text"]},
        }
        for hit in model.rank("lamp root", PASSAGES[:3], 2, return_documents=True)
    ]
    assert statuses == [413, 400, 400, 400, 404]
    assert (refused["answer"], refused["low_confidence"]) == (NO_ANSWER, True)


def test_token_states_come_from_the_index_and_are_encoded_again_past_its_bound(merged, corpus, encoded, monkeypatch):
    def ask():
        encoded.clear()
        found = adaptgrit.ask(merged, corpus, HELD_OUT[0]["query"], rerank=30, max_new_tokens=1)
        return [source["late_interaction"] for source in found["sources"]], sum(encoded)

    scores, count = ask()
    assert count == 1 + len(PASSAGES)
    assert ask() == (scores, 1)
    shutil.rmtree(cache_folder())
    monkeypatch.setattr(token_states, "MAX_BYTES_ON_DISK", 1000)
    assert ask() == (pytest.approx(scores, abs=ROUNDING), 1 + len(PASSAGES) + 30)


def test_a_server_encodes_the_states_that_an_index_lacks_as_it_starts(merged, corpus, encoded):
    adaptgrit.ask(merged, corpus, "lamp", rerank=0, wrong_abstention=0, max_new_tokens=1)
    with serving(merged, corpus=corpus) as (server, _):
        encoded.clear()
        for row in HELD_OUT[:5]:
            httpx.post(f"{server.url}/ask", json={"prompt": row["query"], "max_tokens": 1}).raise_for_status()
    assert encoded == [1] * 5


def test_only_an_edited_passage_loses_its_states_and_a_list_puts_none_on_disk(model, corpus, encoded):
    def num_kept():
        with closing(CacheTable(token_states.TokenStates(model._engine).name)) as table:
            return table.num_bytes and len(table.keys_from([corpus]))

    for _ in range(2):
        encoded.clear()
        adaptgrit.ask(model, [f"{text} again" for text in PASSAGES], "lamp", rerank=30, max_new_tokens=1)
    assert (len(list(cache_folder().rglob("*.db"))), sum(encoded)) == (1, 1)
    adaptgrit.ask(model, corpus, "lamp", rerank=30, max_new_tokens=1)
    assert num_kept() == 45
    corpus.write_text("\n".join(PASSAGES[5:]))
    adaptgrit.ask(model, corpus, "lamp", retrieval="bm25", wrong_abstention=0, max_new_tokens=1)
    assert num_kept() == 40


def test_the_oldest_states_make_room(corpus):
    with closing(CacheTable("0" * 32)) as table:
        values = {str(number): bytes(100) for number in range(40)}
        table.put(values, dict.fromkeys(values, corpus))
        table.forget_oldest(1700)
        assert sorted(map(int, table.keys_from([corpus]))) == list(range(32, 40))


def test_a_run_and_its_merge_refuse_the_stated_share_of_the_held_out_questions(result, merged, model):
    assert stored(merged) == stored(result.output_dir / "checkpoint-1")
    assert result.findings["calibration"]["num_questions"] == 45
    assert "to refuse 5% of those" in " ".join(result.findings["notes"])
    answers = [adaptgrit.ask(model, PASSAGES, row["query"], wrong_abstention=0.2, max_new_tokens=1) for row in HELD_OUT]
    # Each meets its own stored score, a hair above it or below.
    ranks = sorted(round(46 * answer["confidence"]) for answer in answers)
    assert np.abs(np.array(ranks) - np.arange(1.5, 46)).max() <= 1.5
    assert sum(answer["abstained"] for answer in answers) in (8, 9)
    assert not any(answer["reasons_to_refit"] for answer in answers)


def test_ask_says_that_it_found_nothing_without_generating(merged, corpus, cli, monkeypatch):
    monkeypatch.delattr(Engine, "generate")
    status, printed, _ = cli("ask", merged, corpus=corpus, prompt=UNRELATED)
    assert (status, printed.splitlines()[0]) == (0, NO_ANSWER)
    assert "Nothing was found that matches well enough (confidence 0.022)" in printed
    assert "[3] line" in printed


def test_a_follow_up_is_not_judged_and_a_changed_setting_is_noticed(model, merged, corpus, cli):
    turns = [{"role": role, "content": UNRELATED} for role in ("user", "assistant", "user")]
    found = adaptgrit.ask(model, PASSAGES, turns, max_new_tokens=1)
    assert (found["confidence"], found["abstained"]) == (None, False)
    errors = cli("ask", merged, corpus=corpus, prompt=UNRELATED, query_instruction="why", max_new_tokens=1)[2]
    assert "since the prompt for queries has changed" in errors
    found = adaptgrit.ask(merged, PASSAGES, UNRELATED, bits=4, max_new_tokens=1)
    assert found["reasons_to_refit"] == ["the quantisation has changed"]


def test_too_few_rows_give_no_abstention_and_say_so(settings, corpus, cli, refusal, tmp_path):
    leaked = settings["train_data"]
    run = adaptgrit.train(**settings | {"eval_data": HELD_OUT[:35] + leaked}, output_dir=tmp_path / "run")
    assert "that takes 39 held-out questions" in " ".join(run.findings["notes"])
    status, printed, errors = cli("ask", run.output_dir, "--json", corpus=corpus, prompt=UNRELATED, max_new_tokens=1)
    assert (status, json.loads(printed)["low_confidence"]) == (0, False)
    assert "No question is refused for a low score" in errors
    message = refusal("ask", run.output_dir, corpus=corpus, prompt="a", wrong_abstention=0.05)
    assert "the trained model has 35" in message


def test_eval_calibrates_a_merge_as_training_did_and_merging_again_keeps_that(result, merged, tmp_path):
    again = adaptgrit.merge(result, tmp_path / "again").output_dir
    (again / CALIBRATION_FILE).unlink()
    assert adaptgrit.eval(again, HELD_OUT, corpus=PASSAGES, calibrate=True)["calibration"]["num_questions"] == 45
    for key, value in stored(merged).items():
        assert stored(again)[key] == (value if key == "settings" else pytest.approx(value, abs=ROUNDING))
    adaptgrit.eval(again, HELD_OUT[:40], calibrate=True)
    assert len(stored(adaptgrit.merge(result, again, overwrite=True).output_dir)["answerable"]) == 40


def test_model_written_questions_calibrate_with_a_margin(settings, model, refusal, tmp_path):
    written = [row | {"model_written": True} for row in HELD_OUT]
    run = adaptgrit.train(**settings | {"eval_data": written}, output_dir=tmp_path / "run")
    assert "that takes 79 held-out questions" in " ".join(run.findings["notes"])
    found = [adaptgrit.ask(each, PASSAGES, UNRELATED, wrong_abstention=0.1)["confidence"] for each in (model, run)]
    assert found == pytest.approx([1 / 46, 4 / 46])
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", written)
    assert "--calibrate needs 79 questions" in refusal("eval", run.output_dir, "--calibrate", eval_data=rows)


@pytest.mark.parametrize("mark", [False, "FALSE", 0])
def test_questions_that_are_marked_as_not_model_written_get_no_margin(mark, result, tmp_path):
    copy = shutil.copytree(result.output_dir, tmp_path / "run")
    found = adaptgrit.eval(copy, [row | {"model_written": mark} for row in HELD_OUT], calibrate=True)
    assert found["calibration"]["model_written"] is False


def test_eval_runs_each_query_once_to_rank_rerank_and_calibrate(result, tmp_path, monkeypatch):
    real, queries = Engine._windows, []

    def recording(engine, texts, role, *arguments, **options):
        texts = list(texts)
        queries.extend(text.text for text in texts if role == "query")
        return real(engine, texts, role, *arguments, **options)

    copy = shutil.copytree(result.output_dir, tmp_path / "run")
    monkeypatch.setattr(Engine, "_windows", recording)
    with_kept_states = adaptgrit.eval(copy, HELD_OUT, calibrate=True)
    assert sorted(queries) == sorted(row["query"] for row in HELD_OUT)
    monkeypatch.setattr(ranking, "_QUERIES_PER_BLOCK", 16)
    assert adaptgrit.eval(copy, HELD_OUT, calibrate=True)["reranked_rows"] == with_kept_states["reranked_rows"]


def test_a_parents_rows_do_not_calibrate_and_a_pooled_instruction_does_not_skew(settings, result, tmp_path):
    flags = {"eval_data": HELD_OUT + settings["train_data"], "train_data": questions_about_passages(4, 2)}
    flags |= {"init_from": result, "query_instruction": "zq xj kv", "pool_instruction": True}
    child = adaptgrit.train(**settings | flags, output_dir=tmp_path / "child")
    assert child.findings["calibration"]["num_questions"] == 45
    in_training = stored(tmp_path / "child" / "checkpoint-1")["answerable"]
    adaptgrit.eval(child, flags["eval_data"], calibrate=True)
    assert stored(tmp_path / "child" / "checkpoint-1")["answerable"] == pytest.approx(in_training, abs=ROUNDING)


def test_what_cannot_be_calibrated_is_refused_before_loading(llama, merged, settings, refusal, tmp_path, monkeypatch):
    monkeypatch.delattr("adaptgrit.evaluation.comparison.Engine")
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", HELD_OUT[:35] + settings["train_data"])
    assert "--eval_data has 35" in refusal("eval", merged, "--calibrate", eval_data=rows)
    assert "is no run or merged folder" in refusal("eval", llama, "--calibrate", eval_data=rows)
    assert "cannot be calibrated" in refusal("eval", "bm25", "--calibrate", eval_data=rows)
    with pytest.raises(InputError, match="Give the folder"):
        adaptgrit.eval(adaptgrit.load(merged), HELD_OUT, calibrate=True)
    assert "one model" in refusal("eval", merged, merged, "--calibrate", eval_data=rows)


@pytest.mark.parametrize(
    ("gain", "repeats", "expected"), [(0.1, 1, True), (-0.1, 9, False), (0.0, 1, False), (0.0, 9, True)]
)
def test_the_held_out_rows_decide_the_default_and_else_the_passages_length(gain, repeats, expected, merged, tmp_path):
    copy = shutil.copytree(merged, tmp_path / "copy")
    (copy / CALIBRATION_FILE).write_text(json.dumps(stored(merged) | {"rerank_gain": gain, "rerank_error": 0.01}))
    passages = [f"{text} " * repeats for text in PASSAGES[:3]]
    assert adaptgrit.ask(copy, passages, "lamp", max_new_tokens=1)["reranked"] is expected


def test_a_run_that_was_stopped_while_calibrating_gets_its_calibration(settings, merged, tmp_path, monkeypatch):
    def stop(*_):
        raise Interrupted(2)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("adaptgrit.training.set_up.calibrate_run", stop)
        adaptgrit.train(**settings, output_dir=tmp_path / "run")
    adaptgrit.train(**settings, output_dir=tmp_path / "run", resume=True)
    assert stored(tmp_path / "run" / "checkpoint-1")["answerable"] == pytest.approx(stored(merged)["answerable"])


@pytest.mark.slow
def test_two_ranks_over_a_sharded_base_calibrate_alike(settings, merged, tmp_path):
    outcomes = in_ranks(
        2, lambda _: adaptgrit.train(**settings, output_dir=tmp_path / "run", parallel="shard").num_steps
    )
    assert outcomes == [1, 1]
    expected = pytest.approx(stored(merged)["answerable"], abs=ROUNDING)
    assert stored(tmp_path / "run" / "checkpoint-1")["answerable"] == expected


@pytest.mark.parametrize(("num_repeats", "expected"), [(1, "dense"), (12, "hybrid")])
def test_lines_are_searched_with_keywords_once_they_are_long(num_repeats, expected, llama):
    lines = [f"{word} needs water " * num_repeats for word in ("basil", "mint", "lamp", "tank")]
    ask = partial(adaptgrit.ask, adaptgrit.load(llama), lines, "zebra mint", max_new_tokens=1, num_sources=4)
    by_search = {name: ask(retrieval=name)["sources"] for name in ("auto", "dense", "hybrid")}
    assert by_search["dense"] != by_search["hybrid"]
    assert by_search["auto"] == by_search[expected]
