"""Maps a checkpoint's keys to the state-dict names of the model that loads it.

This is the only file that uses transformers' tables of renamed and fused weights.
"""

import copy
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from adaptgrit.pretrained.wrappers import tower_prefixes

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

    @property
    def has_one_result(self) -> bool:
        return len(self.converter.target_patterns) == 1

    def undo(
        self, tensor: torch.Tensor, shape_of: Callable[[str], tuple[int, ...]], model: PreTrainedModel
    ) -> dict[str, torch.Tensor]:
        """Return the stored tensors, by key, that would load as `tensor`. `shape_of` gives a key's stored shape."""
        reverse = self.converter.reverse_transform()
        reverse.add_tensor(self.name, self.name, reverse.source_patterns[0], tensor)
        results = reverse.convert(self.name, model=model, config=model.config).values()
        keys = sorted(
            self.pattern_by_key, key=lambda key: self.converter.source_patterns.index(self.pattern_by_key[key])
        )
        pieces = (value[0] if isinstance(value, list) else value for value in results)
        # transformers transposes some tensors only if their shape is not the model's, and so never transposes back.
        return {
            key: (piece if piece.shape == shape_of(key) else piece.mT).clone(memory_format=torch.contiguous_format)
            for key, piece in zip(keys, pieces, strict=True)
        }


@dataclass(frozen=True)
class KeyMapping:
    """How a checkpoint's keys load into a model.

    `names` maps each key whose tensor loads unchanged to its state-dict name. `conversions` covers those that must be
    fused or reshaped first. `tower_keys` are those of a wrapper's towers, which are not loaded.
    """

    wrapper_prefix: str
    names: dict[str, str]
    conversions: list[Conversion]
    tower_keys: set[str]

    @property
    def name_by_key(self) -> dict[str, str]:
        """The state-dict name that each key loads into, directly or through a conversion."""
        return self.names | {key: each.name for each in self.conversions for key in each.pattern_by_key}

    @property
    def renamings(self) -> dict[str, str]:
        """The entries of `name_by_key` that change a name, with * for the number of a block or an expert."""
        changed = [pair for pair in self.name_by_key.items() if pair[0] != pair[1]]
        return {_without_numbers(key): _without_numbers(name) for key, name in sorted(changed)}

    @property
    def used(self) -> set[str]:
        """The checkpoint keys that the model loads, directly or through a conversion."""
        return set(self.name_by_key)


def _without_numbers(name: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", name)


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
    known, towers = set(model.state_dict()), tower_prefixes(model)

    def find(name: str) -> str | None:
        return next((option for option in (name, f"{model.base_model_prefix}.{name}") if option in known), None)

    names: dict[str, str] = {}
    conversions: dict[str, Conversion] = {}
    tower_keys: set[str] = set()
    # Sort naturally (2 before 10), since experts are stacked in the order in which their keys are added.
    for key in sorted(keys, key=dot_natural_key):
        bare = key.removeprefix(wrapper_prefix)
        renamed, pattern = rename_source_key(bare, renamings, converters)
        if (name := find(renamed)) and pattern:
            converter = next(converter for converter in converters if pattern in converter.source_patterns)
            conversions.setdefault(name, Conversion(name, converter, {})).pattern_by_key[key] = pattern
        elif name := name or find(bare):
            names[key] = name
        elif renamed.startswith(towers) or f"{model.base_model_prefix}.{renamed}".startswith(towers):
            tower_keys.add(key)
    names = {key: names[key] for key in keys if key in names}
    return KeyMapping(wrapper_prefix, names, list(conversions.values()), tower_keys)
