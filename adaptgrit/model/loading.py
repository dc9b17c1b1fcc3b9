"""Fills a skeleton with a base's weights, one tensor at a time."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import cast

import torch
from torch import nn
from transformers import PreTrainedModel

from adaptgrit.errors import InputError
from adaptgrit.model import nf4
from adaptgrit.model.architecture import Projection, find_projections
from adaptgrit.model.factors import Factors, Freezer
from adaptgrit.model.stored_weights import StoredWeights
from adaptgrit.progress import Track, untracked

logger = logging.getLogger(__name__)

# Given a projection's name and [out, in] weight, the part to take out of it before freezing.
FindPrincipal = Callable[[str, torch.Tensor], Factors | None]


@dataclass(frozen=True)
class LoadedBase:
    principal: dict[str, Factors]
    fingerprint: str


def load_weights(
    model: PreTrainedModel,
    weights: StoredWeights,
    freezer: Freezer,
    find_principal: FindPrincipal,
    device: torch.device,
    track: Track = untracked,
) -> LoadedBase:
    expected = model.state_dict()
    principal: dict[str, Factors] = {}
    for name, tensor in track(weights.tensors(model), "Loading weights", weights.num_tensors):
        projection = weights.projections.get(name)
        if projection and (quantised := weights.as_quantised(name, tensor, freezer.dtype, device)):
            _replace_projection(model, projection, quantised)
        elif tensor.shape != expected[name].shape:
            raise InputError(
                f"{name} of {weights.name} is stored as {list(tensor.shape)}, but its config.json describes "
                f"{list(expected[name].shape)}.\nCheck that config and weights belong together."
            )
        elif projection:
            weight = (tensor.T if projection.transposed else tensor).to(device).contiguous()
            if factors := find_principal(projection.name, weight):
                principal[projection.name] = factors.to(torch.device("cpu"))
            _replace_projection(model, projection, freezer.freeze(weight, factors))
        else:
            assign(model, name, tensor.to(device, expected[name].dtype))
    finish_loading(model, weights, device)
    if absent := [name for name, parameter in model.named_parameters() if parameter.is_meta]:
        raise weights.incomplete(absent)
    if unused := weights.unused:
        logger.warning("The model does not use %d of the stored tensors, such as %s.", len(unused), unused[0])
    return LoadedBase(principal, weights.fingerprint)


def finish_loading(model: PreTrainedModel, weights: StoredWeights, device: torch.device) -> None:
    """Give the model what no stored tensor does: its ties, its computed buffers, and a head if it has none."""
    _tie(model, weights.ties)
    if not weights.has_head:
        # An embedding model may be stored without its head. This stand-in takes no memory and is never scored.
        head = model.get_parameter(weights.head_weight)
        assign(model, weights.head_weight, torch.zeros((), dtype=head.dtype, device=device).expand(head.shape))
    for name, buffer in list(model.named_buffers()):
        assign(model, name, buffer.to(device))


def fill_with_shapes(model: PreTrainedModel, freezer: Freezer) -> int:
    """Make a skeleton what `load_weights` would, with no values, for forecasts. Returns the bytes of its weights."""
    meta, projections = torch.device("meta"), find_projections(model)
    frozen = cache(lambda *shape: freezer.freeze(torch.empty(shape, device=meta), None))
    counted = {f"{projection.name}.weight" for projection in projections} | set(model.all_tied_weights_keys)
    num_bytes = sum(tensor.nbytes for name, tensor in model.state_dict().items() if name not in counted)
    for projection in projections:
        weight = frozen(projection.out_features, projection.in_features)
        _replace_projection(model, projection, weight)
        num_bytes += weight.nbytes
    for name, buffer in list(model.named_buffers()):
        assign(model, name, buffer.to(meta))
    model.requires_grad_(False)
    return num_bytes


def assign(model: nn.Module, name: str, tensor: torch.Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    is_parameter = isinstance(getattr(module, attribute), nn.Parameter)
    setattr(module, attribute, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)


def _replace_projection(model: nn.Module, projection: Projection, weight: torch.Tensor | nf4.Quantised) -> None:
    """Every projection becomes a plain [out, in] layer, so that nothing after loading meets a transposed one."""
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
