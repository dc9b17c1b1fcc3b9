"""Runs micro-batches concurrently on a CPU, each in a "lane" that has a share of the threads.

Threads that divide one micro-batch wait for each other after every operator, and idle during small ones and Python.
"""

import operator
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from adaptgrit.backends.executor import Executor, Forward, OutputGradient, as_tensor


@dataclass(frozen=True)
class Lanes(Executor):
    """Concurrent micro-batches must share no state, and so must draw no random numbers."""

    count: int
    parameters: Sequence[torch.Tensor]

    def forward(self, microbatches: Sequence[Forward]) -> list[torch.Tensor]:
        with self._thread_pool() as run_each:
            return list(run_each(operator.call, microbatches))

    def backward(
        self, microbatches: Sequence[Forward], output_gradients: Sequence[OutputGradient]
    ) -> list[torch.Tensor]:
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
        self, run: Forward, output_gradient: OutputGradient
    ) -> tuple[torch.Tensor, list[tuple[Any, torch.Tensor]]]:
        """Return the output, and each parameter's `.grad` paired with the gradient that is yet to be added to it."""
        output = run()
        found = torch.autograd.grad(output, self.parameters, as_tensor(output_gradient, output), allow_unused=True)
        pairs = zip(self.parameters, found, strict=True)
        return output.detach(), [(parameter.grad, gradient) for parameter, gradient in pairs if gradient is not None]

    @contextmanager
    def _thread_pool(self) -> Iterator[Callable[..., Iterator[Any]]]:
        """Yield a `map` that runs its calls in the lanes."""
        num_threads = torch.get_num_threads()
        pool = ThreadPoolExecutor(self.count, initializer=_set_threads, initargs=(max(1, num_threads // self.count),))

        def run_each(function: Callable[..., Any], *columns: Sequence[Any]) -> Iterator[Any]:
            # Unlike the pool's own map, this lets no results pile up behind a lane that stalls.
            started: deque[Future[Any]] = deque()
            for arguments in zip(*columns, strict=True):
                started.append(pool.submit(function, *arguments))
                if len(started) > self.count:
                    yield started.popleft().result()
            while started:
                yield started.popleft().result()

        try:
            yield run_each
        finally:
            pool.shutdown(cancel_futures=True)
            # A lane's thread count has also become torch's default for new threads.
            torch.set_num_threads(num_threads)


def _set_threads(num_threads: int) -> None:
    # A thread's first use of torch applies the default count, which must happen before ours is set.
    torch.get_num_threads()
    torch.set_num_threads(num_threads)
