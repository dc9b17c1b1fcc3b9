"""Conversations as queries."""

import json

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

import adaptgrit
from adaptgrit.inference.engine import Engine
from tests.support import tiny
from tests.support.reference import start_run


def conversation(question, num_exchanges=200):
    earlier = [{"role": "user", "content": "why the lamp"}, {"role": "assistant", "content": "the soil needs water"}]
    return [{"role": "system", "content": "slowly"}, *earlier * num_exchanges, {"role": "user", "content": question}]


def test_follow_up_questions_differ_after_a_long_conversation(trained):
    model = adaptgrit.load(trained / "merged")
    first, second = model.encode_query([conversation("how"), conversation("why a root")])
    assert not np.allclose(first, second, atol=1e-4)
    np.testing.assert_allclose(model.encode_query(conversation("how", 300)), first, atol=1e-6)
    np.testing.assert_allclose(model.encode_query(conversation("how", 0)), model.encode_query("how"), atol=1e-6)
    written = "User: why the lamp\nAssistant: the soil needs water\nUser: how"
    expected = SentenceTransformer(str(trained / "merged")).encode_query(written)
    np.testing.assert_allclose(model.encode_query(conversation("how", 1)), expected, atol=1e-5)


@pytest.mark.parametrize("layout", [("query", "pos", ["lamp"]), ("messages", "positive_messages", None)])
def test_training_gives_the_tokens_of_use(layout, flags, llama, tmp_path):
    query, column, positive = layout
    rows = [
        {query: conversation(each)[1:], column: positive or [[{"role": "user", "content": each}]]}
        for each in ("how", "why a root")
    ]
    flags |= {"train_data": [*rows, *tiny.pair_rows(2)], "query_max_len": 60, "attention_sink": "off"}
    part = start_run(**flags).data.train.parts[0]
    tokens = [part.store.read(number).ids for number in part.sequence_numbers("queries")[:2]]
    texts = [tiny.build_tokenizer().decode(ids, skip_special_tokens=True) for ids in tokens]
    assert all(text.startswith(("User: ", "Assistant: ")) for text in texts)
    assert [text.rpartition("User: ")[2] for text in texts] == ["how", "why a root"]
    model = adaptgrit.load(llama, query_max_len=60)
    vectors = np.load(adaptgrit.embed(model, rows, tmp_path / "v.npy", role="query"))
    np.testing.assert_allclose(vectors, model.encode_query(texts), atol=1e-6)
    adaptgrit.data(**flags, dump=tmp_path / "dump.jsonl")
    assert tiny.read_jsonl(tmp_path / "dump.jsonl")[0]["query"] == rows[0][query]


def test_ask_retrieves_by_the_conversation_and_answers_after_its_newest_turns(trained, cli, tmp_path, monkeypatch):
    prompts, corpus, messages = [], ["the root", "a lamp", "soil"], conversation("how")
    monkeypatch.setattr(Engine, "generate", lambda self, given, _: prompts.append(self.decode(given[0])) or ["lamp"])
    model = adaptgrit.load(trained)
    result = adaptgrit.ask(model, corpus, messages, max_new_tokens=8)
    cosines = model.encode_document(corpus) @ model.encode_query(messages)
    assert [each["score"] for each in result["sources"]] == pytest.approx(sorted(cosines, reverse=True), abs=1e-5)
    assert "slowly" in prompts[0]
    assert "Question: how" in prompts[0]
    assert 0 < prompts[0].count("why the lamp") == prompts[0].count("needs water") < 200
    (tmp_path / "chat.json").write_text(json.dumps(messages[:-1]))
    (tmp_path / "corpus.txt").write_text("\n".join(corpus))
    options = {"corpus": tmp_path / "corpus.txt", "messages": tmp_path / "chat.json", "max_new_tokens": 8}
    assert "is not the user's" in cli("ask", trained, **options)[2]
    assert cli("ask", trained, **options, prompt="how")[0] == 0
    assert prompts[1] == prompts[0]
