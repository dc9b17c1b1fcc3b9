"""Fills a skeleton with a base's weights, one tensor at a time."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch
import xxhash
from torch import nn
from transformers import PreTrainedModel

from adaptgrit.errors import InputError
from adaptgrit.model import nf4
from adaptgrit.model.architecture import Projection, find_projections
from adaptgrit.model.base import BaseModel
from adaptgrit.model.factors import Factors, Freezer
from adaptgrit.model.stored_keys import StoredKeys, match_keys
from adaptgrit.model.weight_files import WeightFiles
from adaptgrit.progress import Track, untracked

logger = logging.getLogger(__name__)

# Given a projection's name and [out, in] weight, the part to take out of it before freezing.
FindPrincipal = Callable[[str, torch.Tensor], Factors | None]

# Buffers that older versions of transformers saved, and that it now computes.
_STALE_BUFFER = re.compile(r"(inv_freq|masked_bias|position_ids|\.(attn|attention)\.bias)$")


class StoredWeights:
    """A base's checkpoint, matched with a skeleton. It fingerprints the tensors as they are read."""

    def __init__(self, base: BaseModel, skeleton: PreTrainedModel) -> None:
        self.name = base.files.name
        self.files = WeightFiles(base.files.fetch_weights())
        self.keys: StoredKeys = match_keys(skeleton, self.files.keys)
        self.projections = {f"{projection.name}.weight": projection for projection in find_projections(skeleton)}
        self.ties: dict[str, str] = dict(getattr(skeleton, "all_tied_weights_keys", None) or {})
        self._used = self.keys.used
        self._digests: set[bytes] = set()

        head = next(name for name, module in skeleton.named_modules() if module is skeleton.get_output_embeddings())
        self.head_weight = f"{head}.weight"
        key_of = {name: key for key, name in self.keys.names.items()}
        self.head_key = key_of.get(self.head_weight) or key_of.get(self.ties.get(self.head_weight, ""))
        self.has_head = self.head_key is not None
        if absent := [name for name in self.projections if name not in key_of]:
            raise self.incomplete(absent)

    def read(self, key: str) -> torch.Tensor:
        tensor = self.files.read(key)
        if key in self._used:
            self._digests.add(xxhash.xxh3_128_digest(tensor.reshape(-1).view(torch.uint8).numpy().data))
        return tensor

    @property
    def fingerprint(self) -> str:
        """Of the tensors read so far. Names, order and repeats do not count, so saving a base anew keeps it."""
        return xxhash.xxh3_128_hexdigest(b"".join(sorted(self._digests)))

    @property
    def unused(self) -> list[str]:
        return [key for key in self.files.keys if key not in self._used and not _STALE_BUFFER.search(key)]

    def incomplete(self, names: list[str]) -> InputError:
        return InputError(
            f"the weights of {self.name} lack {len(names)} of the tensors that its config.json describes, such as "
            f"{names[0]}.\nCheck that config and weights belong together, or download the model again."
        )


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

    def place(name: str, tensor: torch.Tensor) -> None:
        if tensor.shape != expected[name].shape:
            raise InputError(
                f"{name} of {weights.name} is stored as {list(tensor.shape)}, but its config.json describes "
                f"{list(expected[name].shape)}.\nCheck that config and weights belong together."
            )
        if projection := weights.projections.get(name):
            weight = (tensor.T if projection.transposed else tensor).to(device).contiguous()
            if factors := find_principal(projection.name, weight):
                principal[projection.name] = factors.to(torch.device("cpu"))
            _replace_projection(model, projection, freezer.freeze(weight, factors))
        else:
            _assign(model, name, tensor.to(device, expected[name].dtype))

    for key, name in track(weights.keys.names.items(), "Loading weights", len(weights.keys.names)):
        place(name, weights.read(key))
    for conversion in weights.keys.conversions:
        for name, tensor in conversion.run(weights.read, model).items():
            place(name, tensor)
    _tie(model, weights.ties)
    if not weights.has_head:
        # An embedding model may be stored without its head. This stand-in takes no memory and is never scored.
        head = expected[weights.head_weight]
        _assign(model, weights.head_weight, torch.zeros((), dtype=head.dtype, device=device).expand(head.shape))
    if absent := [name for name, parameter in model.named_parameters() if parameter.is_meta]:
        raise weights.incomplete(absent)
    for name, buffer in list(model.named_buffers()):
        _assign(model, name, buffer.to(device))
    if unused := weights.unused:
        logger.warning("The model does not use %d of the stored tensors, such as %s.", len(unused), unused[0])
    return LoadedBase(principal, weights.fingerprint)


def _assign(model: nn.Module, name: str, tensor: torch.Tensor) -> None:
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
