"""Reads a checkpoint's files one tensor at a time, and maps their keys to the names of the model that loads them.

This is the only file that uses transformers' tables of renamed and fused weights.
"""

import copy
import pickle
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from adaptgrit.model.base.architecture import dropped_prefixes
from adaptgrit.utils.errors import InputError, summarise

# A memory-mapped `.bin` shard is reopened after this many bytes, since its pages stay resident until it is closed.
_MAX_MAPPED_BYTES = 2**28

# gritlm's trainer saves its wrapper module, so every key of its checkpoints has this extra prefix.
_WRAPPER_PREFIX = "model."


class WeightFiles:
    """The safetensors or pickled shards of one checkpoint, read by key."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._open_shard: tuple[Path, dict[str, torch.Tensor]] | None = None
        self._mapped_bytes = 0
        # The keys of the tensors that `read` dequantises.
        self.dequantised: set[str] = set()
        self._paths = {key: path for path in paths for key in self._list_keys(path)}

    @property
    def keys(self) -> list[str]:
        """All keys, grouped by shard so that reading in this order opens each shard once."""
        return list(self._paths)

    def read(self, key: str) -> torch.Tensor:
        """Return a copy of the tensor, so that no memory-mapped file stays resident or changes under the model."""
        path = self._paths[key]
        if path.suffix != ".safetensors":
            tensor = self._load_pickled(path)[key].detach().clone(memory_format=torch.contiguous_format)
            self._mapped_bytes += tensor.nbytes
            if self._mapped_bytes > _MAX_MAPPED_BYTES and zipfile.is_zipfile(path):
                self._open_shard, self._mapped_bytes = None, 0
            return tensor
        with _translating_read_errors(path), safe_open(path, "pt", backend="pread") as file:
            return file.get_tensor(key)

    def shape(self, key: str) -> tuple[int, ...]:
        path = self._paths[key]
        if path.suffix != ".safetensors":
            return tuple(self._load_pickled(path)[key].shape)
        with _translating_read_errors(path), safe_open(path, "pt") as file:
            return tuple(file.get_slice(key).get_shape())

    def _list_keys(self, path: Path) -> list[str]:
        if path.suffix != ".safetensors":
            return [key for key, value in self._load_pickled(path).items() if isinstance(value, torch.Tensor)]
        with _translating_read_errors(path), safe_open(path, "pt") as file:
            return list(file.keys())

    def _load_pickled(self, path: Path) -> dict[str, torch.Tensor]:
        """Return the state dict of a pickled shard. Only the most recently used shard is kept open."""
        if self._open_shard is None or self._open_shard[0] != path:
            self._open_shard = None
            with _translating_read_errors(path):
                # Files from before torch 1.6 are not zip archives, and cannot be memory-mapped.
                tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            self._open_shard = (path, tensors)
        return self._open_shard[1]


@contextmanager
def _translating_read_errors(path: Path) -> Iterator[None]:
    """Turn an error from reading `path` into an `InputError` with a cause and a remedy."""
    try:
        yield
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is damaged or holds more than tensors, and loading it could run code.\n"
            "Download it again, or use a safetensors copy of the model."
        ) from None
    except (SafetensorError, OSError, RuntimeError, EOFError) as error:
        raise InputError(f"{path} cannot be read: {summarise(error)}.\nCopy or download the model again.") from None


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
    fused or reshaped first. `dropped_keys` are those of vision and audio encoders, which are not loaded.
    """

    wrapper_prefix: str
    names: dict[str, str]
    conversions: list[Conversion]
    dropped_keys: set[str]

    @property
    def name_by_key(self) -> dict[str, str]:
        """The state-dict name that each key loads into, directly or through a conversion."""
        return self.names | {key: each.name for each in self.conversions for key in each.pattern_by_key}

    @property
    def renamings(self) -> dict[str, str]:
        """The entries of `name_by_key` that change a name, with * for the number of a block or an expert."""
        changed = [pair for pair in self.name_by_key.items() if pair[0] != pair[1]]
        return {_without_numbers(key): _without_numbers(name) for key, name in sorted(changed)}


def _without_numbers(name: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", name)


def match_keys(model: PreTrainedModel, keys: Sequence[str]) -> KeyMapping:
    """Return the mapping from checkpoint `keys` to `model`, stripping gritlm's prefix if that matches more keys."""
    plain = _match(model, keys, "")
    if not all(key.startswith(_WRAPPER_PREFIX) for key in keys):
        return plain
    return max(plain, _match(model, keys, _WRAPPER_PREFIX), key=lambda match: len(match.name_by_key))


def _match(model: PreTrainedModel, keys: Sequence[str], wrapper_prefix: str) -> KeyMapping:
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    known, dropped = set(model.state_dict()), dropped_prefixes(model)

    def find(name: str) -> str | None:
        return next((option for option in (name, f"{model.base_model_prefix}.{name}") if option in known), None)

    names: dict[str, str] = {}
    conversions: dict[str, Conversion] = {}
    dropped_keys: set[str] = set()
    # Sort naturally (2 before 10), since experts are stacked in the order in which their keys are added.
    for key in sorted(keys, key=dot_natural_key):
        bare = key.removeprefix(wrapper_prefix)
        renamed, pattern = rename_source_key(bare, renamings, converters)
        name = find(renamed)
        if name and pattern:
            converter = next(converter for converter in converters if pattern in converter.source_patterns)
            conversions.setdefault(name, Conversion(name, converter, {})).pattern_by_key[key] = pattern
        elif name := name or find(bare):
            names[key] = name
        elif renamed.startswith(dropped) or f"{model.base_model_prefix}.{renamed}".startswith(dropped):
            dropped_keys.add(key)
    names = {key: names[key] for key in keys if key in names}
    return KeyMapping(wrapper_prefix, names, list(conversions.values()), dropped_keys)
