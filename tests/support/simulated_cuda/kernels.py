"""Runs an operator for the device: with the CPU's kernel, unless CUDA's behaves differently."""

import math
import threading

import torch

from tests.support.simulated_cuda.checks import MATMULS

aten, bnb = torch.ops.aten, torch.ops.bitsandbytes

# The device has its own random stream, so code that seeds or restores only the host's is wrong here too.
generator = torch.Generator()
_drawing = threading.Lock()


def kernel_for(operator):
    """A function of (operator, args, kwargs)."""
    if operator.overloadpacket in MATMULS:
        return _matmul
    if operator.name().startswith("bitsandbytes::dequantize_4bit"):
        return _dequantise
    if operator.name() == "bitsandbytes::gemm_4bit":
        return _matmul_4bit
    if operator is aten.histc.default:
        return _histc
    if torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in operator.__name__:
        return _draw
    return run_plainly


def run_plainly(operator, args, kwargs):
    return operator(*args, **kwargs)


def _matmul(operator, args, kwargs):
    """Accumulate in fp32 and round once, as tensor cores do. Most CPUs are also far faster that way."""
    dtype = args[0].dtype
    if dtype not in (torch.float16, torch.bfloat16):
        return operator(*args, **kwargs)
    options = {name: value for name, value in kwargs.items() if name != "out"}
    result = operator.overloadpacket(*(tensor.float() for tensor in args), **options)
    destination = args[0] if operator.overloadpacket.__name__.endswith("_") else kwargs.get("out")
    return result.to(dtype) if destination is None else destination.copy_(result)


def _dequantise(operator, args, kwargs):
    """CUDA's takes rows of any length, and can write to a given tensor, whose strides it ignores."""
    codes, scales, block_size, quant_type, shape, dtype, *outs = (*args, *kwargs.values())
    weight = bnb.dequantize_4bit.default(codes, scales, block_size, quant_type, (1, math.prod(shape)), dtype).view(
        shape
    )
    for out in outs:
        if (out.shape, out.dtype) != (weight.shape, dtype) or not out.is_contiguous():
            raise ValueError(f"Expected a contiguous out of {shape} and {dtype}")
        out.copy_(weight)
    return None if outs else weight


def _matmul_4bit(operator, args, kwargs):
    x, codes, shape, scales, block_size, quant_type, bias, scale_codes, table, offset = (*args, *[None] * 4)[:10]
    if scale_codes is not None:
        scales = bnb.dequantize_blockwise.default(scale_codes, scales, table, 256, torch.float32) + offset
    weight = _dequantise(None, (codes, scales, block_size, quant_type, shape, x.dtype), {})
    return torch.nn.functional.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)


def _histc(operator, args, kwargs):
    """CUDA's takes integers too."""
    values, *rest = args
    return operator(values.double(), *rest, **kwargs).to(values.dtype)


def _draw(operator, args, kwargs):
    """Lend the device's stream to the CPU's generator, since not every random operator takes one of its own."""
    with _drawing:
        host_state = torch.default_generator.get_state()
        torch.default_generator.set_state(generator.get_state())
        try:
            return operator(*args, **kwargs)
        finally:
            generator.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(host_state)
