"""Forecasts, from a config.json alone and against tensors that really exist."""

import json

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import adaptgrit
from adaptgrit.config.files import preset_names
from adaptgrit.dataset.tokens import pack
from adaptgrit.model.checkpointing import activation_checkpointing
from adaptgrit.objectives.base import StepSize
from adaptgrit.objectives.runner import MicrobatchPlan
from adaptgrit.planning.costs import ModelCosts
from adaptgrit.planning.strategy import MicrobatchPlanner
from adaptgrit.reporting.previews import format_plan
from adaptgrit.system.devices import BACKENDS
from adaptgrit.utils.sizes import GIB, parse_size
from tests.support import tiny
from tests.support.reference import cases, start_run


def llama_like(model_type, hidden, inner, layers, heads, kv_heads, vocabulary):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary}
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": 131072}
    return {"model_type": model_type, "tie_word_embeddings": False} | sizes | attention


# The publishers' dimensions.
LLAMA_8B = llama_like("llama", 4096, 14336, 32, 32, 8, 128256)
MISTRAL_7B = llama_like("mistral", 4096, 14336, 32, 32, 8, 32000)
QWEN_7B = llama_like("qwen2", 3584, 18944, 28, 28, 4, 152064)
QWEN3_MOE = llama_like("qwen3_moe", 2048, 6144, 48, 32, 4, 151936) | {"head_dim": 128, "moe_intermediate_size": 768}
GPT_OSS = llama_like("gpt_oss", 2880, 2880, 24, 64, 8, 201088) | {"num_local_experts": 32, "num_experts_per_tok": 4}
QWEN35_TEXT = llama_like("qwen3_5_text", 4096, 12288, 32, 16, 4, 248320)
GEMMA4_TEXT = llama_like("gemma4_text", 2560, 10240, 42, 8, 2, 262144) | {"num_kv_shared_layers": 18}
PRESETS = {
    "qwen3-8b": (llama_like("qwen3", 4096, 12288, 36, 32, 8, 151936), "22GiB"),
    "qwen3-30b-a3b": (QWEN3_MOE | {"num_experts": 128, "num_experts_per_tok": 8}, "22GiB"),
    "gpt-oss-20b": (GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}}, "16GiB"),
    "qwen3.5-9b": ({"model_type": "qwen3_5", "text_config": QWEN35_TEXT}, "14.5GiB"),
    "gemma-4-e4b": ({"model_type": "gemma4", "text_config": GEMMA4_TEXT | {"tie_word_embeddings": True}}, "14.5GiB"),
    "mistral-7b-unified": (MISTRAL_7B, "22GiB"),
    "mistral-7b-chat": (MISTRAL_7B, "22GiB"),
    "gte-qwen2-7b-embedding": (QWEN_7B, "22GiB"),
    "llama-2-7b-pissa": (llama_like("llama", 4096, 11008, 32, 32, 32, 32000), "22GiB"),
    "bloom-7b": (
        {"model_type": "bloom", "hidden_size": 4096, "n_layer": 30, "n_head": 32, "vocab_size": 250880},
        "22GiB",
    ),
    "t4-16gb": (QWEN_7B, "14.5GiB"),
    "llama-3.1-70b": (llama_like("llama", 8192, 28672, 80, 64, 8, 128256), "46GiB"),
}


@pytest.fixture
def plan(tmp_path):
    def forecast(sizes, max_memory, **flags):
        (tmp_path / "config.json").write_text(json.dumps(sizes))
        return adaptgrit.plan(model=tmp_path, max_memory=max_memory, **{"dtype": "bf16"} | flags)

    return forecast


def measured_peak(work):
    """From the allocator's own events, so that it shares nothing with the forecast."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = sorted(
        (e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns()
    )
    return torch.tensor([event.nbytes() for event in events]).cumsum(0).max().item()


@pytest.mark.parametrize("family", cases(tiny.FAMILIES | tiny.RECENT_FAMILIES, keep=["llama", "bloom"]))
def test_a_trace_of_each_kind_of_block_gives_the_real_peak_of_six(family, flags, tmp_path):
    depth = {"n_layer": 6} if family in ("gpt2", "bloom") else {"num_hidden_layers": 6}
    if kinds := getattr(tiny.build_model(family).config.get_text_config(), "layer_types", None):
        depth["layer_types"] = kinds[:2] * 3
    run = start_run(**flags | {"model": tiny.save_model(tmp_path / "base", family, **depth), "bits": 4})
    # With one shorter row, a padded model needs the mask that a forecast always counts.
    costs = ModelCosts(run.spec, BACKENDS["cpu"])
    batch = pack(run.model.dummy_sequences(1100, 100) + run.model.dummy_sequences(99, 99), "cpu")
    for task in ("embed", "lm_loss"):
        for level in ("none", "blocks", "offload"):
            with activation_checkpointing(run.model, level), run.model.operands.accumulating():
                measured = measured_peak(lambda: run.model(batch, task).sum().backward())  # noqa: B023
            cost = costs.of_microbatch(task, level, 1200, 100)
            assert 0.9 < cost.peak / measured < 1.1, (task, level)
    assert costs.is_traced


def test_the_items_equal_a_hand_calculation(plan):
    forecast = plan(LLAMA_8B, "24GiB", bits=4, mode="generative")
    projections = 32 * (2 * 4096 * 4096 + 2 * 4096 * 1024 + 3 * 4096 * 14336)
    # NF4 takes half a byte a value, a byte per 64 values, and four bytes per 256 of those.
    weights = projections * (1 / 2 + 1 / 64 + 4 / 64 / 256) + 2 * (2 * 128256 * 4096 + 65 * 4096)
    adapters = 4 * 16 * 32 * (2 * 8192 + 2 * 5120 + 3 * 18432)
    parts = forecast["parts"]
    assert [parts[name] for name in ("weights", "adapters", "gradients", "optimizer")] == [
        weights,
        adapters,
        adapters,
        2 * adapters,
    ]
    assert plan(LLAMA_8B, "24GiB", bits=4, mode="unified")["parts"]["gradients"] == 2 * adapters
    assert forecast["peak_bytes"] == sum(parts.values()) <= 24 * GIB
    assert forecast["step_tokens"] == 32 * 2048
    assert forecast["step_flops"] == pytest.approx(32 * 2048 * 4 * (projections + 128256 * 4096), rel=0.1)
    assert forecast["disk_bytes"]["merged"] == 2 * 8_030_261_248


def test_an_8b_model_fits_24_gb_in_8_bits_and_plan_says_so(plan):
    forecast = plan(LLAMA_8B, "22GiB", bits=8, mode="generative")
    projections, rows = 32 * (2 * 4096 * 4096 + 2 * 4096 * 1024 + 3 * 4096 * 14336), 32 * (3 * 4096 + 2048 + 2 * 14336)
    assert forecast["parts"]["weights"] == projections + 4 * rows + 2 * (2 * 128256 * 4096 + 65 * 4096)
    assert (forecast["fits"], forecast["matmul"]) == (True, "int8")
    assert "also fit with --bits 8" in format_plan(plan(LLAMA_8B, "14.5GiB", bits=4, mode="generative"))


@pytest.mark.parametrize("bits", [8, 4])
def test_a_trace_gives_the_real_peak_in_int8(bits, flags):
    run = start_run(**flags, bits=bits, matmul="int8")
    run.model.operands.int8_weights.keep(False)
    batch = pack(run.model.dummy_sequences(1200, 100), "cpu")
    with run.model.in_int8(), run.model.operands.accumulating():
        measured = measured_peak(lambda: run.model(batch, "embed").sum().backward())
    assert 0.9 < ModelCosts(run.spec, BACKENDS["cpu"]).of_microbatch("embed", "none", 1200, 100).peak / measured < 1.1


@pytest.mark.parametrize("name", cases(PRESETS, keep=["mistral-7b-unified"]))
def test_each_preset_fits_its_card(name, plan):
    assert {*PRESETS, "quickstart", "ollama"} == set(preset_names())
    forecast = plan(*PRESETS[name], config=name)
    assert forecast["fits"]
    assert forecast["traced"]


@pytest.mark.parametrize(
    ("count", "max_memory", "parallel"),
    [pytest.param(2, "78GiB", "replicate", marks=pytest.mark.slow), (8, "22GiB", "shard")],
)
def test_a_70b_is_sharded_only_where_it_has_to_be(count, max_memory, parallel, plan):
    forecast = plan(PRESETS["llama-3.1-70b"][0], max_memory, config="llama-3.1-70b", num_processes=count)
    assert (forecast["fits"], forecast["parallel"]) == (True, parallel)
    ring = 2 * (count - 1) / count
    assert forecast["step_exchange_bytes"]["gradients"] == ring * forecast["parts"]["gradients"]
    assert (forecast["step_exchange_bytes"]["weights"] > 0) == (parallel == "shard")
    if parallel == "shard":
        # Each micro-batch gathers all the weights, so spare memory makes it larger than the longest chat.
        chats = forecast["passes"]["language"]
        assert (chats["recompute"], chats["plain_blocks"]) == ("blocks", 0)
        assert chats["tokens"] > 2048


def test_a_sequence_of_100_000_tokens_fits_with_the_hosts_help(plan):
    forecast = plan(LLAMA_8B, "22GiB", bits=4, mode="generative", batch_size=1, generative_max_len=100_000)
    assert forecast["fits"]
    block_inputs = 32 * 100_000 * 4096 * 2
    assert block_inputs < forecast["host_bytes"] < block_inputs + 4 * GIB
    assert "It fits:" in format_plan(forecast)
    assert "but not the host" in format_plan(forecast | {"fits_host": False})


def test_a_window_costs_nothing_where_flash_attention_takes_it(plan):
    options = {"bits": 4, "mode": "generative", "batch_size": 1, "generative_max_len": 32768}
    peaks = [plan(MISTRAL_7B | {"sliding_window": size}, "11GiB", **options)["peak_bytes"] for size in (4096, None)]
    assert peaks[0] == peaks[1]


@pytest.mark.parametrize(
    ("max_memory", "batch_size", "recompute", "replays"),
    [
        ("80GiB", 1, "none", False),
        ("24GiB", 4, "none", True),
        ("14GiB", 4, "blocks", False),
        ("8GiB", 4, "offload", False),
    ],
)
def test_the_cheapest_way_that_fits_is_taken(max_memory, batch_size, recompute, replays, plan):
    forecast = plan(LLAMA_8B, max_memory, bits=4, mode="embedding", batch_size=batch_size, passage_max_len=2048)
    passes = forecast["passes"]["contrastive"]
    assert forecast["fits"]
    assert (passes["recompute"], passes["kept_tokens"] < forecast["step_tokens"]) == (recompute, replays)


@pytest.mark.slow
def test_spare_memory_goes_to_fewer_checkpointed_blocks_and_larger_tiles(plan):
    options = {"bits": 4, "mode": "generative", "batch_size": 2, "generative_max_len": 16384}
    passes = [plan(LLAMA_8B, f"{size}GiB", **options)["passes"]["language"] for size in (9.3, 12, 24, 48)]
    assert [each["recompute"] for each in passes] == ["offload", "offload", "blocks", "blocks"]
    assert passes[0]["tile_tokens"] < passes[1]["tile_tokens"] == 4096
    assert 0 < passes[2]["plain_blocks"] < passes[3]["plain_blocks"] < 32
    assert f"checkpointing on all but {passes[3]['plain_blocks']} of the blocks" in passes[3]["summary"]


@pytest.mark.parametrize(
    "strategy", [MicrobatchPlan(1200, "blocks", plain_blocks=4), MicrobatchPlan(1200, "offload", tile_tokens=600)]
)
def test_the_forecast_holds_for_plain_blocks_and_larger_tiles(strategy, flags, tmp_path):
    model = tiny.save_model(tmp_path / "base", "llama", num_hidden_layers=6, intermediate_size=256)
    run = start_run(**flags | {"model": model, "bits": 4, "mode": "embedding"})
    load, batch = StepSize(100, 1200, (6, 6)), pack(run.model.dummy_sequences(1200, 100), "cpu")
    planner = MicrobatchPlanner(ModelCosts(run.spec, BACKENDS["cpu"]), run.objectives["contrastive"], load, None, 1)
    with strategy.applied_to(run.model):
        measured = measured_peak(lambda: run.model(batch, "embed").sum().backward())
    assert 0.97 < planner.cost(strategy).peak / measured < 1.25


def test_a_batch_of_tens_of_thousands_never_holds_its_similarity_matrix(plan):
    forecast = plan(llama_like("llama", 256, 512, 2, 4, 4, 1000), "8GiB", mode="embedding", batch_size=30_000)
    assert forecast["parts"]["loss"] < 30_000 * 60_000 * 4 / 10


@pytest.mark.slow
def test_what_does_not_fit_gets_the_smallest_changes(cli, plan, tmp_path):
    options = {"mode": "generative", "lora_r": 64}
    forecast = plan(LLAMA_8B, "8GiB", bits=4, **options)
    assert not forecast["fits"]
    assert forecast["remedies"] == ["--lora_r 16"]
    assert plan(LLAMA_8B, "8GiB", bits=4, **options | {"lora_r": 16})["fits"]
    assert not plan(LLAMA_8B, "8GiB", bits=4, **options | {"lora_r": 32})["fits"]
    status, output, _ = cli("plan", model=tmp_path, dtype="fp16", max_memory="8GiB", **options)
    assert status == 0
    assert "It does not fit" in output
    assert output.endswith("--bits 4 --lora_r 32\n")


def test_json_has_every_phase_and_data_shortens_the_forecast(cli, flags):
    status, output, _ = cli("plan", "--json", **flags, init="pissa")
    forecast = json.loads(output)
    assert status == 0
    assert list(forecast["phases"]) == [
        "loading",
        "svd",
        "contrastive",
        "language",
        "evaluation",
        "saving",
        "merging",
    ]
    assert not flags["output_dir"].exists()
    assert (
        forecast["step_tokens"] == tiny.read_jsonl(adaptgrit.train(**flags).output_dir / "metrics.jsonl")[0]["tokens"]
    )


def test_a_model_that_cannot_be_traced_gets_a_rough_forecast(cli, model_of, flags, monkeypatch):
    from transformers.models.mistral.modeling_mistral import MistralDecoderLayer

    monkeypatch.setattr("adaptgrit.planning.costs._traces", {})
    forward = MistralDecoderLayer.forward
    monkeypatch.setattr(
        MistralDecoderLayer, "forward", lambda self, x, **rest: x.nonzero().sum() * 0 + forward(self, x, **rest)
    )
    status, _, errors = cli("train", **flags | {"model": model_of("mistral")})
    assert status == 0
    assert errors.count("The forecast is rough") == 1


def test_a_process_traces_an_equal_model_once_and_any_other_anew(plan, monkeypatch):
    traces = {}
    monkeypatch.setattr("adaptgrit.planning.costs._traces", traces)

    def forecast(inner=512, **flags):
        traced_before = len(traces)
        phases = plan(llama_like("llama", 256, inner, 2, 4, 4, 1000), "8GiB", mode="generative", **flags)["phases"]
        return [phase["parts"] for phase in phases.values()], len(traces) - traced_before

    first, num_traced = forecast()
    assert num_traced
    assert forecast() == (first, 0)
    for change in [{"inner": 768}, {"dtype": "fp16"}, {"lora_r": 8}, {"lora_dropout": 0.1}]:
        assert forecast(**change)[1] == num_traced, change
    # It also asks whether 16 bits would fit.
    assert forecast(bits=4)[1] >= num_traced


def test_sizes():
    assert [parse_size(text) for text in ("2.5GiB", "24 gb", "512M", "24", "lots")] == [
        5 * 2**29,
        24e9,
        2**29,
        None,
        None,
    ]
