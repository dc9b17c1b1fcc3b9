"""The memory of a model's weights and micro-batches, found by running the real code on the meta device."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property

import torch
from transformers import LlamaConfig

from adaptgrit.adapters.pissa import PissaSplitter
from adaptgrit.adapters.spec import resolve_adapters
from adaptgrit.backends.base import Backend
from adaptgrit.backends.meta import META, MemoryTrace
from adaptgrit.config.settings import AdapterConfig
from adaptgrit.dataset.batching.packing import pack
from adaptgrit.dataset.tokenization.tokens import Tokens
from adaptgrit.errors import summarise
from adaptgrit.kernels.attention import flash, memory_efficient_workspace_bytes
from adaptgrit.kernels.placement import forecasting_for
from adaptgrit.model.build import build_model
from adaptgrit.model.checkpointing import Checkpointing, activation_checkpointing
from adaptgrit.model.grit import Task
from adaptgrit.model.spec import ModelSpec
from adaptgrit.planning.shapes import ShapesOnly
from adaptgrit.pretrained.architecture import attention_shapes, count_active_experts, find_blocks, short_name

logger = logging.getLogger(__name__)

# These fast paths assume nothing of a model's own code.
_SAFE_PATHS = {"adapters", "loss"}
_NUM_JOINED = {"q_proj": 3, "k_proj": 3, "v_proj": 3, "gate_proj": 2, "up_proj": 2}
# Token ids and masks are real arrays even in a trace, so the cost of more is scaled from that of this many.
_MAX_TOKENS_TRACED, _MAX_SEQUENCES_TRACED = 2**21, 2**13


@dataclass(frozen=True)
class MicrobatchCost:
    """The bytes that one forward and backward pass takes, beyond the weights."""

    # The activations that stay on the device, and on the host, from the forward pass to the backward pass.
    activations: int
    offloaded: int
    peak: int


class ModelCosts:
    """The sizes of a model's parts, and the cost of running it. Each trace is made once."""

    def __init__(self, spec: ModelSpec, backend: Backend, fast_paths: Mapping[str, str] | None = None) -> None:
        """`fast_paths` are those that passed the start-up probes. Until these have run, all are expected to."""
        self.spec, self.base, self.backend, lm = spec, spec.base, backend, spec.base.skeleton
        self._largest_shape = max((each.shape[-2:] for each in spec.base.projections), key=math.prod)
        sizes = {name: parameter.numel() for name, parameter in lm.named_parameters()}
        self.num_parameters = sum(size for name, size in sizes.items() if name not in lm.all_tied_weights_keys)
        self.num_trainable_parameters = spec.count_trainable_parameters()
        self.largest_tensor_parameters = max(sizes.values())
        self.largest_projection_parameters = math.prod(self._largest_shape)
        self.block_parameters = [sum(p.numel() for p in block.parameters()) for block in find_blocks(lm).values()]
        self.hidden_size = lm.get_output_embeddings().weight.shape[1]
        self.stored_itemsize = spec.base.stored_dtype.itemsize
        self.adapter_bytes = torch.float32.itemsize * self.num_trainable_parameters
        stacks = [each for each in spec.base.projections if each.num_experts]
        num_active = count_active_experts(lm)
        num_idle = sum((each.num_experts - num_active) * math.prod(each.shape[1:]) for each in stacks)
        # The blocks' parameters that one token goes through.
        self.active_parameters = sum(self.block_parameters) - num_idle
        self.largest_stack_parameters = max((math.prod(each.shape) for each in stacks), default=0)
        largest_block = max(self.block_parameters) * self.active_parameters // sum(self.block_parameters)
        self.dequantised_block_bytes = largest_block * spec.dtype.itemsize if spec.bits == 4 else 0

        self.shapes = ShapesOnly(spec, backend, fast_paths)
        with forecasting_for(backend.is_gpu):
            built = build_model(self.shapes.spec, self.shapes)
        self.model, self._adapters = built.model, built.adapters
        for parameter in self._adapters.parameters:
            parameter.grad = torch.empty_like(parameter)
        # A simpler model that is traced in this one's place, if this one cannot be.
        self._stand_in: ModelCosts | None = None
        self.of_microbatch = cache(self._cost_microbatch)
        self.of_freezing = cache(self._trace_freezing)
        self.of_logits = cache(self._trace_logits)

    @property
    def is_traced(self) -> bool:
        """Whether the costs so far come from the model's own code, and not from a Llama of its size."""
        return self._stand_in is None or (self._stand_in.base is self.base and self._stand_in.is_traced)

    @property
    def largest_read_bytes(self) -> int:
        """The host memory of reading the largest tensor. Experts are held twice while they are fused or dequantised."""
        is_fp8 = self.base.stored_format and self.base.stored_format.method == "fp8"
        stack = 2 * self.largest_stack_parameters * (torch.float32.itemsize if is_fp8 else self.stored_itemsize)
        return max(stack, self.largest_tensor_parameters * self.stored_itemsize)

    @cached_property
    def held_factor_bytes(self) -> int:
        """The adapters as the fused kernels take them. A joined B has a block for each pair of its layers."""
        return self.spec.dtype.itemsize * sum(
            math.prod(spec.parameter_shapes[0])
            + math.prod(spec.parameter_shapes[1]) * _NUM_JOINED.get(short_name(name), 1)
            for name, spec in self.spec.adapters.items()
            if spec.kind == "linear"
        )

    def holds_for(self, fast_paths: Mapping[str, str]) -> bool:
        """Whether a model with these fast paths takes no more memory than this one. Liger saves what our kernels do."""
        assumed = self.model.fast_paths
        return assumed.keys() <= fast_paths.keys() and assumed.get("attention") in (None, fast_paths.get("attention"))

    def _trace_logits(self, num_tokens: int) -> int:
        """Return the peak of the chunked cross-entropy."""
        if num_tokens > _MAX_TOKENS_TRACED:
            return self.of_logits(_MAX_TOKENS_TRACED) * num_tokens // _MAX_TOKENS_TRACED
        model = self.model
        hidden = torch.empty(num_tokens, self.hidden_size, dtype=model.dtype, device=META, requires_grad=True)
        targets = torch.empty(num_tokens, dtype=torch.long, device=META)
        with forecasting_for(self.backend.is_gpu), torch.enable_grad(), MemoryTrace() as trace:
            model.chunked_loss(hidden, targets)
        return trace.peak

    def _trace_freezing(self, pissa_rounds: int) -> int:
        """Return the peak of loading the largest projection, with so many rounds of PiSSA's SVD, or none."""
        freezer, adapter = self.spec.freezer, max(self.spec.adapters.values(), key=lambda adapter: adapter.rank)
        with MemoryTrace() as trace:
            weight = torch.empty(self._largest_shape, dtype=self.base.stored_dtype, device=META)
            # Every round after the second takes what that one does.
            splitter = PissaSplitter(freezer, min(2, pissa_rounds), seed=0)
            principal = splitter.split("", [weight], adapter, freezer.bits).of_matrix(0) if pissa_rounds else None
            freezer.freeze(weight, principal, adapter.scale)
        return trace.peak

    def _cost_microbatch(
        self, task: Task, level: Checkpointing, num_tokens: int, length: int, trains: bool = True, tile_tokens: int = 0
    ) -> MicrobatchCost:
        """Return the cost of `num_tokens` in sequences of at most `length`. Unless it `trains`, only forward."""
        if num_tokens > (limit := min(_MAX_TOKENS_TRACED, _MAX_SEQUENCES_TRACED * length)):
            traced = self.of_microbatch(task, level, limit, min(length, limit), trains, tile_tokens)
            return MicrobatchCost(*(size * num_tokens // limit for size in dataclasses.astuple(traced)))
        if self._stand_in is None:
            try:
                cost = self._trace(task, level, tile_tokens, self.model.dummy_sequences(num_tokens, length), trains)
                return dataclasses.replace(cost, peak=cost.peak + (self._attention_workspace(length) if trains else 0))
            except Exception as error:
                self._stand_in = self._simpler_model(error)
        return self._stand_in.of_microbatch(task, level, num_tokens, length, trains, tile_tokens)

    def _attention_workspace(self, longest: int) -> int:
        """Return the backward workspace of a GPU without flash attention, whose kernel cannot be traced."""
        if not (self.backend.is_gpu and self.model.packs_sequences) or self.model.attention_kernel is flash:
            return 0
        shapes = attention_shapes(self.model.config)
        return max(memory_efficient_workspace_bytes(longest, num_heads, head_dim) for num_heads, _, head_dim in shapes)

    def _simpler_model(self, error: Exception) -> "ModelCosts":
        """Return the next model to try after a failed trace: this one with fewer fast paths, and then a Llama."""
        paths = self.model.fast_paths
        # Of the fused kernels, RoPE's meets the most variants.
        safe = {
            part: name for part, name in paths.items() if (part != "RoPE" if "RoPE" in paths else part in _SAFE_PATHS)
        }
        if safe != paths:
            # If a fast path is what failed, its start-up probe will turn it off too.
            return ModelCosts(self.spec, self.backend, safe)
        if self.model.config.model_type == "llama":
            raise error
        logger.warning(
            "%s cannot be traced without values (%s), so its activations are taken to be those of a Llama of its "
            "size. The forecast is rough.",
            type(self.model.lm).__name__,
            summarise(error),
        )
        return ModelCosts(self._llama_of_the_same_size(), self.backend)

    def _llama_of_the_same_size(self) -> ModelSpec:
        config, largest = self.model.config, max(self.spec.adapters.values(), key=lambda adapter: adapter.rank)
        llama = LlamaConfig(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            intermediate_size=max(self._largest_shape),
            num_hidden_layers=len(self.block_parameters),
            num_attention_heads=getattr(config, "num_attention_heads", 1),
        )
        base = dataclasses.replace(self.base, config=llama, stored_format=None, record=None)
        on_all_projections = AdapterConfig(lora_r=min(largest.rank, config.hidden_size), use_dora=largest.use_dora)
        return dataclasses.replace(self.spec, base=base, adapters=resolve_adapters(base, on_all_projections))

    def _trace(
        self, task: Task, level: Checkpointing, tile_tokens: int, sequences: list[Tokens], trains: bool
    ) -> MicrobatchCost:
        """Trace one block of each kind, and add what the others keep for the backward pass."""
        with (
            forecasting_for(self.backend.is_gpu),
            torch.set_grad_enabled(trains),
            activation_checkpointing(self.model, level, 0, tile_tokens, self.backend.is_gpu),
            self.model.operands.accumulating(),
            self._adapters.dropout(),
            MemoryTrace() as trace,
        ):
            with self.shapes.sample.skipping(trace) as kept:
                output = self.model(pack(sequences, META), task)
            activations = trace.live
            if trains:
                output.backward(torch.empty_like(output))
        return MicrobatchCost(activations + kept["device"], trace.host + kept["host"], trace.peak + kept["device"])
