"""Measures how closely two computations of the same result agree, and sets the tolerance for each dtype."""

from collections.abc import Callable

import torch

from adaptgrit.backends.devices import is_out_of_memory
from adaptgrit.errors import summarise

# The largest relative error that rounding usually causes between two correct computations of a deep model.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 1.5e-2, torch.bfloat16: 6e-2}
# Some models amplify rounding, above all on short texts under bidirectional attention. They may reach this many times
# their dtype's tolerance.
MAX_NOISE_FACTOR = 3


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the mean over rows of |found - expected| / |expected|, or infinity if either is not finite."""
    found, expected = found.float().cpu(), expected.float().cpu()
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-12)
    return errors.mean().nan_to_num(torch.inf, torch.inf).item()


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
