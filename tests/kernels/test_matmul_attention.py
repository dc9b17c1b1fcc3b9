"""Attention by matmuls, against torch's own under an explicit mask in fp64."""

import pytest
import torch
import torch.nn.functional as F

from adaptgrit.kernels import matmul_attention as module
from adaptgrit.kernels.attention import Visibility
from adaptgrit.kernels.matmul_attention import MATMUL_ATTENTION, matmul_attention
from adaptgrit.kernels.shared_attention import SharedPrefixes, attend_with_prefixes
from adaptgrit.model.fastpaths import kernel_tests
from tests.support.reference import start_run

LENGTHS = (150, 1, 17, 30, 16, 145)


def masked_attention(query, key, value, sees, scale):
    blocks = []
    for own, total in zip(sees.lengths, sees.key_lengths or sees.lengths, strict=True):
        distance = torch.arange(total - own, total)[:, None] - torch.arange(total)
        blocks.append((distance >= 0) & (distance < (sees.window or total)) if sees.causal else distance < total)
    states = (x.transpose(0, 1) for x in (query, key, value))
    output = F.scaled_dot_product_attention(*states, torch.block_diag(*blocks), scale=scale, enable_gqa=True)
    return output.transpose(0, 1)


def worst_error(sees, num_key_heads, dtype, size=1.0):
    torch.manual_seed(0)
    shapes = [(sum(sees.lengths), 6, 8), *[(sum(sees.key_lengths or sees.lengths), num_key_heads, 8)] * 2]
    states, grad_output = [(size * torch.randn(shape)).to(dtype) for shape in shapes], torch.randn(shapes[0]).to(dtype)
    results = []
    for kernel, own_dtype in ((matmul_attention, dtype), (masked_attention, torch.float64)):
        leaves = [x.to(own_dtype).requires_grad_() for x in states]
        output = kernel(*leaves, sees, 0.3)
        results.append([output.detach(), *torch.autograd.grad(output, leaves, grad_output.to(own_dtype))])
    return max(float((found - expected).norm() / expected.norm()) for found, expected in zip(*results, strict=True))


@pytest.mark.parametrize("scores_per_tile", [2**12, 2**19])
@pytest.mark.parametrize("num_key_heads", [2, 6])
@pytest.mark.parametrize(
    "pattern",
    [
        {"causal": True},
        {"causal": False},
        {"causal": True, "window": 20},
        {"causal": True, "key_lengths": (150, 40, 33, 35, 100, 290)},
    ],
    ids=str,
)
def test_outputs_and_gradients_equal_masked_attention(pattern, num_key_heads, scores_per_tile, monkeypatch):
    monkeypatch.setattr(module, "_SCORES_PER_TILE", scores_per_tile)
    monkeypatch.setattr(module, "_tiles", module._tiles.__wrapped__)
    assert worst_error(Visibility(LENGTHS, None, **pattern), num_key_heads, torch.float32) < 1e-5


def test_shared_keys_are_read_where_they_are():
    prefixes = SharedPrefixes.of((150, 170, 41, 17, 30), (0, 140, 40, 0, 16), torch.device("cpu"))
    torch.manual_seed(0)
    states = [torch.randn(len(prefixes.computed), heads, 8, requires_grad=True) for heads in (6, 2, 2)]
    found = attend_with_prefixes(matmul_attention, *states, prefixes, None, 0.3)
    expected = masked_attention(states[0], *(each[prefixes.rows] for each in states[1:]), prefixes.sees, 0.3)
    grad_output = torch.randn_like(found)
    torch.testing.assert_close(*([y, *torch.autograd.grad(y, states, grad_output)] for y in (found, expected)))


def test_large_scores_are_not_rounded_to_bf16():
    assert worst_error(Visibility(LENGTHS, None, True), 2, torch.bfloat16, size=6.0) < 0.01


def test_a_step_with_shared_prefixes_has_the_same_gradient(flags, monkeypatch):
    def gradient():
        run = start_run(**flags, system="the lamp turns green when the basil has had its water " * 4)
        run.module.compute_gradients(run.schedule.batch(1))
        return run.module.optimizer.gradients, run.model.fast_paths

    expected, _ = gradient()
    monkeypatch.setattr(kernel_tests, "has_slow_attention", lambda: True)
    found, paths = gradient()
    assert paths["attention"] == MATMUL_ATTENTION
    assert "prefixes" in paths
    assert (found - expected).norm() < 1e-5 * expected.norm()
