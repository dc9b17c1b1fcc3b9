"""Writes RUN/adapter, a plain LoRA adapter that PEFT loads on the untouched base model."""

import json
import os
from pathlib import Path
from statistics import mode
from typing import Any

import torch
from peft import LoraConfig
from safetensors.torch import save_file
from transformers import PreTrainedTokenizerBase

from adaptgrit.adapters.factors import Factors
from adaptgrit.backends.devices import CPU
from adaptgrit.config.filenames import PEFT_SINK_KEY, PEFT_TOKENS_KEY, PEFT_WEIGHTS
from adaptgrit.export.peft.layout import to_peft_tensors
from adaptgrit.export.tokenizer import as_trained, save_tokenizer
from adaptgrit.ownership import writing_recorded_folder
from adaptgrit.runs.checkpoint import Checkpoint
from adaptgrit.runs.folder import ADAPTER_FILES
from adaptgrit.runs.manifest import Manifest

_SINK_NOTE = """This adapter's last rank keeps the base's attention sink under bidirectional attention.
Every text that it embeds must begin with this token, unless the tokenizer adds it as its BOS:

    {token}

Chats need no such token. `adaptgrit train --init_from` knows the last rank by the metadata of the weights file, which
PEFT's `save_pretrained` does not keep.
"""


def write_peft_adapter(target: Path, checkpoint: Checkpoint, tokenizer: PreTrainedTokenizerBase) -> None:
    """Write what training changed as a PEFT adapter. PiSSA's has twice the rank, since it subtracts its start.

    The attention sink's change takes one more rank. Every layer but the experts gets that rank, as zeros where it has
    no change, since servers expect one rank throughout.
    """
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(f"{target} is read-only")
    manifest, specs = checkpoint.manifest, checkpoint.adapters
    changes = {name: checkpoint.factors[name].to(CPU).minus(checkpoint.principal.get(name)) for name in specs}
    experts = [name for name, spec in specs.items() if spec.kind == "experts"]
    metadata = {"format": "pt"}
    if (sink := checkpoint.sink) and sink.changes:
        metadata[PEFT_SINK_KEY] = sink.token
        for name in specs.keys() - experts:
            zeros = Factors(torch.zeros_like(changes[name].a[:1]), torch.zeros_like(changes[name].b[:, :1]))
            changes[name] = changes[name].plus(sink.changes.get(name, zeros), specs[name].scale)
    if tokens := list(manifest.settings.adapter.add_tokens):
        metadata[PEFT_TOKENS_KEY] = json.dumps(tokens)
    ranks = {name: change.a.shape[-2] for name, change in changes.items()}
    # PEFT's scale is alpha / rank.
    alphas = {name: _as_int_if_whole(specs[name].scale * rank) for name, rank in ranks.items()}
    rank, alpha = mode(
        (ranks[name], alphas[name]) for name in [name for name in specs if name not in experts] or experts
    )
    config = LoraConfig(
        base_model_name_or_path=manifest.settings.base.model,
        revision=manifest.settings.base.revision,
        r=rank,
        lora_alpha=alpha,
        rank_pattern={name: each for name, each in ranks.items() if each != rank},
        alpha_pattern={name: each for name, each in alphas.items() if each != alpha},
        # PEFT refuses dropout beside `target_parameters`.
        lora_dropout=0.0 if experts else manifest.settings.adapter.lora_dropout,
        target_modules=manifest.peft_targets,
        target_parameters=experts or None,
        trainable_token_indices=dict.fromkeys(checkpoint.added_rows, tokenizer.convert_tokens_to_ids(tokens)) or None,
        use_dora=manifest.settings.adapter.use_dora,
        fan_in_fan_out=manifest.transposed,
        inference_mode=True,
        **_model_class_options(manifest),
    )
    with writing_recorded_folder(target, ADAPTER_FILES, "--output_dir") as folder:
        config.save_pretrained(folder)
        tensors = to_peft_tensors(changes, checkpoint.added_rows, manifest.adapted_embedding)
        save_file(tensors, folder / PEFT_WEIGHTS, metadata=metadata)
        if sink and sink.changes:
            (folder / "README.md").write_text(_SINK_NOTE.format(token=sink.token), encoding="utf-8")
        save_tokenizer(as_trained(tokenizer, manifest), tokens, folder)


def _model_class_options(manifest: Manifest) -> dict[str, Any]:
    """Tell `AutoPeftModel` the base's class. For a wrapper, the task CAUSAL_LM could give one with other names."""
    if not (manifest.is_wrapper and manifest.base_record):
        return {"task_type": "CAUSAL_LM"}
    return {"auto_mapping": {"base_model_class": manifest.base_record.architecture, "parent_library": "transformers"}}


def _as_int_if_whole(number: float) -> float:
    return int(number) if number.is_integer() else number
