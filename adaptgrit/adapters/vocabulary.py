"""What is trained in the embedding and the head: a low-rank change, and the rows of new tokens.

Both are added to the module's output, so the frozen matrix may stay tied or sharded.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from adaptgrit.adapters.factors import Factors
from adaptgrit.errors import InputError


@dataclass(frozen=True)
class VocabularyChange:
    """Turns a frozen matrix W into W + scale * b @ a, with `rows` added at `ids`, which are consecutive and 0 in W."""

    factors: Factors | None
    scale: float
    rows: torch.Tensor | None
    ids: list[int]

    @property
    def parameters(self) -> list[torch.Tensor]:
        return [*(self.factors.tensors.values() if self.factors else []), *([] if self.rows is None else [self.rows])]

    def apply_to_embedding(self, embedding: nn.Module) -> None:
        _check_is_lookup(embedding)
        embedding.register_forward_hook(self._adjust_embeddings)

    def apply_to_head(self, head: nn.Module) -> None:
        head.register_forward_hook(self._adjust_logits)

    def _adjust_embeddings(
        self, embedding: nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor
    ) -> torch.Tensor:
        ids, states, factor = inputs[0], output.float(), _embedding_factor(embedding)
        if self.factors:
            states = states + F.embedding(ids, self.factors.b) @ self.factors.a * (self.scale * factor)
        if self.rows is not None:
            places = (ids - self.ids[0] + 1).clamp(0, len(self.ids) + 1)
            states = states + F.embedding(places, F.pad(self.rows, (0, 0, 1, 1))) * factor
        return states.to(output.dtype)

    def _adjust_logits(self, head: nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
        hidden, logits = inputs[0].flatten(0, -2).float(), output.flatten(0, -2).float()
        if self.factors:
            logits = logits.addmm(hidden @ self.factors.a.T, self.factors.b.T, alpha=self.scale)
        if self.rows is not None:
            columns = torch.arange(self.ids[0], self.ids[-1] + 1, device=logits.device)
            logits = logits.index_add(1, columns, hidden @ self.rows.T)
        return logits.view(output.shape)


def starting_rows(matrix: torch.Tensor, spellings: list[list[int]]) -> nn.Parameter:
    """Return each new token's initial row: the mean of the rows of the tokens that spell it in the base."""
    return nn.Parameter(torch.stack([matrix[ids].float().mean(0) for ids in spellings]))


def _embedding_factor(embedding: nn.Module) -> Any:
    """Return the factor by which the embedding scales its rows, as Gemma's does."""
    return getattr(embedding, "embed_scale", 1.0)


def _check_is_lookup(embedding: Any) -> None:
    if embedding.weight.is_meta:
        return
    found = embedding(torch.arange(8, device=embedding.weight.device)).float()
    if not torch.allclose(found, embedding.weight[:8].float() * _embedding_factor(embedding), rtol=0.02, atol=1e-6):
        raise InputError(
            f"{type(embedding).__name__} does more than look up rows, so a change to it could not be merged exactly.\n"
            "Leave it out of --target_modules, and add no tokens."
        )
