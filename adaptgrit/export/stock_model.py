"""Loads a folder with transformers' `from_pretrained`, and runs it in fp32 with one block in memory at a time.

Verification does not use adaptgrit's loader, so that a bug in that loader cannot hide itself.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from torch import nn
from transformers import PreTrainedModel

from adaptgrit.backends.devices import CPU, seeded
from adaptgrit.pretrained.architecture import find_blocks
from adaptgrit.pretrained.base import BaseModel, attention_options
from adaptgrit.pretrained.hub import silencing_transformers
from adaptgrit.pretrained.wrappers import find_decoder, tower_prefixes


@dataclass(frozen=True)
class StockModel:
    """A model loaded by unmodified transformers, with its decoder blocks offloaded to disk."""

    lm: PreTrainedModel
    # The blocks' parameters by name, each read from disk on access.
    offloaded: Mapping[str, torch.Tensor]
    # The model's tensors that transformers did not find in the folder.
    missing: set[str]


def load_stock_model(base: BaseModel, scratch: Path) -> StockModel:
    """Load `base` with its blocks offloaded to disk, and return it ready to run in fp32.

    `scratch` is the offload folder, where transformers writes the weights that it reshapes on loading.
    """
    skeleton = base.build_skeleton(torch.float32)
    stack = next(iter(find_blocks(skeleton))).rpartition(".")[0]
    # Seeded, because transformers initialises a missing LM head randomly.
    with seeded(CPU), silencing_transformers():
        lm, info = base.auto_class.from_pretrained(
            base.files.folder,
            dtype="auto",
            device_map=_device_map(skeleton, stack),
            offload_folder=scratch,
            output_loading_info=True,
            trust_remote_code=base.trust_remote_code,
            **attention_options(base.config),
        )
    hooks = (getattr(module, "_hf_hook", None) for module in lm.modules())
    offloaded = next(hook.weights_map.dataset for hook in hooks if hook and getattr(hook, "offload", False))
    # Remove accelerate's hooks, which would compute in the stored dtype. `offload` is cleared first, since removing an
    # offloading hook would load all its weights.
    for module in lm.modules():
        if hook := getattr(module, "_hf_hook", None):
            hook.offload = False
            remove_hook_from_module(module)
    _compute_in_fp32(lm, offloaded)
    return StockModel(
        lm, offloaded, {key for key in info["missing_keys"] if not key.startswith(tower_prefixes(skeleton))}
    )


def _device_map(skeleton: nn.Module, stack: str) -> dict[str, str]:
    """Return a `device_map` that puts the blocks, whose list is `stack`, and any towers on disk.

    Entries must not overlap, so the siblings at each level of the path to the blocks are listed one by one.
    """
    device_map: dict[str, str] = {}
    path = stack.split(".")
    for depth in range(len(path)):
        parent = skeleton.get_submodule(".".join(path[:depth]))
        members = (*parent.named_children(), *parent.named_parameters("", False), *parent.named_buffers("", False))
        device_map |= {".".join([*path[:depth], name]): "cpu" for name, _ in members if name != path[depth]}
    towers = device_map.keys() & {prefix.removesuffix(".") for prefix in tower_prefixes(skeleton)}
    return device_map | dict.fromkeys([stack, *towers], "disk")


def _compute_in_fp32(lm: PreTrainedModel, offloaded: Mapping[str, torch.Tensor]) -> None:
    """Make `lm` compute in fp32, with hooks that load each block before its forward pass and free it afterwards.

    Embedding tables and the LM head stay in their stored dtype.
    """

    def read_block(prefix: str, block: nn.Module, _: Any) -> None:
        absent = [name for name, tensor in block.state_dict().items() if tensor.is_meta]
        stored = {name: offloaded[f"{prefix}.{name}"] for name in absent}
        stored = {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in stored.items()}
        block.load_state_dict(stored, strict=False, assign=True)

    def drop_block(block: nn.Module, *_: Any) -> None:
        empty = {name: parameter.to("meta") for name, parameter in block.named_parameters()}
        block.load_state_dict(empty, strict=False, assign=True)

    tables = [module for module in find_decoder(lm).modules() if isinstance(module, nn.Embedding)]
    large = {lm.get_output_embeddings().weight, *(table.weight for table in tables)}
    for tensor in (*lm.parameters(), *lm.buffers()):
        if tensor.is_floating_point() and not (tensor.is_meta or tensor in large):
            tensor.data = tensor.data.float()
    for prefix, block in find_blocks(lm).items():
        block.register_forward_pre_hook(partial(read_block, prefix))
        block.register_forward_hook(drop_block)
    for table in tables:
        table.register_forward_hook(lambda _, __, states: states.float())
