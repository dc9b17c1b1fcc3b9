"""The language loss, without ever holding the logits of a whole batch."""

from collections.abc import Callable
from typing import Any

import torch

# From states to fp32 logits.
Head = Callable[[torch.Tensor], torch.Tensor]

LOGITS_PER_CHUNK = 2**24
# Each chunk reads the whole head, so chunks grow with the pass until their arithmetic hides that.
_NUM_CHUNKS = 8
_ENOUGH_ROWS = 1024


class _ChunkedCrossEntropy(torch.autograd.Function):
    """The loss is a sum over rows and the head is frozen, so d loss / d hidden[i] depends on row i alone.

    Each chunk's gradient is therefore taken while its logits exist, and backward only multiplies it.
    """

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, targets: torch.Tensor, head: Head, num_rows: int) -> torch.Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        gradients: list[torch.Tensor] = []
        for rows, row_targets in zip(hidden.detach().split(num_rows), targets.split(num_rows), strict=True):
            loss, gradient = _score_chunk(rows, row_targets[:, None], head, ctx.needs_input_grad[0])
            total += loss
            gradients += gradient
        if gradients:
            ctx.save_for_backward(torch.cat(gradients))
        return total

    @staticmethod
    def backward(ctx: Any, grad_total: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        (gradient,) = ctx.saved_tensors
        return (gradient.float() * grad_total).to(gradient.dtype), None, None, None


def _score_chunk(
    rows: torch.Tensor, targets: torch.Tensor, head: Head, trains: bool
) -> tuple[torch.Tensor, tuple[torch.Tensor, ...]]:
    """The summed loss and, if it trains, its gradient: that of the logits is softmax less 1 at the target."""
    with torch.set_grad_enabled(trains):
        logits = head(rows.requires_grad_())
    log_probabilities = logits.log_softmax(-1)
    loss = -log_probabilities.gather(1, targets).sum()
    if not trains:
        return loss, ()
    grad_logits = log_probabilities.exp_().scatter_add_(1, targets, logits.new_full(targets.shape, -1))
    return loss, torch.autograd.grad(logits, rows, grad_logits)


def chunked_cross_entropy(hidden: torch.Tensor, targets: torch.Tensor, head: Head, vocab_size: int) -> torch.Tensor:
    """Cross-entropy of `head(hidden)` [num_rows, vocab_size], summed over rows in fp32."""
    num_rows = max(1, LOGITS_PER_CHUNK // vocab_size, min(_ENOUGH_ROWS, len(hidden) // _NUM_CHUNKS))
    return _ChunkedCrossEntropy.apply(hidden, targets, head, num_rows)
