"""Counts the FLOPs of a model's matrix products, for plans and for MFU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from adaptgrit.dataset.tokenization.tokens import Tokens
from adaptgrit.model.grit import Task
from adaptgrit.planning.costs import ModelCosts


@dataclass(frozen=True)
class ModelFlops:
    """The FLOPs of one forward pass, for each token or, in attention, for each pair of tokens."""

    frozen: float
    adapters: float
    attention: float
    head: float

    @classmethod
    def of(cls, costs: ModelCosts) -> Self:
        config, active_share = (
            costs.base.config.get_text_config(),
            costs.active_parameters / sum(costs.block_parameters),
        )
        adapted = sum(
            spec.num_parameters * (active_share if spec.kind == "experts" else 1)
            for spec in costs.spec.adapters.values()
        )
        attention = 4 * len(costs.block_parameters) * config.hidden_size
        return cls(2 * costs.active_parameters, 2 * adapted, attention, 2 * config.hidden_size * config.vocab_size)

    def per_token(self, task: Task, length: int, supervised_share: float = 1, num_forwards: float = 1) -> float:
        """The backward pass costs one forward pass for a frozen weight, and two for attention and the adapters."""
        is_lm_loss = task == "lm_loss"
        trained = self.adapters + self.attention * length / (2 if is_lm_loss else 1)
        head = 2 * self.head * supervised_share if is_lm_loss else 0
        return self.frozen * (num_forwards + 1) + trained * (num_forwards + 2) + head

    def necessary(self, task: Task, sequences: Sequence[Tokens]) -> float:
        """Return the FLOPs of training on these sequences with nothing padded, and nothing computed twice."""
        return sum(len(each) * self.per_token(task, len(each), float(each.mask.mean())) for each in sequences)
