"""The SFT and retention losses, in chunks of rows, so that a whole micro-batch's logits are never in memory."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from adaptgrit.kernels.placement import is_on_gpu

_NUM_TOP_TOKENS = 20
BYTES_PER_PREDICTION = 4 * (2 * _NUM_TOP_TOKENS + 1)
_LEAST_MASS = 1e-30

# The LM head: maps hidden states to logits.
Head = Callable[[torch.Tensor], torch.Tensor]
# Takes logits, their targets, and whether a gradient is needed. Returns the summed cross-entropy in fp32, and its
# gradient if so. It may overwrite the logits.
SoftmaxLoss = Callable[[torch.Tensor, torch.Tensor, bool], tuple[torch.Tensor, torch.Tensor]]

LOGITS_PER_CHUNK = 2**24
# Every chunk reads the whole LM head. To amortise that, chunks grow with the micro-batch, to 1 / _NUM_CHUNKS of it,
# until at _ENOUGH_ROWS their arithmetic hides the cost of the read.
_NUM_CHUNKS = 8
_ENOUGH_ROWS, _ENOUGH_CPU_ROWS = 1024, 64
# A kernel that works in place takes less than a quarter of the plain one's memory for each 16-bit logit.
_IN_PLACE_GAIN = 4
# A CPU takes the softmax of this many logits at a time, so that their fp32 copies are small and stay in its cache.
_LOGITS_PER_CPU_SOFTMAX = 2**20


def softmax_loss(logits: torch.Tensor, targets: torch.Tensor, needs_grad: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The portable `SoftmaxLoss`. The gradient of the logits is their softmax, minus 1 at the target."""
    if is_on_gpu(logits):
        return _softmax_loss_at_once(logits, targets, needs_grad)
    total = logits.new_zeros((), dtype=torch.float32)
    for rows, row_targets in _softmax_pieces(logits, targets):
        loss, gradient = _softmax_loss_at_once(rows, row_targets, needs_grad)
        total += loss
        if needs_grad:
            rows.copy_(gradient)
    return total, logits


def divergence_loss(logits: torch.Tensor, targets: torch.Tensor, needs_grad: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The `SoftmaxLoss` for `targets` that are another model's `top_tokens`. It takes the portable one's memory."""
    total = logits.new_zeros((), dtype=torch.float32)
    for rows, row_targets in _softmax_pieces(logits, targets):
        total += token_divergences(rows, row_targets, gradient=rows if needs_grad else None).sum()
    return total, logits


def chunked_cross_entropy(
    hidden: torch.Tensor,
    targets: torch.Tensor,
    head: Head,
    vocab_size: int,
    trained: Sequence[torch.Tensor] = (),
    kernel: SoftmaxLoss = softmax_loss,
) -> torch.Tensor:
    """Return the cross-entropy of the logits `head(hidden)` [num_rows, vocab_size], summed over rows in fp32.

    Args:
        hidden: The states that predict the targets, [num_rows, dim].
        targets: A token id for each row or, for `divergence_loss`, a row of `top_tokens`.
        trained: The trainable parameters that `head` uses, so that they receive gradients.
        kernel: Any but the two portable ones must work in place, on a head that gives 16-bit logits with no
            temporaries.
    """
    num_rows = max(1, LOGITS_PER_CHUNK // vocab_size, min(_ENOUGH_ROWS, len(hidden) // _NUM_CHUNKS))
    if kernel not in (softmax_loss, divergence_loss):
        num_rows *= _IN_PLACE_GAIN
    return _ChunkedCrossEntropy.apply(hidden, targets, head, kernel, num_rows, torch.is_grad_enabled(), *trained)


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Cross-entropy that computes its gradients during the forward pass, one chunk at a time.

    The loss is a sum over rows, so d loss / d hidden[i] depends on row i alone, and the head's gradients add up over
    chunks. Each chunk's gradients are therefore computed while its logits exist, and backward only scales them.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        targets: torch.Tensor,
        head: Head,
        kernel: SoftmaxLoss,
        num_rows: int,
        needs_grad: bool,
        *trained: torch.Tensor,
    ) -> torch.Tensor:
        total, grad_hidden = hidden.new_zeros((), dtype=torch.float32), []
        grad_head = [torch.zeros_like(parameter) for parameter in trained if needs_grad]
        for rows, row_targets in zip(hidden.detach().split(num_rows), targets.split(num_rows), strict=True):
            leaves = [rows, *trained] if needs_grad else []
            loss, gradients = _chunk_loss_and_gradients(rows, row_targets, head, kernel, leaves)
            total += loss
            grad_hidden += gradients[:1]
            for summed, gradient in zip(grad_head, gradients[1:], strict=True):
                summed += gradient
        if needs_grad:
            ctx.save_for_backward(torch.cat(grad_hidden), *grad_head)
        return total

    @staticmethod
    def backward(ctx: Any, grad_total: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grad_hidden, *grad_head = ((saved.float() * grad_total).to(saved.dtype) for saved in ctx.saved_tensors)
        return grad_hidden, None, None, None, None, None, *grad_head


def _chunk_loss_and_gradients(
    rows: torch.Tensor, targets: torch.Tensor, head: Head, kernel: SoftmaxLoss, leaves: list[torch.Tensor]
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """Return a chunk's summed loss, and its gradient for each tensor in `leaves`."""
    with torch.set_grad_enabled(bool(leaves)):
        logits = head(rows.requires_grad_())
    loss, grad_logits = kernel(logits.detach(), targets, bool(leaves))
    return loss, list(torch.autograd.grad(logits, leaves, grad_logits.to(logits.dtype))) if leaves else []


def _softmax_pieces(logits: torch.Tensor, targets: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    num_rows = len(logits) if is_on_gpu(logits) else _LOGITS_PER_CPU_SOFTMAX // logits.shape[1]
    return zip(logits.split(max(1, num_rows)), targets.split(max(1, num_rows)), strict=True)


def _softmax_loss_at_once(
    logits: torch.Tensor, targets: torch.Tensor, needs_grad: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    log_probabilities, targets = logits.log_softmax(-1, dtype=torch.float32), targets[:, None]
    loss = -log_probabilities.gather(1, targets).sum()
    if needs_grad:
        log_probabilities.exp_().scatter_add_(1, targets, log_probabilities.new_full(targets.shape, -1))
    return loss, log_probabilities


def token_losses(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return the cross-entropy of each row of logits, in fp32."""
    pieces = _softmax_pieces(logits, targets)
    return torch.cat([F.cross_entropy(rows.float(), row_targets, reduction="none") for rows, row_targets in pieces])


def rows_per_scoring_chunk(vocab_size: int, device: torch.device) -> int:
    """Return how many rows' logits to compute at a time without a gradient."""
    num_rows = max(1, LOGITS_PER_CHUNK // vocab_size)
    return min(num_rows, _ENOUGH_CPU_ROWS) if device.type == "cpu" else num_rows


def top_tokens(logits: torch.Tensor) -> torch.Tensor:
    """Return a compact form, [num_rows, 2k + 1] in fp32, of the predictions that are logits [num_rows, vocab_size].

    A row has the ids of the k likeliest tokens, their probabilities, and the probability of all the others together.
    fp32 holds any id below 2**24 exactly.
    """
    probabilities = logits.softmax(-1, dtype=torch.float32)
    top, ids = probabilities.topk(min(_NUM_TOP_TOKENS, logits.shape[1] - 1))
    rest = probabilities.scatter_(1, ids, 0).sum(1, keepdim=True)
    return torch.cat([ids.float(), top, rest], 1)


def token_divergences(
    logits: torch.Tensor, targets: torch.Tensor, gradient: torch.Tensor | None = None
) -> torch.Tensor:
    """Return KL(p || q) for each row, in fp32.

    Counting the other tokens as one outcome gives a lower bound on the full divergence, which is 0 for the same model.

    Args:
        logits: Those of q, [num_rows, vocab_size].
        targets: The `top_tokens` of p.
        gradient: If given, receives the gradient of the logits. It may be `logits` itself. That gradient is q - p at a
            top token, and q * (1 - p_rest / q_rest) at any other.
    """
    num_top = targets.shape[1] // 2
    ids, p = targets[:, :num_top].long(), targets[:, num_top:]
    log_q = logits.log_softmax(-1, dtype=torch.float32)
    log_q_top = log_q.gather(1, ids)
    # The remaining mass is summed, since 1 minus the top tokens' would cancel to nothing where the model is sure.
    q_others = log_q.exp_().scatter_(1, ids, 0)
    q_rest = q_others.sum(1, keepdim=True).clamp_(min=_LEAST_MASS)
    if gradient is not None:
        gradient.copy_(q_others.mul_(1 - p[:, -1:] / q_rest).scatter_(1, ids, log_q_top.exp() - p[:, :-1]))
    return (p.xlogy(p) - p * torch.cat([log_q_top, q_rest.log()], 1)).sum(1).clamp_(min=0)
