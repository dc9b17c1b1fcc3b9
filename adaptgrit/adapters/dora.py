"""DoRA (Liu et al. 2024): each row of W + s B A is scaled to a trained norm.

It scales the adapted layer's output, so it goes with the fused and the plain layer alike. As in the paper and in PEFT,
no gradient flows through the rows' present norms.
"""

from typing import Any

import torch

from adaptgrit.adapters.factors import Factors
from adaptgrit.pretrained.nf4 import dense_weight


@torch.no_grad()
def row_norms(layer: Any, factors: Factors, scale: float) -> torch.Tensor:
    """Return the norm of each row of the adapted weight, with any fixed change, in fp32."""
    weight = dense_weight(layer.base_layer).to(torch.float32, copy=True)
    factors = factors.plus(layer.fixed_change, scale)
    return weight.addmm_(factors.b, factors.a, alpha=scale).norm(dim=1)


def rescale_output(factors: Factors, scale: float, layer: Any, inputs: object, output: torch.Tensor) -> torch.Tensor:
    """A forward hook that scales each output feature by its trained magnitude over its row's norm."""
    assert factors.magnitude is not None
    # The ratio stays near 1, where 16 bits would lose its change.
    excess = factors.magnitude / row_norms(layer, factors, scale).clamp_min(1e-12) - 1
    bias = layer.base_layer.bias
    return output.addcmul(output if bias is None else output - bias, excess.to(output.dtype))
