"""Saves memory on activations, by offloading them to the host and by running long sequences tile by tile.

Neither changes the result: the plain module is the reference for both.
"""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

import torch

# torch's allocator of pinned memory rounds each size up to a power of two. Pieces of one such size waste little, and
# can be reused by a micro-batch of any length.
PIECE_BYTES = 2**24

# The smallest tile.
TILE_TOKENS = 256
# A very long sequence gets larger tiles rather than more of them, since its other tensors dwarf a tile anyway.
_MAX_TILES = 16


class _Offloaded:
    """A tensor's pieces on the host, and its copy on the device once that has been asked for."""

    def __init__(self, tensor: torch.Tensor, earlier: "_Offloaded | None") -> None:
        self.shape, self.dtype, self.device = tensor.shape, tensor.dtype, tensor.device
        # Weak, so that a micro-batch's graph does not keep that of the one before it alive.
        self.earlier = weakref.ref(earlier) if earlier else lambda: None
        self.pieces: list[torch.Tensor] = []
        self.returned: torch.Tensor | None = None


class Offloader:
    """Keeps saved activations on the host. One serves all of a model's blocks: call `finish` after their backward.

    With `pins`, copies go through pinned memory, so the host never waits for them. With `overlaps`, they run on a
    stream of their own while the device computes: a tensor leaves during its block's forward pass, and returns during
    the backward pass of the block after it, which holds one more tensor on the device.
    """

    def __init__(self, overlaps: bool, pins: bool) -> None:
        self._overlaps, self._pins = overlaps, pins
        self._newest: Any = lambda: None
        # The device tensor of the copy that may still be running, which must not be freed before that is over.
        self._in_flight: torch.Tensor | None = None

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Offload the tensors that autograd saves within the block."""
        with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
            yield
        self.finish()

    def _pack(self, tensor: torch.Tensor) -> _Offloaded | torch.Tensor:
        if tensor.numel() == 0:
            # torch 2.11's checkpoint saves one beside each block's input. It would be prefetched in that input's place.
            return tensor.detach()
        saved, flat = _Offloaded(tensor, self._newest()), tensor.detach().reshape(-1)
        self._newest = weakref.ref(saved)
        with self._copying(flat):
            saved.pieces = [self._to_host(piece) for piece in flat.split(PIECE_BYTES // flat.itemsize)]
        return saved

    def _unpack(self, saved: _Offloaded | torch.Tensor) -> torch.Tensor:
        if isinstance(saved, torch.Tensor):
            return saved
        if saved.returned is None:
            self._fetch(saved)
        self.finish()
        tensor, saved.returned = saved.returned, None
        earlier = saved.earlier()
        if self._overlaps and earlier and earlier.returned is None:
            self._fetch(earlier)
        assert tensor is not None
        return tensor

    def finish(self) -> None:
        """Make the device's later work wait for the copy that is running. The host does not wait."""
        if self._in_flight is not None and self._in_flight.is_cuda:
            torch.cuda.current_stream(self._in_flight.device).wait_stream(_copy_stream(self._in_flight.device))
        self._in_flight = None

    def _to_host(self, piece: torch.Tensor) -> torch.Tensor:
        if piece.is_meta:
            # A forecast counts this copy, and allocates nothing.
            return piece.to("cpu", non_blocking=True)
        return torch.empty(piece.shape, dtype=piece.dtype, pin_memory=self._pins).copy_(piece, non_blocking=self._pins)

    def _fetch(self, saved: _Offloaded) -> None:
        saved.returned = torch.empty(saved.shape, dtype=saved.dtype, device=saved.device)
        targets = saved.returned.view(-1).split(PIECE_BYTES // saved.dtype.itemsize)
        with self._copying(saved.returned):
            for target, piece in zip(targets, saved.pieces, strict=True):
                target.copy_(piece, non_blocking=self._pins)

    @contextmanager
    def _copying(self, tensor: torch.Tensor) -> Iterator[None]:
        """Run the block's copies to or from `tensor` after all the work that is queued, and beside what follows."""
        self.finish()
        self._in_flight = tensor if self._overlaps else None
        if not (self._overlaps and tensor.is_cuda):
            yield
            return
        stream = _copy_stream(tensor.device)
        stream.wait_stream(torch.cuda.current_stream(tensor.device))
        with torch.cuda.stream(stream):
            yield


@cache
def _copy_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


@dataclass(frozen=True)
class Tiling:
    """How to run a module one tile of tokens at a time."""

    # Maps a tile [num_tokens, dim] and its index to an output of the same shape. A second call must give the same one.
    run_tile: Callable[[torch.Tensor, int], torch.Tensor]
    # The most tokens in a tile. 0 asks for the smallest.
    num_tokens: int = 0
    # Returns a context for one loop over the tiles, in which they may share dequantised weights.
    sharing: Callable[[], AbstractContextManager[object]] = nullcontext

    def split(self, *tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
        """Split the tensors into equal tiles along their first dimension, and iterate over tuples of matching ones."""
        length, wanted = len(tensors[0]), self.num_tokens or TILE_TOKENS
        size = math.ceil(length / min(_MAX_TILES, math.ceil(length / wanted)))
        if _is_forecast(tensors[0]):
            # One tile stands for all, and has the largest size that a shorter micro-batch could give.
            return iter([tuple(tensor[: max(size, wanted)] for tensor in tensors)])
        return zip(*(tensor.split(size) for tensor in tensors), strict=True)


def _is_forecast(tensor: torch.Tensor) -> bool:
    return tensor.is_meta


def run_tiled(x: torch.Tensor, tiling: Tiling) -> torch.Tensor:
    """Run a module on `x` [..., dim] one tile of tokens at a time, and return an output of the same shape."""
    # The anchor makes backward run even if `x` needs no gradient, because the module's adapters still need theirs.
    anchor = torch.empty(0, requires_grad=True)
    rows = _TiledBackward.apply(x.reshape(-1, x.shape[-1]), anchor, tiling)
    return _TiledForward.apply(rows, tiling).view_as(x)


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
    """Runs the module tile by tile. Its backward pass only hands the gradient on to `_TiledBackward`."""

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
