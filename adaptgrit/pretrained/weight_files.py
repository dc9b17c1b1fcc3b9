"""Reads a base checkpoint one tensor at a time."""

import pickle
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from adaptgrit.errors import InputError, summarise

# A memory-mapped `.bin` shard is reopened after this many bytes, since its pages stay resident until it is closed.
_MAX_MAPPED_BYTES = 2**28


class WeightFiles:
    """The safetensors or pickled shards of one checkpoint, read by key."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._open_shard: tuple[Path, dict[str, torch.Tensor]] | None = None
        self._mapped_bytes = 0
        self._paths = {key: path for path in paths for key in self._list_keys(path)}

    @property
    def keys(self) -> list[str]:
        """All keys, grouped by shard so that reading in this order opens each shard once."""
        return list(self._paths)

    def is_dequantised(self, key: str) -> bool:
        """Whether `read` returns this tensor in another dtype than it is stored in."""
        return False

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
