"""The tiled contrastive loss, against one dense cross-entropy."""

import numpy as np
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

from adaptgrit.objectives import contrastive_loss as contrastive


def test_class_labels_are_masked_in_every_tile(monkeypatch):
    monkeypatch.setattr(contrastive, "SCORES_PER_TILE", 4 * 11)
    vectors = F.normalize(torch.randn(2, 11, 8, generator=torch.Generator().manual_seed(0)), dim=-1).requires_grad_()
    # The second tile has no query that shares its label.
    labels, positives = np.array([0, 1, 0, 1, 2, 3, 4, 5, 1, 0, 0]), [*range(11)]
    matches = {label: np.flatnonzero(labels == label) for label in (0, 1)}
    masked = [(row, matches[label]) for row, label in enumerate(labels) if label in matches]
    loss = contrastive.contrastive_loss(*vectors, positives, 0.1, masked=masked)

    others = torch.tensor((labels[:, None] == labels) & ~np.eye(11, dtype=bool))
    expected = F.cross_entropy((vectors[0] @ vectors[1].T / 0.1).masked_fill(others, -torch.inf), torch.arange(11))
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, vectors)[0] for value in (loss, expected)))


def test_all_tiles_and_sizes_share_one_allocation(monkeypatch):
    """Under a heap that is reused, each further allocation of that size could leave a hole."""
    monkeypatch.setattr(contrastive, "SCORES_PER_TILE", 50 * 200)
    vectors = F.normalize(torch.ones(2, 200, 4), dim=-1).requires_grad_()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        contrastive.contrastive_loss(*vectors, range(200), 0.1, dims=[2]).backward()
    sizes = [event.nbytes() for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    assert [size for size in sizes if size >= 50 * 200] == [4 * 50 * 200]
