"""What a model is. Training, inference, planning and merging all start from this description."""

import logging
import math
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
from adaptgrit.pretrained.architecture import find_vocabulary, matrices_outside, short_name, short_names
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
            adapters = resolve_adapters(base, config.adapter)
            check_adapters_can_train(adapters, config)
        else:
            _check_adapters_fit(adapters, base)
        dtype, embedding = DTYPES[config.base.dtype], EmbeddingSpec.of(config, sink_token)
        return cls(
            base, config.base.bits, dtype, embedding, config.objective.embeds, adapters, config.adapter.lora_dropout
        )

    @property
    def freezer(self) -> WeightFreezer:
        return WeightFreezer(self.bits, self.dtype)

    @property
    def quantised(self) -> frozenset[str]:
        """The names of the projections that are frozen in 4 bits."""
        return self.base.quantisable if self.bits == 4 else frozenset()

    def freezer_of(self, name: str) -> WeightFreezer:
        return WeightFreezer(4 if name in self.quantised else 16, self.dtype)

    def count_trainable_parameters(self) -> int:
        """Count the adapters' parameters and the rows of new tokens. A tied LM head shares the embedding's rows."""
        lm = self.base.skeleton
        embedding, head = find_vocabulary(lm)
        row_size = embedding.in_features + (0 if lm.all_tied_weights_keys else head.in_features)
        return sum(spec.num_parameters for spec in self.adapters.values()) + len(self.base.added_tokens) * row_size

    def log_adapters(self, method: str) -> None:
        """Tell the user what is adapted, and which of the blocks' matrices cannot be. `method` is such as "PiSSA"."""
        labels_by_rank: dict[int, dict[str, None]] = {}
        for name, spec in self.adapters.items():
            label = f"each expert's {short_name(name)}" if spec.kind == "experts" else short_name(name)
            labels_by_rank.setdefault(spec.rank, {})[label] = None
        logger.info(
            "Adapters: %s %s (%d layers, %s parameters).",
            method,
            "; ".join(f"of rank {r} on {', '.join(labels_by_rank[r])}" for r in sorted(labels_by_rank, reverse=True)),
            len(self.adapters),
            f"{self.count_trainable_parameters():,}",
        )
        if any(each.num_experts for each in self.base.projections) and self.uses_dora:
            logger.warning("The experts get no adapters, since DoRA does not cover fused experts.")
        if others := matrices_outside(self.base.skeleton, self.base.projections):
            state = "frozen and unquantised" if self.bits == 4 else "frozen"
            # Routers and convolutions are small. Experts that do not follow transformers' interface are not.
            is_large = sum(others.values()) > sum(math.prod(each.shape) for each in self.base.projections)
            log = logger.warning if is_large else logger.info
            log("Left %s: %s (%s parameters).", state, ", ".join(others), f"{sum(others.values()):,}")

    @property
    def uses_dora(self) -> bool:
        return any(spec.use_dora for spec in self.adapters.values())

    def log_stored_format(self) -> None:
        """Tell the user what becomes of a checkpoint that is stored quantised."""
        if not (stored_format := self.base.stored_format):
            return
        if not self.base.is_quantised:
            outcome = "quantised again, to NF4" if self.bits == 4 else "not quantised again"
            logger.info("The base is stored in %s. Its weights are dequantised, and %s.", stored_format.title, outcome)
        elif any(each.num_experts and each.name in self.quantised for each in self.base.projections):
            logger.info("The base's 4-bit experts are dequantised, fused and quantised again.")
        if self.bits == 4 and (dense := [each for each in self.base.projections if each.name not in self.quantised]):
            names = ", ".join(short_names(dense))
            logger.info("%d projections are stored unquantised, and stay so: %s.", len(dense), names)


def _check_adapters_fit(adapters: Mapping[str, AdapterSpec], base: BaseModel) -> None:
    """Refuse a base of another architecture before it loads. One of the same is told later, by its fingerprint."""
    shapes = {layer.name: layer.shape for layer in (*base.projections, *find_vocabulary(base.skeleton))}
    if any(shapes.get(name) != spec.shape for name, spec in adapters.items()):
        raise base.not_the_trained_one("--base_model")


def check_adapters_can_train(adapters: Mapping[str, AdapterSpec], config: TrainConfig) -> None:
    for name, spec in adapters.items():
        if spec.kind != "linear" and spec.use_dora:
            raise InputError(f"--use_dora does not cover {name}.\nLeave one of the two out.")
        if spec.kind == "head" and not (config.objective.generates or config.adapter.init_from):
            raise InputError(
                f"{name} plays no part in embedding, so it would not train.\nLeave it out of --target_modules."
            )
    if config.objective.embeds and all(spec.kind == "head" for spec in adapters.values()):
        raise InputError(
            "the head alone cannot learn to retrieve.\nAdd other --target_modules, or pass --mode generative."
        )
