"""The step that every side is counted on."""

from dataclasses import dataclass
from typing import Any

from benchmarks.synthetic import config_of

RANK = 16


@dataclass(frozen=True)
class Work:
    """One micro-batch of conversations, all of whose tokens are supervised, on a 4-bit base in bf16."""

    model: str = "mistral-7b"
    num_blocks: int = 32
    num_sequences: int = 8
    length: int = 536

    @property
    def num_tokens(self) -> int:
        return self.num_sequences * self.length

    def config(self) -> Any:
        return config_of(self.model, num_hidden_layers=self.num_blocks)
