"""The CPU backend. Its "device memory" is the resident memory of the process."""

import re
import resource
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import MappingProxyType

import torch
from torch import nn

from adaptgrit.backends import heap
from adaptgrit.backends.base import Backend, MemoryBudget
from adaptgrit.backends.cpu_matmul import FAST_MATMULS, KERNEL_CACHE_BYTES, uses_onednn
from adaptgrit.backends.executor import Executor
from adaptgrit.backends.lanes import Lanes
from adaptgrit.sizes import MIB

# Measured: what a run takes beyond its tensors and the process's size before it.
_RUNTIME_BYTES = 30 * MIB
# The holes that the heap is allowed, as a share of its activations. Logits come and go among those of the LM loss.
_HEAP_HOLES = {"embed": 0.15, "lm_loss": 0.33}
# Where memory is plentiful, the heap's holes may take a run this far past its forecast.
_PAST_FORECAST = 1.08
# A smaller micro-batch spends its time reading the weights.
_MIN_LANE_TOKENS = 256


class CpuBackend(Backend):
    kind = "cpu"
    is_gpu = False
    memory_margin = 0.03
    # The LM loss frees each micro-batch before the next, and larger ones leave more holes in the heap.
    max_microbatch_tokens = MappingProxyType({"embed": 2048, "lm_loss": 1024})
    min_microbatch_tokens = 64
    efficient_microbatch_tokens = 512
    inference_microbatch_tokens = 2048
    # bitsandbytes quantises in plain torch here, inside one operator.
    quantising_bytes_per_parameter = 16

    def runtime_bytes(self, process_bytes: int, num_processes: int) -> int:
        return self.host_runtime_bytes(process_bytes)

    def host_runtime_bytes(self, process_bytes: int) -> int:
        return process_bytes + _RUNTIME_BYTES

    def kernel_bytes(self, dtype: torch.dtype) -> int:
        return KERNEL_CACHE_BYTES if uses_onednn(dtype) else 0

    def allocator_overhead(self, task: str, activation_bytes: int, block_bytes: int) -> tuple[int, int]:
        holes = round(_HEAP_HOLES[task] * activation_bytes)
        # Each dequantised weight of a block may leave a hole of its own before the heap is next checked.
        return holes, holes + block_bytes

    def max_concurrency(self) -> int:
        return 2 if torch.get_num_threads() % 2 == 0 else 1

    def concurrency_for(self, num_tokens: int, longest: int, at_most: int) -> int:
        return at_most if num_tokens // at_most >= max(longest, _MIN_LANE_TOKENS) else 1

    def free_bytes(self, device: torch.device, host_bytes: int, num_processes: int) -> int:
        return host_bytes

    def peak_bytes(self, device: torch.device) -> int:
        # getrusage also counts the peak of the process that started this one, so it is the second choice.
        kibibytes = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return 1024 * (int(kibibytes[1]) if kibibytes else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)

    def limit_memory(self, device: torch.device, num_bytes: int) -> None:
        """A process cannot be capped, so the heap is stopped from keeping freed tensors."""
        heap.map_tensors_afresh()

    @contextmanager
    def training(self, device: torch.device) -> Iterator[None]:
        # Setting the thread count, as lanes do, stops MKL from choosing its own. A resume must start in that state too.
        torch.set_num_threads(torch.get_num_threads())
        try:
            with FAST_MATMULS:
                yield
        finally:
            heap.restore_heap()

    def using(self, device: torch.device) -> AbstractContextManager[object]:
        return FAST_MATMULS

    def running_microbatches(
        self, blocks: Iterable[nn.Module], is_checkpointed: bool, budget: MemoryBudget
    ) -> AbstractContextManager[object]:
        """Activation checkpointing means that memory is short, so with it the heap may keep no holes."""
        if is_checkpointed:
            return heap.sparing_heap(blocks)
        # The heap is checked between blocks, so what a block or the loss adds until then must still fit.
        max_resident = min(budget.limit, round(_PAST_FORECAST * budget.forecast_peak)) - budget.workspace
        return heap.reusing_heap(blocks, max_resident)

    def executor(self, concurrency: int, parameters: Sequence[torch.Tensor]) -> Executor:
        return Lanes(concurrency, parameters) if concurrency > 1 else Executor()

    def paging_obstacle(self) -> str | None:
        return "a CPU has nowhere to page to"
