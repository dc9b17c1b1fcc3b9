"""What every side is given, and what it reports."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from adaptgrit.system.devices import DTYPES, backend_of, pick_device, pick_dtype

RANK = 16
LEARNING_RATE = 1e-5
TEMPERATURE = 0.02
NUM_WARM_UP_ROWS = 2
# The name under which `peers` registers an attention for packed rows. With "flash" in it, transformers would load one.
PACKED_FLASH = "packed_varlen"


@dataclass(frozen=True)
class Work:
    """Each step takes all the rows. Adapters are LoRA on every projection."""

    model: str
    bits: int
    max_length: int
    num_steps: int
    chats: list[dict[str, Any]] = field(default_factory=list)
    pairs: list[dict[str, Any]] = field(default_factory=list)
    # Waits for any other processes that share the work.
    synchronise: Callable[[], object] | None = None


@dataclass(frozen=True)
class Timing:
    seconds: list[float]
    # Of the first step, where every side's model is still the base.
    loss: float
    peak_bytes: int
    # Arithmetic operations a second in a plain matrix product, measured between the steps.
    matmul_rate: float


def compute_dtype() -> torch.dtype:
    return DTYPES[pick_dtype("auto", pick_device())]


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def matmul_rate(config: Any) -> float:
    """Of the model's own MLP product, through the fastest library and layout, for about a second in all.

    A shared machine's rate drifts, so every side samples it.
    """
    device, dtype = pick_device(), compute_dtype()
    num_tokens = 4096 if device.type == "cuda" else 1024
    x, weight = (torch.randn(n, config.hidden_size).to(device, dtype) for n in (num_tokens, config.intermediate_size))
    with backend_of(device).using(device):
        return max(_median_rate(x, right) for right in (weight.T, weight.T.contiguous()))


def _median_rate(left: torch.Tensor, right: torch.Tensor) -> float:
    product, rates, total = left @ right, [], 0.0
    while total < 0.5 and len(rates) < 100:
        start = now()
        for _ in range(4):
            torch.mm(left, right, out=product)
        total += (seconds := now() - start)
        rates.append(4 * 2 * len(left) * right.numel() / seconds)
    return statistics.median(rates)
