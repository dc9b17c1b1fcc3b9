"""Finds a model's blocks and projections from its structure, so that no family needs its own code."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from adaptgrit.errors import InputError, suggest

MatrixKind = Literal["linear", "embedding", "head"]


@dataclass(frozen=True)
class Projection:
    """A linear layer inside a block. `transposed` ones, GPT-2's, store their weight as [in, out]."""

    name: str
    in_features: int
    out_features: int
    transposed: bool
    # The embedding and the head count as [vocabulary, width] matrices, where --target_modules names them.
    kind: MatrixKind = "linear"

    @property
    def short_name(self) -> str:
        return short_name(self.name)

    def as_out_in(self, stored: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Return the stored weight as [out, in], on the device."""
        return (stored.T if self.transposed else stored).to(device).contiguous()


def short_name(name: str) -> str:
    """Return the last part of a module's name, such as q_proj."""
    return name.rpartition(".")[2]


def find_blocks(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Return the decoder's blocks by name, from its outermost module list with one entry per layer."""
    num_layers = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    in_decoder = set(model.get_decoder().modules())
    for name, module in model.named_modules():
        if module in in_decoder and isinstance(module, nn.ModuleList) and len(module) == num_layers:
            return {f"{name}.{index}": block for index, block in enumerate(module)}
    raise InputError(f"{type(model).__name__} has no list of decoder blocks to adapt.\nChoose another base model.")


def find_projections(model: PreTrainedModel) -> list[Projection]:
    """Return every linear layer of the blocks that an adapter may go on."""
    projections = []
    for block_name, block in find_blocks(model).items():
        # A layer beside a list of experts routes between them; a small change there sends tokens elsewhere.
        routers = {child for module in block.modules() if hasattr(module, "experts") for child in module.children()}
        for name, module in block.named_modules(prefix=block_name):
            if isinstance(module, Conv1D):
                projections.append(Projection(name, module.nx, module.nf, transposed=True))
            elif isinstance(module, nn.Linear) and module not in routers:
                projections.append(Projection(name, module.in_features, module.out_features, transposed=False))
    return projections


def find_vocabulary(model: PreTrainedModel) -> tuple[Projection, Projection]:
    """Return the input embedding and the LM head."""
    names = {module: name for name, module in model.named_modules()}
    first, last = model.get_input_embeddings(), model.get_output_embeddings()
    return (
        Projection(names[first], first.weight.shape[1], len(first.weight), False, "embedding"),
        Projection(names[last], last.weight.shape[1], len(last.weight), False, "head"),
    )


def names_module(target: str, name: str) -> bool:
    """Whether `target` matches a module by PEFT's rule: as its whole path, or as the end of it."""
    return name == target or name.endswith(f".{target}")


def select_targets(model: PreTrainedModel, wanted: Sequence[str], rank: int) -> list[Projection]:
    """Return the layers that --target_modules names, or all projections if it is empty."""
    projections = find_projections(model)
    if not projections:
        raise InputError(f"{type(model).__name__} has no linear layers in its blocks.\nChoose another base model.")
    projections += find_vocabulary(model) if wanted else ()
    for target in wanted:
        if not any(names_module(target, projection.name) for projection in projections):
            known = short_names(projections)
            raise InputError(
                f"--target_modules {target} is no projection, embedding or head of {type(model).__name__}."
                f"{suggest(target, known)}\nChoose among {' '.join(known)}, or leave it out for all projections."
            )
    targets = [p for p in projections if not wanted or any(names_module(target, p.name) for target in wanted)]
    smallest = min(targets, key=lambda projection: min(projection.in_features, projection.out_features))
    if rank > (limit := min(smallest.in_features, smallest.out_features)):
        raise InputError(
            f"--lora_r {rank} is larger than the layer {smallest.name}, which is "
            f"{smallest.out_features} x {smallest.in_features}.\n"
            f"Use a rank of at most {limit}, or leave that layer out with --target_modules."
        )
    return targets


def short_names(projections: Iterable[Projection]) -> list[str]:
    return list(dict.fromkeys(projection.short_name for projection in projections))


def matrices_outside(model: PreTrainedModel, projections: Iterable[Projection]) -> dict[str, int]:
    """Count the parameters of the blocks' matrices that are not among `projections`, by name within a block."""
    covered = {f"{projection.name}.weight" for projection in projections}
    sizes: dict[str, int] = {}
    for block_name, block in find_blocks(model).items():
        for name, parameter in block.named_parameters():
            if parameter.ndim > 1 and f"{block_name}.{name}" not in covered:
                short = name.removesuffix(".weight")
                sizes[short] = sizes.get(short, 0) + parameter.numel()
    return sizes


def peft_targets(model: PreTrainedModel, full: list[str]) -> list[str]:
    """Return PEFT's `target_modules`: short names, which every server reads, unless they match other layers too."""
    short = list(dict.fromkeys(map(short_name, full)))
    matched = {name for name, _ in model.named_modules() if any(names_module(target, name) for target in short)}
    return short if matched == set(full) else full
