"""A loaded model and lists in memory stand wherever a path does."""

import numpy as np
import pytest

import adaptgrit
from adaptgrit.inference import engine
from tests.support import tiny


def test_a_loaded_model_and_lists_give_the_results_of_paths_without_loading(trained, tmp_path, monkeypatch):
    rows, texts = tiny.pair_rows(8), [row["pos"][0] for row in tiny.pair_rows(8, seed=2)]
    (tmp_path / "texts.txt").write_text("\n".join(texts))

    def results(model, corpus):
        vectors = adaptgrit.embed(model, corpus, tmp_path / "v.npy")
        given = np.load(vectors) if corpus is texts else vectors
        answer = adaptgrit.ask(model, corpus, "why", vectors=given, max_new_tokens=3)
        mined = adaptgrit.mine(model, rows, tmp_path / "m.jsonl", corpus=corpus, teacher=model, overwrite=True)
        return (
            np.load(vectors).tolist(),
            (answer["answer"], [each["text"] for each in answer["sources"]]),
            mined.read_text(),
            adaptgrit.eval(model, rows + tiny.chat_rows(), passage_max_len=5)["rows"],
            adaptgrit.generate(model, "why", max_new_tokens=3),
            [row["reply"] for row in adaptgrit.generate(model, input=corpus, max_new_tokens=2)],
        )

    expected, model = results(trained, tmp_path / "texts.txt"), adaptgrit.load(trained)
    before = model.encode_document(texts)
    monkeypatch.delattr(engine, "_load")
    assert results(model, texts) == expected
    np.testing.assert_array_equal(model.encode_document(texts), before)
    with pytest.raises(adaptgrit.InputError, match="loaded already, so --dtype"):
        adaptgrit.generate(model, "why", dtype="bf16")
    with pytest.raises(adaptgrit.InputError, match="row 2"):
        adaptgrit.ask(model, ["lamp", 5], "why")
    assert adaptgrit.train(init_from=model, train_data=rows, output_dir=tmp_path / "next", max_steps=1).num_steps == 1
