"""Describes a model as a `ModelSpec` and builds it a block at a time, for training, inference and planning alike."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, Self, cast

import torch
from torch import nn
from transformers import PreTrainedModel

from adaptgrit.config.settings import QUANTISED_FORMATS, EmbeddingSpec, TrainConfig
from adaptgrit.model.adapters.experts import use_stacked_experts
from adaptgrit.model.adapters.layers import Adapters
from adaptgrit.model.adapters.lora import AdapterSpec, FrozenFormat, LoraWeights, resolve_adapters
from adaptgrit.model.adapters.pissa import AdapterInit
from adaptgrit.model.base.architecture import (
    Projection,
    find_blocks,
    find_decoder,
    find_vocabulary,
    matrices_outside,
    short_name,
    short_names,
)
from adaptgrit.model.base.pretrained import BaseModel
from adaptgrit.model.base.quantization import ExpertStack, FrozenWeight, build_layer
from adaptgrit.model.base.weights import StoredWeights
from adaptgrit.model.fastpaths.self_tests import enable_tested_fast_paths
from adaptgrit.model.grit import GritModel
from adaptgrit.model.reference_outputs import encode_reference_texts
from adaptgrit.system.devices import DTYPES
from adaptgrit.system.distributed import World
from adaptgrit.system.host_memory import trim_allocators
from adaptgrit.system.sharding import finish_sharding, shard_block, shard_vocabulary
from adaptgrit.utils.errors import InputError
from adaptgrit.utils.progress import track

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
    # Whether quantised projections are multiplied in int8, in `GritModel.in_int8`.
    uses_int8: bool = False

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
        bits, dtype = config.base.bits, DTYPES[config.base.dtype]
        embedding = EmbeddingSpec.of(config, sink_token)
        dropout, uses_int8 = config.adapter.lora_dropout, config.base.matmul == "int8"
        return cls(base, bits, dtype, embedding, config.objective.embeds, adapters, dropout, uses_int8)

    @property
    def frozen_format(self) -> FrozenFormat:
        return FrozenFormat(self.bits, self.dtype)

    @property
    def quantised(self) -> frozenset[str]:
        """The names of the projections that are frozen in 4 or 8 bits."""
        return self.base.quantisable if self.bits < 16 else frozenset()

    def frozen_format_of(self, name: str) -> FrozenFormat:
        return FrozenFormat(self.bits if name in self.quantised else 16, self.dtype)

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
        others = matrices_outside(self.base.skeleton, self.base.projections)
        if others:
            state = "frozen and unquantised" if self.bits < 16 else "frozen"
            # Routers and convolutions are small. Experts that do not follow transformers' interface are not.
            is_large = sum(others.values()) > sum(math.prod(each.shape) for each in self.base.projections)
            log = logger.warning if is_large else logger.debug
            log("Left %s: %s (%s parameters).", state, ", ".join(others), f"{sum(others.values()):,}")

    @property
    def uses_dora(self) -> bool:
        return any(spec.use_dora for spec in self.adapters.values())

    def log_stored_format(self) -> None:
        """Tell the user what becomes of a checkpoint that is stored quantised."""
        stored_format = self.base.stored_format
        if not stored_format:
            return
        if not self.base.is_quantised:
            outcome = f"quantised again, to {QUANTISED_FORMATS[self.bits]}" if self.bits < 16 else "not quantised again"
            logger.info("The base is stored in %s. Its weights are dequantised, and %s.", stored_format.title, outcome)
        elif any(each.num_experts and each.name in self.quantised for each in self.base.projections):
            logger.info("The base's 4-bit experts are dequantised, fused and quantised again.")
        dense = [each for each in self.base.projections if each.name not in self.quantised]
        if self.bits < 16 and dense:
            names = ", ".join(short_names(dense))
            logger.info("%d projections are stored unquantised, and stay so: %s.", len(dense), names)


class WeightSource(Protocol):
    """Fills a model that has no weights yet: from the base's files or, for a memory forecast, with shapes alone."""

    lm: PreTrainedModel
    device: torch.device
    has_head: bool

    def load_outside_blocks(self) -> None:
        """Load the embedding, the final norm and the LM head."""

    def load_block(self, name: str, block: nn.Module) -> None:
        """Load one decoder block, with its projections in their frozen form."""

    def initial_factors(self, name: str) -> LoraWeights:
        """Return the A and B that the adapter of a loaded layer starts from."""

    def enable_fast_paths(self, model: GritModel, adapters: Adapters) -> None:
        """Turn on packing, the chunked loss and fused kernels, as far as they are right for this model."""


@dataclass(frozen=True)
class AdaptedModel:
    model: GritModel
    adapters: Adapters


def build_model(spec: ModelSpec, source: WeightSource, shard_over: World | None = None) -> AdaptedModel:
    """Build the model at step 0. With `shard_over`, its frozen weights are divided among those ranks.

    Each block is loaded, adapted and sharded before the next, so no device ever holds the unquantised or whole base.
    """
    lm, adapters = source.lm, Adapters(spec.adapters, spec.adapter_dropout, spec.bits)
    source.load_outside_blocks()
    adapters.attach_vocabulary(lm, spec.base, source.initial_factors, source.has_head)
    sharded_head = None
    if shard_over:
        embedding, head = lm.get_input_embeddings(), lm.get_output_embeddings()
        sharded_head = shard_vocabulary(embedding, head, source.has_head, shard_over)
    blocks = find_blocks(lm)
    for name, block in track(blocks.items(), "Loading blocks"):
        # Under PiSSA, loading runs each weight's SVD and freezes the residual. `attach_block` then takes the factors.
        source.load_block(name, block)
        use_stacked_experts(block)
        adapters.attach_block(name, block, source.initial_factors)
        if shard_over:
            shard_block(block, source.device, shard_over)
        # The allocator keeps the pages of a block's temporaries, which would add up to more than the forecast.
        trim_allocators()
    if shard_over:
        finish_sharding(find_decoder(lm), source.device)
        # NCCL's collectives time out, and the slowest rank may still be loading.
        shard_over.sync_or_abort()
        shard_over.is_sharded = True
    model = GritModel(lm, spec.embedding.pooling_method, spec.embedding.is_causal, spec.dtype)
    model.sharded_head, model.head_parameters = sharded_head, adapters.head_parameters
    source.enable_fast_paths(model, adapters)
    return AdaptedModel(model, adapters)


class BaseWeightLoader:
    """The `WeightSource` that reads the base's files.

    Each projection is frozen as it is read: PiSSA's part is taken out, and the rest is cast or quantised.
    """

    def __init__(
        self, spec: ModelSpec, weights: StoredWeights, init: AdapterInit, device: torch.device, is_quiet: bool = False
    ) -> None:
        """`is_quiet` leaves what there is to say about the stored weights to a later load."""
        self._is_quiet = is_quiet
        self.lm, self.device, self.has_head = spec.base.build_skeleton(spec.dtype), device, weights.has_head
        self._spec, self._weights, self._init = spec, weights, init
        self._expected = self.lm.state_dict()
        self._block_prefixes = tuple(f"{name}." for name in find_blocks(self.lm))

    def load_outside_blocks(self) -> None:
        def is_outside(name: str) -> bool:
            return not name.startswith(self._block_prefixes)

        if not self._is_quiet:
            self._spec.log_stored_format()
        self._load(is_outside)
        _tie(self.lm, self._weights.ties)
        if not self.has_head:
            # An embedding model may be stored without its head. This stand-in takes no memory and is never used.
            head = self.lm.get_parameter(self._weights.head_weight)
            stand_in = torch.zeros((), dtype=head.dtype, device=self.device).expand(head.shape)
            assign(self.lm, self._weights.head_weight, stand_in)
        for name, buffer in list(self.lm.named_buffers()):
            assign(self.lm, name, buffer.to(self.device))
        self._weights.refuse_absent([name for name, p in self.lm.named_parameters() if p.is_meta and is_outside(name)])
        unused = self._weights.unused
        if unused and not self._is_quiet:
            logger.warning("The model does not use %d of the stored tensors, such as %s.", len(unused), unused[0])

    def load_block(self, name: str, block: nn.Module) -> None:
        self._load(lambda tensor_name: tensor_name.startswith(f"{name}."))
        self._weights.refuse_absent([absent for absent, parameter in block.named_parameters(name) if parameter.is_meta])

    def initial_factors(self, name: str) -> LoraWeights:
        return self._init.initial_factors(name, self._spec.adapters[name])

    def enable_fast_paths(self, model: GritModel, adapters: Adapters) -> None:
        is_bidirectional = self._spec.embeds and not self._spec.embedding.is_causal
        texts = encode_reference_texts(self._spec.base.tokenizer)
        enable_tested_fast_paths(model, adapters, texts, is_bidirectional, self._spec.uses_int8)

    def _load(self, wanted: Callable[[str], bool]) -> None:
        weights = self._weights
        for name, tensor in weights.tensors(self.lm, wanted):
            projection, expected = weights.projections.get(name), self._expected[name]
            quantised = weights.as_quantised(name, tensor, self._spec.dtype, self.device)
            if projection and quantised:
                replace_projection(self.lm, projection, [quantised])
            elif tensor.shape != expected.shape:
                raise InputError(
                    f"{name} of {weights.name} is stored as {list(tensor.shape)}, but its config.json describes "
                    f"{list(expected.shape)}.\nCheck that config and weights belong together."
                )
            elif projection:
                self._freeze(projection, tensor)
            else:
                assign(self.lm, name, tensor.to(self.device, expected.dtype))

    def _freeze(self, projection: Projection, stored: torch.Tensor) -> None:
        """Store W - scale * B @ A under PiSSA, and otherwise W, at the run's bits.

        A mixture's experts come as several stacks of matrices, and a dense layer as one stack of one.
        """
        adapter, frozen_format = self._spec.adapters.get(projection.name), self._spec.frozen_format_of(projection.name)
        stacks = partial(projection.batches, stored, self.device)
        # `_init` keeps the factors too, as the adapter's first A and B.
        pissa = adapter and self._init.compute_pissa_once(projection.name, adapter, stacks(), frozen_format.bits)

        def residuals() -> Iterator[FrozenWeight]:
            first = 0
            for stack in stacks():
                factors = pissa.of_experts(slice(first, first + len(stack))) if pissa else None
                yield frozen_format.make_residual(stack, factors, adapter.scale if adapter else 1.0)
                first += len(stack)

        replace_projection(self.lm, projection, residuals())


def _check_adapters_fit(adapters: Mapping[str, AdapterSpec], base: BaseModel) -> None:
    """Refuse a base of another architecture before it loads. Its fingerprint tells any other wrong one later."""
    shapes = {layer.name: layer.shape for layer in (*base.projections, *find_vocabulary(base.skeleton))}
    if any(shapes.get(name) != spec.shape for name, spec in adapters.items()):
        raise base.not_the_trained_one("--base_model")


def check_adapters_can_train(adapters: Mapping[str, AdapterSpec], config: TrainConfig) -> None:
    """Raise `InputError` for adapters that DoRA does not cover, or that the run's objectives would not train."""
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


def assign(model: nn.Module, name: str, tensor: torch.Tensor) -> None:
    """Set the parameter or buffer of this name. A parameter is frozen."""
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    is_parameter = isinstance(getattr(module, attribute), nn.Parameter)
    setattr(module, attribute, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)


def replace_projection(model: nn.Module, projection: Projection, batches: Iterable[Any]) -> None:
    """Replace a projection by its `FrozenWeight`s, which are [out, in], so that no later code transposes."""
    if projection.num_experts:
        path, _, attribute = projection.name.rpartition(".")
        delattr(model.get_submodule(path), attribute)
        model.get_submodule(path).add_module(attribute, ExpertStack(projection.num_experts, batches))
        return
    (weight,) = batches
    if isinstance(weight, torch.Tensor):
        layer = nn.Linear(projection.in_features, projection.out_features, bias=False, device="meta")
        layer.weight = nn.Parameter(weight, requires_grad=False)
    else:
        layer = build_layer(weight)
    layer.register_parameter("bias", cast(nn.Linear, model.get_submodule(projection.name)).bias)
    model.set_submodule(projection.name, layer)


def _tie(model: nn.Module, ties: dict[str, str]) -> None:
    for names in ties.items():
        stored = [parameter for parameter in map(model.get_parameter, names) if not parameter.is_meta]
        # As in transformers, two stored tensors that differ stay apart whatever the config says.
        if len(stored) == 1 or (stored and torch.equal(*stored)):
            for name in names:
                path, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(path), attribute, stored[0])
