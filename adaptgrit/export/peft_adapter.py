"""Writes RUN/adapter, a plain LoRA adapter that PEFT loads on the untouched base model."""

import os
from pathlib import Path
from statistics import mode

import torch
from peft import LoraConfig
from safetensors.torch import save_file
from transformers import PreTrainedTokenizerBase

from adaptgrit.adapters.factors import Factors, factors_to_tensors
from adaptgrit.backends.devices import CPU
from adaptgrit.config.filenames import PEFT_PREFIX, PEFT_SINK_KEY, PEFT_WEIGHTS
from adaptgrit.export.tokenizer import as_trained
from adaptgrit.ownership import writing_recorded_folder
from adaptgrit.runs.checkpoint import Checkpoint
from adaptgrit.runs.folder import ADAPTER_FILES

_SINK_NOTE = """This adapter's last rank keeps the base's attention sink under bidirectional attention.
Every text that it embeds must begin with this token, unless the tokenizer adds it as its BOS:

    {token}

Chats need no such token. `adaptgrit train --init_from` knows the last rank by the metadata of the weights file, which
PEFT's `save_pretrained` does not keep.
"""


def write_peft_adapter(target: Path, checkpoint: Checkpoint, tokenizer: PreTrainedTokenizerBase) -> None:
    """Write what training changed as a PEFT adapter. PiSSA's has twice the rank, since it subtracts its start.

    The attention sink's change takes one more rank. Every layer gets that rank, as zeros where it has no change, since
    servers expect one rank throughout.
    """
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(f"{target} is read-only")
    manifest, specs = checkpoint.manifest, checkpoint.adapters
    changes = {name: pair.to(CPU).minus(checkpoint.principal.get(name)) for name, pair in checkpoint.factors.items()}
    metadata = {"format": "pt"}
    if (sink := checkpoint.sink) and sink.changes:
        metadata[PEFT_SINK_KEY] = sink.token
        for name, change in changes.items():
            zeros = Factors(torch.zeros_like(change.a[:1]), torch.zeros_like(change.b[:, :1]))
            changes[name] = change.plus(sink.changes.get(name, zeros), specs[name].scale)
    ranks = {name: len(change.a) for name, change in changes.items()}
    # PEFT's scale is alpha / rank.
    alphas = {name: _as_int_if_whole(specs[name].scale * rank) for name, rank in ranks.items()}
    rank, alpha = mode(ranks.values()), mode(alphas.values())
    config = LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=manifest.settings.base.model,
        revision=manifest.settings.base.revision,
        r=rank,
        lora_alpha=alpha,
        rank_pattern={name: each for name, each in ranks.items() if each != rank},
        alpha_pattern={name: each for name, each in alphas.items() if each != alpha},
        lora_dropout=manifest.settings.adapter.lora_dropout,
        target_modules=manifest.peft_targets,
        use_dora=manifest.settings.adapter.use_dora,
        fan_in_fan_out=manifest.transposed,
        inference_mode=True,
    )
    with writing_recorded_folder(target, ADAPTER_FILES, "--output_dir") as folder:
        config.save_pretrained(folder)
        tensors = factors_to_tensors(changes, prefix=PEFT_PREFIX)
        if embedding := manifest.adapted_embedding:
            # PEFT holds an embedding's factors the other way round.
            for ours, theirs in ("AB", "BA"):
                matrix = tensors.pop(f"{PEFT_PREFIX}{embedding}.lora_{ours}.weight")
                tensors[f"{PEFT_PREFIX}{embedding}.lora_embedding_{theirs}"] = matrix.T.contiguous()
        save_file(tensors, folder / PEFT_WEIGHTS, metadata=metadata)
        if sink and sink.changes:
            (folder / "README.md").write_text(_SINK_NOTE.format(token=sink.token), encoding="utf-8")
        as_trained(tokenizer, manifest).save_pretrained(folder)


def _as_int_if_whole(number: float) -> float:
    return int(number) if number.is_integer() else number
