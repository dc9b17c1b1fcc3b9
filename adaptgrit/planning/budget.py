"""Chooses how many tokens a forward pass may hold."""

import numpy as np
import psutil
import torch

from adaptgrit.dataset.packing import pack
from adaptgrit.dataset.tokens import Tokens
from adaptgrit.model.grit import GritModel

# Beyond these, a larger pass is no faster.
_MAX_BUDGET = {"cpu": 2048, "cuda": 16384}
_MIN_BUDGET = 128
_SAMPLE_TOKENS = 16


def choose_token_budget(model: GritModel) -> int:
    """The largest power of two whose activations take at most half of the free memory."""
    free = (
        torch.cuda.mem_get_info(model.device)[0] if model.device.type == "cuda" else psutil.virtual_memory().available
    )
    bytes_per_token = (_saved_bytes(model, 2 * _SAMPLE_TOKENS) - _saved_bytes(model, _SAMPLE_TOKENS)) / _SAMPLE_TOKENS
    budget = _MAX_BUDGET[model.device.type]
    while budget > _MIN_BUDGET and budget * bytes_per_token > free / 2:
        budget //= 2
    return budget


def _saved_bytes(model: GritModel, num_tokens: int) -> int:
    """What autograd keeps for a pass. Weights count too, and cancel out between two lengths."""
    storages: dict[int, torch.UntypedStorage] = {}

    def note(tensor: torch.Tensor) -> None:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    tokens = Tokens(np.zeros(num_tokens, np.int32), np.ones(num_tokens, bool))
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        model.hidden_states(pack([tokens], model.device), causal=True)
    return sum(storage.nbytes() for storage in storages.values())
