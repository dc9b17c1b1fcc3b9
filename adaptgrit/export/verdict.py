"""Decides whether a merged model is the trained one, from how far both it and the untrained model are from that."""

from dataclasses import dataclass
from typing import Literal

# Two correct computations differ by up to this many times the noise that one simulated rounding makes.
_NOISE_MARGIN = 4
# Other devices and thread counts sum in another order, which moves even fp32 this far.
_FP32_NOISE = 1e-4
# As shares of what training changed: a deviation that could be a part of the adapters gone wrong, and one that cannot.
_LARGE_SHARE, _NEGLIGIBLE_SHARE = 1 / 4, 1 / 100


@dataclass(frozen=True)
class Evidence:
    """Relative distances between outputs of one kind, logits or embeddings."""

    # Of the merged model from the trained one, and of the untrained model from it.
    deviation: float
    change: float
    # Of the merged model from itself, when its activations are rounded to the coarsest dtype involved.
    noise: float
    # The size of the weights' rounding error against what training changed in them.
    rounded_share: float
    # The largest deviation that is accepted in that dtype, whatever the rest says.
    ceiling: float

    @property
    def explained(self) -> float:
        """The largest deviation that rounding accounts for. A change smaller than a weight's last bit is just lost."""
        lost = min(1.0, self.rounded_share) * self.change
        return min(self.ceiling, max(_NOISE_MARGIN * self.noise, _FP32_NOISE) + lost)

    @property
    def is_negligible(self) -> bool:
        return self.deviation <= min(self.ceiling, max(_NEGLIGIBLE_SHARE * self.change, _FP32_NOISE))

    @property
    def is_rounding(self) -> bool:
        return self.is_negligible or self.deviation <= self.explained

    @property
    def is_wrong(self) -> bool:
        least = min(self.ceiling, _LARGE_SHARE * self.change, _NOISE_MARGIN * self.explained)
        return not self.is_rounding and self.deviation > least

    @property
    def shows_training(self) -> bool:
        """Whether the untrained model would have failed where the merged one passes, or is the trained one."""
        return self.deviation <= _LARGE_SHARE * self.change or not self.change


def judge(evidence: list[Evidence]) -> Literal["verified", "cannot tell", "wrong"]:
    """Both kinds of output come from the same weights, so one that shows the training is enough."""
    if any(kind.is_wrong for kind in evidence):
        return "wrong"
    is_clear = all(kind.is_rounding for kind in evidence) and any(kind.shows_training for kind in evidence)
    return "verified" if is_clear else "cannot tell"
