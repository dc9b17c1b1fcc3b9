"""Puts tensors into a model that was built without weights."""

from collections.abc import Iterable
from typing import cast

import torch
from torch import nn
from transformers import PreTrainedModel

from adaptgrit.pretrained import nf4
from adaptgrit.pretrained.architecture import Projection
from adaptgrit.pretrained.expert_stack import ExpertStack
from adaptgrit.pretrained.stored_weights import StoredWeights


def finish_loading(model: PreTrainedModel, weights: StoredWeights, device: torch.device) -> None:
    """Tie the tied weights, move computed buffers to the device, and stand in for an LM head that is not stored."""
    _tie(model, weights.ties)
    if not weights.has_head:
        # An embedding model may be stored without its head. This stand-in takes no memory and is never used.
        head = model.get_parameter(weights.head_weight)
        assign(model, weights.head_weight, torch.zeros((), dtype=head.dtype, device=device).expand(head.shape))
    for name, buffer in list(model.named_buffers()):
        assign(model, name, buffer.to(device))


def assign(model: nn.Module, name: str, tensor: torch.Tensor) -> None:
    """Set the parameter or buffer of this name. A parameter is frozen."""
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    is_parameter = isinstance(getattr(module, attribute), nn.Parameter)
    setattr(module, attribute, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)


def replace_projection(
    model: nn.Module, projection: Projection, matrices: Iterable[torch.Tensor | nf4.Quantised]
) -> None:
    """Replace a projection by its frozen [out, in] matrices, so that no later code has to handle transposed ones."""
    if projection.num_experts:
        path, _, attribute = projection.name.rpartition(".")
        delattr(model.get_submodule(path), attribute)
        model.get_submodule(path).add_module(attribute, ExpertStack(projection.num_experts, matrices))
        return
    (weight,) = matrices
    if isinstance(weight, nf4.Quantised):
        layer = nf4.build_layer(weight)
    else:
        layer = nn.Linear(projection.in_features, projection.out_features, bias=False, device="meta")
        layer.weight = nn.Parameter(weight, requires_grad=False)
    layer.register_parameter("bias", cast(nn.Linear, model.get_submodule(projection.name)).bias)
    model.set_submodule(projection.name, layer)


def _tie(model: nn.Module, ties: dict[str, str]) -> None:
    for names in ties.items():
        stored = [parameter for name in names if not (parameter := model.get_parameter(name)).is_meta]
        # As in transformers, two stored tensors that differ stay apart whatever the config says.
        if len(stored) == 1 or (stored and torch.equal(*stored)):
            for name in names:
                path, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(path), attribute, stored[0])
