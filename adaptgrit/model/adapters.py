"""PEFT's LoRA layers on a loaded base."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers import PreTrainedModel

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

    def __init__(self, model: PreTrainedModel, start: dict[str, Factors], config: AdapterConfig, bits: int) -> None:
        lora = LoraConfig(
            r=config.lora_r, lora_alpha=config.lora_alpha, lora_dropout=config.lora_dropout, target_modules=list(start)
        )
        # PEFT reads this to choose its layer for bitsandbytes weights.
        model.is_loaded_in_4bit = bits == 4
        inject_adapter_in_model(lora, model, ADAPTER, low_cpu_mem_usage=True)
        self.layers: dict[str, LoraLayer] = {name: model.get_submodule(name) for name in sorted(start)}
        for name, layer in self.layers.items():
            device = layer.get_base_layer().weight.device
            layer.lora_A[ADAPTER].weight = nn.Parameter(start[name].a.to(device, torch.float32, copy=True))
            layer.lora_B[ADAPTER].weight = nn.Parameter(start[name].b.to(device, torch.float32, copy=True))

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
