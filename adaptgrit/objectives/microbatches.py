"""This rank's share of some sequences, as forward passes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from adaptgrit.dataset.batching.packing import pack, to_device
from adaptgrit.dataset.tokenization.tokens import Tokens
from adaptgrit.distributed.balancing import balance
from adaptgrit.distributed.world import World
from adaptgrit.model.checkpointing import MicrobatchPlan
from adaptgrit.model.grit import GritModel, Task

# The numbers of the sequences in one pass. An empty group is a filler, which adds nothing to any result or gradient.
Group = list[int]
_FILLER = Tokens(np.zeros(2, np.int32), np.zeros(2, bool))
# A lane with more than this times its share would cost what lanes gain.
_MOST_UNEVEN = 1.08


@dataclass(frozen=True)
class Microbatches:
    model: GritModel
    world: World
    task: Task
    sequences: Sequence[Tokens]

    def own_groups(self, budget: int) -> list[Group]:
        """Ranks get like numbers of tokens. The fullest pass comes last, and a rank without work has a filler."""
        own = self.world.local_share([len(tokens) for tokens in self.sequences])
        groups = self.model.split([self.sequences[index] for index in own], budget)
        return sorted(([own[place] for place in group] for group in groups), key=self.size) or [[]]

    def in_lanes(self, fit: MicrobatchPlan) -> tuple[list[Group], int]:
        """`own_groups` and the number of lanes to run them in, which is 1 where the sequences divide unevenly."""
        if fit.lanes > 1:
            groups = sorted(self._even_groups(fit.tokens // fit.lanes, fit.lanes), key=self.size)
            loads = [sum(map(self.size, groups[lane :: fit.lanes])) for lane in range(fit.lanes)]
            if max(loads) <= _MOST_UNEVEN * np.mean(loads):
                return groups, fit.lanes
        return self.own_groups(fit.tokens), 1

    def _even_groups(self, budget: int, num_lanes: int) -> list[Group]:
        lengths = [len(tokens) for tokens in self.sequences]
        num_rounds = -(-sum(lengths) // (num_lanes * budget))
        while True:
            groups = [group for group in balance(lengths, num_lanes * num_rounds) if group]
            if all(len(group) == 1 or self.size(group) <= budget for group in groups):
                return groups
            num_rounds += 1 + num_rounds // 16

    def size(self, group: Group) -> int:
        return self.model.padded_size(self.sequences, group) if group else 0

    def in_step(self, *series: list[Group]) -> list[list[Group]]:
        """With fillers first, where ranks must run equal numbers of passes."""
        counts = self.world.agree_on_counts(*map(len, series))
        return [[[] for _ in range(count - len(groups))] + groups for groups, count in zip(series, counts, strict=True)]

    def run(self, group: Group) -> torch.Tensor:
        self.world.before_microbatch()
        output = self.model(pack([self.sequences[index] for index in group] or [_FILLER], self.model.device), self.task)
        return output if group or self.task == "score" else output[:0]

    def join(self, vectors: torch.Tensor, groups: list[Group]) -> torch.Tensor:
        """The vectors of all the sequences, in order, from those of this rank's groups."""
        places = to_device(np.array([index for group in groups for index in group], np.int64), vectors.device)
        return self.world.join_rows(vectors, places, len(self.sequences))
