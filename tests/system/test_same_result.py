"""Several processes, replicated or sharded, against one."""

import shutil

import pytest
import torch

import adaptgrit
from adaptgrit.kernels import activations
from adaptgrit.model.adapters import pissa
from adaptgrit.model.grit import GritModel
from adaptgrit.objectives.runner import MicrobatchPlan
from adaptgrit.system.distributed import World, joining_world
from adaptgrit.training import set_up
from tests.support import tiny
from tests.support.ranks import in_ranks, steps_of, stored
from tests.support.reference import cases, distance, start_run

PLANS = {
    "replay": MicrobatchPlan(40),
    "keep": MicrobatchPlan(40, kept_tokens=10_000),
    "blocks": MicrobatchPlan(40, "blocks", 10_000),
    "offload": MicrobatchPlan(60, "offload", 70),
}
MATRIX = [
    f"{family}-{bits}-{size}-{parallel}-replay"
    for family in ("llama", "bloom")
    for bits in (4, 16)
    for size in (2, 3)
    for parallel in ("replicate", "shard")
]
MATRIX += [
    f"llama-4-2-{parallel}-{plan}" for parallel in ("replicate", "shard") for plan in ("keep", "blocks", "offload")
]
MATRIX += [f"{family}-16-2-shard-keep" for family in ("mistral", "gpt2", "gemma2", "mixtral", "opt")]
MATRIX += [f"{family}-4-2-shard-blocks" for family in tiny.RECENT_FAMILIES]
MATRIX += ["qwen3-moe-4-3-replicate-replay", "gpt-oss-16-3-shard-offload"]


def train_in(size, flags):
    outcomes = in_ranks(size, lambda _: adaptgrit.train(**flags).after)
    assert all(isinstance(outcome, dict) for outcome in outcomes), outcomes
    assert all(outcome == outcomes[0] for outcome in outcomes)
    return outcomes[0]


@pytest.mark.parametrize(
    "case",
    cases(MATRIX, keep=["llama-4-3-shard-replay", "bloom-16-3-replicate-replay", "llama-4-2-shard-offload"]),
)
def test_losses_gradients_and_scores_are_those_of_one_process(case, flags, model_of, tmp_path, monkeypatch):
    """A step has two chats, so a third rank has none. At rate 0, Adam's first moment is a sum of gradients."""
    family, bits, size, parallel, plan = case.rsplit("-", 4)
    flags |= {"model": model_of(family), "bits": bits, "init": "pissa", "learning_rate": 0, "max_grad_norm": 0}
    flags |= {"batch_size": 4, "generative_batch_size": 2, "eval_data": [tiny.pair_rows(5, 1), tiny.chat_rows(1, 1)]}
    alone = adaptgrit.train(**flags | {"output_dir": tmp_path / "alone"})
    monkeypatch.setattr(activations, "TILE_TOKENS", 16)
    monkeypatch.setattr(set_up, "choose_plans", lambda planner, _: dict.fromkeys(planner.workload.loads, PLANS[plan]))

    assert train_in(int(size), flags | {"parallel": parallel}) == pytest.approx(alone.after, rel=1e-5)
    folders = flags["output_dir"], alone.output_dir
    for found, expected in zip(*map(steps_of, folders), strict=True):
        for key in ("loss_emb", "loss_gen", "grad_norm", "grad_ratio", "tokens"):
            assert found[key] == pytest.approx(expected[key], rel=1e-5)
    assert distance(*(stored(folder, 2, "optimizer")["first_moment"] for folder in folders)) < 1e-5
    assert adaptgrit.merge(flags["output_dir"], tmp_path / "merged").verified


@pytest.mark.parametrize("parallel", cases(["replicate", "shard"], keep=["shard"]))
def test_a_rank_without_any_text_to_embed(parallel, flags, tmp_path):
    rows = tiny.pair_rows(2)
    flags |= {"train_data": rows, "batch_size": 1, "temperature": 1, "learning_rate": 0}
    alone = adaptgrit.train(**flags | {"output_dir": tmp_path / "alone"}).output_dir
    train_in(4, flags | {"parallel": parallel})
    assert distance(*(stored(f, 2, "optimizer")["first_moment"] for f in (flags["output_dir"], alone))) < 1e-5


@pytest.mark.slow
def test_a_resume_on_another_process_count_agrees_to_rounding(flags, tmp_path):
    flags |= {"max_steps": 4, "save_steps": 2, "learning_rate": 1e-3, "batch_size": 4, "bits": 4, "init": "pissa"}
    whole = adaptgrit.train(**flags).output_dir
    stopped = shutil.copytree(whole, tmp_path / "stopped", ignore=shutil.ignore_patterns("checkpoint-4"))
    train_in(2, {"output_dir": stopped, "resume": True, "parallel": "shard"})
    assert [line["loss"] for line in steps_of(stopped)] == pytest.approx([s["loss"] for s in steps_of(whole)], rel=1e-5)
    torch.testing.assert_close(*(stored(folder, 4, "factors") for folder in (stopped, whole)), rtol=0, atol=1e-5)


def frozen_bytes(model):
    """Of the storage that is really allocated, with the embedding taken to be tied to the head."""
    tensors = [getattr(p, "_local_tensor", p) for p in model.parameters() if not p.requires_grad]
    tensors += [layer.quant_state.absmax for layer in model.modules() if hasattr(layer, "quant_state")]
    tensors += [model.sharded_head.shard] if model.sharded_head else []
    return sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}.values())


@pytest.mark.parametrize("bits", cases([16, 4], keep=[4]))
def test_each_of_two_ranks_holds_half_the_base_and_does_half_the_svds(bits, flags, tmp_path, monkeypatch):
    flags |= {"model": tiny.save_model(tmp_path / "base", "llama", num_hidden_layers=6), "bits": bits, "init": "pissa"}
    whole = frozen_bytes(start_run(**flags).model)
    splits, real = [], pissa.PissaSplitter.split
    monkeypatch.setattr(
        pissa.PissaSplitter, "split", lambda self, name, *rest: splits.append(name) or real(self, name, *rest)
    )

    def hold(_):
        with joining_world() as world:
            run = start_run(world, **flags, parallel="shard")
            return frozen_bytes(run.model), list(filter(None, splits))

    (first, first_splits), (second, second_splits) = in_ranks(2, hold)
    assert 0.5 <= first / whole == second / whole < 0.53
    assert len({*first_splits, *second_splits}) == len(first_splits) + len(second_splits) == 42
    assert abs(len(first_splits) - len(second_splits)) <= 2


@pytest.mark.parametrize("failing", cases(["embed", "lm_loss"], keep=["embed"]))
def test_memory_that_runs_out_on_one_rank_has_all_redo_the_step(failing, flags, tmp_path, monkeypatch):
    flags |= {"learning_rate": 1e-3, "micro_batch_tokens": 64}
    alone = adaptgrit.train(**flags | {"output_dir": tmp_path / "alone"}).output_dir
    real, failures = GritModel.forward, [torch.OutOfMemoryError("CUDA out of memory")]

    def forward(self, batch, task, *rest):
        if failures and task == failing and self.training and torch.is_grad_enabled() and not batch.ids.is_meta:
            raise failures.pop()
        return real(self, batch, task, *rest)

    def train(rank):
        if rank == 1:
            monkeypatch.setattr(GritModel, "forward", forward)
        return adaptgrit.train(**flags).num_steps, len(failures)

    assert in_ranks(2, train) == [(2, 1), (2, 0)]
    assert distance(*(stored(f, 2, "optimizer")["first_moment"] for f in (flags["output_dir"], alone))) < 1e-4


def test_sharded_codes_are_never_held_as_16_bit_floats(flags, model_of, tmp_path):
    """CUDA's copy of those would alter the codes that spell NaN. Mixtral's router is a dense matrix beside them."""
    flags |= {"model": model_of("mixtral"), "bits": 4, "dtype": "bf16", "parallel": "shard"}
    alone = start_run(**flags).reference_outputs.untrained["logits"]

    def inspect(_):
        with joining_world() as world:
            run = start_run(world, **flags)
            types = {layer.base_layer.weight.dtype for layer in run.adapters.layers.values()}
            return types, torch.equal(run.reference_outputs.untrained["logits"], alone)

    assert in_ranks(2, inspect) == [({torch.float32}, True)] * 2


def test_work_is_balanced_by_tokens():
    lengths = [500, 20, 480, 30, 10, 300, 310, 5]
    shares = [World(rank, 2).local_share(lengths) for rank in (0, 1)]
    assert sorted(shares[0] + shares[1]) == list(range(8))
    assert abs(sum(lengths[i] for i in shares[0]) - sum(lengths[i] for i in shares[1])) <= 5


@pytest.mark.parametrize("parallel", cases(["replicate", "shard"], keep=["shard"]))
def test_the_attention_sink_is_that_of_one_process(parallel, flags, tmp_path):
    flags |= {"model": tiny.save_model_with_sink(tmp_path / "base"), "use_dora": True, "learning_rate": 0}
    alone = adaptgrit.train(**flags | {"output_dir": tmp_path / "alone"})
    train_in(2, flags | {"parallel": parallel})
    for name in ("sink", "factors"):
        torch.testing.assert_close(stored(flags["output_dir"], 2, name), stored(alone.output_dir, 2, name))
