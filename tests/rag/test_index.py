"""Searching documents by vectors and keywords, and what the cache spares."""

import re
import shutil

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer

import adaptgrit
from adaptgrit.dataset.answer_prompt import NO_ANSWER
from adaptgrit.inference.engine import Engine
from adaptgrit.rag import index
from adaptgrit.reporting import display
from adaptgrit.retrieval.search import Ranking, fuse
from tests.support import tiny


@pytest.fixture
def docs(tmp_path, monkeypatch):
    monkeypatch.setenv("ADAPTGRIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "docs").mkdir()
    for number, word in enumerate(tiny.WORDS[:12]):
        (tmp_path / "docs" / f"{number}.md").write_text(f"# Part\n\nthe {word} has code E{number}x")
    return tmp_path / "docs"


@pytest.fixture
def ask(cli, docs):
    def run(model, **flags):
        """Return what is printed, and the number of passages that were embedded."""
        status, printed, errors = cli("ask", model, **{"corpus": "docs", "prompt": "E7x", "max_new_tokens": 1} | flags)
        assert status == 0, errors
        return printed, int(re.search(r"Passages embedded: (\d+)", errors)[1])

    return run


def test_a_log_shows_progress_while_a_chunk_is_embedded(docs, cli, llama, monkeypatch):
    monkeypatch.setattr(display, "_SECONDS_BETWEEN_LINES", 0)
    errors = cli("ask", llama, corpus="docs", prompt="E7x", max_new_tokens=1)[2]
    assert re.search(r"Embedding new passages: \d+ of 12", errors)


def test_fusion_adds_standardised_leads():
    dense, keywords = Ranking(2, 4, 3), Ranking(2, 4, 3)
    dense.add_scores(torch.tensor([[0.9, 0.8, 0.7, 0.1]] * 2), 0, 0)
    keywords.add_scores(torch.tensor([[0.0, 8, 0, 9], [0, 0, 0, 0]]), 0, 0)
    # The first query's leads are 2.45, 1.22 and 0 by cosine, and 1.99 and 2.23 by BM25.
    assert fuse(dense, keywords).tolist() == [[1, 0, 3], [0, 1, 2]]


@pytest.mark.parametrize("retrieval", ["auto", "dense", "bm25"])
def test_a_code_is_found_by_keywords_and_every_score_is_the_cosine(trained, docs, retrieval):
    sources = adaptgrit.ask(trained, "docs", "E7x", retrieval=retrieval, max_new_tokens=1)["sources"]
    reference = SentenceTransformer(str(trained / "merged"), device="cpu")
    cosines = reference.encode_document([source["text"] for source in sources]) @ reference.encode_query("E7x")
    assert [source["score"] for source in sources] == pytest.approx(cosines, abs=1e-4)
    assert (sources[0]["id"] == "docs/7.md#Part") == (retrieval != "dense")
    assert len(sources) == (1 if retrieval == "bm25" else 3)


def test_when_keywords_find_nothing_no_answer_is_made_up(llama, docs):
    assert adaptgrit.ask(llama, "docs", "zebra", retrieval="bm25") == {
        "answer": NO_ANSWER,
        "sources": [],
        "abstained": True,
        "confidence": None,
        "low_confidence": False,
        "reranked": False,
        "reasons_to_refit": [],
    }


def test_cited_sources_are_marked(llama, docs, monkeypatch):
    monkeypatch.setattr(Engine, "generate", lambda *_: ["Use items[1] [2, 3] [9]"])
    assert [source["cited"] for source in adaptgrit.ask(llama, "docs", "E7x")["sources"]] == [False, True, True]


def test_only_changed_passages_are_embedded_again(llama, docs, ask):
    printed, num_embedded = ask(llama)
    assert (num_embedded, ask(llama)) == (12, (printed, 0))
    (docs / "7.md").write_text("# Other\n\nE7x is gone")
    (docs / "3.md").rename(docs / "moved.md")
    printed, num_embedded = ask(llama)
    assert (num_embedded, "7.md#Other" in printed, "7.md#Part" in printed) == (1, True, False)


def test_no_model_or_setting_is_given_the_vectors_of_another(llama, trained, flags, ask):
    other_run = adaptgrit.train(**flags | {"save_steps": 1, "save_total_limit": 2}).output_dir
    for model in (llama, trained, trained / "merged", other_run, other_run / "checkpoint-1"):
        assert ask(model)[1] == 12
    for changed in ({"pooling_method": "weightedmean"}, {"attn": "cccc"}, {"passage_instruction": "a"}, {"bits": 4}):
        assert ask(llama, **changed)[1] == 12


def test_a_damaged_or_unusable_cache_changes_no_answer(llama, docs, ask, tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_FEWEST_PASSAGES_TO_CACHE_BM25", 0)
    printed, _ = ask(llama)
    with monkeypatch.context() as patch:
        patch.delattr(index.Bm25Index, "build")
        assert ask(llama) == (printed, 0)
    for path in filter(lambda path: path.is_file(), (tmp_path / "cache").rglob("*")):
        path.write_bytes(b"damaged" * 100)
    assert [ask(llama) for _ in range(3)] == [(printed, 12), (printed, 12), (printed, 0)]
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()
    assert ask(llama) == (printed, 12)


def test_embed_writes_ids_and_splits_to_what_the_model_takes(llama, docs, cli, tmp_path):
    (docs / "long.txt").write_text(" ".join(f"{word} {n}" for n, word in enumerate(tiny.WORDS * 3)))
    status, _, errors = cli("embed", llama, input="docs", output="docs.npy", passage_max_len=40)
    rows = tiny.read_jsonl(tmp_path / "docs.ids.jsonl")
    assert (status, "cut by" in errors, rows[0]["id"]) == (0, False, "docs/0.md#Part")
    assert "docs/long.txt (2)" in [row["id"] for row in rows]
    whole = adaptgrit.load(llama).encode_document([row["text"] for row in rows])
    np.testing.assert_allclose(np.load("docs.npy"), whole, atol=1e-5)
    found, again = (
        adaptgrit.ask(llama, "docs", "E7x", max_new_tokens=1, passage_max_len=40, vectors=name)
        for name in (None, "docs.npy")
    )
    assert [source["id"] for source in found["sources"]] == [source["id"] for source in again["sources"]]
    (docs / "1.md").write_text("# Part\n\nedited")
    with pytest.raises(adaptgrit.InputError, match="lists other passages"):
        adaptgrit.ask(llama, "docs", "E7x", passage_max_len=40, vectors="docs.npy")
    adaptgrit.embed(llama, "docs/long.txt", "docs.npy")
    assert not (tmp_path / "docs.ids.jsonl").exists()


def test_mine_draws_from_documents(docs, tmp_path):
    adaptgrit.mine("bm25", [{"query": "E7x why", "pos": ["another"]}], "mined.jsonl", corpus="docs")
    assert tiny.read_jsonl(tmp_path / "mined.jsonl")[0]["neg"] == [f"Part\n\nthe {tiny.WORDS[7]} has code E7x"]
