"""The CPU backend. Its "device memory" is the process's resident memory, and it can run micro-batches concurrently.

Threads that divide one micro-batch wait for each other after every operator, and idle during small ones and Python.
"""

import operator
import re
import resource
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from adaptgrit.system import host_memory
from adaptgrit.system.backend import Backend, Executor, Forward, MemoryBudget
from adaptgrit.system.cpu_matmul import FAST_MATMULS, KERNEL_CACHE_BYTES, uses_onednn
from adaptgrit.utils.sizes import MIB

# The holes that the heap is allowed, as a share of its activations. With fewer, it is trimmed again and again.
_HEAP_HOLES = 0.33
# Where memory is plentiful, the heap's holes may take a run this far past its forecast.
_PAST_FORECAST = 1.08


class CpuBackend(Backend):
    kind = "cpu"
    is_gpu = False
    memory_margin = 0.03
    max_microbatch_tokens = 2048
    min_microbatch_tokens = 64
    efficient_microbatch_tokens = 512
    inference_microbatch_tokens = 2048
    # Measured.
    host_overhead_bytes = 30 * MIB

    def runtime_bytes(self, process_bytes: int, num_processes: int) -> int:
        return process_bytes + self.host_overhead_bytes

    def kernel_bytes(self, dtype: torch.dtype) -> int:
        return KERNEL_CACHE_BYTES if uses_onednn(dtype) else 0

    def allocator_overhead(self, activation_bytes: int, block_bytes: int) -> tuple[int, int]:
        holes = round(_HEAP_HOLES * activation_bytes)
        # Each dequantised weight of a block may leave a hole of its own before the heap is next checked.
        return holes, holes + block_bytes

    def max_concurrency(self) -> int:
        return 2 if torch.get_num_threads() % 2 == 0 else 1

    def free_bytes(self, device: torch.device, host_bytes: int, num_processes: int) -> int:
        return host_bytes

    def peak_bytes(self, device: torch.device) -> int:
        # getrusage also counts the peak of the process that started this one, so it is the second choice.
        kibibytes = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return 1024 * (int(kibibytes[1]) if kibibytes else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)

    def limit_memory(self, device: torch.device, num_bytes: int) -> None:
        """A process cannot be capped, so the heap is stopped from keeping freed tensors."""
        host_memory.map_tensors_afresh()

    @contextmanager
    def training(self, device: torch.device) -> Iterator[None]:
        # `ThreadedExecutor` sets the thread count, which stops MKL from choosing its own. A resume must match that.
        torch.set_num_threads(torch.get_num_threads())
        try:
            with FAST_MATMULS:
                yield
        finally:
            host_memory.restore_heap()

    @contextmanager
    def loading(self, has_room: bool) -> Iterator[None]:
        """The heap spares a page fault for each page of every temporary. Loading trims it after each block."""
        if has_room:
            host_memory.restore_heap()
        try:
            yield
        finally:
            host_memory.map_tensors_afresh()
            host_memory.trim_allocators()

    def using(self, device: torch.device) -> AbstractContextManager[object]:
        return FAST_MATMULS

    def running_microbatches(
        self, blocks: Iterable[nn.Module], is_checkpointed: bool, budget: MemoryBudget
    ) -> AbstractContextManager[object]:
        """Activation checkpointing means that memory is short, so with it the heap may keep no holes."""
        if is_checkpointed:
            return host_memory.sparing_heap(blocks)
        # The heap is checked between blocks, so what a block or the loss adds until then must still fit.
        max_resident = min(budget.limit, round(_PAST_FORECAST * budget.forecast_peak)) - budget.workspace
        return host_memory.reusing_heap(blocks, max_resident)

    def executor(self, concurrency: int, parameters: Sequence[torch.Tensor]) -> Executor:
        return ThreadedExecutor(concurrency, parameters) if concurrency > 1 else Executor()

    def paging_obstacle(self) -> str | None:
        return "a CPU has nowhere to page to"


@dataclass(frozen=True)
class ThreadedExecutor(Executor):
    """Runs `count` micro-batches at a time. They must share no state, and so must draw no random numbers."""

    count: int
    parameters: Sequence[torch.Tensor]

    def forward(self, microbatches: Sequence[Forward]) -> list[torch.Tensor]:
        with self._thread_pool() as run_each:
            return list(run_each(operator.call, microbatches))

    def backward(self, microbatches: Sequence[Forward], output_gradients: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        outputs = []
        with self._thread_pool() as run_each:
            # Gradients are added in the micro-batches' order, whichever ends first, so that every run rounds alike.
            for output, pending in run_each(self._differentiate, microbatches, output_gradients):
                outputs.append(output)
                while pending:
                    total, gradient = pending.pop()
                    total += gradient
        return outputs

    def _differentiate(
        self, run: Forward, output_gradient: torch.Tensor
    ) -> tuple[torch.Tensor, list[tuple[Any, torch.Tensor]]]:
        """Return the output, and each parameter's `.grad` paired with the gradient that is yet to be added to it."""
        output = run()
        found = torch.autograd.grad(output, self.parameters, output_gradient, allow_unused=True)
        pairs = zip(self.parameters, found, strict=True)
        return output.detach(), [(parameter.grad, gradient) for parameter, gradient in pairs if gradient is not None]

    @contextmanager
    def _thread_pool(self) -> Iterator[Callable[..., Iterator[Any]]]:
        """Yield a `map` that runs its calls on the pool's threads."""
        num_threads = torch.get_num_threads()
        pool = ThreadPoolExecutor(self.count, initializer=_set_threads, initargs=(max(1, num_threads // self.count),))
        all_started = threading.Barrier(self.count)

        def run_each(function: Callable[..., Any], *columns: Sequence[Any]) -> Iterator[Any]:
            # Unlike the pool's own map, this lets no results pile up behind a thread that stalls.
            started: deque[Future[Any]] = deque()
            for arguments in zip(*columns, strict=True):
                started.append(pool.submit(function, *arguments))
                if len(started) > self.count:
                    yield started.popleft().result()
            while started:
                yield started.popleft().result()

        try:
            try:
                wait([pool.submit(all_started.wait) for _ in range(self.count)])
            finally:
                all_started.abort()
                # A worker's thread count has also become torch's default, which any new thread would keep.
                torch.set_num_threads(num_threads)
            yield run_each
        finally:
            pool.shutdown(cancel_futures=True)


def _set_threads(num_threads: int) -> None:
    # A thread's first use of torch applies the default count, which must happen before ours is set.
    torch.get_num_threads()
    torch.set_num_threads(num_threads)
