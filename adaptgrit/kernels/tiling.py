"""Runs a token-wise module over a long sequence in tiles, and saves only its input. The module is its own reference."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch

# Takes a tile [num_tokens, dim] and its number, gives the same shape, and gives the same again when called again.
RunTile = Callable[[torch.Tensor, int], torch.Tensor]

TILE_TOKENS = 256
# Tiles grow with a very long sequence, whose other tensors dwarf them by then.
_MAX_TILES = 16


def _tiles(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    size = max(TILE_TOKENS, -(-len(tensors[0]) // _MAX_TILES))
    tiles = zip(*(tensor.split(size) for tensor in tensors), strict=True)
    # In a forecast, every tile takes what the first does.
    return itertools.islice(tiles, 1) if tensors[0].is_meta else tiles


class _TiledBackward(torch.autograd.Function):
    """The identity going forward. Going backward, it recomputes each tile and applies that tile's Jacobian.

    It is apart from the forward computation so that the input is saved first. Recomputing a block stops at its last
    saved tensor, and so does not run a final MLP a third time.
    """

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, anchor: torch.Tensor, run_tile: RunTile) -> torch.Tensor:
        ctx.save_for_backward(x)
        ctx.run_tile = run_tile
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad_y: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        (x,) = ctx.saved_tensors
        grad_x = torch.empty_like(x)
        for number, (tile, grad_output, grad_input) in enumerate(_tiles(x, grad_y, grad_x)):
            leaf = tile.detach().requires_grad_()
            with torch.enable_grad():
                ctx.run_tile(leaf, number).backward(grad_output)
            grad_input.copy_(cast(torch.Tensor, leaf.grad))
        return grad_x, None, None


class _TiledForward(torch.autograd.Function):
    """The module going forward, and the identity going backward."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, run_tile: RunTile) -> torch.Tensor:
        y = torch.empty_like(x)
        for number, (tile, output) in enumerate(_tiles(x, y)):
            output.copy_(run_tile(tile, number))
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad_y, None


def run_tiled(x: torch.Tensor, run_tile: RunTile) -> torch.Tensor:
    # The module's adapters need their gradients even where nothing before it is trained.
    anchor = torch.empty(0, requires_grad=True)
    rows = _TiledBackward.apply(x.reshape(-1, x.shape[-1]), anchor, run_tile)
    return _TiledForward.apply(rows, run_tile).view_as(x)
