"""Sequences laid end to end, and their division into forward passes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from adaptgrit.dataset.tokenization.tokens import Tokens

_GROUPS_SEARCHED = 64


@dataclass(frozen=True)
class PackedBatch:
    """`ids`, `positions` and `mask` are [num_tokens]. Positions start again from 0 with each sequence."""

    ids: torch.Tensor
    positions: torch.Tensor
    mask: torch.Tensor
    # The rows that predict a masked token, which is the next one. Found on the host, so that the device need not wait.
    predicting: torch.Tensor
    lengths: tuple[int, ...]
    # int32 [num_sequences + 1]: where each sequence starts, and where the last ends.
    boundaries: torch.Tensor


def pack(sequences: Sequence[Tokens], device: torch.device) -> PackedBatch:
    ids = np.concatenate([tokens.ids for tokens in sequences], dtype=np.int64)
    positions = np.concatenate([np.arange(len(tokens)) for tokens in sequences])
    mask = np.concatenate([tokens.mask for tokens in sequences])
    predicting = np.flatnonzero(mask & (positions > 0)) - 1
    lengths = tuple(len(tokens) for tokens in sequences)
    boundaries = np.cumsum((0, *lengths), dtype=np.int32)
    arrays = {"ids": ids, "positions": positions, "mask": mask, "predicting": predicting, "boundaries": boundaries}
    return PackedBatch(**{name: to_device(array, device) for name, array in arrays.items()}, lengths=lengths)


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Through pinned memory, so that the host goes on to prepare the next pass while the GPU works."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if torch.device(device).type == "cuda" else tensor).to(device, non_blocking=True)


def split_by_budget(
    lengths: Sequence[int],
    budget: int,
    padded: bool = False,
    alone_above: int | None = None,
    most_sequences: int | None = None,
) -> list[list[int]]:
    """Group sequence numbers so that no group of several exceeds `budget` tokens, padding included if `padded`.

    Longest first, each into the first group with room, which also keeps like lengths together for padding.
    """
    groups: list[list[int]] = []
    room: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        length = lengths[index]
        # Only the newest groups are searched, which keeps a batch of tens of thousands from taking quadratic time.
        for number in range(max(0, len(groups) - _GROUPS_SEARCHED), len(groups)):
            cost = lengths[groups[number][0]] if padded else length
            if cost <= room[number] and len(groups[number]) != most_sequences:
                groups[number].append(index)
                room[number] -= cost
                break
        else:
            groups.append([index])
            room.append(0 if alone_above is not None and length > alone_above else budget - length)
    return groups
