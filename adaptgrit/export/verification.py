"""Reloads a merged folder with stock transformers, and compares it with the trained model's stored outputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging as transformers_logging

from adaptgrit.errors import RunError
from adaptgrit.model.architecture import find_blocks
from adaptgrit.model.base import BaseModel, attention_options
from adaptgrit.model.grit import GritModel
from adaptgrit.model.outputs import compare_outputs, compute_outputs, encode_probes
from adaptgrit.runs.checkpoint import Checkpoint


def measure_deviation(folder: Path, base: BaseModel, checkpoint: Checkpoint, dtype: torch.dtype) -> dict[str, float]:
    """The weights are the written ones and the arithmetic is fp32, so that the figure speaks of the weights."""
    probes, objective = checkpoint.probes, checkpoint.manifest.settings.objective
    with _quiet():
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=base.trust_remote_code)
        lm = AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, trust_remote_code=base.trust_remote_code, **attention_options(base.config)
        )
    if not all(np.array_equal(a.ids, b.ids) for a, b in zip(encode_probes(tokenizer), probes.texts, strict=True)):
        raise RunError(
            "the base's tokenizer does not give the tokens that it gave in training, so nothing was written.\n"
            "Point --model at the base with its original tokenizer."
        )
    _compute_in_fp32(lm)
    model = GritModel(lm, objective.pooling_method, objective.embeds_causally, torch.float32)
    found = compute_outputs(model, probes.texts, "logits" in probes.trained, "embeddings" in probes.trained)
    return compare_outputs(found, probes.trained)


def _compute_in_fp32(lm: Any) -> None:
    """Widen one block at a time, while it runs, so that no fp32 copy of the model exists."""
    stored: dict[nn.Parameter, torch.Tensor] = {}

    def widen(block: nn.Module, inputs: Any) -> None:
        for parameter in block.parameters():
            stored[parameter], parameter.data = parameter.data, parameter.data.float()

    def restore(block: nn.Module, inputs: Any, output: Any) -> None:
        for parameter in block.parameters():
            parameter.data = stored.pop(parameter)

    blocks = find_blocks(lm).values()
    for block in blocks:
        block.register_forward_pre_hook(widen)
        block.register_forward_hook(restore)
    for parameter in set(lm.parameters()).difference(*(block.parameters() for block in blocks)):
        parameter.data = parameter.data.float()


@contextmanager
def _quiet() -> Iterator[None]:
    verbosity, had_bars = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if had_bars:
            transformers_logging.enable_progress_bar()
