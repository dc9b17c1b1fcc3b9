"""Activation checkpointing, activation offloading and sequence tiling: less memory for more arithmetic."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Literal

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from adaptgrit.backends.devices import seeded
from adaptgrit.kernels.tiling import run_tiled
from adaptgrit.model.overrides import Wrapper, wrapping_forwards
from adaptgrit.pretrained.architecture import find_blocks
from adaptgrit.pretrained.wrappers import find_decoder

# none:    every activation is kept for the backward pass.
# blocks:  only each block's input is kept, and the block runs again in the backward pass.
# offload: as blocks, with those inputs in host memory, and with MLPs and norms run in tiles along the sequence.
Checkpointing = Literal["none", "blocks", "offload"]


def activation_checkpointing(
    lm: PreTrainedModel, level: Checkpointing, has_host: bool = True
) -> AbstractContextManager[None]:
    """Checkpoint the model's activations within the block. Run the backward passes inside it too.

    A forecast for a CPU passes `has_host` as false, since there the "device" is host memory already.
    """
    blocks = [] if level == "none" else list(find_blocks(lm).values())
    checkpointed = partial(_run_checkpointed, has_host and level == "offload")
    wrappers: dict[nn.Module, Wrapper] = dict.fromkeys(blocks, checkpointed)
    if level == "offload":
        # The final norm's input is as large as a block's, and would stay on the device for each kept micro-batch.
        wrappers |= dict.fromkeys(_token_wise_children(find_decoder(lm)), checkpointed)
        wrappers |= {child: _run_in_tiles for block in blocks for child in _token_wise_children(block)}
    return wrapping_forwards(wrappers)


def _token_wise_children(block: nn.Module) -> list[nn.Module]:
    """Return the MLPs and norms, which treat each token alone and so can run on a part of a sequence."""

    def takes_one_tensor(module: nn.Module) -> bool:
        return len(inspect.signature(module.forward).parameters) == 1

    return [
        child
        for name, child in block.named_children()
        if (name in ("mlp", "feed_forward") or type(child).__name__.endswith("Norm")) and takes_one_tensor(child)
    ]


def _run_checkpointed(
    offloads: bool, forward: Callable[..., Any], hidden: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(hidden, *args, **kwargs)
    device = hidden.device
    # Not pinned: that allocator rounds sizes up to a power of two, and these tensors fill the host.
    to_host = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.cpu, lambda saved: saved.to(device, copy=True))
    with to_host if offloads and device.type != "cpu" else nullcontext():
        return checkpoint(lambda states: forward(states, *args, **kwargs), hidden, use_reentrant=False)


def _run_in_tiles(forward: Callable[[torch.Tensor], Any], hidden: torch.Tensor) -> Any:
    # Checkpointing restores the generator, so a block's second run draws this number again, and the same dropout.
    draw, device, num_extras = torch.randint(2**31, ()).item(), hidden.device, 0

    def run_tile(tile: torch.Tensor, number: int) -> torch.Tensor:
        nonlocal num_extras
        with seeded(device, draw, number):
            output = forward(tile[None])
        # Some mixtures of experts also return their routing, which nothing here uses.
        states, *extras = output if isinstance(output, tuple) else [output]
        num_extras = len(extras)
        return states[0]

    states = run_tiled(hidden, run_tile)
    return (states, *[None] * num_extras) if num_extras else states
