"""The trained part of a model: PEFT's LoRA layers in its blocks, its experts' adapters, and its new tokens.

The embedding's and the LM head's changes are added to their outputs, so the frozen matrix may stay tied or sharded.
Where they pass a self-test, `model/fastpaths` later gives the LoRA layers fused forward passes in place of PEFT's.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import nn

from adaptgrit.model.adapters.experts import StackAdapter
from adaptgrit.model.adapters.lora import AdapterSpec, LoraWeights, rescale_output, row_norms
from adaptgrit.model.adapters.sink_change import add_change
from adaptgrit.model.base.architecture import find_vocabulary
from adaptgrit.model.base.pretrained import BaseModel, empty_weights
from adaptgrit.utils.errors import InputError

# PEFT's name for a layer's one adapter.
ADAPTER = "default"

# Returns the initial factors of the layer with this name.
InitialWeights = Callable[[str], LoraWeights]


class Adapters:
    """All that is trained, by the name of the adapted layer. `factors` and `added_rows` are the live parameters."""

    def __init__(self, specs: Mapping[str, AdapterSpec], dropout: float, bits: int) -> None:
        self.specs, self._dropout, self._bits = specs, dropout, bits
        self.layers: dict[str, LoraLayer] = {}
        self._dropouts = nn.ModuleList()
        self.factors: dict[str, LoraWeights] = {}
        # The embedding's and the LM head's rows for new tokens. A tied head uses the embedding's.
        self.added_rows: dict[str, torch.Tensor] = {}
        self.head_parameters: list[torch.Tensor] = []
        # Rank-one changes that are added beside an adapter and never trained: those that keep the attention sink.
        self.fixed_changes: dict[str, LoraWeights] = {}

    def attach_vocabulary(self, lm: Any, base: BaseModel, initial_factors: InitialWeights, has_head: bool) -> None:
        """Attach adapters and new-token rows to the embedding and the LM head. Call it before sharding."""
        embedding, head = find_vocabulary(lm)
        rows = None
        for matrix in (embedding, head) if has_head else (embedding,):
            module, spec = lm.get_submodule(matrix.name), self.specs.get(matrix.name)
            factors = self._register(matrix.name, initial_factors(matrix.name), module.weight.device) if spec else None
            if base.added_tokens and not (matrix is head and lm.all_tied_weights_keys):
                # A new token's row starts as the mean of the rows of the tokens that spell it in the base.
                means = [module.weight[spelling].float().mean(0) for spelling in base.added_tokens.values()]
                rows = self.added_rows[matrix.name] = nn.Parameter(torch.stack(means))
            change = _VocabularyChange(factors, spec.scale if spec else 1.0, rows, base.added_ids)
            if change.parameters and matrix is embedding:
                _check_is_lookup(module)
                module.register_forward_hook(change.adjust_embeddings)
            elif change.parameters:
                module.register_forward_hook(change.adjust_logits)
                self.head_parameters = change.parameters

    def attach_block(self, block_name: str, block: Any, initial_factors: InitialWeights) -> None:
        """Put PEFT's LoRA layers on a loaded block's targets, and adapters on its experts. Call it before sharding."""
        prefix = f"{block_name}."
        in_block = {name: spec for name, spec in self.specs.items() if name.startswith(prefix)}
        names = [name for name, spec in in_block.items() if spec.kind == "linear"]
        if names:
            self._attach_layers(prefix, block, names, initial_factors)
        # The experts come second, since PEFT freezes every parameter that it finds in the block.
        for name, spec in in_block.items():
            if spec.kind == "experts":
                stack = block.get_submodule(name.removeprefix(prefix))
                live = self._register(name, initial_factors(name), stack.weight.device)
                stack.adapter = StackAdapter(live, spec.scale, self._dropout)
                self._dropouts.append(stack.adapter.dropout)

    def _attach_layers(self, prefix: str, block: Any, names: list[str], initial_factors: InitialWeights) -> None:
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
                live = self.factors[name] = LoraWeights(live.a, live.b, magnitude)
                layer.register_forward_hook(partial(rescale_output, live, spec.scale))
                layer.is_rescaled = True
            self.layers[name] = layer
            self._dropouts.append(layer.lora_dropout)
        self.layers = dict(sorted(self.layers.items()))

    @torch.no_grad()
    def add_fixed_change(self, name: str, change: LoraWeights, is_stored: bool) -> None:
        """Add `change` to what a layer computes now. Under DoRA it goes inside the rescaling, as it will in PEFT.

        A stored change is in that form already.
        """
        layer, live, scale = self.layers[name], self.factors[name], self.specs[name].scale
        change = change.to(live.a.device)
        if live.magnitude is not None:
            rescaling = live.magnitude / row_norms(layer, live, scale)
            change = change if is_stored else LoraWeights(change.a, change.b / rescaling[:, None])
        layer.fixed_change = self.fixed_changes[name] = change
        layer.register_forward_hook(partial(add_change, change), prepend=True)
        if live.magnitude is not None:
            live.magnitude.copy_(rescaling * row_norms(layer, live, scale))

    def _register(self, name: str, initial: LoraWeights, device: torch.device) -> LoraWeights:
        """Make fp32 parameters of the initial factors, and list them in the order of their names."""
        live = LoraWeights(*(nn.Parameter(x.to(device, torch.float32, copy=True)) for x in (initial.a, initial.b)))
        self.factors = dict(sorted((self.factors | {name: live}).items()))
        return live

    @property
    def parameters(self) -> Sequence[torch.Tensor]:
        """All trainable parameters: by layer name, A before B, and new-token rows last.

        Checkpoints store the optimizer's state in this order, so it must never change.
        """
        of_adapters = [tensor for live in self.factors.values() for tensor in live.tensors.values()]
        return [*of_adapters, *self.added_rows.values()]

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
    def load(self, factors: dict[str, LoraWeights], added_rows: dict[str, torch.Tensor]) -> None:
        """Copy stored values into the live parameters."""
        for name, live in self.factors.items():
            for key, tensor in live.tensors.items():
                tensor.copy_(factors[name].tensors[key])
        for name, rows in self.added_rows.items():
            rows.copy_(added_rows[name])

    @contextmanager
    def dropout(self) -> Iterator[None]:
        """Turn on the adapters' dropout within the block. It is off at all other times."""
        self._dropouts.train()
        try:
            yield
        finally:
            self._dropouts.eval()


@dataclass(frozen=True)
class _VocabularyChange:
    """Turns a frozen matrix W into W + scale * b @ a, with `rows` added at `ids`, which are consecutive and 0 in W."""

    factors: LoraWeights | None
    scale: float
    rows: torch.Tensor | None
    ids: list[int]

    @property
    def parameters(self) -> list[torch.Tensor]:
        of_adapter = list(self.factors.tensors.values()) if self.factors else []
        return of_adapter if self.rows is None else [*of_adapter, self.rows]

    def adjust_embeddings(
        self, embedding: nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor
    ) -> torch.Tensor:
        ids, states, factor = inputs[0], output.float(), _embedding_factor(embedding)
        if self.factors:
            states = states + F.embedding(ids, self.factors.b) @ self.factors.a * (self.scale * factor)
        if self.rows is not None:
            places = (ids - self.ids[0] + 1).clamp(0, len(self.ids) + 1)
            states = states + F.embedding(places, F.pad(self.rows, (0, 0, 1, 1))) * factor
        return states.to(output.dtype)

    def adjust_logits(self, head: nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
        hidden, logits = inputs[0].flatten(0, -2).float(), output.flatten(0, -2).float()
        if self.factors:
            logits = logits.addmm(hidden @ self.factors.a.T, self.factors.b.T, alpha=self.scale)
        if self.rows is not None:
            columns = torch.arange(self.ids[0], self.ids[-1] + 1, device=logits.device)
            logits = logits.index_add(1, columns, hidden @ self.rows.T)
        return logits.view(output.shape)


def _embedding_factor(embedding: nn.Module) -> Any:
    """Return the factor by which the embedding scales its rows, as Gemma's does."""
    return getattr(embedding, "embed_scale", 1.0)


def _check_is_lookup(embedding: Any) -> None:
    if embedding.weight.is_meta:
        return
    found = embedding(torch.arange(8, device=embedding.weight.device)).float()
    if not torch.allclose(found, embedding.weight[:8].float() * _embedding_factor(embedding), rtol=0.02, atol=1e-6):
        raise InputError(
            f"{type(embedding).__name__} does more than look up rows, so a change to it could not be merged exactly.\n"
            "Leave it out of --target_modules, and add no tokens."
        )
