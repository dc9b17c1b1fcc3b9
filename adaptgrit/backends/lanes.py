"""Runs passes side by side on a CPU, each on a share of its threads.

Threads that divide one pass meet after every operator, and stand idle during the small ones and during Python.
"""

import operator
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

Pass = Callable[[], torch.Tensor]


@dataclass(frozen=True)
class Lanes:
    """One lane is a plain loop. Passes in several must share no state, and so draw no random numbers."""

    count: int
    trained: Sequence[torch.Tensor]

    def forward(self, passes: Sequence[Pass]) -> list[torch.Tensor]:
        with self._mapping() as run_each:
            return list(run_each(operator.call, passes))

    def backward(self, passes: Sequence[Pass], weights: Sequence[Any]) -> list[torch.Tensor]:
        """Accumulates the gradient of each pass's output times its weight, and returns the outputs."""
        outputs = []
        with self._mapping() as run_each:
            # In the passes' order, whichever ends first, so that rounding is the same from run to run.
            for output, gradients in run_each(self._differentiate, passes, weights):
                outputs.append(output)
                while gradients:
                    total, gradient = gradients.pop()
                    total += gradient
        return outputs

    def _differentiate(self, run: Pass, weight: Any) -> tuple[torch.Tensor, list[tuple[Any, torch.Tensor]]]:
        """The output, and each gradient that has yet to be added, with its sum."""
        output = run()
        weight = weight if isinstance(weight, torch.Tensor) else torch.full_like(output, weight)
        if self.count == 1:
            output.backward(weight)
            return output.detach(), []
        gradients = zip(self.trained, torch.autograd.grad(output, self.trained, weight, allow_unused=True), strict=True)
        return output.detach(), [(tensor.grad, gradient) for tensor, gradient in gradients if gradient is not None]

    @contextmanager
    def _mapping(self) -> Iterator[Callable[..., Iterator[Any]]]:
        if self.count == 1:
            yield map
            return
        num_threads = torch.get_num_threads()
        pool = ThreadPoolExecutor(self.count, initializer=_take_threads, initargs=(max(1, num_threads // self.count),))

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
            # The lanes' number has also become the default for new threads.
            torch.set_num_threads(num_threads)


def settle_threads() -> None:
    """Setting their number, as lanes do, stops MKL from choosing its own. A resume must start in that state too."""
    torch.set_num_threads(torch.get_num_threads())


def _take_threads(num_threads: int) -> None:
    # A thread's first use of torch gives it the default, which must not come afterwards.
    torch.get_num_threads()
    torch.set_num_threads(num_threads)
