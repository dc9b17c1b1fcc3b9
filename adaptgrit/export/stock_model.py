"""Loads a folder with transformers' own `from_pretrained`, and runs it in fp32 with one block in memory at a time.

Verification shares nothing with our own loader, so that a fault in that cannot hide itself.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.hooks import remove_hook_from_module
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from adaptgrit.backends.devices import CPU, seeded
from adaptgrit.pretrained.architecture import find_blocks
from adaptgrit.pretrained.base import BaseModel, attention_options


@dataclass(frozen=True)
class StockModel:
    lm: PreTrainedModel
    # The blocks' parameters by name, each read from the disk when it is asked for.
    offloaded: Mapping[str, torch.Tensor]
    # The model's tensors that transformers did not find in the folder.
    missing: set[str]


def load_stock_model(base: BaseModel, scratch: Path) -> StockModel:
    """transformers writes to `scratch` the weights that it loads in another shape than they are stored in."""
    skeleton = base.build_skeleton(torch.float32)
    stack = next(iter(find_blocks(skeleton))).rpartition(".")[0]
    # It draws random numbers for a missing head.
    with seeded(CPU), _silencing_transformers():
        lm, info = AutoModelForCausalLM.from_pretrained(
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
    # accelerate's hooks would compute in the stored dtype. Removing them as it does would load every weight.
    for module in lm.modules():
        if hook := getattr(module, "_hf_hook", None):
            hook.offload = False
            remove_hook_from_module(module)
    _compute_in_fp32(lm, offloaded)
    return StockModel(lm, offloaded, set(info["missing_keys"]))


def _device_map(skeleton: nn.Module, stack: str) -> dict[str, str]:
    """The blocks stay on the disk. Entries must not overlap, so the rest is listed on the way down to them."""
    places: dict[str, str] = {}
    path = stack.split(".")
    for depth in range(len(path)):
        parent = skeleton.get_submodule(".".join(path[:depth]))
        members = (*parent.named_children(), *parent.named_parameters("", False), *parent.named_buffers("", False))
        places |= {".".join([*path[:depth], name]): "cpu" for name, _ in members if name != path[depth]}
    return places | {stack: "disk"}


def _compute_in_fp32(lm: PreTrainedModel, offloaded: Mapping[str, torch.Tensor]) -> None:
    """Each block is read when it runs and dropped after. The two vocabulary matrices stay in their stored dtype."""

    def read_block(prefix: str, block: nn.Module, _: Any) -> None:
        stored = {name: offloaded[f"{prefix}.{name}"].float() for name, _ in block.named_parameters()}
        block.load_state_dict(stored, strict=False, assign=True)

    def drop_block(block: nn.Module, *_: Any) -> None:
        empty = {name: parameter.to("meta") for name, parameter in block.named_parameters()}
        block.load_state_dict(empty, strict=False, assign=True)

    embedding, head = lm.get_input_embeddings(), lm.get_output_embeddings()
    for tensor in (*lm.parameters(), *lm.buffers()):
        if tensor.is_floating_point() and not (tensor.is_meta or tensor is embedding.weight or tensor is head.weight):
            tensor.data = tensor.data.float()
    for prefix, block in find_blocks(lm).items():
        block.register_forward_pre_hook(partial(read_block, prefix))
        block.register_forward_hook(drop_block)
    embedding.register_forward_hook(lambda _, __, states: states.float())


@contextmanager
def _silencing_transformers() -> Iterator[None]:
    """Its progress bar, its report on keys and accelerate's note on offloading describe nothing that a user did."""

    def hide_bar(factory: Any, arguments: Any, options: Any) -> Any:
        return factory(*arguments, **options | {"disable": True})

    with ExitStack() as stack:
        stack.callback(transformers.logging.set_tqdm_hook, transformers.logging.set_tqdm_hook(hide_bar))
        for logger in map(logging.getLogger, ("transformers", "accelerate")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
