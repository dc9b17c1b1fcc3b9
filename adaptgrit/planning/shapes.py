"""The `WeightSource` of a memory forecast: a model whose tensors have shapes and no values."""

import dataclasses
from collections.abc import Iterable, Mapping
from functools import cache

import torch
from torch import nn

from adaptgrit.adapters.factors import Factors
from adaptgrit.adapters.layers import Adapters
from adaptgrit.backends.base import Backend
from adaptgrit.backends.meta import META
from adaptgrit.distributed.sharding import is_divisible
from adaptgrit.kernels.attention import FLASH, flash
from adaptgrit.model.fastpaths.block_fusion import find_block_fusions
from adaptgrit.model.fastpaths.fusion import Fusion, find_fusions
from adaptgrit.model.fastpaths.kernel_probes import has_learned_sinks
from adaptgrit.model.fastpaths.probes import packing_obstacle
from adaptgrit.model.grit import GritModel
from adaptgrit.model.spec import ModelSpec
from adaptgrit.planning.blocks import BlockSample
from adaptgrit.pretrained.architecture import find_blocks
from adaptgrit.pretrained.filling import assign, replace_projection


class ShapesOnly:
    """Measures the model's frozen weights. Its `spec` has adapters only in the blocks that `sample` traces.

    `fast_paths` are those that passed the start-up probes, or None to assume that all will.
    """

    device, has_head = META, True

    def __init__(self, spec: ModelSpec, backend: Backend, fast_paths: Mapping[str, str] | None) -> None:
        self.lm = lm = spec.base.build_skeleton(spec.dtype)
        self._backend, self._fast_paths = backend, fast_paths
        self.sample = BlockSample(find_blocks(lm), spec.adapters)
        self.weight_bytes = self._freeze_all(spec)
        # What sharding divides: each block's matrices, and the embedding and the LM head.
        blocks = find_blocks(lm)
        self.block_bytes = [sum(p.nbytes for p in block.parameters() if is_divisible(p)) for block in blocks.values()]
        self.vocabulary_bytes = [lm.get_input_embeddings().weight.nbytes]
        if not lm.all_tied_weights_keys:
            self.vocabulary_bytes.append(lm.get_output_embeddings().weight.nbytes)
        skipped = tuple(f"{name}." for name in self.sample.skipped)
        adapters = {name: adapter for name, adapter in spec.adapters.items() if not name.startswith(skipped)}
        self.spec = dataclasses.replace(spec, adapters=adapters)

    def load_outside_blocks(self) -> None:
        """Every tensor has its shape already."""

    def load_block(self, name: str, block: nn.Module) -> None:
        """Every tensor has its shape already."""

    def initial_factors(self, name: str) -> Factors:
        return Factors(*(torch.empty(shape, device=META) for shape in self.spec.adapters[name].parameter_shapes[:2]))

    def enable_fast_paths(self, model: GritModel, adapters: Adapters) -> None:
        passed = self._fast_paths
        model.set_packing(packing_obstacle(model) is None if passed is None else "batches" in passed)
        model.uses_chunked_loss = passed is None or "loss" in passed
        self._fuse(model, find_fusions(model.decoder, model.operands, with_liger=False))
        self._fuse(model, find_block_fusions(model.decoder, model.operands, model.fused))
        # Only GPUs that have flash attention have bf16.
        has_flash = model.dtype == torch.bfloat16 if passed is None else passed.get("attention") == FLASH
        needs_more = getattr(model.config, "attn_logit_softcapping", None) or has_learned_sinks(model)
        if self._backend.is_gpu and has_flash and model.packs_sequences and not needs_more:
            model.attention_kernel, model.fused["attention"] = flash, FLASH

    def _fuse(self, model: GritModel, fusions: Iterable[Fusion]) -> None:
        for fusion in fusions:
            if not fusion.obstacle and (self._fast_paths is None or fusion.part in self._fast_paths):
                model.fuse(fusion)

    def _freeze_all(self, spec: ModelSpec) -> int:
        """Give each projection the form that loading would. Return the bytes of all the model's weights."""
        lm, projections = self.lm, spec.base.projections
        frozen = cache(lambda freezer, shape: freezer.freeze(torch.empty(shape, device=META)))
        counted = {projection.weight_name for projection in projections} | set(lm.all_tied_weights_keys)
        num_bytes = sum(tensor.nbytes for name, tensor in lm.state_dict().items() if name not in counted)
        for projection in projections:
            matrix = frozen(spec.freezer_of(projection.name), projection.shape[-2:])
            replace_projection(lm, projection, [matrix])
            num_bytes += matrix.nbytes * (projection.num_experts or 1)
        for name, buffer in list(lm.named_buffers()):
            assign(lm, name, buffer.to(META))
        lm.requires_grad_(False)
        return num_bytes
