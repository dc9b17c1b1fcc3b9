"""Decides whether a merged model reproduces the trained model.

The merged model's distance from the trained one is compared with the untrained model's, and with rounding noise.
"""

from dataclasses import dataclass
from typing import Literal

from adaptgrit.model.agreement import FP32_TOLERANCE

# The order of summation depends on the device and its settings, which moves even fp32 outputs by this much.
_FP32_NOISE = 1e-4
# Deviations as fractions of the change from training. A large one could mean that some adapters were merged wrongly,
# and a negligible one could not.
_LARGE_SHARE, _NEGLIGIBLE_SHARE = 1 / 4, 1 / 100
# Rounding is measured on a few passes, and now and then does more. Past this multiple of it, a merge is wrong.
_MOST_UNEXPLAINED = 2


@dataclass(frozen=True)
class Evidence:
    """Relative distances between the models' outputs of one kind, either logits or embeddings."""

    # The merged model's distance from the trained model.
    deviation: float
    # The untrained model's distance from the trained model.
    change: float
    # The deviation that rounding to the coarsest dtype involved can cause, as measured on the merged model.
    noise: float
    # The norm of the weights' rounding error divided by the norm of their change in training.
    rounded_share: float

    @property
    def explained(self) -> float:
        """The largest deviation that rounding accounts for, including updates lost below a weight's last bit."""
        lost = min(min(1.0, self.rounded_share) * self.change, self.noise)
        return max(self.noise, _FP32_NOISE) + lost

    @property
    def is_negligible(self) -> bool:
        """Whether the deviation is small enough to accept without measuring the noise."""
        return self.deviation <= min(FP32_TOLERANCE, max(_NEGLIGIBLE_SHARE * self.change, _FP32_NOISE))

    @property
    def is_rounding(self) -> bool:
        """Whether rounding accounts for the deviation."""
        return self.is_negligible or self.deviation <= self.explained

    @property
    def is_wrong(self) -> bool:
        """Whether rounding does not account for the deviation, and it is large enough to reject the merge."""
        threshold = min(_LARGE_SHARE * self.change, _MOST_UNEXPLAINED * (self.explained + _FP32_NOISE))
        return not self.is_rounding and self.deviation > threshold

    @property
    def shows_training(self) -> bool:
        """Whether the merge is clearly closer to the trained model than the untrained one is, or nothing changed."""
        return self.deviation <= _LARGE_SHARE * self.change or not self.change


def judge(evidence: list[Evidence]) -> Literal["verified", "cannot tell", "wrong"]:
    """Return the verdict on a merge, given the evidence from each kind of output.

    Logits and embeddings come from the same weights, so it is enough that one of them shows the effect of training.
    """
    if any(kind.is_wrong for kind in evidence):
        return "wrong"
    is_clear = all(kind.is_rounding for kind in evidence) and any(kind.shows_training for kind in evidence)
    return "verified" if is_clear else "cannot tell"
