"""What a model's weights and passes take, found by running the real code on a copy that has shapes and no values."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from transformers import LlamaConfig

from adaptgrit.adapters.factors import Factors, WeightFreezer
from adaptgrit.adapters.layers import Adapters, check_targets, count_values
from adaptgrit.adapters.pissa import PissaSplitter
from adaptgrit.backends.devices import DTYPES
from adaptgrit.backends.meta import META, MemoryTrace
from adaptgrit.config.flags import with_values
from adaptgrit.config.magnitudes import check_magnitudes
from adaptgrit.config.settings import TrainConfig
from adaptgrit.dataset.batching.packing import pack
from adaptgrit.dataset.tokenization.tokens import Tokens
from adaptgrit.distributed.sharding import is_divisible
from adaptgrit.distributed.world import World
from adaptgrit.errors import summarise
from adaptgrit.kernels.attention import FLASH, flash, memory_efficient_workspace_bytes
from adaptgrit.kernels.cross_entropy import chunked_cross_entropy
from adaptgrit.model.checkpointing import Checkpointing, activation_checkpointing
from adaptgrit.model.fastpaths.fusion import find_fusions
from adaptgrit.model.fastpaths.probes import packing_obstacle
from adaptgrit.model.grit import GritModel, Task
from adaptgrit.model.loading import fill_with_shapes
from adaptgrit.objectives.contrastive_loss import contrastive_loss, queries_per_tile
from adaptgrit.pretrained.architecture import Projection, find_blocks, find_projections, find_vocabulary, select_targets
from adaptgrit.pretrained.base import BaseModel

logger = logging.getLogger(__name__)

# Blocks are alike, so the cost of any depth follows from these two. The first block saves less than the others.
_DEPTHS = (2, 3)
# These assume nothing of a model's own code.
_SURE_PATHS = {"adapters", "loss"}
# Tiles of the similarity matrix are alike, and a batch of a million has a quarter of a million.
_MOST_TILES_TRACED = 64
# Token ids and masks are real arrays even in a trace, so the cost of more is scaled from that of this many.
_MOST_TOKENS_TRACED, _MOST_SEQUENCES_TRACED, _MOST_PASSAGES_TRACED = 2**21, 2**13, 2**24


@dataclass(frozen=True)
class MicrobatchCost:
    """Bytes beyond the weights, for one forward and backward pass."""

    # What stays on the device, and on the host, from the forward pass to the backward pass.
    kept: int
    host: int
    peak: int


class ModelCosts:
    def __init__(
        self, base: BaseModel, config: TrainConfig, on_gpu: bool, fast_paths: Mapping[str, str] | None = None
    ) -> None:
        """`fast_paths` are those that passed the start-up probes. Until these have run, all are expected to."""
        check_magnitudes(config)
        self.base, self._config, adapter = base, config, config.adapter
        self._freezer = WeightFreezer(config.base.bits, DTYPES[config.base.dtype], adapter.scale)
        lm = base.build_skeleton(self._freezer.dtype)
        self._largest_shape = max(((p.out_features, p.in_features) for p in find_projections(lm)), key=math.prod)
        self.largest_projection_values = math.prod(self._largest_shape)
        self.stored_value_bytes = base.stored_dtype.itemsize
        targets = select_targets(lm, adapter.target_modules, adapter.lora_r)
        check_targets(config, targets)
        self.num_adapter_values = count_values(lm, targets, adapter)
        self.adapter_bytes = torch.float32.itemsize * self.num_adapter_values
        sizes = {name: parameter.numel() for name, parameter in lm.named_parameters()}
        self.num_values = sum(size for name, size in sizes.items() if name not in lm.all_tied_weights_keys)
        self.largest_tensor_values = max(sizes.values())
        blocks = find_blocks(lm)
        self.block_values = [sum(parameter.numel() for parameter in block.parameters()) for block in blocks.values()]
        self.dequantised_block_bytes = max(self.block_values) * self._freezer.dtype.itemsize * (config.base.bits == 4)
        self.weight_bytes = fill_with_shapes(lm, self._freezer)

        # What sharding divides: each block's matrices, and the embedding and the head.
        self.block_bytes = [sum(p.nbytes for p in block.parameters() if is_divisible(p)) for block in blocks.values()]
        ends = {lm.get_input_embeddings(), *[lm.get_output_embeddings()] * (not lm.all_tied_weights_keys)}
        self.vocabulary_bytes = [module.weight.nbytes for module in ends]
        # The last blocks stand for all, since some models open with a few of a cheaper kind.
        self._stack = lm.get_submodule(next(iter(blocks)).rpartition(".")[0])
        self._text_config = lm.config.get_text_config()
        self._blocks = list(self._stack)[-max(_DEPTHS) :]
        self._keep_blocks(len(self._blocks))
        names = {target.short_name for target in targets}
        start = {
            p.name: self._empty_factors(p)
            for p in (*find_projections(lm), *find_vocabulary(lm))
            if p.short_name in names
        }
        adapters = Adapters(adapter, config.base.bits)
        adapters.attach_vocabulary(lm, base, start, has_head=True)
        for name, block in find_blocks(lm).items():
            adapters.attach(name, block, start)
        for parameter in adapters.parameters:
            parameter.grad = torch.empty_like(parameter)
        self.width = lm.get_output_embeddings().weight.shape[1]
        self._stand_in: ModelCosts | None = None
        self._dropout = adapters.dropout
        self.model = GritModel(
            lm, config.objective.pooling_method, config.objective.embeds_causally, self._freezer.dtype
        )
        self.model.head_parameters = adapters.head_parameters
        self.model.set_packing(packing_obstacle(self.model) is None if fast_paths is None else "batches" in fast_paths)
        self.model.uses_chunked_loss = fast_paths is None or "loss" in fast_paths
        for fusion in find_fusions(lm.base_model, with_liger=False):
            if not fusion.obstacle and (fast_paths is None or fusion.part in fast_paths):
                self.model.fuse(fusion)
        # Only GPUs that have flash attention have bf16.
        has_flash = config.base.dtype == "bf16" if fast_paths is None else fast_paths.get("attention") == FLASH
        if (
            on_gpu
            and has_flash
            and self.model.packs_sequences
            and not getattr(self.model.config, "attn_logit_softcapping", None)
        ):
            self.model.attention_kernel, self.model.fused["attention"] = flash, FLASH
        self.on_gpu = on_gpu
        self.of_pass = cache(self._cost_pass)
        self.of_freezing = cache(self._trace_freezing)
        self.of_logits = cache(self._trace_logits)
        self.of_similarity = cache(self._trace_similarity)

    def holds_for(self, fast_paths: Mapping[str, str]) -> bool:
        """Whether a model with these paths takes no more than this one. Liger's kernels save what ours do."""
        assumed = self.model.fast_paths
        return assumed.keys() <= fast_paths.keys() and assumed.get("attention") in (None, fast_paths.get("attention"))

    def _trace_logits(self, num_rows: int) -> int:
        """The most that the language loss takes."""
        if num_rows > _MOST_TOKENS_TRACED:
            return self.of_logits(_MOST_TOKENS_TRACED) * num_rows // _MOST_TOKENS_TRACED
        model = self.model
        hidden = torch.empty(num_rows, self.width, dtype=model.dtype, device=META, requires_grad=True)
        targets = torch.empty(num_rows, dtype=torch.long, device=META)
        with torch.enable_grad(), MemoryTrace() as trace:
            chunked_cross_entropy(hidden, targets, model.head, model.config.vocab_size, model.head_parameters)
        return trace.peak

    def _trace_freezing(self, splits: bool) -> int:
        """The most that loading the largest projection takes, with or without PiSSA's split."""
        with MemoryTrace() as trace:
            weight = torch.empty(self._largest_shape, dtype=self.base.stored_dtype, device=META)
            pissa = PissaSplitter(
                self._freezer, self._config.adapter.lora_r, min(2, self._config.adapter.pissa_iters), seed=0
            )
            self._freezer.freeze(weight, pissa.split("", weight) if splits else None)
        return trace.peak

    def _empty_factors(self, projection: Projection) -> Factors:
        rank = self._config.adapter.lora_r
        return Factors(
            torch.empty(rank, projection.in_features, device=META),
            torch.empty(projection.out_features, rank, device=META),
        )

    def _keep_blocks(self, depth: int) -> None:
        del self._stack[:]
        self._stack.extend(self._blocks[-depth:])
        self._text_config.num_hidden_layers = depth

    def _cost_pass(
        self, task: Task, level: Checkpointing, num_tokens: int, length: int, trains: bool = True
    ) -> MicrobatchCost:
        """A pass of `num_tokens`, in sequences of at most `length`."""
        if num_tokens > (most := min(_MOST_TOKENS_TRACED, _MOST_SEQUENCES_TRACED * length)):
            traced = self.of_pass(task, level, most, min(length, most), trains)
            return MicrobatchCost(*(size * num_tokens // most for size in dataclasses.astuple(traced)))
        if self._stand_in is None:
            try:
                cost = self._extrapolate(task, level, self.model.filler(num_tokens, length), trains)
                return dataclasses.replace(cost, peak=cost.peak + self._attention_workspace(length) * trains)
            except Exception as error:
                self._stand_in = self._simpler_than_this(error)
        return self._stand_in.of_pass(task, level, num_tokens, length, trains)

    def _attention_workspace(self, longest: int) -> int:
        """That of a GPU without flash attention, whose kernel cannot be traced."""
        config = self.model.config
        if not (self.on_gpu and self.model.packs_sequences) or self.model.attention_kernel is flash:
            return 0
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return memory_efficient_workspace_bytes(longest, config.num_attention_heads, head_dim)

    def _simpler_than_this(self, error: Exception) -> "ModelCosts":
        sure = {part: name for part, name in self.model.fast_paths.items() if part in _SURE_PATHS}
        if sure != self.model.fast_paths:
            # If a fast path is what failed, its start-up probe will turn it off too.
            return ModelCosts(self.base, self._config, self.on_gpu, sure)
        if self.model.config.model_type == "llama":
            raise error
        logger.warning(
            "%s cannot be traced without values (%s), so its activations are taken to be those of a Llama of its "
            "size. The forecast is rough.",
            type(self.model.lm).__name__,
            summarise(error),
        )
        return self._llama_of_the_same_size()

    def _llama_of_the_same_size(self) -> "ModelCosts":
        width = self.model.config.hidden_size
        llama = LlamaConfig(
            vocab_size=self.model.config.vocab_size,
            hidden_size=width,
            intermediate_size=max(self._largest_shape),
            num_hidden_layers=len(self.block_values),
            num_attention_heads=getattr(self.model.config, "num_attention_heads", 1),
        )
        config = with_values(self._config, target_modules=(), lora_r=min(self._config.adapter.lora_r, width))
        return ModelCosts(dataclasses.replace(self.base, config=llama), config, self.on_gpu)

    def _extrapolate(self, task: Task, level: Checkpointing, texts: list[Tokens], trains: bool) -> MicrobatchCost:
        depth = len(self.block_values)
        if depth <= max(_DEPTHS):
            return self._trace(task, level, texts, depth, trains)
        shallow, deep = (dataclasses.astuple(self._trace(task, level, texts, n, trains)) for n in _DEPTHS)
        return MicrobatchCost(*(b + max(0, b - a) * (depth - max(_DEPTHS)) for a, b in zip(shallow, deep, strict=True)))

    def _trace(self, task: Task, level: Checkpointing, texts: list[Tokens], depth: int, trains: bool) -> MicrobatchCost:
        self._keep_blocks(depth)
        with (
            torch.set_grad_enabled(trains),
            activation_checkpointing(self.model.lm, level, self.on_gpu),
            self._dropout(),
            MemoryTrace() as trace,
        ):
            output = self.model(pack(texts, META), task)
            kept = trace.live
            if trains:
                output.backward(torch.empty_like(output))
        return MicrobatchCost(kept, trace.host, trace.peak)

    def _trace_similarity(self, num_queries: int, num_passages: int) -> int:
        """The most that a step's vectors, their gradients and the contrastive loss take."""
        dims = self._config.objective.matryoshka_dims
        num_vectors, num_passages = num_queries + num_passages, min(num_passages, _MOST_PASSAGES_TRACED)
        num_traced = min(num_queries, _MOST_TILES_TRACED * queries_per_tile(num_passages))
        with torch.enable_grad(), MemoryTrace() as trace:
            vectors = torch.empty(num_traced + num_passages, self.width, device=META, requires_grad=True)
            joined = World().join_rows(torch.cat([vectors]), torch.arange(len(vectors), device=META), len(vectors))
            queries, passages = joined.split([num_traced, num_passages])
            # Any tile may have a mask.
            masked = [(row, np.zeros(1, np.int32)) for row in range(0, num_traced, queries_per_tile(num_passages))]
            contrastive_loss(queries, passages, [0] * num_traced, masked, 1.0, dims).backward()
        # Each vector that was left out takes no more than the mean of those that were traced.
        return trace.peak * num_vectors // len(vectors)
