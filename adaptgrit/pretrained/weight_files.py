"""Reads a base checkpoint one tensor at a time."""

import pickle
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from adaptgrit.errors import InputError, summarise

# The pages of a mapped file stay resident until it is closed.
_MAX_MAPPED_BYTES = 2**28


class WeightFiles:
    def __init__(self, paths: Sequence[Path]) -> None:
        self._open_shard: tuple[Path, dict[str, torch.Tensor]] | None = None
        self._mapped_bytes = 0
        self._paths = {key: path for path in paths for key in self._list(path)}

    @property
    def keys(self) -> list[str]:
        """Shard by shard, so that reading in this order opens each once."""
        return list(self._paths)

    def read(self, key: str) -> torch.Tensor:
        """A copy, so that no mapped file stays resident or changes under the model."""
        path = self._paths[key]
        if path.suffix != ".safetensors":
            tensor = self._load_pickled(path)[key].detach().clone(memory_format=torch.contiguous_format)
            self._mapped_bytes += tensor.nbytes
            if self._mapped_bytes > _MAX_MAPPED_BYTES and zipfile.is_zipfile(path):
                self._open_shard, self._mapped_bytes = None, 0
            return tensor
        with _file_faults(path), safe_open(path, "pt", backend="pread") as file:
            return file.get_tensor(key)

    def shape(self, key: str) -> tuple[int, ...]:
        path = self._paths[key]
        if path.suffix != ".safetensors":
            return tuple(self._load_pickled(path)[key].shape)
        with _file_faults(path), safe_open(path, "pt") as file:
            return tuple(file.get_slice(key).get_shape())

    def _list(self, path: Path) -> list[str]:
        if path.suffix != ".safetensors":
            return [key for key, value in self._load_pickled(path).items() if isinstance(value, torch.Tensor)]
        with _file_faults(path), safe_open(path, "pt") as file:
            return list(file.keys())

    def _load_pickled(self, path: Path) -> dict[str, torch.Tensor]:
        if self._open_shard is None or self._open_shard[0] != path:
            self._open_shard = None
            with _file_faults(path):
                # Files from before torch 1.6 are not archives, and cannot be mapped.
                tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            self._open_shard = (path, tensors)
        return self._open_shard[1]


@contextmanager
def _file_faults(path: Path) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is damaged or holds more than tensors, and loading it could run code.\n"
            "Download it again, or use a safetensors copy of the model."
        ) from None
    except (SafetensorError, OSError, RuntimeError, EOFError) as error:
        raise InputError(f"{path} cannot be read: {summarise(error)}.\nCopy or download the model again.") from None
