"""Sequence tiling: runs a token-wise module over a long sequence tile by tile, saving only its input for backward.

The untiled module is the reference.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch

# Maps a tile [num_tokens, dim] and its index to an output of the same shape. A second call must give the same output.
RunTile = Callable[[torch.Tensor, int], torch.Tensor]

TILE_TOKENS = 256
# A very long sequence gets larger tiles rather than more of them, since its other tensors dwarf a tile anyway.
_MAX_TILES = 16


def _tiles(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Split the tensors along their first dimension, and return an iterator over tuples of matching tiles."""
    size = max(TILE_TOKENS, -(-len(tensors[0]) // _MAX_TILES))
    tiles = zip(*(tensor.split(size) for tensor in tensors), strict=True)
    # A memory forecast, on the meta device, needs only the first tile: the others take the same memory.
    return itertools.islice(tiles, 1) if tensors[0].is_meta else tiles


class _TiledBackward(torch.autograd.Function):
    """Passes its input through in forward. In backward, recomputes each tile and backpropagates through it.

    It is separate from `_TiledForward` so that the input is saved before the module runs. Activation checkpointing
    stops recomputing a block at its last saved tensor, and so does not run the block's final MLP a third time.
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
        for index, (tile, grad_output, grad_input) in enumerate(_tiles(x, grad_y, grad_x)):
            leaf = tile.detach().requires_grad_()
            with torch.enable_grad():
                ctx.run_tile(leaf, index).backward(grad_output)
            grad_input.copy_(cast(torch.Tensor, leaf.grad))
        return grad_x, None, None


class _TiledForward(torch.autograd.Function):
    """Runs the module tile by tile in the forward pass, and is the identity in the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, run_tile: RunTile) -> torch.Tensor:
        y = torch.empty_like(x)
        for index, (tile, output) in enumerate(_tiles(x, y)):
            output.copy_(run_tile(tile, index))
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad_y, None


def run_tiled(x: torch.Tensor, run_tile: RunTile) -> torch.Tensor:
    """Apply `run_tile` to `x` [..., dim] one tile of tokens at a time, and return an output of the same shape."""
    # The anchor makes backward run even if `x` needs no gradient, because the module's adapters still need theirs.
    anchor = torch.empty(0, requires_grad=True)
    rows = _TiledBackward.apply(x.reshape(-1, x.shape[-1]), anchor, run_tile)
    return _TiledForward.apply(rows, run_tile).view_as(x)
