"""PEFT's LoRA layers on a loaded base."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import nn

from adaptgrit.config.settings import AdapterConfig
from adaptgrit.model.architecture import Projection
from adaptgrit.model.devices import CPU, seeded
from adaptgrit.model.factors import Factors

ADAPTER = "default"


def lora_start(projection: Projection, rank: int, seed: int) -> Factors:
    """PEFT's default start, drawn on the CPU and by the layer's name, so that every device draws the same."""
    bound = projection.in_features**-0.5
    with seeded(CPU, seed, "lora", projection.name):
        a = torch.empty(rank, projection.in_features).uniform_(-bound, bound)
    return Factors(a, torch.zeros(projection.out_features, rank))


class Adapters:
    """The trainable layers of a model, by the name of the projection that each adapts."""

    def __init__(self, config: AdapterConfig, bits: int) -> None:
        self._config, self._bits = config, bits
        self.layers: dict[str, LoraLayer] = {}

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
            target_modules="|".join(map(re.escape, own)),
        )
        # PEFT reads this to choose its layer for bitsandbytes weights.
        block.is_loaded_in_4bit = self._bits == 4
        inject_adapter_in_model(lora, block, ADAPTER, low_cpu_mem_usage=True)
        for name, factors in own.items():
            layer = self.layers[prefix + name] = block.get_submodule(name)
            device = layer.get_base_layer().weight.device
            layer.lora_A[ADAPTER].weight = nn.Parameter(factors.a.to(device, torch.float32, copy=True))
            layer.lora_B[ADAPTER].weight = nn.Parameter(factors.b.to(device, torch.float32, copy=True))
        self.layers = dict(sorted(self.layers.items()))

    @property
    def factors(self) -> dict[str, Factors]:
        """The live parameters."""
        return {
            name: Factors(layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight)
            for name, layer in self.layers.items()
        }

    @property
    def parameters(self) -> Sequence[torch.Tensor]:
        """By layer name, A before B. Optimizer state in checkpoints is laid out in this order."""
        return [matrix for factors in self.factors.values() for matrix in (factors.a, factors.b)]

    @torch.no_grad()
    def load(self, stored: dict[str, Factors]) -> None:
        for name, live in self.factors.items():
            live.a.copy_(stored[name].a)
            live.b.copy_(stored[name].b)

    @contextmanager
    def dropout(self) -> Iterator[None]:
        """The adapters' dropout runs within this block only."""
        modules = nn.ModuleList(layer.lora_dropout for layer in self.layers.values()).train()
        try:
            yield
        finally:
            modules.eval()
