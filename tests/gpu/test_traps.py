"""What CUDA's libraries do behind torch's back: their own choice of kernel, and memory that no tensor shows."""

import gc
import json
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.nn.attention import varlen

import adaptgrit
from adaptgrit.kernels import attention
from adaptgrit.system import distributed
from adaptgrit.system.environment import Placement
from adaptgrit.training import set_up
from adaptgrit.utils.sizes import GIB, MIB
from tests.support import tiny
from tests.support.ranks import free_port, stored
from tests.support.reference import distance, start_run
from tests.support.simulated_cuda import memory
from tests.training.test_saving import before_step


def train(flags, **options):
    return adaptgrit.train(**flags | options, num_processes=1).output_dir


@pytest.mark.smoke("l4")
def test_cudnn_attention_is_off_in_every_forward_pass_and_on_again_afterwards(flags):
    seen = []
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda _, inputs: seen.extend(
            torch.backends.cuda.cudnn_sdp_enabled() for x in inputs[:1] if getattr(x, "is_cuda", False)
        )
    ):
        model = adaptgrit.load(train(flags, max_steps=1))
        model.encode("why a leaf")
        list(model.generate("why a leaf", max_new_tokens=2, stream=True))
    assert set(seen) == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("taken", [0, 2 * GIB])
def test_the_allocators_cap_leaves_room_for_cudas_libraries(taken, flags, monkeypatch):
    """`taken` is what they, or another program, take while the model loads."""
    assemble = set_up.build_model
    monkeypatch.setattr(set_up, "build_model", lambda *given: (memory.take_outside(taken), assemble(*given))[1])
    monkeypatch.setattr(memory, "fraction", 1.0)
    with memory.taken_outside():
        start_run(**flags)
        never_torchs = memory.capacity * (1 - memory.fraction) - memory.outside - sum(memory.paged_allocations)
    assert 255 * MIB < never_torchs < GIB


def test_nccl_is_bound_to_its_device_and_has_run_each_collective_before_memory_is_measured(monkeypatch):
    calls = []

    def record(name):
        real = getattr(dist, name)
        monkeypatch.setattr(dist, name, lambda *a, **k: (calls.append((name, k.get("device_id"))), real(*a, **k))[1])

    for name in ("init_process_group", "all_reduce", "all_gather"):
        record(name)
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    distributed._connect(Placement())
    dist.destroy_process_group()
    assert set(calls) == {("init_process_group", torch.device("cuda", 0)), ("all_reduce", None), ("all_gather", None)}


@pytest.mark.parametrize(
    ("variable", "expected"), [(None, ["True", "step", "False"]), ("PYTORCH_CUDA_ALLOC_CONF", ["step"])]
)
def test_segments_expand_during_a_run_unless_the_user_has_set_the_allocator(variable, expected, flags, monkeypatch):
    events, real = [], torch._C._accelerator_setAllocatorSettings
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    if variable:
        monkeypatch.setenv(variable, "max_split_size_mb:512")
    monkeypatch.setattr(
        torch._C,
        "_accelerator_setAllocatorSettings",
        lambda setting: (events.append(setting.removeprefix("expandable_segments:")), real(setting)),
    )
    before_step(monkeypatch, lambda _: events.append("step"))
    train(flags, max_steps=1)
    assert events == expected


@pytest.mark.real_gpu(reason="the simulated allocator has no segments")
def test_a_step_allocates_from_expandable_segments(flags, monkeypatch):
    segments = []
    before_step(monkeypatch, lambda _: segments.extend(torch.cuda.memory_snapshot()))
    train(flags, max_steps=1)
    assert any(segment["is_expandable"] for segment in segments)


def skewed_batch(num_heads, head_dim):
    """299 short texts and one of 512 tokens, to which the memory-efficient kernel's workspace pads them all."""
    lengths = (8,) * 150 + (512,) + (8,) * 149
    edges = torch.tensor([0, *lengths]).cumsum(0).to("cuda", torch.int32)
    states = torch.randn(3, sum(lengths), num_heads, head_dim, generator=torch.Generator().manual_seed(0))
    return states.cuda().requires_grad_(), attention.Visibility(lengths, edges, causal=False)


@pytest.mark.smoke("t4")
def test_a_skewed_batch_is_attended_in_calls_of_bounded_workspace(monkeypatch):
    (states, sees), padded_tokens = skewed_batch(2, 8), []
    real = torch.ops.aten._efficient_attention_forward

    def spy(query, key, value, bias, edges, _, longest, *rest, **options):
        padded_tokens.append((len(edges) - 1) * longest)
        return real(query, key, value, bias, edges, _, longest, *rest, **options)

    spy.default = real.default
    monkeypatch.setattr(torch.ops.aten, "_efficient_attention_forward", spy)
    found = attention.memory_efficient(*states, sees, 8**-0.5)
    texts = states.transpose(1, 2).split(sees.lengths, dim=2)
    expected = torch.cat([torch.nn.functional.scaled_dot_product_attention(*text) for text in texts], 1).transpose(0, 1)
    assert max(padded_tokens) <= 8192
    assert distance(found, expected) < 1e-4
    assert distance(*(torch.autograd.grad(output.square().sum(), states)[0] for output in (found, expected))) < 1e-4


@pytest.mark.real_gpu(reason="the simulated kernel has no workspace")
def test_the_workspace_of_a_skewed_batch_stays_within_its_forecast():
    states, sees = skewed_batch(32, 128)
    output = attention.memory_efficient(*states.half(), sees, 128**-0.5)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    output.sum().backward()
    allowed = attention.memory_efficient_workspace_bytes(512, 32, 128) + 3 * states.nbytes
    assert torch.cuda.max_memory_allocated() - before < allowed


def test_the_forecast_counts_that_workspace(flags):
    """fp32 has no flash attention on any card."""
    run = start_run(**flags, dtype="fp32")
    costs, config = run.memory._planner.costs, run.model.config
    # The kernel sums in fp32, for up to 8,192 padded tokens a call, with each head padded to 64.
    assert costs.of_microbatch("embed", "none", 16, 16, True).peak > 4 * 8192 * config.num_attention_heads * 64


def test_a_bf16_run_that_reconnects_to_a_t4_goes_on_in_fp16(require_dtype, cli, flags, monkeypatch, tmp_path):
    require_dtype("bf16")
    folder = train(flags, bits=4, init="pissa")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (7, 5))
    status, _, errors = cli("train", output_dir=folder, resume=True, max_steps=3)
    assert (status, "was trained in bf16 and goes on in fp16" in errors) == (0, True), errors
    assert json.loads((folder / "checkpoint-3" / "state.json").read_text())["loss_scale"] > 1
    assert adaptgrit.merge(folder, tmp_path / "merged").verified


def test_a_second_run_in_a_process_takes_no_more_managed_memory(flags, monkeypatch, tmp_path):
    import bitsandbytes as bnb

    model = tiny.save_model(tmp_path / "wide", "llama", hidden_size=64, intermediate_size=1024)
    flags |= {"model": model, "lora_r": 16, "optim": "paged_adamw_32bit", "dtype": "fp32"}
    assert start_run(**flags).optimizer.paged_bytes > 0
    gc.collect()
    first = train(flags, output_dir=tmp_path / "first")
    allocations, real = [], bnb.functional.get_paged
    monkeypatch.setattr(bnb.functional, "get_paged", lambda *a, **k: (allocations.append(a), real(*a, **k))[1])
    second = train(flags, output_dir=tmp_path / "second")
    assert not allocations
    assert distance(*(stored(folder, 2, "optimizer")["second_moment"] for folder in (first, second))) < 1e-3


def test_flash_attention_runs_both_passes_where_torch_prefers_cudnn(require_dtype, monkeypatch):
    require_dtype("bf16")
    if not hasattr(varlen, "_can_use_cudnn"):
        pytest.skip("this torch never chooses cuDNN")
    can_use_cudnn = varlen._can_use_cudnn

    def on_an_h100(query, *rest):
        # Inside an operator, a simulated tensor is the CPU tensor that it really is.
        on_card = SimpleNamespace(
            is_cuda=True, device=query.device, dtype=query.dtype, shape=query.shape, size=query.size
        )
        return can_use_cudnn(on_card, *rest)

    monkeypatch.setattr(varlen, "_should_use_cudnn", lambda _: True)
    monkeypatch.setattr(varlen, "_can_use_cudnn", on_an_h100)
    for name in ("_cudnn_attention_forward", "_cudnn_attention_backward"):
        monkeypatch.setattr(torch.ops.aten, name, lambda *_, **__: pytest.fail("cuDNN was called"))
    states = torch.randn(3, 200, 2, 16, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    edges = torch.tensor([0, 200], device="cuda", dtype=torch.int32)
    attention.flash(*states, attention.Visibility((200,), edges, causal=False), 0.25).sum().backward()
    assert states.grad.isfinite().all()
