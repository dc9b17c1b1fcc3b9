"""Reloads a merged folder, a block at a time, and compares it with the trained model's stored outputs."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from adaptgrit.errors import RunError
from adaptgrit.model.architecture import find_blocks
from adaptgrit.model.base import BaseModel, open_base
from adaptgrit.model.grit import GritModel
from adaptgrit.model.loading import assign, finish_loading
from adaptgrit.model.outputs import compare_outputs, compute_outputs, encode_probes
from adaptgrit.model.stored_weights import StoredWeights
from adaptgrit.runs.checkpoint import Checkpoint


def measure_deviation(folder: Path, checkpoint: Checkpoint, trust_remote_code: bool) -> dict[str, float]:
    """The model is stock transformers', built from the folder alone. It computes in fp32, whatever was stored."""
    probes, objective = checkpoint.probes, checkpoint.manifest.settings.objective
    merged = open_base(str(folder), trust_remote_code=trust_remote_code)
    texts = encode_probes(merged.tokenizer, checkpoint.manifest.settings.adapter.add_tokens)
    if not all(np.array_equal(a.ids, b.ids) for a, b in zip(texts, probes.texts, strict=True)):
        raise RunError(
            "the base's tokenizer does not give the tokens that it gave in training, so nothing was written.\n"
            "Point --model at the base with its original tokenizer."
        )
    model = GritModel(load_lazily(merged), objective.pooling_method, objective.embeds_causally, torch.float32)
    found = compute_outputs(model, probes.texts, "logits" in probes.trained, "embeddings" in probes.trained)
    return compare_outputs(found, probes.trained)


def load_lazily(merged: BaseModel) -> PreTrainedModel:
    """Each block is read when it runs and dropped after. The two vocabulary matrices stay in their stored type."""
    lm = merged.build_skeleton(torch.float32)
    weights, blocks = StoredWeights(merged, lm), find_blocks(lm)
    prefixes = tuple(f"{name}." for name in blocks)
    embedding, head = lm.get_input_embeddings(), lm.get_output_embeddings()

    def read_block(prefix: str, *_: Any) -> None:
        for name, tensor in weights.tensors(lm, lambda name: name.startswith(prefix)):
            assign(lm, name, tensor.float() if tensor.is_floating_point() else tensor)

    def drop_block(block: nn.Module, *_: Any) -> None:
        for name, parameter in list(block.named_parameters()):
            assign(block, name, parameter.to("meta"))

    for prefix, block in zip(prefixes, blocks.values(), strict=True):
        block.register_forward_pre_hook(partial(read_block, prefix))
        block.register_forward_hook(drop_block)
    for name, tensor in weights.tensors(lm, lambda name: not name.startswith(prefixes)):
        stays_narrow = name.endswith(".weight") and lm.get_submodule(name.removesuffix(".weight")) in (embedding, head)
        assign(lm, name, tensor if stays_narrow or not tensor.is_floating_point() else tensor.float())
    finish_loading(lm, weights, torch.device("cpu"))
    embedding.register_forward_hook(lambda _, __, states: states.float())
    return lm
