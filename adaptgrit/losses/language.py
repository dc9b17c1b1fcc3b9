"""The language loss, without ever holding the logits of a whole batch."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

Head = Callable[[torch.Tensor], torch.Tensor]

LOGITS_PER_CHUNK = 2**24
# Each chunk reads the whole head, so chunks grow with a very long sequence.
_MAX_CHUNKS = 128


class _ChunkedCrossEntropy(torch.autograd.Function):
    """The loss is a sum over rows and the head is frozen, so d loss / d hidden[i] depends on row i alone.

    Each chunk's gradient is therefore taken while its logits exist, and backward only multiplies it.
    """

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, targets: torch.Tensor, head: Head, num_rows: int) -> torch.Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        gradients = []
        for rows, row_targets in zip(hidden.detach().split(num_rows), targets.split(num_rows), strict=True):
            with torch.set_grad_enabled(ctx.needs_input_grad[0]):
                loss = F.cross_entropy(head(rows.requires_grad_()).float(), row_targets, reduction="sum")
            if ctx.needs_input_grad[0]:
                gradients += torch.autograd.grad(loss, rows)
            total += loss.detach()
        if gradients:
            ctx.save_for_backward(torch.cat(gradients))
        return total

    @staticmethod
    def backward(ctx: Any, grad_total: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        (gradient,) = ctx.saved_tensors
        return (gradient.float() * grad_total).to(gradient.dtype), None, None, None


def chunked_cross_entropy(hidden: torch.Tensor, targets: torch.Tensor, head: Head, vocab_size: int) -> torch.Tensor:
    """Cross-entropy of `head(hidden)` [num_rows, vocab_size], summed over rows in fp32."""
    return _ChunkedCrossEntropy.apply(
        hidden, targets, head, max(1, LOGITS_PER_CHUNK // vocab_size, len(hidden) // _MAX_CHUNKS)
    )
