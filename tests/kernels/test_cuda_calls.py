"""The CUDA kernels' calls, as far as they can be followed without a GPU."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from adaptgrit.kernels import attention
from adaptgrit.kernels.attention import Visibility, flash, kernels_for, memory_efficient, per_sequence

LENGTHS = (9, 4, 1)


def states(*heads, device="meta", dtype=torch.bfloat16):
    return [torch.randn(sum(LENGTHS), count, 16, device=device, dtype=dtype, requires_grad=True) for count in heads]


def visibility(causal, window=None, device="meta"):
    return Visibility(LENGTHS, torch.tensor([0, 9, 13, 14], dtype=torch.int32).to(device), causal, window)


def shapes_flow_back(outputs, inputs):
    gradients = torch.autograd.grad(outputs, inputs, [torch.empty_like(output) for output in outputs])
    return [(gradient.shape, gradient.dtype) for gradient in gradients] == [(x.shape, x.dtype) for x in inputs]


@pytest.mark.parametrize(
    ("capability", "dtype", "expected"),
    [
        (None, torch.float32, []),
        ((7, 5), torch.float16, [memory_efficient]),
        ((8, 0), torch.bfloat16, [flash, memory_efficient]),
        ((9, 0), torch.float32, [memory_efficient]),
    ],
)
def test_kernels_are_chosen_by_compute_capability(capability, dtype, expected):
    assert list(kernels_for(capability, dtype).values()) == expected


@pytest.mark.parametrize("kernel", [flash, memory_efficient])
@pytest.mark.parametrize(("causal", "window"), [(True, None), (False, None), (True, 3)])
def test_torchs_operators_accept_the_calls(kernel, causal, window):
    inputs = states(4, 2, 2)
    output = kernel(*inputs, visibility(causal, window), 0.3)
    assert output.shape == inputs[0].shape
    # torch's own meta function for the memory-efficient gradient does not match that operator's schema.
    assert output.requires_grad if kernel is memory_efficient else shapes_flow_back([output], inputs)


def flash_as_documented(query, key, value, starts, _, longest, __, *, scale, window_size):
    """torch 2.11's signature, where query i sees keys i - left to i + right and -1 sets no bound."""
    left, right = (longest if reach < 0 else reach for reach in window_size)
    outputs = []
    for start, end in itertools.pairwise(starts.tolist()):
        offset = torch.arange(end - start)[None] - torch.arange(end - start)[:, None]
        q, k, v = (x[start:end].transpose(0, 1) for x in (query, key, value))
        outputs.append(F.scaled_dot_product_attention(q, k, v, (-left <= offset) & (offset <= right), scale=scale))
    return torch.cat(outputs, dim=1).transpose(0, 1)


@pytest.mark.parametrize("window", [None, 3, 100])
@pytest.mark.parametrize("causal", [True, False])
def test_flash_is_asked_for_the_right_window(causal, window, monkeypatch):
    monkeypatch.setattr(attention, "varlen_attn", flash_as_documented)
    monkeypatch.setattr(attention, "_FLASH_TAKES_GROUPS", False)
    arguments = (*states(4, 2, 2, device="cpu", dtype=torch.float32), visibility(causal, window, "cpu"), 0.3)
    torch.testing.assert_close(flash(*arguments), per_sequence(*arguments))


@pytest.mark.parametrize("window", [None, 100])
def test_bidirectional_flash_is_given_a_window_that_rules_out_cudnn(window, monkeypatch):
    """torch 2.14 may choose cuDNN for (-1, -1) alone. Flash attention drops a window that covers every sequence."""
    windows = []
    monkeypatch.setattr(
        attention, "varlen_attn", lambda query, *_, window_size, **__: windows.append(window_size) or query
    )
    flash(*states(4, 4, 4), visibility(causal=False, window=window), 0.3)
    assert min(windows[0]) >= max(LENGTHS)
