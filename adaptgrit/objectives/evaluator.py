"""The one evaluator, for validation during training and for `adaptgrit eval`. It keeps a score for each example.

Sequences come a window at a time, which bounds the memory whatever their number.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from adaptgrit.backends.devices import CPU
from adaptgrit.dataset.tokenization.tokens import Tokens
from adaptgrit.model.pooling import truncate_vectors
from adaptgrit.objectives.scores import Score
from adaptgrit.retrieval.metrics import Grades, ranking_scores
from adaptgrit.retrieval.search import Ranking

# This many queries are ranked against a window of passages at a time.
QUERIES_PER_TILE = 512


@dataclass(frozen=True)
class Window:
    """Sequences that are held and run together, and the label of their progress bar if they get one."""

    sequences: list[Tokens]
    description: str | None = None

    @property
    def bar_label(self) -> str:
        """The bar counts micro-batches, and says so, since a reader would take the count for one of rows."""
        return f"{self.description}, in batches"


class EvalRunner(Protocol):
    """Runs a model without gradients. Results are on the CPU, in the order of the sequences."""

    def embed_window(self, window: Window) -> torch.Tensor:
        """Return an fp32 unit vector for each sequence."""

    def window_losses(self, window: Window) -> torch.Tensor:
        """Return each sequence's cross-entropy, summed over its supervised tokens, in fp64."""


def rank_by_embeddings(
    runner: EvalRunner,
    queries: Iterable[Window],
    passages: Iterable[Window],
    rankings: Mapping[int | None, Ranking],
    device: torch.device = CPU,
) -> None:
    """Fill each ranking by cosine, with the vectors truncated to the size that is its key. None keeps them whole.

    The queries' vectors are held on `device`. Those of a window of passages are dropped once they are ranked.
    """
    rank_by_vectors(map(runner.embed_window, queries), map(runner.embed_window, passages), rankings, device)


def rank_by_vectors(
    queries: Iterable[torch.Tensor],
    passages: Iterable[torch.Tensor],
    rankings: Mapping[int | None, Ranking],
    device: torch.device,
) -> None:
    """Do what `rank_by_embeddings` does, for unit vectors that come a window at a time."""
    tiles = [tile.to(device) for window in queries for tile in window.split(QUERIES_PER_TILE)]
    tiles_by_dim = {dim: [truncate_vectors(tile, dim) for tile in tiles] for dim in rankings}
    first_passage = 0
    for window in passages:
        vectors = window.to(device)
        for dim, ranking in rankings.items():
            _rank_window(ranking, tiles_by_dim[dim], truncate_vectors(vectors, dim), first_passage)
        first_passage += len(vectors)
        del vectors, window


def score_ranking(top: np.ndarray, judgements: Iterable[Grades]) -> dict[str, Score]:
    """Return nDCG, recall and MRR for each query, from the indices of its best passages."""
    return {name: Score.mean_of(per_query) for name, per_query in ranking_scores(top, judgements).items()}


def evaluate_loss(runner: EvalRunner, windows: Iterable[Window]) -> Score:
    """Return the mean loss of the supervised tokens, with each sequence's sum and number of tokens."""
    sums, counts = [], []
    for window in windows:
        sums.append(runner.window_losses(window).numpy())
        counts.append(np.array([tokens.mask.sum() for tokens in window.sequences]))
    return Score(np.concatenate(sums), np.concatenate(counts))


def _rank_window(ranking: Ranking, query_tiles: list[torch.Tensor], passages: torch.Tensor, first_passage: int) -> None:
    first_query = 0
    for tile in query_tiles:
        ranking.add_scores(tile @ passages.T, first_query, first_passage)
        first_query += len(tile)
