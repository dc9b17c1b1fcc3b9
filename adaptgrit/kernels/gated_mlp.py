"""Fuses a gated MLP's activation and down projection into one autograd function. The model's MLP is the reference."""

from collections.abc import Callable
from typing import Any

import torch

from adaptgrit.kernels.lora_linear import FrozenLinear

# Computes activation(gate) * up, differentiably. Its backward pass may overwrite both inputs.
Gating = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class _GatedDown(torch.autograd.Function):
    """Computes y = down(h), with h = activation(gate) * up.

    Plain autograd saves four tensors of the MLP's intermediate size: gate, its activation, up and h. This saves only
    gate and up, and recomputes h in the backward pass, which needs no matmul.
    """

    @staticmethod
    def forward(
        ctx: Any,
        gate: torch.Tensor,
        up: torch.Tensor,
        a: torch.Tensor,
        b: torch.Tensor,
        down: FrozenLinear,
        gating: Gating,
    ) -> torch.Tensor:
        hidden = gating(gate, up)
        y, low = down.forward(hidden, hidden, a, b)
        ctx.save_for_backward(gate, up, low, a, b)
        ctx.down, ctx.gating = down, gating
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gate, up, low, a, b = ctx.saved_tensors
        inputs = (gate.detach().requires_grad_(), up.detach().requires_grad_())
        with torch.enable_grad():
            hidden = ctx.gating(*inputs)
        grad_low, grad_a, grad_b = ctx.down.backward_adapter(grad_y, hidden, low, b)
        grad_gate, grad_up = torch.autograd.grad(hidden, inputs, ctx.down.backward_input(grad_y, grad_low, a, b))
        return grad_gate, grad_up, grad_a, grad_b, None, None


def gated_down(
    gate: torch.Tensor, up: torch.Tensor, a: torch.Tensor, b: torch.Tensor, down: FrozenLinear, gating: Gating
) -> torch.Tensor:
    """Return down(gating(gate, up)), where `down` has the LoRA factors `a` and `b`. Inputs are [..., intermediate]."""
    rows = (states.reshape(-1, states.shape[-1]) for states in (gate, up))
    return _GatedDown.apply(*rows, a, b, down, gating).view(*gate.shape[:-1], len(b))
