"""Sequences laid end to end, and their division into forward passes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from adaptgrit.dataset.tokens import Tokens


@dataclass(frozen=True)
class PackedBatch:
    """Each tensor is [num_tokens]. Positions start again from 0 with each sequence."""

    ids: torch.Tensor
    positions: torch.Tensor
    mask: torch.Tensor
    lengths: tuple[int, ...]

    def supervised(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The rows that predict a supervised token, and those tokens. Nothing predicts a sequence's first token."""
        targets = torch.nonzero(self.mask & (self.positions > 0)).squeeze(1)
        return targets - 1, self.ids[targets]


def pack(sequences: Sequence[Tokens], device: torch.device) -> PackedBatch:
    def join(arrays: list[np.ndarray], dtype: torch.dtype) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(arrays)).to(device, dtype)

    return PackedBatch(
        ids=join([tokens.ids for tokens in sequences], torch.long),
        positions=join([np.arange(len(tokens)) for tokens in sequences], torch.long),
        mask=join([tokens.mask for tokens in sequences], torch.bool),
        lengths=tuple(len(tokens) for tokens in sequences),
    )


def split_by_budget(
    lengths: Sequence[int], budget: int, padded: bool = False, alone_above: int | None = None
) -> list[list[int]]:
    """Group sequence numbers so that no group of several exceeds `budget` tokens, padding included if `padded`.

    Longest first, each into the first group with room, which also keeps like lengths together for padding.
    """
    groups: list[list[int]] = []
    room: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        length = lengths[index]
        for number, group in enumerate(groups):
            cost = lengths[group[0]] if padded else length
            if cost <= room[number]:
                group.append(index)
                room[number] -= cost
                break
        else:
            groups.append([index])
            room.append(0 if alone_above is not None and length > alone_above else budget - length)
    return groups
