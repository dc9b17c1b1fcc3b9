"""Whether a model can produce the token that is meant to end its replies."""

import torch

_ROWS_PER_CHUNK = 8192
# Rows this close, as a share of a typical row's distance from the mean, get all but equal logits for any input.
_TWIN_DISTANCE = 0.1


def is_untrained(head: torch.Tensor, token: int) -> bool:
    """Whether the token's row of the output matrix is zero, the mean row or another's twin, as unused rows are.

    Adapters leave the head frozen, so no training could make such a token likelier than its twin, or than the best
    of the rows that it is the mean of.
    """
    if token >= len(head):
        return True
    row = head[token].float()
    sample = head[:: max(1, len(head) // _ROWS_PER_CHUNK)].float()
    mean = sample.mean(0)
    threshold = _TWIN_DISTANCE * (sample - mean).norm(dim=1).median()
    distances = torch.cat([(rows.float() - row).norm(dim=1) for rows in head.split(_ROWS_PER_CHUNK)])
    return bool(row.norm() <= threshold or (row - mean).norm() <= threshold or (distances <= threshold).sum() > 1)
