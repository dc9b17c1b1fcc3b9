"""Keeps passages' token states for reranking, within bounds. A passage whose states are not kept is encoded again.

States give a text away, so only those of passages that come from a file go to the cache. Others stay in memory.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
import xxhash

from adaptgrit.dataset.cache import CacheTable
from adaptgrit.dataset.examples import Text
from adaptgrit.dataset.readers.source import combine_fingerprints
from adaptgrit.dataset.reading import Passage
from adaptgrit.inference.engine import Engine
from adaptgrit.utils.progress import track
from adaptgrit.utils.sizes import GIB

# For each model. `LoadedWeights` bounds those in memory.
MAX_BYTES_ON_DISK = 4 * GIB
# The states of this many passages are read or written at a time.
_PASSAGES_PER_CHUNK = 32


class TokenStates:
    """The token states that one model has given passages. A token takes one byte for each dimension."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._memory, self._lock = engine, engine.weights.kept_states, engine.weights.lock
        # Of its table in the cache.
        self.name = combine_fingerprints(engine.cache_key, "token states")

    def embed(self, passages: Iterable[Passage]) -> Iterator[torch.Tensor]:
        """Yield the passages' vectors in chunks, and keep their states for as long as there is room."""
        own, others = itertools.tee(passages)
        found = zip(own, self._engine.embed_with_states((each.text for each in others), "document"), strict=True)
        with closing(CacheTable(self.name)) as table:
            while chunk := list(itertools.islice(found, _PASSAGES_PER_CHUNK)):
                self._keep([(passage, states) for passage, (_, states) in chunk], table, evicts=False)
                yield torch.stack([vector for _, (vector, _) in chunk])

    def fill(self, passages: Iterable[Passage], paths: Iterable[Path]) -> None:
        """Encode the passages from these files whose states are not kept, for as long as there is room."""
        with closing(CacheTable(self.name)) as table:
            kept = set(table.keys_from(paths))
            missing = [passage for passage in passages if passage.path and self._key(passage) not in kept]
            num_bytes = table.num_bytes
            for _ in self.embed(track(missing, "Encoding passages for reranking")):
                # A table that has not grown is full, or cannot be written.
                if table.num_bytes == num_bytes:
                    break
                num_bytes = table.num_bytes

    def read(self, passages: Sequence[Passage]) -> Iterator[torch.Tensor]:
        """Yield each passage's states. Those that have to be encoded again replace the oldest that are kept."""
        remaining = iter(track(passages, "Reranking") if len(passages) > _PASSAGES_PER_CHUNK else passages)
        with closing(CacheTable(self.name)) as table:
            while chunk := list(itertools.islice(remaining, _PASSAGES_PER_CHUNK)):
                keys = [self._key(passage) for passage in chunk]
                stored = table.get({key: each.path for key, each in zip(keys, chunk, strict=True) if each.path})
                found = {key: self._from_bytes(value) for key, value in stored.items()}
                with self._lock:
                    found |= {key: self._memory[key] for key in keys if key in self._memory}
                missing = [passage for key, passage in zip(keys, chunk, strict=True) if key not in found]
                encoded = self._engine.token_states([passage.text for passage in missing], "document")
                fresh = list(zip(missing, encoded, strict=True))
                self._keep(fresh, table, evicts=True)
                found |= {self._key(passage): states for passage, states in fresh}
                yield from (found[key] for key in keys)

    def forget_absent(self, paths: Iterable[Path], text_hashes: np.ndarray) -> None:
        """Delete the states of texts that these files had and have no more. `text_hashes` are those that they have."""
        with closing(CacheTable(self.name)) as table:
            keys = table.keys_from(paths) if table.num_bytes else []
            is_present = np.isin(np.array([int(key.partition(" ")[0]) for key in keys], np.uint64), text_hashes)
            table.forget(itertools.compress(keys, ~is_present))

    def _keep(self, found: Sequence[tuple[Passage, torch.Tensor]], table: CacheTable, evicts: bool) -> None:
        on_disk = {self._key(passage): states.numpy().tobytes() for passage, states in found if passage.path}
        excess = table.num_bytes + sum(map(len, on_disk.values())) - MAX_BYTES_ON_DISK
        if on_disk and (excess <= 0 or evicts):
            table.forget_oldest(excess)
            table.put(on_disk, {self._key(passage): passage.path for passage, _ in found})
        with self._lock:
            self._memory.update({self._key(passage): states for passage, states in found if not passage.path})

    def _key(self, passage: Passage) -> str:
        return f"{text_hash(passage.text)} {combine_fingerprints(self.name, passage.text.instruction)}"

    def _from_bytes(self, stored: bytes) -> torch.Tensor:
        return torch.frombuffer(bytearray(stored), dtype=torch.int8).view(-1, self._engine.opened.base.vector_width)


def text_hash(text: Text) -> int:
    return xxhash.xxh3_64_intdigest(text.text.encode())
