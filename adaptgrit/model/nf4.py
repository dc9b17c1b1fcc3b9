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

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.state.shape)

    @property
    def nbytes(self) -> int:
        scales = self.state.absmax.nbytes + (self.state.state2.absmax.nbytes if self.state.nested else 0)
        return self.codes.nbytes + scales

    def dequantise(self) -> torch.Tensor:
        return bnb.functional.dequantize_4bit(self.codes, self.state)


def quantise(weight: torch.Tensor, dtype: torch.dtype) -> Quantised:
    """Quantise an [out, in] weight from fp32; it dequantises to `dtype`."""
    if weight.is_meta:
        # bitsandbytes keeps its first table of scales for all later calls, so that one must have values.
        bnb.functional.quantize_blockwise(torch.ones(256))
    codes, state = bnb.functional.quantize_4bit(
        weight.float().contiguous(), blocksize=64, compress_statistics=True, quant_type="nf4"
    )
    state.dtype = dtype
    return Quantised(codes, state)


def dense_weight(layer: nn.Linear) -> torch.Tensor:
    """The [out, in] weight of a plain or a quantised layer."""
    if isinstance(layer, bnb.nn.Linear4bit):
        return Quantised(layer.weight.data, layer.quant_state).dequantise()
    return layer.weight


def read_stored(
    codes: torch.Tensor, statistics: dict[str, torch.Tensor], dtype: torch.dtype, device: torch.device
) -> Quantised:
    """A weight that bitsandbytes saved, to dequantise to `dtype`."""
    state = bnb.functional.QuantState.from_dict(statistics, device)
    state.dtype = dtype
    return Quantised(codes.view(torch.uint8).view(-1, 1).to(device), state)


def build_layer(weight: Quantised) -> nn.Linear:
    out_features, in_features = weight.shape
    layer = bnb.nn.Linear4bit(
        in_features,
        out_features,
        bias=False,
        compute_dtype=weight.state.dtype,
        quant_type=weight.state.quant_type,
        device="meta",
    )
    layer.weight = bnb.nn.Params4bit(
        weight.codes, quant_state=weight.state, quant_type=weight.state.quant_type, module=layer, bnb_quantized=True
    )
    layer.quant_state = weight.state
    # Left on, an evaluation pass on some CPUs repacks the codes in place, and gradients after it are wrong.
    layer.support_avx512bf16_for_cpu = False
    return layer
