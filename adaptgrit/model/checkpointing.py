"""Trades arithmetic for memory, by wrapping the blocks of our own instance of a stock model."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from adaptgrit.backends.devices import seeded
from adaptgrit.kernels.tiling import run_tiled
from adaptgrit.pretrained.architecture import find_blocks

# none:    every activation is kept.
# blocks:  only each block's input is kept, and the block runs again in the backward pass.
# offload: as blocks, with the inputs in host memory, and with MLPs and norms run in tiles along the sequence.
Checkpointing = Literal["none", "blocks", "offload"]


@dataclass(frozen=True)
class MicrobatchPlan:
    """How one objective is fitted into memory."""

    # The most in one forward pass, or in all that run side by side. A longer sequence runs alone.
    tokens: int
    recompute: Checkpointing = "none"
    # Of a contrastive batch, the most whose passes stay until the loss is known. The rest are replayed.
    kept_tokens: int = 0
    # The passes that run side by side, on a CPU.
    lanes: int = 1


@contextmanager
def activation_checkpointing(lm: PreTrainedModel, level: Checkpointing, has_host: bool = True) -> Iterator[None]:
    """The backward passes belong inside too, since they run the wrapped modules again.

    A forecast for a CPU passes `has_host` as false, since its meta tensors stand for host memory themselves.
    """
    blocks = [] if level == "none" else list(find_blocks(lm).values())
    wrappers: dict[nn.Module, Any] = dict.fromkeys(blocks, partial(_run_checkpointed, has_host and level == "offload"))
    if level == "offload":
        # The final norm's input is as large as a block's, and would otherwise stay on the device for each kept pass.
        wrappers |= dict.fromkeys(_token_wise_children(lm.get_decoder()), partial(_run_checkpointed, has_host))
        wrappers |= {child: _run_in_tiles for block in blocks for child in _token_wise_children(block)}
    forwards = {module: vars(module).get("forward") for module in wrappers}
    for module, wrapper in wrappers.items():
        module.forward = partial(wrapper, module.forward)
    try:
        yield
    finally:
        for module, fused in forwards.items():
            del module.forward
            if fused:
                module.forward = fused


def _token_wise_children(block: nn.Module) -> list[nn.Module]:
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


def _run_in_tiles(forward: Callable[[torch.Tensor], torch.Tensor], hidden: torch.Tensor) -> torch.Tensor:
    # Recomputing a block restores the generator, so this draws the same number again, and each tile the same dropout.
    draw, device = torch.randint(2**31, ()).item(), hidden.device

    def run_tile(tile: torch.Tensor, number: int) -> torch.Tensor:
        with seeded(device, draw, number):
            return forward(tile[None])[0]

    return run_tiled(hidden, run_tile)
