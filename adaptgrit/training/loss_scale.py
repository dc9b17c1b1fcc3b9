"""Dynamic loss scaling, which keeps small fp16 gradients from rounding to zero."""

import logging
import math

import torch

logger = logging.getLogger(__name__)

_INITIAL_SCALE, _MAX_SCALE = 2.0**12, 2.0**16
_STEPS_PER_DOUBLING = 200


class LossScaler:
    """`scale` multiplies the loss before the backward pass. In any dtype but fp16 it stays at 1."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._is_fp16 = dtype == torch.float16
        self.scale = _INITIAL_SCALE if self._is_fp16 else 1.0

    def lower_after_overflow(self, step: int, loss: float, grad_norm: float) -> bool:
        """Halve the scale if it may be what made the gradient overflow. Return whether the step should be repeated."""
        if math.isfinite(grad_norm) or not math.isfinite(loss) or self.scale <= 1:
            return False
        self.scale /= 2
        logger.info("Step %d overflowed fp16, and is repeated with loss scale %g.", step, self.scale)
        return True

    def grow_if_due(self, step: int) -> None:
        if self._is_fp16 and step % _STEPS_PER_DOUBLING == 0:
            self.scale = min(2 * self.scale, _MAX_SCALE)
