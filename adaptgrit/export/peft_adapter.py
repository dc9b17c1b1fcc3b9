"""RUN/adapter: plain LoRA for the untouched base model."""

from pathlib import Path

from peft import LoraConfig
from safetensors.torch import save_file
from transformers import PreTrainedTokenizerBase

from adaptgrit.atomic import writing_folder
from adaptgrit.config.filenames import PEFT_PREFIX, PEFT_WEIGHTS
from adaptgrit.export.tokenizer import as_trained
from adaptgrit.model.devices import CPU
from adaptgrit.model.factors import factors_to_tensors
from adaptgrit.runs.checkpoint import Checkpoint


def write_peft_adapter(target: Path, checkpoint: Checkpoint, tokenizer: PreTrainedTokenizerBase) -> None:
    manifest = checkpoint.manifest
    changes = {name: pair.to(CPU).minus(checkpoint.principal.get(name)) for name, pair in checkpoint.factors.items()}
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
    with writing_folder(target, replace=True) as folder:
        config.save_pretrained(folder)
        tensors = factors_to_tensors(changes, prefix=PEFT_PREFIX)
        if name := manifest.adapted_embedding:
            # PEFT holds an embedding's factors the other way round.
            for own, other in ("AB", "BA"):
                matrix = tensors.pop(f"{PEFT_PREFIX}{name}.lora_{own}.weight")
                tensors[f"{PEFT_PREFIX}{name}.lora_embedding_{other}"] = matrix.T.contiguous()
        save_file(tensors, folder / PEFT_WEIGHTS, metadata={"format": "pt"})
        as_trained(tokenizer, manifest).save_pretrained(folder)
