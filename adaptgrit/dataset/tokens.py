"""Tokenised sequences, and how they are packed end to end and split into micro-batches by a token budget."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import xxhash

from adaptgrit.kernels.placement import to_device
from adaptgrit.kernels.shared_attention import SharedPrefixes

# Only the newest micro-batches are searched for room, so that tens of thousands of sequences take no quadratic time.
_MICROBATCHES_SEARCHED = 64


@dataclass(frozen=True, eq=False)
class Tokens:
    """Token ids (int32), and a mask (bool) of the tokens that are pooled or, in a conversation, supervised."""

    ids: np.ndarray
    mask: np.ndarray

    @classmethod
    def masked_from(cls, ids: list[int], start: int) -> "Tokens":
        """Return tokens whose mask is true from index `start` on."""
        return cls(np.asarray(ids, np.int32), np.arange(len(ids)) >= start)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def num_predicted(self) -> int:
        """The number of supervised tokens that have a token before them."""
        return int(self.mask[1:].sum())

    @cached_property
    def key(self) -> int:
        """A 64-bit hash of the ids and the mask.

        It is equal for sequences that the model cannot tell apart, such as passages that differ only past the
        truncation.
        """
        return xxhash.xxh3_64_intdigest(self.ids.tobytes() + self.mask.tobytes())


@dataclass(frozen=True)
class PackedBatch:
    """Sequences concatenated without padding.

    `ids`, `positions` and `mask` are [num_tokens]. Positions restart from 0 at each sequence.
    """

    ids: torch.Tensor
    positions: torch.Tensor
    mask: torch.Tensor
    # The indices of the tokens whose next token is set in `mask`, and so is a prediction target. They are computed on
    # the host, which avoids a device synchronisation.
    predicting: torch.Tensor
    lengths: tuple[int, ...]
    # int32 [num_sequences + 1]: where each sequence starts, and where the last ends.
    boundaries: torch.Tensor
    # Set by `pack_sharing`, for causal attention alone.
    shared: SharedPrefixes | None = None


def pack(sequences: Sequence[Tokens], device: torch.device) -> PackedBatch:
    """Concatenate the sequences into a `PackedBatch` on `device`."""
    ids = np.concatenate([tokens.ids for tokens in sequences], dtype=np.int64)
    positions = np.concatenate([np.arange(len(tokens)) for tokens in sequences])
    mask = np.concatenate([tokens.mask for tokens in sequences])
    predicting = np.flatnonzero(mask & (positions > 0)) - 1
    lengths = tuple(len(tokens) for tokens in sequences)
    boundaries = np.cumsum((0, *lengths), dtype=np.int32)
    arrays = {"ids": ids, "positions": positions, "mask": mask, "predicting": predicting, "boundaries": boundaries}
    tensors = {name: to_device(array, device) for name, array in arrays.items()}
    return PackedBatch(**tensors, lengths=lengths, shared=None)


def split_by_budget(
    lengths: Sequence[int],
    budget: int,
    padded: bool = False,
    alone_above: int | None = None,
    most_sequences: int | None = None,
) -> list[list[int]]:
    """Split sequences into micro-batches of at most `budget` tokens. Return the sequence indices of each.

    Padding counts towards the budget if `padded`. A sequence longer than `budget` or `alone_above` gets a micro-batch
    to itself, and no micro-batch holds more than `most_sequences`.

    Sequences are placed longest first, each in the first micro-batch with room. That also keeps similar lengths
    together, which reduces padding.
    """
    microbatches: list[list[int]] = []
    room: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        length = lengths[index]
        for number in range(max(0, len(microbatches) - _MICROBATCHES_SEARCHED), len(microbatches)):
            cost = lengths[microbatches[number][0]] if padded else length
            if cost <= room[number] and len(microbatches[number]) != most_sequences:
                microbatches[number].append(index)
                room[number] -= cost
                break
        else:
            microbatches.append([index])
            room.append(0 if alone_above is not None and length > alone_above else budget - length)
    return microbatches
