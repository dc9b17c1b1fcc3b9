"""The trained part of a model: PEFT's LoRA layers in its blocks, and any change to its vocabulary."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers import PreTrainedModel

from adaptgrit.adapters.dora import rescale_output, row_norms
from adaptgrit.adapters.factors import Factors
from adaptgrit.adapters.vocabulary import VocabularyChange, starting_rows
from adaptgrit.backends.devices import CPU, seeded
from adaptgrit.config.settings import AdapterConfig, TrainConfig
from adaptgrit.errors import InputError
from adaptgrit.pretrained.architecture import Projection, find_vocabulary
from adaptgrit.pretrained.base import BaseModel
from adaptgrit.pretrained.empty_weights import empty_weights

ADAPTER = "default"


def lora_start(target: Projection, config: AdapterConfig, seed: int) -> Factors:
    """PEFT's start, drawn on the CPU and by the layer's name, so that every device draws the same."""
    a, bound = torch.empty(config.lora_r, target.in_features), target.in_features**-0.5
    with seeded(CPU, seed, "lora", target.name):
        if target.kind == "embedding" or config.init == "gaussian":
            a.normal_(0, 1 if target.kind == "embedding" else 1 / config.lora_r)
        else:
            a.uniform_(-bound, bound)
    return Factors(a, torch.zeros(target.out_features, config.lora_r))


def check_targets(config: TrainConfig, targets: list[Projection]) -> None:
    for target in targets:
        if target.kind != "linear" and config.adapter.use_dora:
            raise InputError(f"--use_dora does not cover {target.name}.\nLeave one of the two out.")
        if target.kind == "head" and not config.objective.generates:
            raise InputError(
                f"{target.name} plays no part in embedding, so it would not train.\nLeave it out of --target_modules."
            )
    if config.objective.embeds and all(target.kind == "head" for target in targets):
        raise InputError(
            "the head alone cannot learn to retrieve.\nAdd other --target_modules, or pass --mode generative."
        )


def count_values(lm: PreTrainedModel, targets: Sequence[Projection], config: AdapterConfig) -> int:
    """Of all that is trained."""
    widths = [matrix.in_features for matrix in find_vocabulary(lm)][: 1 if lm.all_tied_weights_keys else 2]
    per_target = (config.lora_r * (t.in_features + t.out_features) + config.use_dora * t.out_features for t in targets)
    return sum(per_target) + len(config.add_tokens) * sum(widths)


class Adapters:
    """All that is trained, by the name of the layer that it adapts. `factors` and `added_rows` are live parameters."""

    def __init__(self, config: AdapterConfig, bits: int) -> None:
        self._config, self._bits = config, bits
        self.layers: dict[str, LoraLayer] = {}
        self.factors: dict[str, Factors] = {}
        # A tied head has no rows of its own, and takes the embedding's.
        self.added_rows: dict[str, torch.Tensor] = {}
        self.head_parameters: list[torch.Tensor] = []
        self._embedding: str | None = None

    def attach_vocabulary(self, lm: Any, base: BaseModel, start: dict[str, Factors], has_head: bool) -> None:
        """Before the two matrices are sharded."""
        rows, self._embedding = None, find_vocabulary(lm)[0].name
        for target in find_vocabulary(lm)[: 1 + has_head]:
            module = lm.get_submodule(target.name)
            if target.name in start:
                self._keep(target.name, start[target.name], module.weight.device)
            if base.added_tokens and not (target.kind == "head" and lm.all_tied_weights_keys):
                rows = self.added_rows[target.name] = starting_rows(module.weight, [*base.added_tokens.values()])
            change = VocabularyChange(self.factors.get(target.name), self._config.scale, rows, base.added_ids)
            if change.parameters and target.kind == "embedding":
                change.apply_to_embedding(module)
            elif change.parameters:
                change.apply_to_head(module)
                self.head_parameters = change.parameters

    def attach(self, block_name: str, block: Any, start: dict[str, Factors]) -> None:
        """Those of `start` that lie in this block. Each block is adapted as it is loaded, and before it is sharded."""
        config, prefix = self._config, f"{block_name}."
        own = {name.removeprefix(prefix): factors for name, factors in start.items() if name.startswith(prefix)}
        if not own:
            return
        lora = LoraConfig(
            r=config.lora_r,
            lora_alpha=config.lora_alpha,
            lora_dropout=config.lora_dropout,
            use_rslora=config.use_rslora,
            target_modules="|".join(map(re.escape, own)),
        )
        # PEFT reads this to choose its layer for bitsandbytes weights.
        block.is_loaded_in_4bit = self._bits == 4
        with empty_weights():
            inject_adapter_in_model(lora, block, ADAPTER)
        for name, factors in own.items():
            layer = self.layers[prefix + name] = block.get_submodule(name)
            live = self._keep(prefix + name, factors, layer.base_layer.weight.device)
            layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight = live.a, live.b
            if config.use_dora:
                lengths = nn.Parameter(row_norms(layer.base_layer, live, config.scale))
                live = self.factors[prefix + name] = Factors(live.a, live.b, lengths)
                layer.register_forward_hook(partial(rescale_output, live, config.scale))
                layer.is_rescaled = True
        self.layers = dict(sorted(self.layers.items()))

    def _keep(self, name: str, start: Factors, device: torch.device) -> Factors:
        live = Factors(*(nn.Parameter(matrix.to(device, torch.float32, copy=True)) for matrix in (start.a, start.b)))
        self.factors = dict(sorted((self.factors | {name: live}).items()))
        return live

    @property
    def parameters(self) -> Sequence[torch.Tensor]:
        """By layer name, A before B, and new rows last. Optimizer state in checkpoints is laid out in this order."""
        return [
            *(tensor for live in self.factors.values() for tensor in live.tensors.values()),
            *self.added_rows.values(),
        ]

    @property
    def loraplus_parameters(self) -> list[torch.Tensor]:
        """Those that LoRA+ trains faster: as in PEFT, each B but the embedding's, and DoRA's magnitudes."""
        return [
            tensor
            for name, live in self.factors.items()
            if name != self._embedding
            for tensor in [*live.tensors.values()][1:]
        ]

    @torch.no_grad()
    def load(self, factors: dict[str, Factors], added_rows: dict[str, torch.Tensor]) -> None:
        for name, live in self.factors.items():
            for key, tensor in live.tensors.items():
                tensor.copy_(factors[name].tensors[key])
        for name, rows in self.added_rows.items():
            rows.copy_(added_rows[name])

    @contextmanager
    def dropout(self) -> Iterator[None]:
        """The adapters' dropout runs within this block only."""
        modules = nn.ModuleList(layer.lora_dropout for layer in self.layers.values()).train()
        try:
            yield
        finally:
            modules.eval()
