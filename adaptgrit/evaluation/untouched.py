"""Runs the base as its publisher stored it, unquantised and without adapters, holding one block at a time."""

import dataclasses
from collections.abc import Sequence
from functools import partial

import torch
from torch import nn

from adaptgrit.adapters.experts import find_stacked_experts, run_experts
from adaptgrit.adapters.initialisation import AdapterInit
from adaptgrit.backends.allocator import trim_allocators
from adaptgrit.dataset.batching.packing import pack
from adaptgrit.dataset.tokenization.tokens import Tokens
from adaptgrit.kernels.divergence import top_tokens
from adaptgrit.model.grit import GritModel
from adaptgrit.model.loading import BaseWeightLoader
from adaptgrit.model.overrides import hooking, replace_forwards
from adaptgrit.model.spec import ModelSpec
from adaptgrit.pretrained.architecture import find_blocks
from adaptgrit.pretrained.stored_weights import StoredWeights


@torch.no_grad()
def predict_untouched(
    spec: ModelSpec, weights: StoredWeights, chats: Sequence[Tokens], device: torch.device, max_tokens: int
) -> list[torch.Tensor]:
    """Return the base's `top_tokens` for each chat's replies. Each micro-batch of `max_tokens` reads all the blocks.

    The logits come from `GritModel.head`, so they are right for a model whose chunked loss passes its self-test.
    """
    plain = dataclasses.replace(spec, bits=16, adapters={})
    loader = BaseWeightLoader(plain, weights, AdapterInit(seed=0), device, is_quiet=True)
    loader.load_outside_blocks()
    model = GritModel(loader.lm, spec.embedding.pooling_method, embeds_causally=True, dtype=spec.dtype)
    model.uses_chunked_loss = True

    def load(name: str, block: nn.Module, *_: object) -> None:
        loader.load_block(name, block)
        replace_forwards({experts: partial(run_experts, experts) for experts in find_stacked_experts(block)})

    def free(block: nn.Module, *_: object) -> None:
        for parameter in block.parameters():
            parameter.data = parameter.new_empty(0)
        trim_allocators()

    blocks = find_blocks(loader.lm)
    for name, block in blocks.items():
        block.register_forward_pre_hook(partial(load, name))
    by_chat: dict[int, torch.Tensor] = {}
    with hooking(dict.fromkeys(blocks.values(), free)):
        for indices in model.split(chats, max_tokens):
            batch = pack([chats[index] for index in indices], device)
            rows = model.score_replies(batch, lambda logits, _: top_tokens(logits), batch.predicting).cpu()
            by_chat.update(zip(indices, rows.split([chats[index].num_predicted for index in indices]), strict=True))
    return [by_chat[index] for index in range(len(chats))]
