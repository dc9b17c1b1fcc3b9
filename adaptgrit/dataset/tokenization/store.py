"""Stores one source's tokens on disk, as flat memory-mapped arrays. It is a cache: deleting it loses nothing.

A `datasets.Dataset` would take some thirty times as long to give one sequence, and would not notice a damaged file.
"""

import json
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from adaptgrit.dataset.examples import Example, Pair, text_key
from adaptgrit.dataset.summary import Summary
from adaptgrit.dataset.tokens import Tokens
from adaptgrit.utils.files import digest_of, remove_folder, writing_folder

# Raise this with any change that would misread an existing store, or give other tokens for a row.
STORE_VERSION = 12

# An example is `count` sequences from index `first`: a query, its positives and its negatives, or a conversation's
# transcripts. `row` is its row index in the source. `key` hashes its tokens, so it is equal for duplicates.
# `question` hashes the query or prompt, ignoring letter case and spacing. `line` is where its row begins, from 1.
_EXAMPLE = np.dtype(
    [
        *(("row", "<i8"), ("line", "<i8"), ("first", "<i8"), ("count", "<i4"), ("num_positives", "<i4")),
        *(("key", "<u8"), ("question", "<u8")),
    ]
)
# `score` is a teacher's for a passage, and otherwise NaN. `text` hashes a passage as `question` does a query.
_SEQUENCE = np.dtype([("start", "<i8"), ("length", "<i4"), ("key", "<u8"), ("score", "<f4"), ("text", "<u8")])
_ARRAYS: dict[str, np.dtype] = {
    "ids": np.dtype("<i4"),
    "mask": np.dtype(bool),
    "sequences": _SEQUENCE,
    "pairs": _EXAMPLE,
    "conversations": _EXAMPLE,
}
# A smaller file is read rather than memory-mapped, since a process may hold only some 65,000 mappings.
_FEWEST_BYTES_MAPPED = 2**16
_NUM_SAMPLED_CONVERSATIONS = 10_000


class TokenStore:
    """Read access to one source's cached tokens."""

    def __init__(self, folder: Path) -> None:
        """Open and verify the store. Raise FileNotFoundError, ValueError or KeyError if it is absent or damaged."""
        index = json.loads((folder / "index.json").read_bytes())
        self.summary = Summary()
        self.summary.add(Summary(**index["summary"]))
        if index["digests"] != _digests(folder):
            raise ValueError(f"{folder} has changed since it was written")
        arrays = {name: _load_array(folder / f"{name}.bin", dtype) for name, dtype in _ARRAYS.items()}
        self._ids, self._mask = arrays["ids"], arrays["mask"]
        self.sequences, self.pairs, self.conversations = arrays["sequences"], arrays["pairs"], arrays["conversations"]

    def read(self, sequence: int) -> Tokens:
        """Return a copy of the tokens of the sequence with this index."""
        start, length, *_ = self.sequences[sequence].item()
        return Tokens(np.array(self._ids[start : start + length]), np.array(self._mask[start : start + length]))

    def read_example(self, example: Any) -> list[Tokens]:
        """Return the sequences of one entry of `pairs` or `conversations`."""
        return [self.read(example["first"] + offset) for offset in range(example["count"])]

    def supervised_ids(self, conversations: np.ndarray) -> set[int]:
        """Return the distinct tokens that are supervised in an evenly spaced sample of these `conversations`."""
        sample = conversations[:: max(1, len(conversations) // _NUM_SAMPLED_CONVERSATIONS)]
        sequences = (tokens for example in sample for tokens in self.read_example(example))
        return {token for tokens in sequences for token in tokens.ids[tokens.mask].tolist()}


def open_store(folder: Path) -> TokenStore | None:
    """Return the store, or None if it is absent or damaged. Other OSErrors, such as no permission, are raised."""
    try:
        return TokenStore(folder)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, KeyError, TypeError, AttributeError):
        return None


@dataclass(frozen=True)
class Chunk:
    """The arrays of some consecutive rows, with offsets that count from the chunk's start."""

    arrays: dict[str, np.ndarray]
    summary: Summary


def write_store(folder: Path, chunks: Iterable[Chunk]) -> TokenStore:
    """Write the chunks to `folder` atomically, replacing a damaged store, and return the opened store."""
    if folder.exists() and not open_store(folder):
        remove_folder(folder)
    summary, sizes = Summary(), dict.fromkeys(_ARRAYS, 0)
    try:
        with writing_folder(folder, is_private=True) as staging, ExitStack() as stack:
            files = {name: stack.enter_context((staging / f"{name}.bin").open("wb")) for name in _ARRAYS}
            for chunk in chunks:
                chunk.arrays["sequences"]["start"] += sizes["ids"]
                chunk.arrays["pairs"]["first"] += sizes["sequences"]
                chunk.arrays["conversations"]["first"] += sizes["sequences"]
                for name, array in chunk.arrays.items():
                    files[name].write(array.tobytes())
                    sizes[name] += len(array)
                summary.add(chunk.summary)
            stack.close()
            index = {"summary": vars(summary), "digests": _digests(staging)}
            (staging / "index.json").write_text(json.dumps(index))
    except OSError:
        # Another process may have finished the same store first.
        if not open_store(folder):
            raise
    return TokenStore(folder)


def _digests(folder: Path) -> dict[str, str]:
    """Return a checksum of each array's file.

    Without them, a damaged array would silently train on wrong tokens.
    """
    return {name: digest_of(folder / f"{name}.bin") for name in _ARRAYS}


def _load_array(path: Path, dtype: np.dtype) -> np.ndarray:
    """Return a read-only array: memory-mapped, or read into memory if the file is small."""
    if path.stat().st_size < _FEWEST_BYTES_MAPPED:
        return np.frombuffer(path.read_bytes(), dtype)
    # Arrow's mapping outlives its file descriptor. Python's keeps one open, and a process may be allowed only 1,024.
    with pa.memory_map(str(path)) as file:
        return np.frombuffer(file.read_buffer(), dtype)


class ChunkBuilder:
    """Collects tokenised examples, and packs them into the arrays of a `Chunk`."""

    def __init__(self) -> None:
        self.summary = Summary()
        self._sequences: list[Tokens] = []
        self._scores: list[float] = []
        self._texts: list[int] = []
        self._examples: dict[str, list[tuple[int, ...]]] = {"pairs": [], "conversations": []}

    def add(self, row: int, line: int, example: Example, sequences: Sequence[Tokens]) -> None:
        kind, num_positives = ("pairs", len(example.positives)) if isinstance(example, Pair) else ("conversations", 0)
        key = xxhash.xxh3_64_intdigest(b"".join(tokens.key.to_bytes(8) for tokens in sequences))
        question = text_key(example.question)
        self._examples[kind].append((row, line, len(self._sequences), len(sequences), num_positives, key, question))
        self._sequences += sequences
        # Only passages have a score and a text key, and they are the example's last sequences.
        scores = example.scores if isinstance(example, Pair) else ()
        self._scores += [np.nan] * (len(sequences) - len(scores)) + list(scores)
        passages = example.positives + example.negatives if isinstance(example, Pair) else ()
        self._texts += [0] * (len(sequences) - len(passages)) + [text_key(each.text) for each in passages]

    def finish(self) -> Chunk:
        sequences = np.array([(0, len(tokens), tokens.key, 0, 0) for tokens in self._sequences], _SEQUENCE)
        sequences["score"], sequences["text"] = self._scores, np.array(self._texts, np.uint64)
        sequences["start"] = np.cumsum(sequences["length"]) - sequences["length"]
        arrays = {kind: np.array(examples, _EXAMPLE) for kind, examples in self._examples.items()}
        for name in ("ids", "mask"):
            parts = [getattr(tokens, name) for tokens in self._sequences]
            arrays[name] = np.concatenate([np.empty(0, _ARRAYS[name]), *parts])
        return Chunk(arrays | {"sequences": sequences}, self.summary)
