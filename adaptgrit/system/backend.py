"""The interface through which the rest of adaptgrit uses a kind of device, and runs micro-batches on it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import nn

# One micro-batch's forward pass.
Forward = Callable[[], torch.Tensor]


class Executor:
    """Runs micro-batches one at a time. This is where `.backward()` is called."""

    def forward(self, microbatches: Sequence[Forward]) -> list[torch.Tensor]:
        return [run() for run in microbatches]

    def backward(self, microbatches: Sequence[Forward], output_gradients: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Run each micro-batch forward and backward, accumulating into `.grad`. Return the detached outputs."""
        outputs = []
        for run, gradient in zip(microbatches, output_gradients, strict=True):
            output = run()
            output.backward(gradient)
            outputs.append(output.detach())
            del output
        return outputs


@dataclass(frozen=True)
class MemoryBudget:
    """What a run's forecast says of its memory, in bytes."""

    limit: int
    forecast_peak: int
    # The most that one block, or the loss, allocates while it runs.
    workspace: int


class Backend(ABC):
    """One kind of device. It holds no state, so `plan` can ask about a GPU on a machine that has none."""

    kind: ClassVar[str]
    # Whether the device has memory apart from the host's, and raises an error when that runs out.
    is_gpu: ClassVar[bool]
    # The share of a forecast that is added to it, for fragmentation and small allocations.
    memory_margin: ClassVar[float]
    # Larger micro-batches are no faster.
    max_microbatch_tokens: ClassVar[int]
    # Below this size, a larger micro-batch with activation checkpointing is faster than one without.
    min_microbatch_tokens: ClassVar[int]
    # Above this size, a dense model's memory is better spent on checkpointing fewer blocks, or on larger tiles.
    efficient_microbatch_tokens: ClassVar[int]
    inference_microbatch_tokens: ClassVar[int]
    # The host memory that a run takes beyond its tensors and the process's size before it.
    host_overhead_bytes: ClassVar[int]

    @abstractmethod
    def runtime_bytes(self, process_bytes: int, num_processes: int) -> int:
        """Return the device memory that no tensor accounts for. `process_bytes` is the process's size with no model."""

    def kernel_bytes(self, dtype: torch.dtype) -> int:
        """Return the memory of the kernels that are compiled for `dtype` as a run goes, beyond `runtime_bytes`."""
        return 0

    def allocator_overhead(self, activation_bytes: int, block_bytes: int) -> tuple[int, int]:
        """Return what the allocator wastes on a micro-batch without activation checkpointing: held, and at its peak.

        `block_bytes` is the size of the weights that one block dequantises.
        """
        return 0, 0

    def max_concurrency(self) -> int:
        """Return how many micro-batches one process can run at a time."""
        return 1

    @abstractmethod
    def free_bytes(self, device: torch.device, host_bytes: int, num_processes: int) -> int:
        """Return the device memory that a run may use, given the host memory that it may use."""

    def reserved_bytes(self, device: torch.device) -> int:
        """Return what torch's caching allocator holds on the device."""
        return 0

    def remeasure(self, device: torch.device, limit: int, own_bytes: int) -> int:
        """Return `limit`, lowered if others took memory while the model loaded. The run holds `own_bytes` itself."""
        return limit

    @abstractmethod
    def peak_bytes(self, device: torch.device) -> int:
        """Return the most device memory that has been in use so far."""

    @abstractmethod
    def limit_memory(self, device: torch.device, num_bytes: int) -> None:
        """Keep the allocator within `num_bytes`, until the `training` context is left."""

    @abstractmethod
    def training(self, device: torch.device) -> AbstractContextManager[object]:
        """Set the device up for a run, and restore the allocator afterwards for a program that goes on."""

    def loading(self, has_room: bool) -> AbstractContextManager[object]:
        """Tune the allocator for loading a model, after `limit_memory`. With `has_room`, it may keep holes."""
        return nullcontext()

    def using(self, device: torch.device) -> AbstractContextManager[object]:
        """Set the calling thread up to run a model on `device`."""
        return nullcontext()

    def running_microbatches(
        self, blocks: Iterable[nn.Module], is_checkpointed: bool, budget: MemoryBudget
    ) -> AbstractContextManager[object]:
        """Tune the allocator for the forward and backward passes of one objective."""
        return nullcontext()

    def executor(self, concurrency: int, parameters: Sequence[torch.Tensor]) -> Executor:
        """Return what runs `concurrency` micro-batches at a time, and accumulates the gradients of `parameters`."""
        return Executor()

    def peak_flops(self, device: torch.device, dtype: torch.dtype) -> float | None:
        """Return the device's published FLOPs a second in `dtype`, or None if they are not known."""
        return None

    @abstractmethod
    def paging_obstacle(self) -> str | None:
        """Return why a paged optimizer cannot run here, or None if it can."""
