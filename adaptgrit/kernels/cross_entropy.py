"""The language loss, without ever holding the logits of a whole batch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

# From states to fp32 logits.
Head = Callable[[torch.Tensor], torch.Tensor]

LOGITS_PER_CHUNK = 2**24
# Each chunk reads the whole head, so chunks grow with the pass until their arithmetic hides that.
_NUM_CHUNKS = 8
_ENOUGH_ROWS = 1024


class _ChunkedCrossEntropy(torch.autograd.Function):
    """The loss is a sum over rows, so d loss / d hidden[i] depends on row i alone, and a head's gradient adds up.

    Each chunk's gradient is therefore taken while its logits exist, and backward only multiplies it.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        targets: torch.Tensor,
        head: Head,
        num_rows: int,
        trains: bool,
        *trained: torch.Tensor,
    ) -> torch.Tensor:
        total, of_rows = hidden.new_zeros((), dtype=torch.float32), []
        of_head = [torch.zeros_like(parameter) for parameter in trained if trains]
        for rows, row_targets in zip(hidden.detach().split(num_rows), targets.split(num_rows), strict=True):
            loss, gradients = _score_chunk(rows, row_targets[:, None], head, [rows, *trained] if trains else [])
            total += loss
            of_rows += gradients[:1]
            for summed, gradient in zip(of_head, gradients[1:], strict=True):
                summed += gradient
        if trains:
            ctx.save_for_backward(torch.cat(of_rows), *of_head)
        return total

    @staticmethod
    def backward(ctx: Any, grad_total: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        of_rows, *of_head = ((gradient.float() * grad_total).to(gradient.dtype) for gradient in ctx.saved_tensors)
        return of_rows, None, None, None, None, *of_head


def _score_chunk(
    rows: torch.Tensor, targets: torch.Tensor, head: Head, leaves: list[torch.Tensor]
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """The summed loss, and its gradient for each leaf: that of the logits is softmax less 1 at the target."""
    with torch.set_grad_enabled(bool(leaves)):
        logits = head(rows.requires_grad_())
    log_probabilities = logits.log_softmax(-1)
    loss = -log_probabilities.gather(1, targets).sum()
    if not leaves:
        return loss, []
    grad_logits = log_probabilities.exp_().scatter_add_(1, targets, logits.new_full(targets.shape, -1))
    return loss, list(torch.autograd.grad(logits, leaves, grad_logits))


def chunked_cross_entropy(
    hidden: torch.Tensor, targets: torch.Tensor, head: Head, vocab_size: int, trained: Sequence[torch.Tensor] = ()
) -> torch.Tensor:
    """Cross-entropy of `head(hidden)` [num_rows, vocab_size], summed over rows in fp32. `head` uses `trained`."""
    num_rows = max(1, LOGITS_PER_CHUNK // vocab_size, min(_ENOUGH_ROWS, len(hidden) // _NUM_CHUNKS))
    return _ChunkedCrossEntropy.apply(hidden, targets, head, num_rows, torch.is_grad_enabled(), *trained)
