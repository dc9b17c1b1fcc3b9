"""Keeps one objective's gradient from drowning another's.

AdamW divides by the size of the summed gradient, so the objective with the larger norm would take the whole step.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from adaptgrit.training.optimizer import flat_norm

# A gradient that is smaller still has all but vanished, and what is left of it is rounding.
_MAX_FACTOR = 1e4


class GradientBalancer:
    """Holds the part of the flat `gradients` that comes from each of the `balanced` objectives, by name."""

    def __init__(self, gradients: torch.Tensor, balanced: Iterable[str]) -> None:
        self._gradients = gradients
        self.parts = {name: torch.zeros_like(gradients) for name in balanced}

    @contextmanager
    def separating(self, name: str) -> Iterator[None]:
        """Add what the block adds to the gradient to this objective's part, if it is one that is balanced."""
        if (part := self.parts.get(name)) is not None:
            part.sub_(self._gradients)
        yield
        if part is not None:
            part.add_(self._gradients)

    def balance(self) -> dict[str, torch.Tensor]:
        """Scale each part up to the norm of the other objectives' gradient, and never down.

        Return, for each part, that norm over its own. The ratios stay on the device, so the host does not wait.
        """
        if not self.parts:
            return {}
        for part in self.parts.values():
            self._gradients.sub_(part)
        reference, ratios = flat_norm(self._gradients), {}
        for name, part in self.parts.items():
            norm = flat_norm(part)
            ratios[name] = (reference / norm).where(norm != 0, torch.nan)
            self._gradients.addcmul_(part, ratios[name].nan_to_num(1.0).clamp(1.0, _MAX_FACTOR).float())
        return ratios
