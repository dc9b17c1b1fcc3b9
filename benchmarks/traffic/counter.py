"""Counts what code would ask of a GPU, by running it on the meta device.

A launch is one torch operator that touches device memory, or one Triton kernel. Its traffic is each of its tensors,
once for being read and once for being written. So caches count as perfect within a launch, and as absent between
launches. What happens inside an operator is not seen: flash attention's backward pass is one launch, with no workspace.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import bitsandbytes  # noqa: F401  Registers its operators.
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.traffic.triton_kernels import accessed_tensors, intercepting_launches
from benchmarks.traffic.values import IntegerValues, tensors_in

aten, bnb = torch.ops.aten, torch.ops.bitsandbytes
MATMUL, ATTENTION = "frozen matmuls", "attention"
_MATMULS = {aten.mm, aten.addmm, aten.addmm_, aten.bmm}
# A matrix product with a side this short is an adapter's.
_LARGEST_RANK = 64
_NO_LAUNCH = {aten._unsafe_view, aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.lift_fresh}
_NO_LAUNCH |= {aten.new_empty_strided, aten._local_scalar_dense}
# These never read their first argument.
_OVERWRITE = {aten.copy_, aten.zero_, aten.fill_}
_TAKE_A_SHAPE = {aten.zeros_like, aten.ones_like, aten.full_like, aten.new_zeros, aten.new_ones, aten.new_full}
# These touch only some elements of their first argument: as many as their result has, or their last argument.
_GATHER = {aten.embedding, aten.gather, aten.index, aten.index_select}
_SCATTER = {aten.scatter_, aten.scatter_add_, aten.index_add_, aten.index_copy_, aten.index_put_}


@dataclass(frozen=True)
class Launch:
    name: str
    kind: str
    num_bytes: int
    flops: float = 0


@dataclass
class Counts:
    launches: list[Launch] = field(default_factory=list)
    # The operators at which the host waits for the device.
    syncs: list[str] = field(default_factory=list)

    @property
    def num_bytes(self) -> int:
        return sum(launch.num_bytes for launch in self.launches)

    @property
    def overhead_bytes(self) -> int:
        """The traffic outside the frozen weights' matmuls and attention, which hide theirs behind their arithmetic."""
        return sum(launch.num_bytes for launch in self.launches if launch.kind not in (MATMUL, ATTENTION))

    @property
    def flops(self) -> float:
        return sum(launch.flops for launch in self.launches)


@contextmanager
def counting() -> Iterator[Counts]:
    """Yield the counts of the block, whose device tensors must be meta tensors."""
    counts = Counts()

    def note_kernel(kernel: Any, arguments: dict[str, Any], options: object) -> None:
        num_bytes = sum(map(_size, accessed_tensors(kernel, arguments)))
        counts.launches.append(Launch(kernel.__name__, "element-wise", num_bytes))

    with intercepting_launches(note_kernel), _Counter(counts):
        yield counts


class _Counter(TorchDispatchMode):
    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self._counts, self._values = counts, IntegerValues()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.overloadpacket is bnb.gemm_4bit:
            with self:
                return _dequantise_and_multiply(*args, **kwargs)
        inputs = tensors_in(args, kwargs)
        if any(tensor.is_meta for tensor in inputs) and _makes_host_wait(operator, args, kwargs):
            self._counts.syncs.append(operator.name())
        if operator is aten._to_copy.default and args[0].is_meta and args[0].numel() >= 64 and _is_to_host(kwargs):
            result = torch.empty_like(args[0], device="cpu")
        elif operator is aten.copy_.default and args[1].is_meta and not args[0].is_meta:
            result = args[0]
        else:
            result = self._values.run(operator, args, kwargs)
        on_device = any(tensor.is_meta for tensor in (*inputs, *tensors_in(result)))
        if on_device and not operator.is_view and operator.overloadpacket not in _NO_LAUNCH:
            self._counts.launches.append(self._describe(operator, args, kwargs, result))
        return result

    def _describe(self, operator: Any, args: Any, kwargs: Any, result: Any) -> Launch:
        name, num_bytes = operator.name(), _traffic(operator, args, kwargs, result)
        if operator.overloadpacket in _MATMULS:
            left, right = tensors_in(args)[-2:]
            is_adapter = min(*left.shape[-2:], right.shape[-1]) <= _LARGEST_RANK
            return Launch(name, "adapters" if is_adapter else MATMUL, num_bytes, 2 * left.numel() * right.shape[-1])
        if "_varlen_attn" in name:
            return Launch(name, ATTENTION, num_bytes, self._attention_flops(operator, args, kwargs))
        return Launch(name, "dequantising" if "dequantize" in name else "element-wise", num_bytes)

    def _attention_flops(self, operator: Any, args: Any, kwargs: Any) -> float:
        """Forward has two products for each visible pair of tokens, and backward five, as it recomputes the scores."""
        named = dict(zip((each.name for each in operator._schema.arguments), args, strict=False)) | kwargs
        lengths = self._values.of(named["cu_seq_q"]).diff()
        num_pairs = lengths.double().square().sum().item() / (2 if named.get("is_causal") else 1)
        return (5 if "backward" in operator.name() else 2) * 2 * num_pairs * named["query"].shape[1:].numel()


def _traffic(operator: Any, args: Any, kwargs: Any, result: Any) -> int:
    packet, schema = operator.overloadpacket, operator._schema
    named = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
    mutated = [named.get(each.name) for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    outs = {each.name for each in schema.arguments if each.is_out or each.name == "out"}
    reads, writes = (
        tensors_in([value for name, value in named.items() if name not in outs]),
        tensors_in(mutated or result),
    )
    if packet in _OVERWRITE | _TAKE_A_SHAPE:
        reads = reads[1:]
    elif packet in _GATHER:
        reads = [*writes, *reads[1:]]
    elif packet in _SCATTER:
        reads, writes = [*reads[1:], reads[-1]], reads[-1:]
    return sum(_size(tensor) for tensor in (*reads, *writes) if tensor.is_meta)


def _size(tensor: torch.Tensor) -> int:
    """Return the bytes of a tensor's distinct elements. A broadcast dimension counts once."""
    return tensor.itemsize * math.prod(
        n if stride else min(n, 1) for n, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


def _is_to_host(kwargs: Any) -> bool:
    return kwargs.get("device") == torch.device("cpu")


def _makes_host_wait(operator: Any, args: Any, kwargs: Any) -> bool:
    if operator is aten._to_copy.default:
        return _is_to_host(kwargs) and not kwargs.get("non_blocking")
    if operator is aten.copy_.default:
        return args[0].is_meta != args[1].is_meta and not any(args[2:])
    if operator.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(operator.tags)


def _dequantise_and_multiply(
    x: torch.Tensor,
    codes: torch.Tensor,
    shape: list[int],
    outer_scales: torch.Tensor,
    block_size: int,
    quant_type: str,
    bias: torch.Tensor | None,
    scale_codes: torch.Tensor,
    scale_table: torch.Tensor,
    offset: torch.Tensor,
) -> torch.Tensor:
    """The launches inside bitsandbytes' 4-bit matmul on CUDA, for more rows than its fused kernel takes."""
    scales = bnb.dequantize_blockwise(scale_codes, outer_scales, scale_table, 256, torch.float32) + offset
    weight = bnb.dequantize_4bit(codes, scales, block_size, quant_type, shape, x.dtype)
    return aten.mm(x.view(-1, x.shape[-1]), weight.t()).view(*x.shape[:-1], -1)
