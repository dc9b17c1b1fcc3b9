"""Holds the routing of a mixture of experts fixed between two computations that are to be compared.

Rounding tips a router's near ties, and another expert moves a token's state much further than rounding does. So one
computation records its choices and the other replays them. The replay keeps its own router's weights, which it gives to
the recorded experts in the same order of size. At a tie those weights are equal, and a faulty router still shows.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from adaptgrit.pretrained.architecture import is_fused_experts

# For each block that has experts, those of each token, [num_tokens, num_active], from the largest weight down.
Routing = list[torch.Tensor]
# Takes a block's number among those with experts, its choices in that order, and the rows that are not padding.
_Visit = Callable[[int, torch.Tensor, torch.Tensor], None]


@contextmanager
def recording_routing(root: nn.Module, lengths: Sequence[int] = ()) -> Iterator[Routing]:
    """Yield the routing of all forward passes within the block, one after another. A dense model's is empty.

    Args:
        root: A model, or any module of it.
        lengths: The lengths of the sequences, if they may run as padded rows.
    """
    routing = [torch.empty(0, dtype=torch.int64) for _ in _find_experts(root)]

    def record(block: int, chosen: torch.Tensor, rows: torch.Tensor) -> None:
        routing[block] = torch.cat([routing[block], chosen[rows].cpu().long()])

    with _visiting_choices(root, lengths, record):
        yield routing


@contextmanager
def replaying_routing(root: nn.Module, routing: Routing, lengths: Sequence[int] = ()) -> Iterator[None]:
    """Within the block, send the tokens to the recorded experts. They must come in the order that they had then."""
    remaining = list(routing)

    def replay(block: int, chosen: torch.Tensor, rows: torch.Tensor) -> None:
        chosen[rows] = remaining[block][: len(rows)].to(chosen.device, chosen.dtype)
        remaining[block] = remaining[block][len(rows) :]

    with _visiting_choices(root, lengths, replay):
        yield


def has_experts(root: nn.Module) -> bool:
    return bool(_find_experts(root))


def _find_experts(root: nn.Module) -> list[nn.Module]:
    return [module for module in root.modules() if is_fused_experts(module)]


def _visiting_choices(root: nn.Module, lengths: Sequence[int], visit: _Visit) -> ExitStack:
    def before_experts(block: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        hidden, chosen, weights = (*args, *kwargs.values())
        weights, order = weights.sort(dim=1, descending=True, stable=True)
        chosen = chosen.gather(1, order)
        visit(block, chosen, _unpadded_rows(len(chosen), lengths).to(chosen.device))
        return (hidden, chosen, weights), {}

    hooks = ExitStack()
    for block, experts in enumerate(_find_experts(root)):
        hooks.enter_context(experts.register_forward_pre_hook(partial(before_experts, block), with_kwargs=True))
    return hooks


def _unpadded_rows(num_rows: int, lengths: Sequence[int]) -> torch.Tensor:
    if not lengths or num_rows <= sum(lengths):
        return torch.arange(num_rows)
    width = num_rows // len(lengths)
    return torch.cat([number * width + torch.arange(length) for number, length in enumerate(lengths)])
