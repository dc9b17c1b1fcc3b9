"""Divides an objective's sequences among the ranks, and each rank's share into micro-batches."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from adaptgrit.dataset.batching.packing import PackedBatch, pack, to_device
from adaptgrit.dataset.tokenization.tokens import Tokens
from adaptgrit.distributed.balancing import balance
from adaptgrit.distributed.world import World
from adaptgrit.model.checkpointing import Checkpointing, activation_checkpointing
from adaptgrit.model.grit import GritModel

# The indices of the sequences in one micro-batch. An empty one is a dummy, which adds nothing to a loss or a gradient.
Microbatch = list[int]
_DUMMY = Tokens(np.zeros(2, np.int32), np.zeros(2, bool))
# Micro-batches run one at a time if the busiest concurrent worker would get more than this times the mean tokens.
_MAX_IMBALANCE = 1.08


@dataclass(frozen=True)
class MicrobatchPlan:
    """The memory strategy of one objective. It changes the result by rounding only."""

    # The most tokens in a micro-batch, or in all those that run concurrently. A longer sequence runs alone.
    max_tokens: int
    checkpointing: Checkpointing = "none"
    # Under gradient caching, the most tokens whose activations are kept until the loss is known. The rest run twice.
    kept_tokens: int = 0
    # The number of micro-batches that run at a time, where the backend gains from several.
    concurrency: int = 1
    # Under "blocks", so many of the last blocks keep their activations.
    plain_blocks: int = 0
    # Under "offload", the most tokens in a tile. 0 is the setting that takes least memory.
    tile_tokens: int = 0

    @contextmanager
    def applied_to(self, model: GritModel, has_host: bool = True) -> Iterator[None]:
        """Run the model by this plan within the block, in which the adapters must not change."""
        with ExitStack() as stack:
            level = self.checkpointing
            stack.enter_context(activation_checkpointing(model, level, self.plain_blocks, self.tile_tokens, has_host))
            if self.holds_factors:
                stack.enter_context(model.operands.factors.holding())
            if self.concurrency == 1:
                stack.enter_context(model.operands.accumulating())
            yield

    @property
    def holds_factors(self) -> bool:
        """Whether the adapters are cast to the compute dtype once a step, rather than for each use."""
        return self.checkpointing != "offload"


@dataclass(frozen=True)
class Microbatches:
    """The sequences of a global batch, which every rank holds whole, and of which it runs a share."""

    model: GritModel
    world: World
    sequences: Sequence[Tokens]

    def split_local(self, max_tokens: int) -> list[Microbatch]:
        """Return this rank's micro-batches, the largest last.

        Ranks get similar numbers of tokens. A rank without any sequence gets one dummy micro-batch.
        """
        local = self.world.local_share([len(tokens) for tokens in self.sequences])
        splits = self.model.split([self.sequences[index] for index in local], max_tokens)
        return sorted(([local[place] for place in split] for split in splits), key=self.size) or [[]]

    def split_for(self, plan: MicrobatchPlan) -> tuple[list[Microbatch], int]:
        """Return this rank's micro-batches and how many to run at a time, which is 1 if they divide unevenly."""
        if (count := plan.concurrency) > 1:
            microbatches = sorted(self._split_evenly(plan.max_tokens // count, count), key=self.size)
            loads = [sum(map(self.size, microbatches[first::count])) for first in range(count)]
            if max(loads) <= _MAX_IMBALANCE * np.mean(loads):
                return microbatches, count
        return self.split_local(plan.max_tokens), 1

    def _split_evenly(self, max_tokens: int, concurrency: int) -> list[Microbatch]:
        """Split all the sequences into micro-batches of similar size, whose number is a multiple of `concurrency`."""
        lengths = [len(tokens) for tokens in self.sequences]
        num_rounds = -(-sum(lengths) // (concurrency * max_tokens))
        while True:
            microbatches = [each for each in balance(lengths, concurrency * num_rounds) if each]
            if all(len(each) == 1 or self.size(each) <= max_tokens for each in microbatches):
                return microbatches
            num_rounds += 1 + num_rounds // 16

    def size(self, microbatch: Microbatch) -> int:
        """Count its tokens, padding included."""
        return self.model.padded_size(self.sequences, microbatch) if microbatch else 0

    def pad_across_ranks(self, *lists: list[Microbatch]) -> list[list[Microbatch]]:
        """Put dummies before each list of micro-batches, since all ranks must run a sharded model equally often."""
        counts = self.world.agree_on_counts(*map(len, lists))
        return [[[] for _ in range(count - len(each))] + each for each, count in zip(lists, counts, strict=True)]

    def pack(self, microbatch: Microbatch) -> PackedBatch:
        """Return a micro-batch on the device. Call it just before running it: this is where a stop is noticed."""
        self.world.before_microbatch()
        return pack([self.sequences[index] for index in microbatch] or [_DUMMY], self.model.device)

    def pack_targets(self, targets: Sequence[torch.Tensor], microbatch: Microbatch) -> torch.Tensor:
        """Return a micro-batch's rows of `targets`, which has a tensor for each sequence, on the device."""
        rows = torch.cat([targets[index] for index in microbatch] or [targets[0][:0]])
        return to_device(rows.numpy(), self.model.device)

    def embed(self, microbatch: Microbatch) -> torch.Tensor:
        """Return a vector for each of its sequences. A dummy runs too, and returns no rows."""
        vectors = self.model(self.pack(microbatch), "embed")
        return vectors if microbatch else vectors[:0]

    def gather_rows(self, local_rows: torch.Tensor, microbatches: list[Microbatch]) -> torch.Tensor:
        """Return a row for every sequence, in order, given the rows of this rank's `microbatches`."""
        indices = np.array([index for microbatch in microbatches for index in microbatch], np.int64)
        return self.world.join_rows(local_rows, to_device(indices, local_rows.device), len(self.sequences))
