"""A base that already embeds keeps its way of doing so."""

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

import adaptgrit
from adaptgrit.dataset.tokens import pack
from tests.support import tiny
from tests.support.reference import start_run

PROMPTS = {"query": "why the leaf\nQuery: ", "document": ""}

WAYS = [("lasttoken", True, False), ("mean", True, True), ("weightedmean", False, False)]


def embedding_base(folder, pooling, include_prompt=True, is_causal=True):
    tokenizer = tiny.build_tokenizer(template=None)
    tokenizer.pad_token, tokenizer.add_bos_token, tokenizer.add_eos_token = tokenizer.eos_token, True, True
    transformer = Transformer(str(tiny.save_model(folder / "lm", "llama", tokenizer, is_causal=is_causal)))
    encoder = SentenceTransformer(
        modules=[transformer, Pooling(32, pooling, include_prompt)], prompts=PROMPTS, device="cpu"
    )
    encoder.save(str(folder / "base"), create_model_card=False)
    return encoder, folder / "base"


@pytest.mark.parametrize("way", WAYS)
def test_training_starts_from_the_bases_vectors_and_the_merge_keeps_its_way(way, flags, tmp_path):
    encoder, base = embedding_base(tmp_path, *way)
    rows = tiny.pair_rows()
    flags |= {"model": base, "train_data": rows}
    run = start_run(**flags | {"learning_rate": 0})
    part = run.data.train.parts[0]
    with torch.no_grad():
        query, passage, _ = run.model(pack(part.store.read_example(part.pairs[0]), "cpu"), "embed").numpy()
    np.testing.assert_allclose(query, encoder.encode_query(rows[0]["query"], normalize_embeddings=True), atol=1e-5)
    np.testing.assert_allclose(
        passage, encoder.encode_document(rows[0]["pos"][0], normalize_embeddings=True), atol=1e-5
    )

    run.train()
    merged = adaptgrit.merge(run.folder, tmp_path / "merged").output_dir
    np.testing.assert_allclose(
        query, SentenceTransformer(str(merged), device="cpu").encode_query(rows[0]["query"]), atol=1e-5
    )


def test_flags_beat_the_base_and_an_unknown_pooling_needs_one(refusal, flags, tmp_path):
    flags |= {"model": embedding_base(tmp_path, "max")[1], "mode": "embedding"}
    assert "pools by max" in refusal("train", **flags)
    run = start_run(**flags, pooling_method="cls", attn="bbcc", query_instruction="how")
    assert (run.model.pooling, run.model.embeds_causally, run.manifest.prompts["query"]) == ("cls", False, "how\n")


def test_a_bases_prompts_stay_as_they_are_on_a_resume_under_the_gritlm_template(flags, tmp_path):
    flags |= {"model": embedding_base(tmp_path, "mean")[1], "chat_template": "gritlm"}
    folder = adaptgrit.train(**flags, mode="embedding").output_dir
    assert start_run(output_dir=folder, resume=True).manifest.prompts == PROMPTS
