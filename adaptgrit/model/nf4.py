"""NF4 with double quantisation, through bitsandbytes."""

from dataclasses import dataclass
from typing import Any

import bitsandbytes as bnb
import torch
from torch import nn


@dataclass(frozen=True)
class Quantised:
    codes: torch.Tensor
    state: Any

    def dequantise(self) -> torch.Tensor:
        return bnb.functional.dequantize_4bit(self.codes, self.state)


def quantise(weight: torch.Tensor, dtype: torch.dtype) -> Quantised:
    """Quantise an [out, in] weight from fp32; it dequantises to `dtype`."""
    codes, state = bnb.functional.quantize_4bit(
        weight.float().contiguous(), blocksize=64, compress_statistics=True, quant_type="nf4"
    )
    state.dtype = dtype
    return Quantised(codes, state)


def build_layer(weight: Quantised) -> nn.Linear:
    out_features, in_features = weight.state.shape
    layer = bnb.nn.Linear4bit(
        in_features, out_features, bias=False, compute_dtype=weight.state.dtype, quant_type="nf4", device="meta"
    )
    layer.weight = bnb.nn.Params4bit(
        weight.codes, quant_state=weight.state, quant_type="nf4", module=layer, bnb_quantized=True
    )
    layer.quant_state = weight.state
    # Left on, an evaluation pass on some CPUs repacks the codes in place, and gradients after it are wrong.
    layer.support_avx512bf16_for_cpu = False
    return layer
