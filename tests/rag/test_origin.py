"""Vectors know which model and which texts they come from."""

import shutil

import numpy as np
import pytest

import adaptgrit
from tests.support import tiny

TEXTS = [row["pos"][0] for row in tiny.pair_rows(9)]


@pytest.fixture
def asking(trained, tmp_path):
    (tmp_path / "corpus.txt").write_text("\n".join(TEXTS))
    adaptgrit.embed(trained, tmp_path / "corpus.txt", tmp_path / "v.npy")
    return {"corpus": tmp_path / "corpus.txt", "vectors": tmp_path / "v.npy", "prompt": "why", "max_new_tokens": 1}


@pytest.mark.parametrize("texts", [[TEXTS[0], "lamp", *TEXTS[2:]], [TEXTS[0], TEXTS[2], TEXTS[1], *TEXTS[3:]]])
def test_any_changed_line_is_refused(texts, trained, asking, refusal):
    asking["corpus"].write_text("\n".join(texts))
    assert "line 2 has changed" in refusal("ask", trained, **asking)


def test_a_merge_takes_its_runs_vectors_and_a_successor_does_not(trained, asking, refusal, tmp_path):
    assert adaptgrit.ask(trained / "merged", **asking)["sources"]
    options = {"train_data": tiny.pair_rows(), "max_steps": 1, "learning_rate": 1e-5, "warmup_ratio": 0}
    successor = adaptgrit.train(init_from=trained, output_dir=tmp_path / "next", **options).output_dir
    assert "does not hold this model's vectors" in refusal("ask", successor, **asking)
    assert "length limit" in refusal("ask", trained, **asking, passage_max_len=100)
    (tmp_path / "v.origin.jsonl").unlink()
    assert adaptgrit.ask(successor, **asking)["sources"]


def test_vectors_that_were_cast_keep_their_origin(trained, asking, refusal):
    np.save(asking["vectors"], np.load(asking["vectors"]).astype(np.float16))
    assert adaptgrit.ask(trained, **asking)["sources"]
    asking["corpus"].write_text("\n".join([TEXTS[0], "lamp", *TEXTS[2:]]))
    assert "line 2 has changed" in refusal("ask", trained, **asking)


def test_a_fingerprint_follows_the_vectors_and_not_the_folder(trained, llama, tmp_path):
    own = adaptgrit.load(trained / "merged").fingerprint
    assert adaptgrit.load(shutil.copytree(trained / "merged", tmp_path / "copy"), query_max_len=9).fingerprint == own
    others = [{"pooling_method": "cls"}, {"passage_instruction": "soil"}, {"bits": 4}]
    found = {adaptgrit.load(trained / "merged", **options).fingerprint for options in others}
    assert len({own, adaptgrit.load(llama).fingerprint, *found}) == 5


def test_vectors_in_bf16_of_a_model_that_amplifies_rounding_are_its_own(llama, refusal, tmp_path):
    model = tiny.save_model_that_amplifies_rounding(tmp_path / "base", "qwen3-moe")
    (corpus := tmp_path / "corpus.txt").write_text("\n".join(TEXTS[:3]))
    vectors = adaptgrit.embed(model, corpus, tmp_path / "v.npy", dtype="bf16")
    assert np.linalg.norm(np.load(vectors) - adaptgrit.load(model).encode(TEXTS[:3]), axis=1).max() > 0.1
    asking = {"corpus": corpus, "prompt": "why", "vectors": vectors, "max_new_tokens": 1}
    assert adaptgrit.ask(model, **asking)["sources"]
    (tmp_path / "v.origin.jsonl").unlink()
    assert "does not hold this model's vectors" in refusal("ask", llama, **asking)
