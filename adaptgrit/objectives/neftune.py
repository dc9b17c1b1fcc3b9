"""NEFTune (Jain et al. 2023): uniform noise on the embeddings of a conversation."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch

from adaptgrit.dataset.batching.packing import to_device
from adaptgrit.model.grit import GritModel


def noisy_embeddings(model: GritModel, lengths: Sequence[int], alpha: float) -> AbstractContextManager[object]:
    """Add noise to one micro-batch's embeddings, of up to alpha / sqrt(sequence length * hidden size)."""
    if not alpha or not lengths:
        return nullcontext()

    def add_noise(embedding: object, inputs: object, states: torch.Tensor) -> torch.Tensor:
        bounds = (alpha / np.sqrt(np.array(lengths) * states.shape[-1])).astype(np.float32)
        spread = np.repeat(bounds, lengths)[None, :, None] if model.packs_sequences else bounds[:, None, None]
        noise = torch.empty_like(states, dtype=torch.float32).uniform_(-1, 1).mul_(to_device(spread, states.device))
        return (states + noise).to(states.dtype)

    return model.lm.get_input_embeddings().register_forward_hook(add_noise)
