"""NF4 with double quantisation, through bitsandbytes."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import bitsandbytes as bnb
import torch
from torch import nn

from adaptgrit.kernels.lora_linear import frozen_linear
from adaptgrit.kernels.placement import is_on_gpu


@dataclass(frozen=True)
class Quantised:
    """A 4-bit weight: its packed codes and bitsandbytes' `QuantState`."""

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
    def has_unaligned_rows(self) -> bool:
        """Whether bitsandbytes' AVX-512 kernel would dequantise this weight with the wrong scales.

        The kernel assumes that every row starts a new quantisation block.
        """
        return self.codes.is_cpu and self.shape[1] % self.state.blocksize != 0

    def dequantise(self) -> torch.Tensor:
        """Return the dense [out, in] weight."""
        state = self.state
        if self.has_unaligned_rows:
            # Treat the weight as a single row, so that the kernel's assumption holds.
            state = copy.copy(state)
            state.shape = (1, self.shape.numel())
        return bnb.functional.dequantize_4bit(self.codes, state).view(self.shape)


def quantise(weight: torch.Tensor, dtype: torch.dtype) -> Quantised:
    """Quantise an [out, in] weight to NF4, computing in fp32. The result dequantises to `dtype`."""
    if weight.is_meta:
        # bitsandbytes caches the first lookup table that it builds for scales, so build it from a real tensor.
        bnb.functional.quantize_blockwise(torch.ones(256))
    codes, state = bnb.functional.quantize_4bit(
        weight.float().contiguous(), blocksize=64, compress_statistics=True, quant_type="nf4"
    )
    state.dtype = dtype
    return Quantised(codes, state)


def is_quantised(layer: nn.Module) -> bool:
    return isinstance(layer, bnb.nn.Linear4bit)


def dense_weight(layer: nn.Linear) -> torch.Tensor:
    """Return the [out, in] weight of a linear layer, dequantising it if the layer is 4-bit."""
    if is_quantised(layer):
        return Quantised(layer.weight.data, layer.quant_state).dequantise()
    return layer.weight


def weight_writer(layer: nn.Linear) -> Callable[[torch.Tensor], None] | None:
    """Return a function that dequantises the layer's weight into a given tensor, or None if that would need a copy.

    bitsandbytes has the kernel for GPUs only.
    """
    if not (is_quantised(layer) and is_on_gpu(layer.weight)):
        return None
    return lambda out: bnb.functional.dequantize_4bit(layer.weight.data, layer.quant_state, out=out)


def read_stored(
    codes: torch.Tensor, statistics: dict[str, torch.Tensor], dtype: torch.dtype, device: torch.device
) -> Quantised:
    """Rebuild a 4-bit weight from the tensors that bitsandbytes saved. The result dequantises to `dtype`."""
    state = bnb.functional.QuantState.from_dict(statistics, device)
    state.dtype = dtype
    return Quantised(codes.view(torch.uint8).view(-1, 1).to(device), state)


class _UnalignedLinear4bit(bnb.nn.Linear4bit):
    """A `Linear4bit` that dequantises through `Quantised`, for weights where `has_unaligned_rows` is true."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return frozen_linear(x.to(self.compute_dtype), partial(dense_weight, self), self.bias).to(x.dtype)


def build_layer(weight: Quantised) -> nn.Linear:
    """Return a bitsandbytes 4-bit linear layer, without a bias, around an already quantised weight."""
    out_features, in_features = weight.shape
    layer = (_UnalignedLinear4bit if weight.has_unaligned_rows else bnb.nn.Linear4bit)(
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
    # With this on, an eval-mode forward on some CPUs repacks the codes in place, which makes later gradients wrong.
    layer.support_avx512bf16_for_cpu = False
    return layer
