"""The KL divergence from a fixed model whose predictions are cached as its top tokens and the remaining mass.

A row of `top_tokens` describes one prediction in 2k + 1 fp32 values: the ids of the k likeliest tokens, their
probabilities, and the probability of all the others together. fp32 holds any id below 2**24 exactly.

Counting the other tokens as one outcome gives a lower bound on the full divergence, which is 0 for the same model.
"""

import torch

NUM_TOP_TOKENS = 20
BYTES_PER_PREDICTION = 4 * (2 * NUM_TOP_TOKENS + 1)
_LEAST_MASS = 1e-30


def top_tokens(logits: torch.Tensor) -> torch.Tensor:
    """Return the cached form, [num_rows, 2k + 1], of logits [num_rows, vocab_size]."""
    probabilities = logits.softmax(-1, dtype=torch.float32)
    top, ids = probabilities.topk(min(NUM_TOP_TOKENS, logits.shape[1] - 1))
    rest = probabilities.scatter_(1, ids, 0).sum(1, keepdim=True)
    return torch.cat([ids.float(), top, rest], 1)


def token_divergences(
    logits: torch.Tensor, targets: torch.Tensor, gradient: torch.Tensor | None = None
) -> torch.Tensor:
    """Return KL(p || q) for each row, in fp32.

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
