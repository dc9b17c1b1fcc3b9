"""The defaults of LLaMA-Factory, ms-swift and TRL, which apply to whatever one of their recipes leaves out."""

import math
from dataclasses import dataclass, field

from adaptgrit.config.foreign.state import Translation


@dataclass(frozen=True)
class Trainer:
    """Another trainer, as far as a recipe relies on it. Its defaults are by adaptgrit's names.

    Args:
        signs: Flags that only this trainer has.
        adapter: The defaults that an adapter of --init_from replaces.
        differences: What stays otherwise here, by the foreign flag that would settle it, or "" for none.
        per_device_batch: Its default batch on each device.
        least_batch: It accumulates gradients up to this many rows, unless it is told how many steps to accumulate.
    """

    name: str
    signs: frozenset[str]
    adapter: dict[str, str]
    training: dict[str, str]
    differences: dict[str, str] = field(default_factory=dict)
    per_device_batch: int = 8
    least_batch: int = 1


_OF_TRANSFORMERS = {"num_train_epochs": "3", "warmup_ratio": "0"}
LLAMA_FACTORY = Trainer(
    "LLaMA-Factory",
    frozenset({"stage", "finetuning_type", "lora_target", "pissa_init", "quantization_bit", "dataset_dir"}),
    {"lora_r": "8"},
    _OF_TRANSFORMERS | {"learning_rate": "5e-5"},
    {"": "a long row loses its end, where LLaMA-Factory shortens both prompt and reply"},
)
_MS_SWIFT = Trainer(
    "ms-swift",
    frozenset({"train_type", "tuner_type", "tuner_backend", "model_author", "split_dataset_ratio", "quant_bits"})
    | {"val_dataset", "attn_impl", "use_hf", "loss_scale", "load_from_cache_file", "lazy_tokenize", "add_version"},
    {"lora_r": "8", "lora_alpha": "32", "lora_dropout": "0.05"},
    _OF_TRANSFORMERS
    | {"learning_rate": "1e-4", "lr_scheduler_type": "cosine", "weight_decay": "0.1", "adam_beta2": "0.95"},
    {
        "max_length": "--generative_max_len is the limit, and not the model's context",
        "truncation_strategy": "a long row is cut, where ms-swift drops it",
    },
    per_device_batch=1,
    least_batch=16,
)
# Without --use_peft, TRL trains the whole model, and its defaults are for that.
_TRL = Trainer(
    "TRL",
    frozenset({"use_peft"}),
    {"lora_r": "16", "lora_alpha": "32", "lora_dropout": "0.05"},
    _OF_TRANSFORMERS | {"learning_rate": "2e-5", "generative_max_len": "1024"},
    {
        "lora_target_modules": "every projection is adapted, where PEFT takes q_proj and v_proj of most families",
        "assistant_only_loss": "only the replies of a conversation are trained on, and not its prompts",
    },
)


def trainer_of(state: Translation) -> Trainer | None:
    """Return the trainer whose flags these are, if they show it."""
    return next((each for each in (LLAMA_FACTORY, _MS_SWIFT, _TRL) if each.signs & state.words.keys()), None)


def count_processes(state: Translation) -> int:
    return state.count_processes(state.setting("num_processes"))


def global_batch(state: Translation) -> int:
    """Return the batch on each device, times the number of processes and the steps of accumulation."""
    trainer = trainer_of(state) or _TRL
    at_once = state.count("per_device_train_batch_size", trainer.per_device_batch) * count_processes(state)
    return at_once * state.count("gradient_accumulation_steps", math.ceil(trainer.least_batch / at_once))


def apply_defaults(state: Translation, trainer: Trainer) -> None:
    """Give each setting that is still open the trainer's default, and say which of its defaults are not taken."""
    defaults = trainer.training | {"batch_size": str(global_batch(state))}
    if not state.setting("init_from"):
        defaults |= trainer.adapter
        if trainer is LLAMA_FACTORY:
            defaults["lora_alpha"] = str(2 * int(state.setting("lora_r") or defaults["lora_r"]))
    given = {*state.values, *state.overrides, *state.from_config}
    taken = {name: value for name, value in defaults.items() if name not in given}
    state.values |= taken
    if taken:
        flags = " ".join(f"--{name} {value}" for name, value in taken.items())
        state.notes.append(f"From {trainer.name}'s defaults: {flags}.")
    if differences := [what for flag, what in trainer.differences.items() if flag not in state.words]:
        state.notes.append(f"Unlike in {trainer.name}, {'; '.join(differences)}.")
