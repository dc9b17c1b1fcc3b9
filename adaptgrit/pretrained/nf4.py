"""NF4 with double quantisation, through bitsandbytes."""

import copy
from dataclasses import dataclass
from typing import Any

import bitsandbytes as bnb
import torch
import torch.nn.functional as F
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

    @property
    def is_misread(self) -> bool:
        """bitsandbytes' AVX-512 kernel takes each row to start a block, and else applies the wrong scales."""
        return self.codes.is_cpu and self.shape[1] % self.state.blocksize != 0

    def dequantise(self) -> torch.Tensor:
        state = self.state
        if self.is_misread:
            state = copy.copy(state)
            state.shape = (1, self.shape.numel())
        return bnb.functional.dequantize_4bit(self.codes, state).view(self.shape)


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


class _FrozenProduct(torch.autograd.Function):
    """Dequantises again going backward, so that no dense weight is kept."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, layer: nn.Linear) -> torch.Tensor:
        ctx.layer = layer
        return F.linear(x, dense_weight(layer), layer.bias)

    @staticmethod
    def backward(ctx: Any, grad_y: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad_y @ dense_weight(ctx.layer), None


class _MisreadLayer(bnb.nn.Linear4bit):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _FrozenProduct.apply(x.to(self.compute_dtype), self).to(x.dtype)


def build_layer(weight: Quantised) -> nn.Linear:
    out_features, in_features = weight.shape
    layer = (_MisreadLayer if weight.is_misread else bnb.nn.Linear4bit)(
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
