"""How PEFT stores an adapter's tensors, in both directions."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from adaptgrit.adapters.factors import Factors, factors_from_tensors, factors_to_tensors
from adaptgrit.config.filenames import PEFT_PREFIX
from adaptgrit.errors import InputError
from adaptgrit.pretrained.architecture import Projection, names_module

_ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"


def to_peft_tensors(
    factors: Mapping[str, Factors], added_rows: Mapping[str, torch.Tensor], embedding: str | None
) -> dict[str, torch.Tensor]:
    """Return the tensors of PEFT's weights file. `factors` is in the order of the model's own parameters."""
    paths = _expert_paths([name for name, pair in factors.items() if pair.a.ndim == 3])
    flat = {paths.get(name, name): _flatten(pair) if name in paths else pair for name, pair in factors.items()}
    tensors = factors_to_tensors(flat, prefix=PEFT_PREFIX)
    if embedding:
        # PEFT holds an embedding's factors the other way round.
        for ours, theirs in ("AB", "BA"):
            matrix = tensors.pop(f"{PEFT_PREFIX}{embedding}.lora_{ours}.weight")
            tensors[f"{PEFT_PREFIX}{embedding}.lora_embedding_{theirs}"] = matrix.T.contiguous()
    rows = {PEFT_PREFIX + name + _ROWS_SUFFIX: each.detach().to("cpu", copy=True) for name, each in added_rows.items()}
    return tensors | rows


def from_peft_tensors(
    tensors: Mapping[str, torch.Tensor], layers: Sequence[Projection], folder: Path
) -> tuple[dict[str, Factors], dict[str, torch.Tensor]]:
    """Return the factors and the new tokens' rows, by the names that they have among the targeted `layers`."""
    experts = {layer.name: layer for layer in layers if layer.num_experts}
    by_path = {path: name for name, path in _expert_paths(list(experts)).items()}
    paths = [*by_path, *(layer.name for layer in layers)]
    renamed, rows = {}, {}
    for key, tensor in tensors.items():
        path, is_adapter, end = key.removeprefix(PEFT_PREFIX).partition(".lora_")
        if path.endswith(_ROWS_SUFFIX):
            rows[path.removesuffix(_ROWS_SUFFIX)] = tensor.float()
        elif is_adapter:
            if end.startswith("embedding_"):
                end, tensor = "B.weight" if end.endswith("A") else "A.weight", tensor.T
            renamed[f"{_find_path(path, paths)}.lora_{end}"] = tensor
        # PEFT saves an adapted embedding's frozen weight too.
        elif ".base_layer." not in key:
            raise InputError(f"{folder} also holds {key}, which is no adapter.\nMerge it with PEFT, and train on that.")
    try:
        flat = factors_from_tensors(renamed)
    except KeyError as absent:
        raise InputError(f"{folder} lacks {absent}.\nCopy it again.") from None
    factors = {path: pair for path, pair in flat.items() if path not in by_path}
    for path in flat.keys() & by_path.keys():
        factors[by_path[path]] = _unflatten(flat[path], experts[by_path[path]].num_experts)
    return factors, rows


def _find_path(stored: str, paths: Sequence[str]) -> str:
    """An adapter of the bare decoder, or of a wrapper's text model, has other names before its list of blocks."""
    if stored in paths:
        return stored
    tails = [stored]
    if "vis" not in stored and "audio" not in stored:
        tails.append(re.sub(r"^model\.(?=\w+\.\d+\.|\w+$)", "", stored))
    return next((path for tail in tails for path in paths if names_module(tail, path)), stored)


def _expert_paths(names: Sequence[str]) -> dict[str, str]:
    """Return where PEFT keeps each stack's factors. It wraps the experts' module once for each, the first innermost."""
    paths = {}
    for number, name in enumerate(names):
        module = name.rpartition(".")[0]
        depth = sum(later.rpartition(".")[0] == module for later in names[number + 1 : number + 3])
        paths[name] = module + ".base_layer" * depth
    return paths


def _flatten(stacked: Factors) -> Factors:
    """PEFT's A is [experts x rank, in], and its B is [out, rank x experts]."""
    return Factors(stacked.a.flatten(0, 1), stacked.b.permute(1, 2, 0).flatten(1))


def _unflatten(flat: Factors, num_experts: int) -> Factors:
    if len(flat.a) % num_experts or flat.b.shape[1] != len(flat.a):
        return flat
    return Factors(flat.a.unflatten(0, (num_experts, -1)), flat.b.unflatten(1, (-1, num_experts)).permute(2, 0, 1))
