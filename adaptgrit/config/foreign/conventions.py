"""What other trainers mean by the flags that they share with adaptgrit, and by those that are left out."""

import re
from pathlib import Path
from typing import Any

from adaptgrit.config.filenames import MANIFEST_FILE
from adaptgrit.config.foreign.rules import SYNONYMS
from adaptgrit.config.foreign.state import Translation, shell_quoted
from adaptgrit.config.foreign.trainers import apply_defaults, trainer_of

_GRITLM_FLAGS = {
    "normalized",
    "negatives_cross_device",
    "per_device_generative_bs",
    "use_unique_indices",
    "lora",
    "qlora",
}
_ADAPTER_FLAGS = {
    "init",
    "init_from",
    "lora_r",
    "lora",
    "qlora",
    "use_lora",
    "use_peft",
    "init_weights",
    "finetuning_type",
    "train_type",
    "tuner_type",
    "config",
}


def conclude(state: Translation) -> list[str]:
    """Apply the other trainer's defaults, and return all the notes. The last one gives the equivalent native flags."""
    _apply_their_defaults(state)
    names = {*state.words, *state.values, *state.overrides}
    if state.words and not _resumes(state) and not _ADAPTER_FLAGS & names:
        state.notes.append("The command names no adapter, so it trains LoRA, and not the whole model.")
    shown = {name: value for name, value in state.values.items() if name not in ("as_json", "overwrite")}
    words = [f"--{name} {shell_quoted(value)}" for name, value in shown.items()]
    if state.values.get("overwrite"):
        words.append("--overwrite")
    return [*state.notes, f"In adaptgrit's own flags: {' '.join(words)}"]


def _resumes(state: Translation) -> bool:
    """Return whether --resume itself is given. Their own flag does not count, since scripts pass it to new runs too."""
    return "resume" in {*state.values, *state.overrides} and "resume_from_checkpoint" not in state.words


def _apply_their_defaults(state: Translation) -> None:
    """Apply the other tool's defaults where they carry over, and add a note where adaptgrit's differ."""
    # A run that goes on has its own stored settings.
    is_stored = state.setting("resume") and Path(state.setting("output_dir") or "", MANIFEST_FILE).expanduser().exists()
    if state.words and not is_stored:
        if trainer := trainer_of(state):
            apply_defaults(state, trainer)
        else:
            state.notes.append("What is not given has adaptgrit's default, and not the other trainer's.")
    if state.given.keys() & _GRITLM_FLAGS:
        if "passage_max_len" in state.values and not state.setting("generative_max_len"):
            state.values["generative_max_len"] = state.values["passage_max_len"]
        if not state.setting("chat_template"):
            state.notes.append("Prompts are in the model's format. For gritlm's, add --chat_template gritlm.")
        if state.setting("loss_gen_factor") is None and state.setting("mode") not in ("embedding", "generative"):
            state.notes.append("The two losses are balanced. For gritlm's plain sum, add --loss_gen_factor 1.")
    if state.words and not _resumes(state) and state.setting("retention_weight") is None:
        state.notes.append("A base that chats also gets a retention loss. To train without, add --retention_weight 0.")
    if state.given.keys() & {"bf16", "fp16"} and not state.setting("dtype"):
        state.notes.append("Half precision is still used on a GPU. For fp32, add --dtype fp32.")


def respell(values: dict[str, Any]) -> None:
    """Rewrite other tools' spellings of native flags' values, in place."""
    for name, synonyms in SYNONYMS.items():
        if isinstance(values.get(name), str) and values[name] in synonyms:
            values[name] = synonyms[values[name]]
    names = [name for entry in values.pop("target_modules", []) for name in re.split(r"[,\s]+", entry) if name]
    if names:
        values["target_modules"] = names
    if values.get("report_to") == ["all"]:
        values["report_to"] = ["tensorboard", "wandb"]
    # transformers reads a fractional --warmup_steps as a ratio of the total steps, and 0 as unset.
    if re.fullmatch(r"0?\.\d+", str(values.get("warmup_steps"))):
        values["warmup_ratio"] = values.pop("warmup_steps")
    elif values.get("warmup_steps") == "0" and "warmup_ratio" in values:
        del values["warmup_steps"]
