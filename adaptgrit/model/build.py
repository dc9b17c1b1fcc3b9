"""Builds a `GritModel` from a `ModelSpec`, for training, inference and memory planning alike."""

from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import nn
from transformers import PreTrainedModel

from adaptgrit.adapters.experts import find_stacked_experts, run_experts
from adaptgrit.adapters.factors import Factors
from adaptgrit.adapters.layers import Adapters
from adaptgrit.backends.allocator import trim_allocators
from adaptgrit.distributed.sharding import finish_sharding, shard_block, shard_vocabulary
from adaptgrit.distributed.world import World
from adaptgrit.model.grit import GritModel
from adaptgrit.model.overrides import replace_forwards
from adaptgrit.model.spec import ModelSpec
from adaptgrit.pretrained.architecture import find_blocks
from adaptgrit.pretrained.wrappers import find_decoder
from adaptgrit.progress import Track, untracked


class WeightSource(Protocol):
    """Fills a model that has no weights yet: from the base's files or, for a memory forecast, with shapes alone."""

    lm: PreTrainedModel
    device: torch.device
    has_head: bool

    def load_outside_blocks(self) -> None:
        """Load the embedding, the final norm and the LM head."""

    def load_block(self, name: str, block: nn.Module) -> None:
        """Load one decoder block, with its projections in their frozen form."""

    def initial_factors(self, name: str) -> Factors:
        """Return the A and B that the adapter of a loaded layer starts from."""

    def enable_fast_paths(self, model: GritModel, adapters: Adapters) -> None:
        """Turn on packing, the chunked loss and fused kernels, as far as they are right for this model."""


@dataclass(frozen=True)
class AdaptedModel:
    model: GritModel
    adapters: Adapters


def build_model(
    spec: ModelSpec, source: WeightSource, shard_over: World | None = None, track: Track = untracked
) -> AdaptedModel:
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
    for name, block in track(blocks.items(), "Loading blocks", len(blocks)):
        source.load_block(name, block)
        replace_forwards({experts: partial(run_experts, experts) for experts in find_stacked_experts(block)})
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
