"""Late interaction (Khattab and Zaharia 2020): ranks a query's candidates by the states of their tokens."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch.nn.functional import normalize

from adaptgrit.retrieval.search import Ranking, standardised

# The number of candidates that are reranked by default, and that a question's confidence is taken from.
RERANK_DEPTH = 30
# Queries are scored in blocks of about this many tokens, which bounds the memory of one passage's cosines.
_QUERY_TOKENS_PER_BLOCK = 2048

# Given the indices of passages, yields each one's token states in the same order.
ReadStates = Callable[[list[int]], Iterable[torch.Tensor]]


def quantise_states(hidden: torch.Tensor) -> torch.Tensor:
    """Return hidden states of [num_tokens, dim] in int8. Only their directions are compared, so no scale is kept."""
    largest = hidden.abs().amax(1, keepdim=True).float().clamp_(min=1e-30)
    return (hidden / largest).mul_(127).round_().to(torch.int8)


def late_interaction(queries: Sequence[torch.Tensor], passage: torch.Tensor) -> np.ndarray:
    """Return each query's score: the mean, over its tokens, of the best cosine with any token of the passage.

    Args:
        queries: Each query's token states, [num_tokens, dim].
        passage: The passage's token states, [num_tokens, dim].
    """
    lengths, passage = np.array([len(query) for query in queries]), normalize(passage.float(), dim=1)
    blocks = torch.cat([*queries]).split(_QUERY_TOKENS_PER_BLOCK)
    best = torch.cat([(normalize(block.float(), dim=1) @ passage.T).amax(1) for block in blocks])
    return np.add.reduceat(best.numpy(), lengths.cumsum() - lengths) / lengths


def score_candidates(
    queries: Sequence[torch.Tensor], candidates: Sequence[np.ndarray], read_states: ReadStates
) -> list[np.ndarray]:
    """Return the late-interaction score of each query's candidates, which are indices of passages.

    Each passage's states are read once, however many queries it is a candidate for, and are not held afterwards.
    """
    places: dict[int, list[tuple[int, int]]] = {}
    for row, passages in enumerate(candidates):
        for column, passage in enumerate(passages.tolist()):
            places.setdefault(passage, []).append((row, column))
    scores = [np.empty(len(passages)) for passages in candidates]
    for own_places, states in zip(places.values(), read_states(list(places)), strict=True):
        found = late_interaction([queries[row] for row, _ in own_places], states)
        for (row, column), score in zip(own_places, found, strict=True):
            scores[row][column] = score
    return scores


def rerank(
    rankings: Sequence[np.ndarray], scores: Sequence[np.ndarray], keywords: Ranking | None = None
) -> list[np.ndarray]:
    """Return each query's passages with the first ones sorted again. Those without a score stay behind them.

    Args:
        rankings: The indices of each query's passages, best first.
        scores: The late-interaction scores of each query's first passages.
        keywords: BM25's ranking, in a hybrid search. The two scores are then standardised and added.
    """
    if keywords:
        matches = keywords.scores_of([passages[: len(own)] for passages, own in zip(rankings, scores, strict=True)])
        scores = [standardised(late) + standardised(match) for late, match in zip(scores, matches, strict=True)]
    return [
        np.concatenate([passages[np.argsort(-own, kind="stable")], passages[len(own) :]])
        for passages, own in zip(rankings, scores, strict=True)
    ]
