"""Sequence tiling: runs a token-wise module over a long sequence tile by tile, saving only its input for backward.

The untiled module is the reference.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, cast

import torch

# Maps a tile [num_tokens, dim] and its index to an output of the same shape. A second call must give the same output.
RunTile = Callable[[torch.Tensor, int], torch.Tensor]

# The smallest tile.
TILE_TOKENS = 256
# A very long sequence gets larger tiles rather than more of them, since its other tensors dwarf a tile anyway.
_MAX_TILES = 16


@dataclass(frozen=True)
class Tiling:
    run_tile: RunTile
    # The most tokens in a tile. 0 asks for the smallest.
    num_tokens: int = 0
    # Returns a context for one loop over the tiles, in which they may share dequantised weights.
    sharing: Callable[[], AbstractContextManager[object]] = nullcontext

    def split(self, *tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
        """Split the tensors into equal tiles along their first dimension, and iterate over tuples of matching ones."""
        num_tiles = min(_MAX_TILES, -(-len(tensors[0]) // (self.num_tokens or TILE_TOKENS)))
        size = -(-len(tensors[0]) // num_tiles)
        if _is_forecast(tensors[0]):
            # One tile stands for all, and has the largest size that a shorter micro-batch could give.
            return iter([tuple(tensor[: max(size, self.num_tokens or TILE_TOKENS)] for tensor in tensors)])
        return zip(*(tensor.split(size) for tensor in tensors), strict=True)


def _is_forecast(tensor: torch.Tensor) -> bool:
    return tensor.is_meta


class _TiledBackward(torch.autograd.Function):
    """Passes its input through in forward. In backward, recomputes each tile and backpropagates through it.

    It is separate from `_TiledForward` so that the input is saved before the module runs. Activation checkpointing
    stops recomputing a block at its last saved tensor, and so does not run the block's final MLP a third time.
    """

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, anchor: torch.Tensor, tiling: Tiling) -> torch.Tensor:
        ctx.save_for_backward(x)
        ctx.tiling = tiling
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad_y: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        (x,) = ctx.saved_tensors
        grad_x = x.new_empty(x.shape)
        with ctx.tiling.sharing():
            for index, (tile, grad_output, grad_input) in enumerate(ctx.tiling.split(x, grad_y, grad_x)):
                leaf = tile.detach().requires_grad_()
                with torch.enable_grad():
                    ctx.tiling.run_tile(leaf, index).backward(grad_output)
                grad_input.copy_(cast(torch.Tensor, leaf.grad))
        return grad_x, None, None


class _TiledForward(torch.autograd.Function):
    """Runs the module tile by tile in the forward pass, and is the identity in the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, tiling: Tiling) -> torch.Tensor:
        y = x.new_empty(x.shape)
        with tiling.sharing():
            for index, (tile, output) in enumerate(tiling.split(x, y)):
                output.copy_(tiling.run_tile(tile, index))
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad_y, None


def run_tiled(x: torch.Tensor, tiling: Tiling) -> torch.Tensor:
    """Run a module on `x` [..., dim] one tile of tokens at a time, and return an output of the same shape."""
    # The anchor makes backward run even if `x` needs no gradient, because the module's adapters still need theirs.
    anchor = torch.empty(0, requires_grad=True)
    rows = _TiledBackward.apply(x.reshape(-1, x.shape[-1]), anchor, tiling)
    return _TiledForward.apply(rows, tiling).view_as(x)
