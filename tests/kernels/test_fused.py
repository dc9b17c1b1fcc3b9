"""Each fused function against plain autograd, in fp64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from transformers.models.gpt_neox.modeling_gpt_neox import apply_rotary_pos_emb

from adaptgrit.kernels.gated_mlp import gated_down
from adaptgrit.kernels.lora_linear import FrozenLinear, lora_linear
from adaptgrit.kernels.rms_norm import rms_norm
from adaptgrit.kernels.rotary import rotate

random = partial(torch.randn, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
WEIGHT, BIAS = random(7, 6), random(7)
FROZEN = FrozenLinear(lambda: WEIGHT, lambda: BIAS, 1.5)


def outcome(compute, inputs):
    torch.manual_seed(1)
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    y = compute(*leaves)
    return [y, *torch.autograd.grad(y.sin().sum(), leaves)]


def plain_adapted(x, a, b, dropout=0.0):
    return F.linear(x, WEIGHT, BIAS) + 1.5 * F.dropout(x, dropout) @ a.T @ b.T


@pytest.mark.parametrize("dropout", [0.0, 0.4])
@pytest.mark.parametrize("length", [5, 20], ids=["added", "folded"])
def test_lora_linear(dropout, length):
    inputs = random(2, length, 6), random(3, 6), random(7, 3)
    found = outcome(partial(lora_linear, frozen=FROZEN, dropout=dropout), inputs)
    torch.testing.assert_close(found, outcome(partial(plain_adapted, dropout=dropout), inputs))


@pytest.mark.parametrize("activation", [F.silu, F.gelu])
def test_gated_down(activation):
    inputs = random(2, 5, 6), random(2, 5, 6), random(3, 6), random(7, 3)
    found = outcome(partial(gated_down, down=FROZEN, gating=lambda gate, up: activation(gate) * up), inputs)
    torch.testing.assert_close(found, outcome(lambda g, up, a, b: plain_adapted(activation(g) * up, a, b), inputs))


def test_rms_norm():
    inputs, scale = [random(2, 5, 3, 6).transpose(1, 2)], random(6)
    found = outcome(lambda x: rms_norm(x, scale, 0.1), inputs)
    torch.testing.assert_close(found, outcome(lambda x: F.rms_norm(x, (6,), scale, 0.1), inputs))


@pytest.mark.parametrize("width", [8, 4])
def test_rotation(width):
    inputs, angles = (random(2, 5, 4, 8).transpose(1, 2), random(2, 2, 5, 8)), random(2, 5, width // 2).repeat(1, 1, 2)
    found, expected = (
        outcome(lambda q, k, turn=turn: torch.cat(turn(q, k, angles.cos(), angles.sin()), dim=1), inputs)
        for turn in (rotate, apply_rotary_pos_emb)
    )
    torch.testing.assert_close(found, expected)
