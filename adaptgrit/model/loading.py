"""Fills a skeleton with a base's weights, one tensor at a time."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import cast

import torch
from torch import nn
from transformers import PreTrainedModel

from adaptgrit.adapters.factors import Factors, WeightFreezer
from adaptgrit.errors import InputError
from adaptgrit.pretrained import nf4
from adaptgrit.pretrained.architecture import Projection, find_blocks, find_projections
from adaptgrit.pretrained.stored_weights import StoredWeights

logger = logging.getLogger(__name__)

# Given a projection's name and [out, in] weight, the part to take out of it before freezing.
FindPrincipal = Callable[[str, torch.Tensor], Factors | None]


@dataclass
class Loader:
    """`principal` collects what was taken out of each projection."""

    model: PreTrainedModel
    weights: StoredWeights
    freezer: WeightFreezer
    find_principal: FindPrincipal
    device: torch.device
    principal: dict[str, Factors] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._expected = self.model.state_dict()
        self._prefixes = tuple(f"{name}." for name in find_blocks(self.model))

    def load_outside_blocks(self) -> None:
        self._load(lambda name: not name.startswith(self._prefixes))
        finish_loading(self.model, self.weights, self.device)
        self._check_whole(
            name for name, p in self.model.named_parameters() if p.is_meta and not name.startswith(self._prefixes)
        )
        if unused := self.weights.unused:
            logger.warning("The model does not use %d of the stored tensors, such as %s.", len(unused), unused[0])

    def load_block(self, block_name: str, block: nn.Module) -> None:
        self._load(lambda name: name.startswith(f"{block_name}."))
        self._check_whole(name for name, parameter in block.named_parameters(block_name) if parameter.is_meta)

    def _load(self, wanted: Callable[[str], bool]) -> None:
        for name, tensor in self.weights.tensors(self.model, wanted):
            projection, expected = self.weights.projections.get(name), self._expected[name]
            if projection and (quantised := self.weights.as_quantised(name, tensor, self.freezer.dtype, self.device)):
                _replace_projection(self.model, projection, quantised)
            elif tensor.shape != expected.shape:
                raise InputError(
                    f"{name} of {self.weights.name} is stored as {list(tensor.shape)}, but its config.json describes "
                    f"{list(expected.shape)}.\nCheck that config and weights belong together."
                )
            elif projection:
                weight = projection.as_out_in(tensor, self.device)
                if factors := self.find_principal(projection.name, weight):
                    self.principal[projection.name] = factors.to(torch.device("cpu"))
                _replace_projection(self.model, projection, self.freezer.freeze(weight, factors))
            else:
                assign(self.model, name, tensor.to(self.device, expected.dtype))

    def _check_whole(self, absent: Iterable[str]) -> None:
        if names := list(absent):
            raise self.weights.incomplete(names)


def finish_loading(model: PreTrainedModel, weights: StoredWeights, device: torch.device) -> None:
    """Give the model what no stored tensor does: its ties, its computed buffers, and a head if it has none."""
    _tie(model, weights.ties)
    if not weights.has_head:
        # An embedding model may be stored without its head. This stand-in takes no memory and is never scored.
        head = model.get_parameter(weights.head_weight)
        assign(model, weights.head_weight, torch.zeros((), dtype=head.dtype, device=device).expand(head.shape))
    for name, buffer in list(model.named_buffers()):
        assign(model, name, buffer.to(device))


def fill_with_shapes(model: PreTrainedModel, freezer: WeightFreezer) -> int:
    """Make a skeleton what `Loader` would, with no values, for forecasts. Returns the bytes of its weights."""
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
