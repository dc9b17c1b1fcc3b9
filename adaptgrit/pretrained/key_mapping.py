"""Maps a checkpoint's keys to the state-dict names of the model that loads it.

This is the only file that uses transformers' tables of renamed and fused weights.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

# gritlm's trainer saves its wrapper module, so every key of its checkpoints has this extra prefix.
_WRAPPER_PREFIX = "model."


@dataclass(frozen=True)
class Conversion:
    """Checkpoint tensors that transformers fuses or reshapes on loading, such as Mixtral's experts."""

    name: str
    converter: Any
    pattern_by_key: dict[str, str]

    def run(self, read: Callable[[str], torch.Tensor], model: PreTrainedModel) -> dict[str, torch.Tensor]:
        """Read the source tensors with `read`, convert them, and return the results by state-dict name."""
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.pattern_by_key.items():
            converter.add_tensor(self.name, key, pattern, partial(read, key))
        tensors = converter.convert(self.name, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in tensors.items()}


@dataclass(frozen=True)
class KeyMapping:
    """How a checkpoint's keys load into a model.

    `names` maps each key whose tensor loads unchanged to its state-dict name. `conversions` covers those that must be
    fused or reshaped first.
    """

    wrapper_prefix: str
    names: dict[str, str]
    conversions: list[Conversion]

    @property
    def used(self) -> set[str]:
        """The checkpoint keys that the model loads, directly or through a conversion."""
        return {*self.names, *(key for conversion in self.conversions for key in conversion.pattern_by_key)}


def match_keys(model: PreTrainedModel, keys: Sequence[str]) -> KeyMapping:
    """Return the mapping from checkpoint `keys` to `model`, stripping gritlm's prefix if that matches more keys."""
    plain = _match(model, keys, "")
    if not all(key.startswith(_WRAPPER_PREFIX) for key in keys):
        return plain
    return max(plain, _match(model, keys, _WRAPPER_PREFIX), key=lambda match: len(match.used))


def _match(model: PreTrainedModel, keys: Sequence[str], wrapper_prefix: str) -> KeyMapping:
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    known = set(model.state_dict())

    def find(name: str) -> str | None:
        return next((option for option in (name, f"{model.base_model_prefix}.{name}") if option in known), None)

    names: dict[str, str] = {}
    conversions: dict[str, Conversion] = {}
    # Sort naturally (2 before 10), since experts are stacked in the order in which their keys are added.
    for key in sorted(keys, key=dot_natural_key):
        bare = key.removeprefix(wrapper_prefix)
        renamed, pattern = rename_source_key(bare, renamings, converters)
        if (name := find(renamed)) and pattern:
            converter = next(converter for converter in converters if pattern in converter.source_patterns)
            conversions.setdefault(name, Conversion(name, converter, {})).pattern_by_key[key] = pattern
        elif name := name or find(bare):
            names[key] = name
    return KeyMapping(wrapper_prefix, {key: names[key] for key in keys if key in names}, list(conversions.values()))
