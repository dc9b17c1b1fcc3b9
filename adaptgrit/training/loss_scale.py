"""Dynamic loss scaling, which keeps fp16 gradients from rounding to zero and from overflowing."""

import logging
import math
from typing import Literal

import torch

from adaptgrit.backends.devices import half_dtype

logger = logging.getLogger(__name__)

# At the lowest scale, fp16 holds gradients up to 7e7, and rounds those below 3e-5 to zero.
_MIN_SCALE, _INITIAL_SCALE, _MAX_SCALE = 2.0**-10, 2.0**12, 2.0**16
_STEPS_PER_DOUBLING = 200
# A scale below 1 loses small gradients, so one unusual batch must not keep it there for long.
_STEPS_PER_DOUBLING_BELOW_ONE = 10


class LossScaler:
    """`scale` multiplies the loss before the backward pass. In any dtype but fp16 it stays at 1."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._is_fp16 = dtype == torch.float16
        self.scale = _INITIAL_SCALE if self._is_fp16 else 1.0
        # The pass in which the newest step overflowed fp16, if no scale could prevent that.
        self.failed_pass: Literal["forward", "backward"] | None = None

    def lower_after_overflow(self, step: int, loss: float, grad_norm: float) -> bool:
        """Halve the scale if it may be what made the gradient overflow. Return whether the step should be repeated."""
        self.failed_pass = None
        if not self._is_fp16 or math.isfinite(grad_norm):
            return False
        if not math.isfinite(loss):
            self.failed_pass = "forward"
            return False
        if self.scale <= _MIN_SCALE:
            self.failed_pass = "backward"
            return False
        self.scale /= 2
        logger.info("Step %d overflowed fp16, and is repeated with loss scale %g.", step, self.scale)
        return True

    def grow_if_due(self, step: int) -> None:
        interval = _STEPS_PER_DOUBLING
        if self.scale < 1:
            interval = _STEPS_PER_DOUBLING_BELOW_ONE
        if self._is_fp16 and step % interval == 0:
            self.scale = min(2 * self.scale, _MAX_SCALE)

    def explain_failure(self, device: torch.device) -> str:
        """Return the cause and the remedy, for a run that has stopped with a `failed_pass`."""
        cause = "the forward pass, which no loss scale can prevent"
        if self.failed_pass == "backward":
            cause = f"the backward pass, even at a loss scale of 1/{1 / _MIN_SCALE:g}"
        wider = "with --dtype bf16"
        if half_dtype(device) != "bf16":
            wider = "with --dtype fp32, or on a GPU that has bf16, such as an L4"
        return (
            f"fp16 overflows in {cause}.\n"
            f"Start a new run {wider}. If the loss was rising before, lower --learning_rate instead."
        )
