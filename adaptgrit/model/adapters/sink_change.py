"""The arithmetic of keeping a decoder's attention sink under bidirectional attention.

A decoder parks spare attention on its first token, whose state grows very large in the early blocks. That happens only
while the token attends to nothing but itself. So each of those blocks gets a fixed rank-one change to its query
projection, (wanted output - own output) x detector. The detector is 1 on the first token's input and near 0 on any
other, and the wanted output is a query that scores the token's own key far above all others. Being part of the weights,
the change works in any tool that serves them.
"""

from dataclasses import dataclass, field
from typing import Any

import torch

from adaptgrit.model.adapters.lora import LoraWeights

# How far, in logits, the first token's own key is to score above each other key.
_MARGIN = 12.0
# Some heads score in the thousands, where rounding, training and the fit's own slack each outweigh a fixed margin. So
# the margin is at least this share of the size of the head's scores.
_RELATIVE_MARGIN = 0.5
# The cost of moving a query, against that of a missed margin. A smaller move disturbs other tokens less.
_SHIFT_PENALTY = 0.03
# The detector's ridge penalties, relative to a feature's typical second moment, in the order in which they are tried.
# A larger one gives a smaller change, which disturbs other tokens less and holds the sink less firmly.
RIDGES = (0.1, 0.3, 0.03)
# The query's ridge penalty is this many times the detector's.
_QUERY_RIDGE_FACTOR = 3
_NEWTON_STEPS = 20
# The penalties tried for a query of fixed length, which has to trade the size of its margin against its spread.
_FIXED_LENGTH_RIDGES = (1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0)


@dataclass(frozen=True)
class Sink:
    """The token that begins every embedded text, and the rank-one `changes` by layer, which are added at scale 1.

    A base that was merged from such a run has the changes in its weights already, and needs the token alone.
    """

    token: str
    changes: dict[str, LoraWeights] = field(default_factory=dict)


@dataclass(frozen=True)
class QueryLayout:
    """How a projection's output becomes the attention queries of a sequence's first token.

    Output `rows[head]` times `gains[head]` is that head's query. Under QK-norm (`has_fixed_length`), the rows are first
    scaled to a root mean square of 1.
    """

    rows: torch.Tensor
    gains: torch.Tensor
    has_fixed_length: bool


def fit_change(
    layout: QueryLayout,
    own_input: torch.Tensor,
    own_output: torch.Tensor,
    others: torch.Tensor,
    key_gaps: torch.Tensor,
    ridge: float,
) -> LoraWeights:
    """Return the change to a query projection that makes the first token attend to itself.

    Args:
        layout: How the projection's output becomes each head's query.
        own_input: The projection's input for the first token, [in].
        own_output: Its output for that token, [out].
        others: Its inputs for other tokens, [count, in].
        key_gaps: The first token's key less each other token's, times the attention's scale, [count, key heads, dim].
        ridge: The detector's ridge penalty. See `RIDGES`.
    """
    own_input, own_output = own_input.double(), own_output.double()
    detector = _solve(_input_moments(others, ridge), own_input)
    shift, heads_per_key = torch.zeros_like(own_output), len(layout.rows) // key_gaps.shape[1]
    for head, (rows, gains) in enumerate(zip(layout.rows, layout.gains, strict=True)):
        gaps = key_gaps[:, head // heads_per_key].double() * gains
        if layout.has_fixed_length:
            shift[rows] = _shift_at_fixed_length(gaps, own_output[rows])
        else:
            shift[rows] = _least_shift(gaps, own_output[rows], _QUERY_RIDGE_FACTOR * ridge)
    return LoraWeights((detector / (detector @ own_input)).float()[None], shift.float()[:, None])


def detector_noise(own_inputs: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """Return, for each row of `own_inputs`, the root mean square of its best detector on the rows of `others`."""
    own_inputs = own_inputs.double().T
    return (own_inputs * _solve(_input_moments(others, RIDGES[0]), own_inputs)).sum(0).rsqrt()


def add_change(change: LoraWeights, layer: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
    """A forward hook that adds a fixed rank-one change to a layer's output."""
    detected = inputs[0] @ change.a.T.to(inputs[0].dtype)
    return output.addcmul(detected.to(output.dtype), change.b[:, 0].to(output.dtype))


def _least_shift(gaps: torch.Tensor, own: torch.Tensor, ridge: float) -> torch.Tensor:
    """Return a small shift of one head's query after which `gaps @ query` reaches the margin nearly everywhere.

    It minimises the mean squared shortfall plus a quadratic penalty, by Newton's method. A head that attends to itself
    already is left alone.
    """
    penalty = _SHIFT_PENALTY * _with_ridge(_second_moments(gaps), ridge)
    leads = gaps @ own
    shortfall = max(_MARGIN, _RELATIVE_MARGIN * float(leads.square().mean().sqrt())) - leads
    shift, is_short = torch.zeros_like(own), shortfall > 0
    for _ in range(_NEWTON_STEPS):
        short = gaps[is_short]
        shift = _solve(short.T @ short / len(gaps) + penalty, short.T @ shortfall[is_short] / len(gaps))
        was_short, is_short = is_short, gaps @ shift < shortfall
        if is_short.equal(was_short):
            break
    return shift


def _shift_at_fixed_length(gaps: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
    """Return the shift that turns one head's normalised query to where it leaves other tokens the least attention."""
    moments = _second_moments(gaps)
    directions = torch.stack([_solve(_with_ridge(moments, ridge), gaps.mean(0)) for ridge in _FIXED_LENGTH_RIDGES])
    directions /= directions.square().mean(1, keepdim=True).sqrt()
    return directions[(-gaps @ directions.T).logsumexp(0).argmin()] * own.square().mean().sqrt() - own


def _input_moments(inputs: torch.Tensor, ridge: float) -> torch.Tensor:
    # A few features are far larger than the rest, so the median stands for a typical one.
    moments = _second_moments(inputs.double())
    moments.diagonal().add_(ridge * moments.diagonal().median())
    return moments


def _second_moments(rows: torch.Tensor) -> torch.Tensor:
    return (rows.T @ rows).div_(len(rows))


def _with_ridge(moments: torch.Tensor, ridge: float) -> torch.Tensor:
    return moments + ridge * moments.diagonal().mean() * torch.eye(len(moments))


def _solve(matrix: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Solve a linear system. A singular one gives values that are not finite, which the start-up check rejects."""
    return torch.linalg.solve_ex(matrix, target).result
