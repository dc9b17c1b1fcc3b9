"""The simulated card's own rules. Those without the marker `simulated_gpu` check it against a real card too."""

from concurrent.futures import ThreadPoolExecutor

import bitsandbytes as bnb
import pytest
import torch
import torch.nn.functional as F

from adaptgrit.kernels.attention import Visibility, kernels_for, per_sequence
from adaptgrit.system.devices import DTYPES
from adaptgrit.utils.sizes import GIB, MIB
from benchmarks.gpu.managed_memory import forbid_oversubscription
from tests.support.reference import distance
from tests.support.simulated_cuda import counting_syncs, memory

pytestmark = pytest.mark.smoke

# Each takes a matrix on the device, and the same on the host.
REFUSED = {
    "a sum": lambda device, host: device + host,
    "a matmul": lambda device, host: device @ host,
    "cat": lambda device, host: torch.cat([device, host]),
    "a stack of scalars": lambda device, host: torch.stack([device.sum(), host.sum()]),
    "a sum into a host scalar": lambda device, host: host.sum().add_(device.sum()),
    "device indices into a host tensor": lambda device, host: host[device[0].long()],
    "host ids into an embedding": lambda device, host: F.embedding(host.long(), device),
    "a factory without a device": lambda device, host: device * torch.arange(4),
    "a matmul of two dtypes": lambda device, host: device.half() @ device,
    "numpy": lambda device, host: device.numpy(),
}
ALLOWED = {
    "a host scalar": lambda device, host: device * host.sum(),
    "host indices": lambda device, host: device[host[0].long()],
    "a copy": lambda device, host: device.copy_(host),
    "a tensor like another": lambda device, host: torch.zeros_like(device) + device.new_ones(4),
    "a parameter's data": lambda device, host: torch.nn.Linear(4, 4).cuda()(device),
    "an integer histogram": lambda device, host: torch.histc(device.int(), bins=2, min=0, max=1),
}


@pytest.mark.parametrize("case", REFUSED)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_what_cuda_refuses_raises(case, mode):
    with mode(), pytest.raises((RuntimeError, TypeError), match=r"device|dtype"):
        REFUSED[case](torch.ones(4, 4, device="cuda"), torch.ones(4, 4))


@pytest.mark.parametrize("case", ALLOWED)
def test_what_cuda_allows_stays_on_the_device(case):
    assert ALLOWED[case](torch.ones(4, 4, device="cuda"), torch.ones(4, 4)).device == torch.device("cuda", 0)


def test_a_gradient_lands_on_its_own_tensors_device():
    leaf = torch.ones(4, requires_grad=True)
    (moved := leaf.cuda()).retain_grad()
    (moved[:2] * 3).sum().backward()
    assert (leaf.grad.device.type, moved.grad.device.type) == ("cpu", "cuda")
    assert leaf.grad.tolist() == [3, 3, 0, 0]


def test_another_thread_is_checked_too():
    with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="same device"):
        pool.submit(lambda: torch.ones(2, device="cuda") + torch.ones(2)).result()


def test_the_device_has_its_own_random_stream():
    torch.manual_seed(0)
    host_state, first = torch.get_rng_state(), F.dropout(torch.ones(99, device="cuda"))
    assert torch.equal(torch.get_rng_state(), host_state)
    assert not torch.equal(F.dropout(torch.ones(99, device="cuda")), first)
    torch.cuda.manual_seed(0)
    assert torch.equal(F.dropout(torch.ones(99, device="cuda")), first)


def test_an_fp16_matmul_accumulates_in_fp32_and_overflows_at_the_end():
    ones = torch.ones(16, 4096, dtype=torch.float16, device="cuda")
    # A sum of ones in fp16 would stop at 2048.
    assert (ones @ ones.T).unique().tolist() == [4096]
    assert (16 * ones @ ones.T).isinf().all()


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("causal", [True, False])
def test_the_attention_kernels_equal_sdpa_on_the_host(causal, window, half):
    lengths, generator = (9, 4, 1), torch.Generator().manual_seed(0)
    *states, upstream = (torch.randn(14, heads, 16, generator=generator) for heads in (4, 2, 2, 4))

    def output_and_gradients(kernel, device, dtype):
        leaves = [x.to(device, dtype, copy=True).requires_grad_() for x in states]
        sees = Visibility(lengths, torch.tensor([0, 9, 13, 14], dtype=torch.int32, device=device), causal, window)
        output = kernel(*leaves, sees, 0.3)
        return [x.float().cpu() for x in (output, *torch.autograd.grad(output, leaves, upstream.to(output)))]

    expected = output_and_gradients(per_sequence, "cpu", torch.float32)
    for kernel in kernels_for(torch.cuda.get_device_capability(), DTYPES[half]).values():
        assert max(map(distance, output_and_gradients(kernel, "cuda", DTYPES[half]), expected)) < 0.02


@pytest.mark.simulated_gpu
@pytest.mark.parametrize(
    ("action", "num_syncs"),
    [
        (lambda x: x.sum().item(), 1),
        (lambda x: x.tolist(), 1),
        (lambda x: x.cpu(), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x.nonzero(), 1),
        (lambda x: torch.tensor([1], device="cuda"), 1),
        (lambda x: torch.ones(4).pin_memory().to("cuda", non_blocking=True), 0),
        (lambda x: (x @ x).exp(), 0),
    ],
)
def test_host_syncs_are_counted(action, num_syncs):
    x = torch.ones(4, device="cuda")
    with counting_syncs() as syncs:
        action(x)
    assert syncs.total() == num_syncs
    assert all(place == "gpu/test_simulation.py:<lambda>" for _, place in syncs)


@pytest.mark.simulated_gpu
def test_a_tensor_counts_until_its_last_view_is_dropped():
    before = torch.cuda.memory_allocated()
    view = torch.empty(MIB, dtype=torch.uint8, device="cuda")[:1]
    assert torch.cuda.memory_allocated() == before + MIB
    view.untyped_storage().resize_(2 * MIB)
    assert torch.cuda.memory_allocated() == before + 2 * MIB
    del view
    assert torch.cuda.memory_allocated() == before


@pytest.mark.simulated_gpu
def test_memory_taken_outside_the_allocator_shows_and_runs_out():
    free, reserved = torch.cuda.mem_get_info()[0], torch.cuda.memory_reserved()
    with memory.taken_outside(free - MIB):
        assert (torch.cuda.mem_get_info()[0], torch.cuda.memory_reserved()) == (MIB, reserved)
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(GIB, dtype=torch.uint8, device="cuda")
        with pytest.raises(RuntimeError, match="CUDA error: out of memory"):
            memory.take_outside(GIB)
    assert torch.cuda.mem_get_info()[0] == free


@pytest.mark.simulated_gpu
def test_paged_buffers_are_counted_and_never_freed():
    free, count = torch.cuda.mem_get_info()[0], len(memory.paged_allocations)
    buffer = bnb.functional.get_paged(MIB, dtype=torch.uint8)
    assert buffer.is_paged and buffer.is_cpu
    del buffer
    assert memory.paged_allocations[count:] == [MIB]
    assert torch.cuda.mem_get_info()[0] == free - MIB


@pytest.mark.simulated_gpu
def test_the_gpu_suite_refuses_to_oversubscribe_managed_memory(monkeypatch):
    monkeypatch.setattr(bnb.functional, "get_paged", bnb.functional.get_paged)
    forbid_oversubscription()
    with memory.taken_outside(torch.cuda.mem_get_info()[0] - MIB):
        with pytest.raises(RuntimeError, match="oversubscribe"):
            bnb.functional.get_paged(MIB, dtype=torch.float32)
        assert bnb.functional.get_paged(MIB, dtype=torch.uint8).is_paged
