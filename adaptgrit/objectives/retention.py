"""Retention: the KL divergence from the run's starting model on general chats, which keeps it able to converse.

The starting model's predictions are cached before the first step, so a step needs no second model or forward pass.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import torch

from adaptgrit.config.settings import TrainConfig
from adaptgrit.dataset.corpus import Corpus
from adaptgrit.dataset.samplers import ConversationBatch, Sampler
from adaptgrit.dataset.tokens import Tokens
from adaptgrit.kernels.cross_entropy import BYTES_PER_PREDICTION
from adaptgrit.objectives.base import Objective, StepSize
from adaptgrit.objectives.runner import LmLoss, TrainRunner
from adaptgrit.objectives.sft import Sft
from adaptgrit.utils.progress import track

MAX_CHATS_PER_STEP = 32
# No built-in chat is longer, under a template with a system message of ordinary length.
_ASSUMED_LENGTH = 384
# Targets are computed for this many chats at a time, since a pass over one chat spends its time reading the weights.
_CHATS_PER_GROUP = 8


@dataclass(frozen=True)
class CachedChats:
    """Tokenised chats, and a model's `top_tokens` for each reply token of the first so many.

    A checkpoint keeps the tokens too, since a template that writes the date would give others on another day.
    """

    sequences: list[Tokens] = field(default_factory=list)
    targets: list[torch.Tensor] = field(default_factory=list)

    @cached_property
    def mean_reply_tokens(self) -> float:
        return sum(tokens.num_predicted for tokens in self.sequences) / len(self.sequences)

    def to_tensors(self) -> dict[str, torch.Tensor]:
        return {
            "ids": torch.from_numpy(np.concatenate([tokens.ids for tokens in self.sequences])),
            "mask": torch.from_numpy(np.concatenate([tokens.mask for tokens in self.sequences])),
            "lengths": torch.tensor([len(tokens) for tokens in self.sequences]),
            "targets": torch.cat(self.targets),
            "num_targets": torch.tensor([len(rows) for rows in self.targets]),
        }

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, torch.Tensor]) -> Self:
        lengths = tensors["lengths"].tolist()
        pieces = zip(tensors["ids"].split(lengths), tensors["mask"].split(lengths), strict=True)
        sequences = [Tokens(ids.numpy(), mask.numpy()) for ids, mask in pieces]
        return cls(sequences, list(tensors["targets"].split(tensors["num_targets"].tolist())))


@dataclass(frozen=True)
class RetentionBatch(ConversationBatch):
    # The places of its sequences among the retention chats.
    indices: list[int]


class RetentionSampler(Sampler):
    """Goes round the chats in their order, so that a short run needs the targets of the first few only."""

    def __init__(self, sequences: list[Tokens], batch_size: int) -> None:
        self._sequences, self._batch_size = sequences, min(batch_size, len(sequences))
        # The length of an epoch is for the user's own rows to decide.
        self.steps_per_epoch = 1

    def batch(self, step: int) -> RetentionBatch:
        first = (step - 1) * self._batch_size
        indices = [place % len(self._sequences) for place in range(first, first + self._batch_size)]
        return RetentionBatch([self._sequences[index] for index in indices], len(indices), indices)


class Retention(Objective):
    name = "retention"
    loss_name = "loss_retention"
    title = "Retention loss"
    task = "lm_loss"
    sequence_kinds = ()
    length_flags = ("generative_max_len",)

    def __init__(self, config: TrainConfig) -> None:
        super().__init__(config)
        self.batch_size = config.retention.retention_batch_size or MAX_CHATS_PER_STEP
        # Set-up gives it its chats once they are tokenised, and their targets once the model has loaded.
        self.chats = CachedChats()

    @property
    def is_enabled(self) -> bool:
        return bool(self.config.retention.retention_weight)

    @property
    def weight(self) -> float:
        objective = self.config.objective
        return (self.config.retention.retention_weight or 0.0) * (objective.gen_weight if objective.generates else 1)

    @property
    def balanced_with(self) -> str:
        # Its own gradient starts at zero, so scaling that up to another's norm would amplify rounding.
        return Sft.name

    @property
    def runs_with(self) -> str:
        # A pass of its own would spend most of its time reading the weights. Noise is drawn for each objective.
        return self.name if self.config.draws_noise else Sft.name

    def sampler(self, corpus: Corpus) -> RetentionSampler:
        return RetentionSampler(self.chats.sequences, self.batch_size)

    def backward(self, runner: TrainRunner, batch: RetentionBatch) -> torch.Tensor:
        return runner.backward_lm_losses([self.lm_loss(batch)])[0]

    def lm_loss(self, batch: RetentionBatch) -> LmLoss:
        objective, divisor = self.config.objective, float(len(batch.indices))
        if not (objective.generates and objective.loss_gen_type == "token"):
            # A step has few chats. Its own count would give the three tokens of a greeting a whole step's weight.
            divisor *= self.chats.mean_reply_tokens
        return LmLoss(batch.sequences, divisor, [self.chats.targets[index] for index in batch.indices])

    def cache_targets(self, predict: Callable[[list[Tokens]], list[torch.Tensor]], num_steps: int) -> None:
        """Compute the targets that a run of `num_steps` still lacks. `predict` must run the starting model.

        Chats run in whole groups, so their targets are the same however long the run is.
        """
        firsts = range(len(self.chats.targets), self.num_chats_used(num_steps), _CHATS_PER_GROUP)
        for first in track(firsts, "Caching retention targets"):
            self.chats.targets.extend(predict(self.chats.sequences[first : first + _CHATS_PER_GROUP]))

    def num_chats_used(self, num_steps: int) -> int:
        """Return how many chats need targets. A continued run keeps no copy of its starting model, so all do."""
        if self.config.adapter.init_from:
            return len(self.chats.sequences)
        num_groups = math.ceil(num_steps * self.batch_size / _CHATS_PER_GROUP)
        return min(len(self.chats.sequences), num_groups * _CHATS_PER_GROUP)

    def assumed_step_size(self) -> StepSize:
        length = self.config.batch.generative_max_len
        if not self.config.retention.retention_data:
            length = min(length, _ASSUMED_LENGTH)
        return StepSize(length, self.batch_size * length, (self.batch_size,))

    def longest_sequence(self, corpus: Corpus) -> int:
        return max(map(len, self.chats.sequences))

    def cache_bytes(self, num_steps: int) -> int:
        used = self.chats.sequences[: self.num_chats_used(num_steps)]
        return BYTES_PER_PREDICTION * sum(tokens.num_predicted for tokens in used)
