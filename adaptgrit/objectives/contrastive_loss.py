"""The contrastive loss over a step's whole batch, and the distillation of a teacher's scores."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.functional import normalize
from torch.utils.checkpoint import checkpoint

from adaptgrit.dataset.samplers import TeacherScores
from adaptgrit.kernels.placement import to_device
from adaptgrit.model.grit import truncate_vectors
from adaptgrit.utils.errors import InputError

SCORES_PER_TILE = 2**23


def contrastive_loss(
    queries: torch.Tensor,
    passages: torch.Tensor,
    positives: Sequence[int] | None = None,
    temperature: float = 0.05,
    *,
    masked: Sequence[tuple[int, np.ndarray]] = (),
    dims: Sequence[int] = (),
) -> torch.Tensor:
    """InfoNCE: the mean cross-entropy of each query's cosines with all passages, over `temperature`.

    It is computed in fp32, a tile of queries at a time, so the whole matrix of cosines is never in memory.

    Args:
        queries: Unit vectors, [num_queries, dim].
        passages: Unit vectors, [num_passages, dim]. All but a query's positive are its negatives.
        positives: For each query, the index of its positive in `passages`. By default that is the query's own index.
        temperature: Divides the cosines.
        masked: Pairs of a query's index and the indices of passages that match it, and so are not its negatives.
        dims: Matryoshka sizes (Kusupati et al. 2022). The loss is the mean over them and the full size, which unlike a
            sum leaves the balance with SFT as it was.
    """
    positives = range(len(queries)) if positives is None else torch.as_tensor(positives).tolist()
    if not positives or len(positives) != len(queries) or min(positives) < 0 or max(positives) >= len(passages):
        raise InputError(
            f"the {len(queries)} queries do not each have a positive among the {len(passages)} passages.\n"
            "Give at least one query, and for each the index of its positive in `positives`."
        )
    queries, passages = queries.float(), passages.float()
    tiles = _SimilarityTiles(passages, positives, masked, temperature)
    sides = [(queries, passages)] + [
        (truncate_vectors(queries, dim), truncate_vectors(passages, dim))
        for dim in sorted(set(dims))
        if dim < queries.shape[1]
    ]
    return torch.stack([_TiledCrossEntropy.apply(*pair, tiles) for pair in sides]).mean()


def cached_contrastive_loss(
    embed: Callable[[Any], torch.Tensor],
    query_batches: Iterable[Any],
    passage_batches: Iterable[Any],
    positives: Sequence[int] | None = None,
    temperature: float = 0.05,
) -> torch.Tensor:
    """`contrastive_loss` with gradient caching (Gao et al. 2021), for a batch whose activations do not fit in memory.

    Only the vectors are kept. The backward pass runs each micro-batch again, with the same dropout, and holds the
    activations of one at a time. The gradient is that of the whole batch.

    Args:
        embed: Runs your model on one micro-batch, and returns a vector for each of its texts. They are normalised here.
        query_batches: The micro-batches of queries, in any form that `embed` takes.
        passage_batches: Those of the passages.
        positives: For each query, the index of its positive among all the passages.
        temperature: Divides the cosines.
    """
    # `checkpoint` restores the random state of the devices that its arguments are on.
    marker = torch.empty(0, device="cuda" if torch.cuda.is_initialized() else "cpu")

    def embed_all(batches: Iterable[Any]) -> torch.Tensor:
        vectors = [checkpoint(lambda _, batch: embed(batch), marker, each, use_reentrant=False) for each in batches]
        return normalize(torch.cat(vectors).float(), dim=1)

    return contrastive_loss(embed_all(query_batches), embed_all(passage_batches), positives, temperature)


def queries_per_tile(num_passages: int) -> int:
    return max(1, SCORES_PER_TILE // num_passages)


class _SimilarityTiles:
    """The similarity matrix and its mask, a tile of queries at a time.

    All tiles share one buffer. A new one for each would fragment memory in a way that no forecast counts.
    """

    def __init__(
        self,
        passages: torch.Tensor,
        positives: Sequence[int],
        masked: Sequence[tuple[int, np.ndarray]],
        temperature: float,
    ) -> None:
        self.temperature, self._positives = temperature, np.array(positives)
        self._targets = to_device(self._positives, passages.device)[:, None]
        shape = min(len(positives), queries_per_tile(len(passages))), len(passages)
        self._scores, self._mask = passages.new_empty(shape), np.empty(shape, bool)
        self._masked_by_tile: dict[int, list[tuple[int, np.ndarray]]] = {}
        for row, columns in masked:
            self._masked_by_tile.setdefault(row // shape[0], []).append((row, columns))

    def logits(
        self, queries: torch.Tensor, passages: torch.Tensor
    ) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
        """Yield each tile's rows, its logits less each row's largest, and its targets. The next tile overwrites it."""
        for number, first in enumerate(range(0, len(queries), len(self._scores))):
            rows = slice(first, first + len(self._scores))
            tile = queries[rows]
            scores = torch.mm(tile, passages.T, out=self._scores[: len(tile)]).div_(self.temperature)
            if number in self._masked_by_tile:
                mask = self._mask[: len(tile)]
                mask.fill(False)
                for row, columns in self._masked_by_tile[number]:
                    mask[row - first][columns] = True
                    mask[row - first, self._positives[row]] = False
                scores.masked_fill_(to_device(mask, scores.device), -torch.inf)
            yield rows, scores.sub_(scores.amax(1, keepdim=True)), self._targets[rows]


class _TiledCrossEntropy(torch.autograd.Function):
    """Saves only the vectors. Backward computes each tile again: its gradient is softmax less 1 at the target."""

    @staticmethod
    def forward(ctx: Any, queries: torch.Tensor, passages: torch.Tensor, tiles: _SimilarityTiles) -> torch.Tensor:
        ctx.save_for_backward(queries, passages)
        ctx.tiles, losses = tiles, queries.new_empty(len(queries), 1)
        for rows, logits, targets in tiles.logits(queries, passages):
            at_target = logits.gather(1, targets)
            losses[rows] = logits.exp_().sum(1, keepdim=True).log_() - at_target
        return losses.mean()

    @staticmethod
    def backward(ctx: Any, grad_loss: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        queries, passages = ctx.saved_tensors
        grad_queries, grad_passages = queries.new_empty(queries.shape), passages.new_zeros(passages.shape)
        for rows, logits, targets in ctx.tiles.logits(queries, passages):
            softmax = logits.exp_().div_(logits.sum(1, keepdim=True))
            grad_logits = softmax.scatter_add_(1, targets, softmax.new_full(targets.shape, -1))
            torch.mm(grad_logits, passages, out=grad_queries[rows])
            grad_passages.addmm_(grad_logits.T, queries[rows])
        factor = grad_loss / len(queries) / ctx.tiles.temperature
        return grad_queries.mul_(factor), grad_passages.mul_(factor), None


def distillation_loss(
    queries: torch.Tensor,
    passages: torch.Tensor,
    teacher: TeacherScores,
    temperature: float,
    teacher_temperature: float,
    dims: Sequence[int] = (),
) -> torch.Tensor:
    """Return KL(teacher || student) over each query's scored passages, averaged over all of the step's queries.

    The student's distribution is the softmax of cosine / `temperature`, and the teacher's that of score /
    `teacher_temperature`. A query without scores adds 0. As in the contrastive loss, Matryoshka `dims` are averaged.
    """
    rows, columns, scores = (
        to_device(each, queries.device) for each in (teacher.rows, teacher.columns, teacher.scores)
    )
    is_padding = scores.isnan()
    # Subtracting the best score first keeps a low temperature from overflowing.
    scores = scores.masked_fill(is_padding, -torch.inf)
    target = ((scores - scores.amax(1, keepdim=True)) / teacher_temperature).softmax(1)
    losses = []
    for dim in [None, *sorted({dim for dim in dims if dim < queries.shape[1]})]:
        own = truncate_vectors(passages, dim)[columns]
        logits = torch.bmm(own, truncate_vectors(queries, dim)[rows, :, None]).squeeze(2) / temperature
        log_student = logits.masked_fill(is_padding, -torch.inf).log_softmax(1).masked_fill(is_padding, 0)
        losses.append(F.kl_div(log_student, target, reduction="sum") / len(queries))
    return torch.stack(losses).mean()
