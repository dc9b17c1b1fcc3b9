"""Prefixes that are computed once, against stock transformers and PEFT, which compute every row whole."""

import random

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import adaptgrit
from adaptgrit.config.commands import BatchingConfig
from adaptgrit.dataset import prefixes
from adaptgrit.dataset.tokens import Tokens
from adaptgrit.inference.generation import Scheduler
from adaptgrit.kernels import activations, attention, shared_attention
from adaptgrit.model import attention as packed_attention
from adaptgrit.objectives.base import StepSize
from adaptgrit.objectives.runner import MicrobatchPlan
from adaptgrit.planning.costs import ModelCosts
from adaptgrit.planning.strategy import MicrobatchPlanner
from adaptgrit.system.devices import BACKENDS
from tests.inference.test_generation import check_batch_against_stock
from tests.inference.test_scheduler import DIVERSE, run_together
from tests.planning.test_forecast import measured_peak
from tests.support import tiny
from tests.support.ranks import in_ranks, steps_of
from tests.support.reference import (
    PlainModel,
    PlainObjective,
    cases,
    compute_gradients,
    distance,
    disturb_adapters,
    gradients_of,
    load_stock,
    start_run,
)

UNSHARED = {"bloom", "falcon", "qwen3.5", "qwen3.5-moe", "lfm2", "granite4"}
ALL_FAMILIES = [*tiny.FAMILIES, *tiny.RECENT_FAMILIES, "opt", "deepseek"]
SYSTEM, OTHER_SYSTEM = (tiny.sentence(random.Random(seed), 36, 36) for seed in (1, 2))
EXAMPLE = [{"role": "user", "content": "why the lamp"}, {"role": "assistant", "content": "basil grows slowly"}]
PLANS = [
    MicrobatchPlan(10_000),
    MicrobatchPlan(130),
    MicrobatchPlan(10_000, concurrency=2),
    MicrobatchPlan(10_000, "blocks"),
    MicrobatchPlan(10_000, "offload"),
]


def rows_with_prefixes():
    """Two system prompts, a supervised example behind one of them, a repeated row, and a row that shares nothing."""
    first, second = ([{"role": "system", "content": text}] for text in (SYSTEM, OTHER_SYSTEM))
    openings = [first, second, first + EXAMPLE, first, first + EXAMPLE, second, []]
    rows = [{"messages": opening + row["messages"]} for opening, row in zip(openings, tiny.chat_rows(7), strict=True)]
    return [*rows, rows[0]]


@pytest.fixture
def sft(flags):
    return flags | {"train_data": rows_with_prefixes(), "batch_size": 8, "eval_fraction": 0}


def tokens_run(model):
    """The number of tokens in each of the model's forward passes from now on."""
    counts = []
    model.lm.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].numel()))
    return counts


@pytest.mark.parametrize("family", cases(ALL_FAMILIES, keep=["llama", "mistral", "gemma2", "gpt-oss", "lfm2"]))
def test_gradients_equal_plain_peft(family, model_of, sft, monkeypatch):
    monkeypatch.setattr(activations, "TILE_TOKENS", 16)
    run = start_run(**sft | {"model": model_of(family)})
    disturb_adapters(run)
    plain = PlainModel(load_stock(model_of(family)), model_of(family), run)
    loss, batch, counts = plain.loss_gen(rows_with_prefixes()), run.schedule.batch(1), tokens_run(run.model)
    expected = plain.gradients(loss)
    for plan in PLANS:
        run.memory.plans = {"sft": plan}
        counts.clear()
        assert compute_gradients(run, batch)[1] == pytest.approx(loss.item(), rel=1e-5)
        # These tiny models amplify fp32's rounding to 2e-5. Stock PEFT's own gradient for Qwen3.5 moves that far
        # when its embeddings change in their last bit.
        amplifies_rounding = "gemma4" in family or family == "qwen3.5"
        assert distance(gradients_of(run), expected) < (5e-5 if amplifies_rounding else 1e-5)
        if plan.max_tokens == 10_000 and plan.checkpointing != "offload":
            assert (sum(counts) < 0.7 * batch.num_tokens) == (family not in UNSHARED)


@pytest.mark.parametrize(("attn", "pooling"), [("cccc", "weightedmean"), ("bbcc", "mean")])
def test_an_instruction_is_shared_under_causal_attention_alone(attn, pooling, flags):
    options = {"mode": "embedding", "attn": attn, "pooling_method": pooling, "query_instruction": SYSTEM}
    run = start_run(**flags | options)
    disturb_adapters(run)
    plain = PlainModel(load_stock(flags["model"]), flags["model"], run)
    loss = plain.loss_emb(tiny.pair_rows(), query_instruction=SYSTEM, causal=attn == "cccc", pooling=pooling)
    batch, counts = run.schedule.batch(1), tokens_run(run.model)
    compute_gradients(run, batch)
    assert distance(gradients_of(run), plain.gradients(loss)) < 1e-5
    assert (sum(counts) < batch.num_tokens) == (attn == "cccc")


@pytest.mark.parametrize("noise", [{"lora_dropout": 0.1}, {"neftune_noise_alpha": 5}], ids=",".join)
def test_nothing_is_shared_under_noise(noise, sft):
    run = start_run(**sft | noise)
    batch, counts = run.schedule.batch(1), tokens_run(run.model)
    compute_gradients(run, batch)
    assert sum(counts) == batch.num_tokens


def test_nothing_is_shared_where_rope_depends_on_the_length(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    model = adaptgrit.load(tiny.save_model(tmp_path, "llama", rope_parameters=rope))._engine.model
    assert (model.packs_sequences, model.can_share_prefixes) == (True, False)


def test_the_self_test_turns_off_sharing_that_is_wrong(llama, monkeypatch, capsys):
    def without_the_prefix(kernel, query, key, value, shared, window, scale):
        lengths = sum((group.sees.lengths for group in shared.groups), ())
        return kernel(query, key, value, attention.Visibility(lengths, None, causal=True), scale)

    monkeypatch.setattr(packed_attention, "attend_with_prefixes", without_the_prefix)
    assert not adaptgrit.load(llama)._engine.model.can_share_prefixes
    assert "computes a shared prefix again for each sequence, because with one, its outputs" in capsys.readouterr().err


@pytest.mark.parametrize("parallel", cases(["replicate", "shard"], keep=[]))
def test_several_processes_give_the_losses_of_one(parallel, sft, tmp_path):
    """Two of the rows have one system prompt, and the third process has none."""
    sft["train_data"] = rows_with_prefixes()[:4:3]
    alone = adaptgrit.train(**sft | {"output_dir": tmp_path / "alone"})
    in_ranks(3, lambda _: adaptgrit.train(**sft, parallel=parallel).steps)
    for found, expected in zip(steps_of(sft["output_dir"]), steps_of(alone.output_dir), strict=True):
        assert (found["loss"], found["grad_norm"]) == pytest.approx((expected["loss"], expected["grad_norm"]), rel=1e-4)


@pytest.mark.parametrize("level", cases(["none", "blocks"], keep=["blocks"]))
@pytest.mark.parametrize("supervised_from", cases([300, 1], keep=[300]))
@pytest.mark.parametrize("copies_keys", [False, True])
def test_the_forecast_holds(copies_keys, level, supervised_from, sft, tmp_path, monkeypatch):
    monkeypatch.setattr(shared_attention, "is_on_gpu", lambda _: copies_keys)
    model = tiny.save_model(tmp_path / "base", "llama", intermediate_size=128, num_key_value_heads=4)
    run, generator = start_run(**sft | {"model": model}), random.Random(0)
    rows = [Tokens.masked_from([5] * 300 + generator.choices(range(300), k=20), supervised_from) for _ in range(64)]
    plan = MicrobatchPlan(1500, level)
    batch = prefixes.pack_sharing([rows[index] for index in run.model.split(rows, 1500, True)[0]], "cpu")
    costs, load = ModelCosts(run.spec, BACKENDS["cpu"]), StepSize.of(rows, (64,))
    with plan.applied_to(run.model):
        measured = measured_peak(lambda: run.model(batch, "lm_loss").backward())
    assert batch.shared
    assert measured < 1.05 * MicrobatchPlanner(costs, run.objectives["sft"], load, None, 1).cost(plan).peak


def test_the_gradients_of_a_rows_copies_are_summed_without_rounding_each_sum():
    states = torch.ones(1, 1, dtype=torch.bfloat16, requires_grad=True)
    shared_attention.copy_rows(states, torch.zeros(1024, dtype=torch.long)).backward(torch.ones(1024, 1).bfloat16())
    assert states.grad.item() == 1024


def test_micro_batches_grow_to_hold_several_rows_behind_a_long_prefix(sft, monkeypatch):
    monkeypatch.setattr(type(BACKENDS["cpu"]), "max_microbatch_tokens", 1024)
    system = {"role": "system", "content": tiny.sentence(random.Random(0), 600, 600)}
    rows = [{"messages": [system, *row["messages"]]} for row in tiny.chat_rows(32)]
    run = start_run(**sft | {"train_data": rows, "batch_size": 32, "generative_max_len": 1024})
    counts = tokens_run(run.model)
    compute_gradients(run, run.schedule.batch(1))
    assert len(counts) == 1
    assert counts[0] > BACKENDS["cpu"].max_microbatch_tokens


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=5)), st.integers(10, 200))
@example([], 10)
def test_every_token_has_the_row_of_an_equal_history(blocks, budget):
    sequences = [Tokens.masked_from(np.repeat(each, 9).tolist(), 20) for each in blocks]
    microbatches = prefixes.split_by_prefix(sequences, budget, most_sequences=4)
    assert sorted(index for each in microbatches for index in each) == list(range(len(sequences)))
    for indices in microbatches:
        batch = prefixes.pack_sharing([sequences[index] for index in indices], "cpu")
        assert len(indices) <= 4
        if batch.shared:
            assert len(batch.shared.computed) <= budget
            histories = [tuple(sequences[i].ids[: end + 1]) for i in indices for end in range(len(sequences[i]))]
            assert [histories[index] for index in batch.shared.computed[batch.shared.rows]] == histories
            assert torch.equal(torch.cat([group.key_rows for group in batch.shared.groups]), batch.shared.rows)
            visible, covered = torch.zeros(2, len(batch.shared.computed), len(batch.shared.computed))
            for rows in batch.shared.rows.split(batch.lengths):
                visible[rows[:, None], rows] = torch.ones(len(rows), len(rows)).tril()
            for block in batch.shared.blocks:
                ones = torch.ones_like(covered[block.queries, block.keys])
                covered[block.queries, block.keys] += ones.tril() if block.is_causal else ones
            assert torch.equal(covered, visible)


def test_eval_gives_the_stock_loss(llama):
    model = adaptgrit.load(llama)
    counts = tokens_run(model._engine.model)
    scores = adaptgrit.eval(model, rows_with_prefixes()[:-1])
    expected = PlainObjective(load_stock(llama), llama).loss_gen(rows_with_prefixes()[:-1])
    assert scores["loss_gen"] == pytest.approx(expected.item(), rel=1e-5)
    assert sum(counts) < 450


PREFIX = [1, *range(50, 80)]
PROMPTS = [[*PREFIX, 90, 91, 92, 93], [*PREFIX, 100], [*PREFIX, 110, 111]]


@pytest.mark.parametrize("family", cases(ALL_FAMILIES, keep=["llama", "mistral", "gpt2"]))
def test_a_batch_of_replies_equals_stock_transformers(family, model_of):
    check_batch_against_stock(model_of(family), PROMPTS, {"repetition_penalty": 20.0})


def test_a_batch_of_replies_runs_its_prefix_once(llama):
    engine = adaptgrit.load(llama)._engine
    counts = tokens_run(engine.model)
    engine.generate_ids(PROMPTS, DIVERSE)
    assert counts[:2] == [len(PREFIX), 3 * 4]


@pytest.mark.parametrize("family", cases(ALL_FAMILIES, keep=["gemma2"]))
def test_a_scheduler_shares_its_prefix_and_nothing_else(family, model_of):
    """The cache is so small that replies are set aside and start again."""
    engine = adaptgrit.load(model_of(family), micro_batch_tokens=128, attn="cccc")._engine
    prompts = [*PROMPTS, PREFIX, [*PREFIX[:-1], 7, 8], *PROMPTS]
    expected = [engine.generate_ids([prompt], DIVERSE)[0] for prompt in prompts]
    scheduler = Scheduler(engine, BatchingConfig(kv_cache_tokens=110), PREFIX)
    assert run_together(scheduler, [(prompt, DIVERSE) for prompt in prompts]) == expected
    scheduler = Scheduler(engine, BatchingConfig(), PREFIX)
    counts = tokens_run(engine.model)
    run_together(scheduler, [(prompt, DIVERSE) for prompt in prompts])
    num_fed_back = sum(min(len(reply), DIVERSE.max_new_tokens - 1) for reply in expected)
    num_shared = 0 if family in UNSHARED else 6 * len(PREFIX)
    assert sum(counts) == sum(map(len, prompts)) + num_fed_back - num_shared


def test_a_file_of_prompts_shares_what_most_of_them_open_with():
    assert prefixes.most_shared_prefix(PROMPTS) == PREFIX
    assert prefixes.most_shared_prefix([[2] * 40, *PROMPTS, [3] * 40]) == PREFIX
    assert prefixes.most_shared_prefix(PROMPTS[:1]) == []


def test_the_server_shares_the_templates_system_prompt_and_no_clients(tmp_path):
    # tests/gpu imports this module on machines that have no server and no client.
    from tests.support.serving import serving

    default = "{% if messages[0]['role'] != 'system' %}<|im_start|>system\n" + SYSTEM + "<|im_end|>\n{% endif %}"
    model = adaptgrit.load(tiny.save_model(tmp_path, "llama", tiny.build_tokenizer(template=default + tiny.CHATML)))
    question = [{"role": "user", "content": "why the lamp"}]
    with serving(model) as (_, client):
        counts = tokens_run(model._engine.model)

        def tokens_spared(messages):
            counts.clear()
            reply = client.chat.completions.create(model="tiny", messages=messages, max_tokens=1, temperature=0)
            return reply.usage.prompt_tokens - sum(counts)

        assert tokens_spared(question) == tokens_spared(question) > 36
        own = [{"role": "system", "content": f"{SYSTEM} basil"}, *question]
        assert tokens_spared(own) == tokens_spared(own) == 0
