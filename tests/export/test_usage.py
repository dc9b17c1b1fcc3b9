"""The commands of the model card, and the entries of config.json that other servers read."""

import json

import pytest

import adaptgrit
from tests.support import tiny

CAUSAL = {"config": "ollama", "query_instruction": "why"}


@pytest.mark.parametrize(
    ("family", "training", "merging", "has_tei_flag", "said"),
    [
        (
            "qwen3",
            {},
            {},
            False,
            ["--runner generate --max-model-len 32768", '"is_causal": false', "merge with --embed_only"],
        ),
        ("llama", {}, {"embed_only": True}, False, ["TEI cannot reproduce the vectors: it does not load a merged"]),
        ("qwen3", {}, {"embed_only": True}, True, ["text-embeddings-router"]),
        ("qwen3-moe", {"mode": "embedding"}, {}, False, ["vLLM cannot reproduce the vectors: it runs qwen3_moe"]),
        ("qwen3", {"mode": "embedding"}, {}, True, ["text-embeddings-router"]),
        (
            "qwen3",
            CAUSAL,
            {},
            False,
            ["--runner pooling\n", "each query as 'why\\n' + text + '<|endoftext|>'", "-router"],
        ),
        (
            "gemma2",
            {"mode": "embedding"},
            {},
            False,
            ["vLLM cannot reproduce the vectors: it runs gemma2 causally", "TEI cannot"],
        ),
        (
            "llama",
            {"query_instruction": "why"},
            {},
            False,
            ["vLLM cannot reproduce the vectors: it would pool the instruction"],
        ),
        (
            "qwen3",
            {"pooling_method": "weightedmean"},
            {},
            False,
            ["TEI cannot reproduce the vectors: it has no weightedmean"],
        ),
    ],
)
def test_the_commands_suit_the_model(family, training, merging, has_tei_flag, said, model_of, flags, tmp_path):
    run = adaptgrit.train(**flags | {"model": model_of(family), "max_steps": 1}, retention_weight=0, **training)
    merged = adaptgrit.merge(run, tmp_path / "merged", **merging)
    config = json.loads((merged.output_dir / "config.json").read_text())
    assert merged.verified
    assert (config.get("use_bidirectional_attention") is True) == has_tei_flag
    assert config["model_max_length"] == config["max_position_embeddings"]
    assert [words for words in said if words not in merged.serving] == []
    assert ("Answer with" in merged.serving) == (not merging and "mode" not in training)


def test_the_sink_token_is_named_where_a_client_must_send_it(flags, tmp_path):
    run = adaptgrit.train(**flags | {"model": tiny.save_model_with_sink(tmp_path / "base")}, merge_and_save=True)
    assert "# Send each text to embed as '<|endoftext|>' + text" in run.merged.serving
