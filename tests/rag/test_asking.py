"""Which passages `ask` answers from, and how many it can."""

import json

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

import adaptgrit
from adaptgrit.inference.engine import Engine
from adaptgrit.rag import asking
from tests.support import tiny


@pytest.fixture
def corpus(tmp_path):
    def write(lines):
        (tmp_path / "corpus.txt").write_text("\n".join(lines) + "\n")
        return tmp_path / "corpus.txt"

    return write


def test_repeats_of_the_best_passage_crowd_out_no_other(trained, corpus):
    reference = SentenceTransformer(str(trained / "merged"), device="cpu")
    cosines = reference.encode_document(tiny.WORDS) @ reference.encode_query("why lamp")
    nearest = [tiny.WORDS[number] for number in np.argsort(-cosines)[:3]]
    result = adaptgrit.ask(trained, corpus([nearest[0]] * 200 + [""] * 200 + tiny.WORDS), "why lamp", max_new_tokens=1)
    assert [source["text"] for source in result["sources"]] == nearest


def test_more_sources_than_passages_gives_them_all(llama, corpus):
    result = adaptgrit.ask(llama, corpus(["seed", "pump", "seed"]), "why", num_sources=3000, max_new_tokens=1)
    assert sorted(source["text"] for source in result["sources"]) == ["pump", "seed"]


def test_more_sources_than_the_context_holds_are_refused_before_loading(model_of, corpus, refusal, monkeypatch):
    monkeypatch.delattr(asking, "Engine")
    message = refusal("ask", model_of("gpt2"), corpus=corpus(map(str, range(500))), prompt="why", num_sources=3000)
    assert "--num_sources is 3,000" in message


def test_sources_that_are_cut_to_nothing_are_refused(model_of, corpus, refusal):
    errors = refusal("ask", model_of("gpt2"), corpus=corpus(tiny.WORDS), prompt="why", num_sources=11)
    assert "no room for any text of the sources" in errors


@pytest.mark.parametrize(("num_words", "is_cut"), [(1200, False), (3000, True)])
def test_a_source_is_shown_as_the_model_read_it_and_is_cut_only_for_lack_of_room(num_words, is_cut, llama, monkeypatch):
    prompts, long = [], " ".join(["water"] * num_words) + " zq"
    monkeypatch.setattr(Engine, "generate", lambda engine, given, _: prompts.append(engine.decode(given[0])) or [""])
    sources = adaptgrit.ask(llama, [long, "a leaf", "a lamp"], "why", max_new_tokens=8)["sources"]
    assert all(source["text"] in prompts[0] for source in sources)
    longest = max(sources, key=lambda source: len(source["text"]))
    assert (longest["text"] != long, "truncated" in longest) == (is_cut, is_cut)
    assert longest["text"].count("water") >= 1200


def test_a_loaded_model_and_lists_from_python_are_named_in_results_and_messages(llama, tmp_path):
    model, texts = adaptgrit.load(llama), ["a leaf", "a lamp"]
    vectors = np.load(adaptgrit.embed(model, texts, tmp_path / "v.npy"))
    answer = adaptgrit.ask(model, texts, "why", vectors=vectors, max_new_tokens=1)
    assert sorted(source["id"] for source in json.loads(json.dumps(answer))["sources"]) == ["row 1", "row 2"]
    with pytest.raises(adaptgrit.InputError, match="this model's vectors for <rows from Python>"):
        adaptgrit.ask(model, texts, "why", vectors=-vectors)
    scores = adaptgrit.eval([model, llama], [{"query": "why", "pos": texts[:1]}], corpus=texts, output=tmp_path / "o")
    names = [str(llama), f"{llama} (2)"]
    assert list(json.loads(json.dumps(scores))["trained_on"]) == names
    assert [line["model"] for line in tiny.read_jsonl(tmp_path / "o")] == names
