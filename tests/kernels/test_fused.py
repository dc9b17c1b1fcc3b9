"""Each fused function against plain autograd, in fp64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from transformers.models.gpt_neox.modeling_gpt_neox import apply_rotary_pos_emb

from adaptgrit.kernels.elementwise import rms_norm, rotate
from adaptgrit.kernels.gated_mlp import GatedMlp, PlainGating, gated_mlp
from adaptgrit.kernels.lora_linear import LoraGroup, LoraLayerOperands, OperandCache, lora_linear

random = partial(torch.randn, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
# Each is a weight, a bias, an adapter's rank and its scale.
SIBLINGS = [(random(7, 6), random(7), 3, 1.5), (random(7, 6), None, 2, 1.0), (random(4, 6), random(4), 1, 0.5)]
DOWN = (random(6, 7), random(6), 3, 2.0)


def outcome(compute, inputs):
    torch.manual_seed(1)
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    y = compute(*leaves)
    return [y, *torch.autograd.grad(y.sin().sum(), leaves)]


def factors_for(layers):
    return [each for w, _, rank, _ in layers for each in (random(rank, w.shape[1]), random(len(w), rank))]


def group_of(layers, factors, stacks, cache=None):
    operands = [
        LoraLayerOperands(a, b, scale, lambda w=w: w, lambda bias=bias: bias, lambda out, w=w: out.copy_(w))
        for (w, bias, _, scale), a, b in zip(layers, factors[::2], factors[1::2], strict=True)
    ]
    return LoraGroup(operands, cache, stacks)


def plain_adapted(x, layers, factors, dropout=0.0):
    return [
        F.linear(x, w, bias) + scale * F.dropout(x, dropout) @ a.T @ b.T
        for (w, bias, _, scale), a, b in zip(layers, factors[::2], factors[1::2], strict=True)
    ]


@pytest.mark.parametrize(("count", "dropout"), [(1, 0.0), (1, 0.4), (3, 0.0)])
@pytest.mark.parametrize(("length", "stacks"), [(1, False), (20, False), (5, True)], ids=["added", "merged", "stacked"])
def test_lora_linear(count, dropout, length, stacks):
    layers = SIBLINGS[:count]
    inputs = random(2, length, 6), *factors_for(layers)
    found = outcome(lambda x, *own: torch.cat(lora_linear(x, group_of(layers, own, stacks), dropout), -1), inputs)
    expected = outcome(lambda x, *own: torch.cat(plain_adapted(x, layers, own, dropout), -1), inputs)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("activation", [F.silu, F.gelu])
@pytest.mark.parametrize(("length", "stacks"), [(1, False), (20, False), (5, True)], ids=["added", "merged", "stacked"])
def test_gated_mlp(activation, length, stacks):
    def fused(x, *own):
        groups = group_of(SIBLINGS[:2], own[:4], stacks), group_of([DOWN], own[4:], stacks)
        return gated_mlp(x, GatedMlp(*groups, PlainGating(activation)))

    def plain(x, *own):
        gate, up = plain_adapted(x, SIBLINGS[:2], own[:4])
        return plain_adapted(activation(gate) * up, [DOWN], own[4:])[0]

    inputs = random(2, length, 6), *factors_for([*SIBLINGS[:2], DOWN])
    torch.testing.assert_close(outcome(fused, inputs), outcome(plain, inputs))


def test_held_factors_last_one_step_and_gradients_add_up():
    cache, x, factors = OperandCache(), random(3, 6), [each.requires_grad_() for each in factors_for(SIBLINGS)]
    group = group_of(SIBLINGS, factors, True, cache)
    for _ in range(2):
        expected = torch.autograd.grad(2 * torch.cat(plain_adapted(x, SIBLINGS, factors), 1).sin().sum(), factors)
        for factor in factors:
            factor.grad = torch.zeros_like(factor)
        with cache.factors.holding(), cache.weights.holding(), cache.accumulating():
            for _ in range(2):
                torch.cat(lora_linear(x, group), 1).sin().sum().backward()
        torch.testing.assert_close([factor.grad for factor in factors], list(expected))
        for factor in factors:
            factor.data += 1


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
