"""The trained part of a model: PEFT's LoRA layers in its blocks, and any change to its vocabulary."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import nn

from adaptgrit.adapters.dora import rescale_output, row_norms
from adaptgrit.adapters.experts import StackAdapter
from adaptgrit.adapters.factors import Factors
from adaptgrit.adapters.sink import add_change
from adaptgrit.adapters.spec import AdapterSpec
from adaptgrit.adapters.vocabulary import VocabularyChange, starting_rows
from adaptgrit.pretrained.architecture import find_vocabulary
from adaptgrit.pretrained.base import BaseModel
from adaptgrit.pretrained.empty_weights import empty_weights

ADAPTER = "default"


# Returns the initial factors of the layer with this name.
InitialFactors = Callable[[str], Factors]


class Adapters:
    """All that is trained, by the name of the adapted layer. `factors` and `added_rows` are the live parameters."""

    def __init__(self, specs: Mapping[str, AdapterSpec], dropout: float, bits: int) -> None:
        self.specs, self._dropout, self._bits = specs, dropout, bits
        self.layers: dict[str, LoraLayer] = {}
        self._stack_adapters: list[StackAdapter] = []
        self.factors: dict[str, Factors] = {}
        # The embedding's and the LM head's rows for new tokens. A tied head uses the embedding's.
        self.added_rows: dict[str, torch.Tensor] = {}
        self.head_parameters: list[torch.Tensor] = []
        # Rank-one changes that are added beside an adapter and never trained: those that keep the attention sink.
        self.fixed_changes: dict[str, Factors] = {}

    def attach_vocabulary(self, lm: Any, base: BaseModel, initial_factors: InitialFactors, has_head: bool) -> None:
        """Attach adapters and new-token rows to the embedding and the LM head. Call it before sharding."""
        embedding, head = find_vocabulary(lm)
        rows = None
        for matrix in (embedding, head) if has_head else (embedding,):
            module, spec = lm.get_submodule(matrix.name), self.specs.get(matrix.name)
            factors = self._register(matrix.name, initial_factors(matrix.name), module.weight.device) if spec else None
            if base.added_tokens and not (matrix is head and lm.all_tied_weights_keys):
                rows = self.added_rows[matrix.name] = starting_rows(module.weight, [*base.added_tokens.values()])
            change = VocabularyChange(factors, spec.scale if spec else 1.0, rows, base.added_ids)
            if change.parameters and matrix is embedding:
                change.apply_to_embedding(module)
            elif change.parameters:
                change.apply_to_head(module)
                self.head_parameters = change.parameters

    def attach_block(self, block_name: str, block: Any, initial_factors: InitialFactors) -> None:
        """Put PEFT's LoRA layers on a loaded block's targets, and adapters on its experts. Call it before sharding."""
        prefix = f"{block_name}."
        in_block = {name: spec for name, spec in self.specs.items() if name.startswith(prefix)}
        if names := [name for name, spec in in_block.items() if spec.kind == "linear"]:
            self._attach_layers(prefix, block, names, initial_factors)
        # The experts come second, since PEFT freezes every parameter that it finds in the block.
        for name, spec in in_block.items():
            if spec.kind == "experts":
                stack = block.get_submodule(name.removeprefix(prefix))
                live = self._register(name, initial_factors(name), stack.weight.device)
                stack.adapter = StackAdapter(live, spec.scale, self._dropout)
                self._stack_adapters.append(stack.adapter)

    def _attach_layers(self, prefix: str, block: Any, names: list[str], initial_factors: InitialFactors) -> None:
        pattern = "|".join(re.escape(name.removeprefix(prefix)) for name in names)
        # PEFT reads this to choose its layer for bitsandbytes weights.
        block.is_loaded_in_4bit = self._bits == 4
        # PEFT only builds the layers. Each one's matrices, rank and scale are set below.
        with empty_weights():
            inject_adapter_in_model(LoraConfig(lora_dropout=self._dropout, target_modules=pattern), block, ADAPTER)
        for name in names:
            spec, layer = self.specs[name], block.get_submodule(name.removeprefix(prefix))
            live = self._register(name, initial_factors(name), layer.base_layer.weight.device)
            layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight = live.a, live.b
            layer.r[ADAPTER], layer.scaling[ADAPTER] = spec.rank, spec.scale
            layer.fixed_change = None
            if spec.use_dora:
                magnitude = nn.Parameter(row_norms(layer, live, spec.scale))
                live = self.factors[name] = Factors(live.a, live.b, magnitude)
                layer.register_forward_hook(partial(rescale_output, live, spec.scale))
                layer.is_rescaled = True
            self.layers[name] = layer
        self.layers = dict(sorted(self.layers.items()))

    @torch.no_grad()
    def add_fixed_change(self, name: str, change: Factors, is_stored: bool) -> None:
        """Add `change` to what a layer computes now. Under DoRA it goes inside the rescaling, as it will in PEFT.

        A stored change is in that form already.
        """
        layer, live, scale = self.layers[name], self.factors[name], self.specs[name].scale
        change = change.to(live.a.device)
        if live.magnitude is not None:
            rescaling = live.magnitude / row_norms(layer, live, scale)
            change = change if is_stored else Factors(change.a, change.b / rescaling[:, None])
        layer.fixed_change = self.fixed_changes[name] = change
        layer.register_forward_hook(partial(add_change, change), prepend=True)
        if live.magnitude is not None:
            live.magnitude.copy_(rescaling * row_norms(layer, live, scale))

    def _register(self, name: str, initial: Factors, device: torch.device) -> Factors:
        """Make fp32 parameters of the initial factors, and list them in the order of their names."""
        live = Factors(*(nn.Parameter(x.to(device, torch.float32, copy=True)) for x in (initial.a, initial.b)))
        self.factors = dict(sorted((self.factors | {name: live}).items()))
        return live

    @property
    def parameters(self) -> Sequence[torch.Tensor]:
        """All trainable parameters: by layer name, A before B, and new-token rows last.

        Checkpoints store the optimizer's state in this order, so it must never change.
        """
        return [
            *(tensor for live in self.factors.values() for tensor in live.tensors.values()),
            *self.added_rows.values(),
        ]

    @property
    def loraplus_parameters(self) -> list[torch.Tensor]:
        """The parameters that LoRA+ trains faster: as in PEFT, each B but the embedding's, and DoRA's magnitudes."""
        return [
            tensor
            for name, live in self.factors.items()
            if self.specs[name].kind != "embedding"
            for tensor in [*live.tensors.values()][1:]
        ]

    @torch.no_grad()
    def load(self, factors: dict[str, Factors], added_rows: dict[str, torch.Tensor]) -> None:
        """Copy stored values into the live parameters."""
        for name, live in self.factors.items():
            for key, tensor in live.tensors.items():
                tensor.copy_(factors[name].tensors[key])
        for name, rows in self.added_rows.items():
            rows.copy_(added_rows[name])

    @contextmanager
    def dropout(self) -> Iterator[None]:
        """Turn on the adapters' dropout within the block. It is off at all other times."""
        modules = nn.ModuleList(
            [*(layer.lora_dropout for layer in self.layers.values()), *self._stack_adapters]
        ).train()
        try:
            yield
        finally:
            modules.eval()
