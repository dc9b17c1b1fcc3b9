"""The state of a translation, and the other trainers' defaults, which fill in what a command leaves out."""

import math
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from adaptgrit.config.flags import POSITIVE, Flag, flags_of
from adaptgrit.config.settings import TrainConfig
from adaptgrit.utils.errors import InputError

# Returns the number of processes that will train, given --num_processes. The caller supplies it, because the answer
# depends on the launcher and the devices, which this package cannot see.
CountProcesses = Callable[[int | None], int]


@dataclass(frozen=True)
class _Trainer:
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
_LLAMA_FACTORY = _Trainer(
    "LLaMA-Factory",
    frozenset({"stage", "finetuning_type", "lora_target", "pissa_init", "quantization_bit", "dataset_dir"}),
    {"lora_r": "8"},
    _OF_TRANSFORMERS | {"learning_rate": "5e-5"},
    {"": "a long row loses its end, where LLaMA-Factory shortens both prompt and reply"},
)
_MS_SWIFT = _Trainer(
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
_TRL = _Trainer(
    "TRL",
    frozenset({"use_peft"}),
    {"lora_r": "16", "lora_alpha": "32", "lora_dropout": "0.05"},
    _OF_TRANSFORMERS | {"learning_rate": "2e-5", "generative_max_len": "1024"},
    {
        "lora_target_modules": "every projection is adapted, where PEFT takes q_proj and v_proj of most families",
        "assistant_only_loss": "only the replies of a conversation are trained on, and not its prompts",
    },
)


@dataclass
class Translation:
    """The state of translating one command line, or one recipe.

    `values` holds the native flags so far, and `words` the words that follow each foreign flag. Under `values` lie the
    typed settings of --config, `from_config`. Over a recipe's lie the typed flags that come with it, `overrides`.
    `notes` collects the lines to show to the user.
    """

    values: dict[str, Any]
    words: dict[str, list[str]]
    count_processes: CountProcesses
    from_config: dict[str, Any] = field(default_factory=dict)
    overrides: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def given(self) -> dict[str, str]:
        """Each foreign flag's value as one string. A flag without a value is true."""
        return {flag: " ".join(words) if words else "True" for flag, words in self.words.items()}

    def put(self, flag: str, name: str, value: Any) -> None:
        """Set the native flag `name` for the foreign `flag`. Raise `InputError` if it is already set differently."""
        declared = flags_of(TrainConfig)[name]
        if value == "auto" or name in self.overrides:
            return
        if self.values.get(name, "auto") != "auto" and declared.convert(self.values[name]) != declared.convert(value):
            wanted, current = shell_quoted(value), shell_quoted(self.values[name])
            raise InputError(f"--{flag} means --{name} {wanted}, but that is {current}.\nKeep one.", flag)
        self.values[name] = value

    def setting(self, name: str) -> Any:
        """Return a native flag's typed value from the source that takes precedence, or None if none has it."""
        if name in self.overrides:
            return self.overrides[name]
        if name in self.values:
            return flags_of(TrainConfig)[name].convert(self.values[name])
        return self.from_config.get(name)

    def is_on(self, flag: str) -> bool:
        """Return whether a foreign boolean flag was given and is true."""
        return flag in self.given and Flag(flag, bool, False, "").convert(self.given[flag])

    def count(self, flag: str, default: int) -> int:
        """Return a foreign flag's value as a positive integer, or `default` if it was not given."""
        return Flag(flag, int, default, "", POSITIVE).convert(self.given.get(flag, default))

    @property
    def trainer(self) -> _Trainer | None:
        """The trainer whose flags these are, if they show it."""
        return next((each for each in (_LLAMA_FACTORY, _MS_SWIFT, _TRL) if each.signs & self.words.keys()), None)

    def num_processes(self) -> int:
        return self.count_processes(self.setting("num_processes"))

    def global_batch(self) -> int:
        """Return the batch on each device, times the number of processes and the steps of accumulation."""
        trainer = self.trainer or _TRL
        at_once = self.count("per_device_train_batch_size", trainer.per_device_batch) * self.num_processes()
        return at_once * self.count("gradient_accumulation_steps", math.ceil(trainer.least_batch / at_once))

    def apply_defaults(self, trainer: _Trainer) -> None:
        """Give each setting that is still open the trainer's default, and say which of its defaults are not taken."""
        defaults = trainer.training | {"batch_size": str(self.global_batch())}
        if not self.setting("init_from"):
            defaults |= trainer.adapter
            if trainer is _LLAMA_FACTORY:
                defaults["lora_alpha"] = str(2 * int(self.setting("lora_r") or defaults["lora_r"]))
        given = {*self.values, *self.overrides, *self.from_config}
        taken = {name: value for name, value in defaults.items() if name not in given}
        self.values |= taken
        if taken:
            flags = " ".join(f"--{name} {value}" for name, value in taken.items())
            self.notes.append(f"From {trainer.name}'s defaults: {flags}.")
        if differences := [what for flag, what in trainer.differences.items() if flag not in self.words]:
            self.notes.append(f"Unlike in {trainer.name}, {'; '.join(differences)}.")


# Handles one foreign flag. Called with the translation, the flag's name and its value.
Rule = Callable[[Translation, str, str], None]


def refusal(flag: str, value: Any, cause: str, remedy: str) -> InputError:
    """Return the error for a foreign flag whose value adaptgrit cannot honour."""
    return InputError(f"--{flag} {value} cannot be honoured: {cause}.\n{remedy}.", flag)


def shell_quoted(value: Any) -> str:
    """Return a value or a list of values as it would be typed in a shell."""
    return shlex.join(map(str, value if isinstance(value, list) else [value]))
