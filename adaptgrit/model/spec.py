"""What a model is. Training, inference, planning and merging all start from this description."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import torch

from adaptgrit.adapters.factors import WeightFreezer
from adaptgrit.adapters.spec import AdapterSpec, resolve_adapters
from adaptgrit.backends.devices import DTYPES
from adaptgrit.config.embedding import EmbeddingSpec
from adaptgrit.config.settings import TrainConfig
from adaptgrit.errors import InputError
from adaptgrit.pretrained.architecture import find_projections, find_vocabulary, matrices_outside, short_name
from adaptgrit.pretrained.base import BaseModel

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSpec:
    """A base model, the precision that it runs in, its adapters, and how it embeds."""

    base: BaseModel
    bits: int
    dtype: torch.dtype
    embedding: EmbeddingSpec
    # Whether the model will be asked for embeddings. If so, it has to support the attention that they use.
    embeds: bool
    # By the name of the adapted layer. A stock or merged model has none.
    adapters: Mapping[str, AdapterSpec] = field(default_factory=dict)
    adapter_dropout: float = 0.0

    @classmethod
    def of_run(
        cls,
        config: TrainConfig,
        base: BaseModel,
        adapters: Mapping[str, AdapterSpec] | None = None,
        sink_token: str | None = None,
    ) -> Self:
        """Describe the model that a run trains. A checkpoint brings its `adapters`; a new run's follow from flags."""
        if adapters is None:
            adapters = resolve_adapters(base.skeleton, config.adapter)
            _check_adapters_can_train(adapters, config)
        else:
            _check_adapters_fit(adapters, base)
        dtype, embedding = DTYPES[config.base.dtype], EmbeddingSpec.of(config, sink_token)
        return cls(
            base, config.base.bits, dtype, embedding, config.objective.embeds, adapters, config.adapter.lora_dropout
        )

    @property
    def freezer(self) -> WeightFreezer:
        return WeightFreezer(self.bits, self.dtype)

    def count_trainable_parameters(self) -> int:
        """Count the adapters' parameters and the rows of new tokens. A tied LM head shares the embedding's rows."""
        lm = self.base.skeleton
        embedding, head = find_vocabulary(lm)
        row_size = embedding.in_features + (0 if lm.all_tied_weights_keys else head.in_features)
        return sum(spec.num_parameters for spec in self.adapters.values()) + len(self.base.added_tokens) * row_size

    def log_adapters(self, method: str) -> None:
        """Tell the user what is adapted, and which of the blocks' matrices cannot be. `method` is such as "PiSSA"."""
        logger.info(
            "Adapters: %s of rank %s on %s (%d layers, %s parameters).",
            method,
            " and ".join(map(str, sorted({spec.rank for spec in self.adapters.values()}))),
            ", ".join(dict.fromkeys(map(short_name, self.adapters))),
            len(self.adapters),
            f"{self.count_trainable_parameters():,}",
        )
        if others := matrices_outside(self.base.skeleton, find_projections(self.base.skeleton)):
            state = "frozen and unquantised" if self.bits == 4 else "frozen"
            logger.warning("Left %s: %s (%s parameters).", state, ", ".join(others), f"{sum(others.values()):,}")


def _check_adapters_fit(adapters: Mapping[str, AdapterSpec], base: BaseModel) -> None:
    """Refuse a base of another architecture before it loads. One of the same is told later, by its fingerprint."""
    layers = (*find_projections(base.skeleton), *find_vocabulary(base.skeleton))
    shapes = {layer.name: (layer.out_features, layer.in_features) for layer in layers}
    if any(shapes.get(name) != spec.shape for name, spec in adapters.items()):
        raise base.not_the_trained_one("--base_model")


def _check_adapters_can_train(adapters: Mapping[str, AdapterSpec], config: TrainConfig) -> None:
    for name, spec in adapters.items():
        if spec.kind != "linear" and spec.use_dora:
            raise InputError(f"--use_dora does not cover {name}.\nLeave one of the two out.")
        if spec.kind == "head" and not config.objective.generates:
            raise InputError(
                f"{name} plays no part in embedding, so it would not train.\nLeave it out of --target_modules."
            )
    if config.objective.embeds and all(spec.kind == "head" for spec in adapters.values()):
        raise InputError(
            "the head alone cannot learn to retrieve.\nAdd other --target_modules, or pass --mode generative."
        )
