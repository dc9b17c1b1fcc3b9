"""Matches the keys of a checkpoint with the tensors of the model that loads it.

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

# gritlm's trainer saves its own wrapper, which holds the model under this name.
_WRAPPER_PREFIX = "model."


@dataclass(frozen=True)
class Conversion:
    """Stored tensors that load in another shape, as Mixtral's experts do."""

    name: str
    converter: Any
    pattern_by_key: dict[str, str]

    def run(self, read: Callable[[str], torch.Tensor], model: PreTrainedModel) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.pattern_by_key.items():
            converter.add_tensor(self.name, key, pattern, partial(read, key))
        tensors = converter.convert(self.name, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in tensors.items()}


@dataclass(frozen=True)
class KeyMapping:
    """`names` maps each stored key that loads as it is to the model's name for it."""

    wrapper_prefix: str
    names: dict[str, str]
    conversions: list[Conversion]

    @property
    def used(self) -> set[str]:
        return {*self.names, *(key for conversion in self.conversions for key in conversion.pattern_by_key)}


def match_keys(model: PreTrainedModel, keys: Sequence[str]) -> KeyMapping:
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
    # Experts are stacked in the order of their numbers.
    for key in sorted(keys, key=dot_natural_key):
        bare = key.removeprefix(wrapper_prefix)
        renamed, pattern = rename_source_key(bare, renamings, converters)
        if (name := find(renamed)) and pattern:
            converter = next(converter for converter in converters if pattern in converter.source_patterns)
            conversions.setdefault(name, Conversion(name, converter, {})).pattern_by_key[key] = pattern
        elif name := name or find(bare):
            names[key] = name
    return KeyMapping(wrapper_prefix, {key: names[key] for key in keys if key in names}, list(conversions.values()))
