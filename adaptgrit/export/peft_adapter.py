"""RUN/adapter: plain LoRA for the untouched base model."""

import os
from pathlib import Path

from peft import LoraConfig
from safetensors.torch import save_file
from transformers import PreTrainedTokenizerBase

from adaptgrit.adapters.factors import Factors, factors_to_tensors
from adaptgrit.backends.devices import CPU
from adaptgrit.config.filenames import PEFT_PREFIX, PEFT_WEIGHTS
from adaptgrit.export.tokenizer import as_trained
from adaptgrit.ownership import writing_recorded_folder
from adaptgrit.runs.folder import ADAPTER_FILES
from adaptgrit.runs.manifest import Manifest


def write_peft_adapter(
    target: Path,
    manifest: Manifest,
    factors: dict[str, Factors],
    principal: dict[str, Factors],
    tokenizer: PreTrainedTokenizerBase,
) -> None:
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(f"{target} is read-only")
    changes = {name: pair.to(CPU).minus(principal.get(name)) for name, pair in factors.items()}
    rank = len(next(iter(changes.values())).a)
    alpha = manifest.settings.adapter.scale * rank
    config = LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=manifest.settings.base.model,
        revision=manifest.settings.base.revision,
        r=rank,
        lora_alpha=int(alpha) if alpha.is_integer() else alpha,
        lora_dropout=manifest.settings.adapter.lora_dropout,
        target_modules=manifest.peft_targets,
        use_dora=manifest.settings.adapter.use_dora,
        fan_in_fan_out=manifest.transposed,
        inference_mode=True,
    )
    with writing_recorded_folder(target, ADAPTER_FILES, "--output_dir") as folder:
        config.save_pretrained(folder)
        tensors = factors_to_tensors(changes, prefix=PEFT_PREFIX)
        if name := manifest.adapted_embedding:
            # PEFT holds an embedding's factors the other way round.
            for own, other in ("AB", "BA"):
                matrix = tensors.pop(f"{PEFT_PREFIX}{name}.lora_{own}.weight")
                tensors[f"{PEFT_PREFIX}{name}.lora_embedding_{other}"] = matrix.T.contiguous()
        save_file(tensors, folder / PEFT_WEIGHTS, metadata={"format": "pt"})
        as_trained(tokenizer, manifest).save_pretrained(folder)
