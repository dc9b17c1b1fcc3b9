"""The distillation loss: the student is to rank each query's own passages as a teacher scored them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from adaptgrit.dataset.batching.packing import to_device
from adaptgrit.dataset.batching.pairs import TeacherScores
from adaptgrit.model.pooling import truncate_vectors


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
