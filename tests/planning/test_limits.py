"""--max_memory holds outside the training step too, and `plan` gives one figure for the host."""

from transformers import Qwen3Config, Qwen3MoeConfig

import adaptgrit
from adaptgrit.reporting.previews import format_plan
from adaptgrit.training import samples
from adaptgrit.utils.sizes import format_size
from tests.dataset.support import pair


def test_the_keyword_baseline_does_not_hold_huge_held_out_passages(flags, monkeypatch):
    lengths, rank = [], samples.rank_by_bm25

    def recording(ranking, queries, passages):
        lengths.extend(map(len, passages))
        return rank(ranking, queries, passages)

    monkeypatch.setattr(samples, "rank_by_bm25", recording)
    held_out = [pair(f"why {word}", f"{word} " * 100_000) for word in ("leaf", "root")]
    adaptgrit.train(**flags | {"max_steps": 1}, eval_data=held_out, passage_max_len=16, retention_weight=0)
    assert lengths == [65_536] * 2


def test_a_limit_counts_the_experts_that_verifying_a_merge_maps(tmp_path):
    sizes = {"num_hidden_layers": 4, "num_experts": 64, "hidden_size": 2048, "moe_intermediate_size": 768}
    Qwen3MoeConfig(architectures=["Qwen3MoeForCausalLM"], dtype="bfloat16", **sizes).save_pretrained(tmp_path)
    plan = adaptgrit.plan(model=tmp_path, merge_and_save=True, device="cpu", max_memory="64GiB")
    embeddings, experts_of_a_block = 2 * 2 * 151_936 * 2048, 2 * 3 * 64 * 2048 * 768
    # All four blocks' experts are mapped, and one block is also held in fp32.
    assert plan["phases"]["merging"]["host_bytes"] > embeddings + (4 + 2) * experts_of_a_block
    free = adaptgrit.plan(model=tmp_path, merge_and_save=True, device="cpu")["phases"]["merging"]["host_bytes"]
    assert plan["phases"]["merging"]["host_bytes"] > free + experts_of_a_block


def test_the_host_figure_names_what_merging_needs(tmp_path):
    Qwen3Config(architectures=["Qwen3ForCausalLM"], num_hidden_layers=8, dtype="bfloat16").save_pretrained(tmp_path)
    plan = adaptgrit.plan(model=tmp_path, bits=4, dtype="bf16", max_memory="24GiB")
    (line,) = [line for line in format_plan(plan).splitlines() if line.startswith("The host needs")]
    assert plan["phases"]["merging"]["host_bytes"] > plan["host_bytes"]
    assert format_size(plan["phases"]["merging"]["host_bytes"]) in line
