"""Measures how closely two computations of the same result agree, and tells rounding from a fault.

No fixed limit can do that in 16 bits, where models amplify rounding by very different amounts. A computation is instead
compared with the same one in fp32, and may be about as far from it as the plain 16-bit computation is.
"""

from collections.abc import Callable

import torch

from adaptgrit.backends.devices import is_out_of_memory
from adaptgrit.errors import summarise

# Two correct fp32 computations of a deep model differ by far less than this, on any device.
FP32_TOLERANCE = 1e-3
# A correct computation may be this many times as far from fp32 as the plain one, since it rounds in other places.
_ROUNDING_MARGIN = 2


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the mean over rows of |found - expected| / |expected|, or infinity if either is not finite."""
    found, expected = found.float().cpu(), expected.float().cpu()
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-12)
    return errors.mean().nan_to_num(torch.inf, torch.inf).item()


def excess_error(error: float, dtype: torch.dtype, plain_error: float = 0.0) -> str | None:
    """Describe a relative error against fp32 that rounding does not explain. Otherwise return None.

    Args:
        error: The relative error of the computation that is judged.
        dtype: The model's dtype. Its resolution is always allowed, since the plain computation may happen to be exact.
        plain_error: The plain computation's relative error against fp32. It is 0 where both sides ran in fp32.
    """
    limit = _ROUNDING_MARGIN * plain_error + max(torch.finfo(dtype).eps, FP32_TOLERANCE)
    # The limit is infinite if the plain computation overflowed, which excuses nothing.
    if error <= limit < torch.inf:
        return None
    return f"off by {error:.1e}, where rounding explains {limit:.1e}"


def coarsest(*dtypes: torch.dtype) -> torch.dtype:
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def centred(logits: torch.Tensor) -> torch.Tensor:
    """Return the logits in fp32, with each row's mean subtracted.

    Softmax ignores a constant offset, and a large one (GPT-2's is about -100) would hide real differences.
    """
    return logits.float() - logits.float().mean(-1, keepdim=True)


def failure_of(check: Callable[[], str | None]) -> str | None:
    """Run a fast path's check. Return the reason that it failed, or None if it passed.

    An exception counts as a failure, except that an out-of-memory error is re-raised.
    """
    try:
        return check()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"the fast path fails ({summarise(error)})"
