"""What the fused LoRA kernels may reuse from call to call, while the adapters do not change."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

Operand = TypeVar("Operand")


class Memo:
    """Builds an operand for each call or, within `holding`, once for each owner."""

    def __init__(self) -> None:
        self._held: dict[object, Any] | None = None

    def get(self, owner: object, build: Callable[[], Operand]) -> Operand:
        if self._held is None:
            return build()
        if owner not in self._held:
            self._held[owner] = build()
        return self._held[owner]

    @contextmanager
    def holding(self) -> Iterator[None]:
        outer = self._held
        self._held = {} if outer is None else outer
        try:
            yield
        finally:
            self._held = outer


class OperandCache:
    """One model's adapter `factors` in the compute dtype, and its dequantised `weights`.

    It is no thread-local, since a GPU's backward pass runs in a thread of its own. Only training holds anything in it.
    """

    def __init__(self) -> None:
        self.factors, self.weights = Memo(), Memo()
        self.accumulates = False

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Within the block, add the adapters' gradients straight to `.grad`. `torch.autograd.grad` cannot see them."""
        self.accumulates = True
        try:
            yield
        finally:
            self.accumulates = False
