"""`make test-real`: 4-bit PiSSA in bf16 on real models, which it downloads. Tiny ones hide what rounding does."""

import logging

import pytest
import torch
from sentence_transformers import SentenceTransformer

import adaptgrit
from adaptgrit.config.files import PRESETS, read_config
from benchmarks.data import GRANITE, SMOL
from benchmarks.real_models import MAX_SHORTFALL, masked_vectors, score_untrained
from tests.support import tiny
from tests.support.reference import start_run

MODELS = (SMOL, GRANITE, "ibm-granite/granite-3.1-1b-a400m-instruct")
PARTS = {"batches", "loss", "adapters", "gated MLP", "RMSNorm", "RoPE", "QKV"}
TEXTS = [row["pos"][0] for row in tiny.read_jsonl(PRESETS / "quickstart" / "heldout_pairs.jsonl")[::8]]


@pytest.mark.parametrize("model", MODELS)
def test_every_fast_path_and_the_sink_are_on_and_the_merge_is_verified(model, tmp_path, caplog):
    flags = read_config(PRESETS / "quickstart.yaml") | {"model": model, "dtype": "bf16", "output_dir": tmp_path / "run"}
    run = start_run(**flags | {"eval_data": None, "max_steps": 3})
    assert not [record.message for record in caplog.records if record.levelno >= logging.WARNING]
    has_experts = any(spec.kind == "experts" for spec in run.adapters.specs.values())
    assert run.model.fast_paths.keys() >= PARTS - ({"gated MLP"} if has_experts else set())

    untrained = score_untrained(run.trainer)
    assert untrained.num_changed_blocks
    assert untrained.ndcg >= max(untrained.ndcg_of_patterns.values()) - MAX_SHORTFALL

    run.train()
    merged = adaptgrit.merge(run.folder, tmp_path / "merged")
    assert merged.verified
    encoder = SentenceTransformer(str(merged.output_dir))
    served = encoder.encode(TEXTS, convert_to_tensor=True).float().cpu()
    with_exact_sink = masked_vectors(encoder[0].auto_model, encoder.tokenizer(TEXTS).input_ids, "exact sink")
    assert torch.cosine_similarity(served, with_exact_sink).min() > 0.98
