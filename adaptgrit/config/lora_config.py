"""Translates PEFT's `LoraConfig` into flags. A field that no flag can honour is refused by name."""

import dataclasses
from collections.abc import Callable
from typing import Any

from adaptgrit.config.settings import AdapterConfig
from adaptgrit.utils.errors import InputError

_FLAG_OF_FIELD = {
    "r": "lora_r",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "use_rslora": "use_rslora",
    "use_dora": "use_dora",
}
# These change nothing that is trained.
_IGNORED = {"fan_in_fan_out", "base_model_name_or_path", "revision", "inference_mode", "auto_mapping", "peft_version"}
_TRANSLATED = {*_FLAG_OF_FIELD, "target_modules", "init_lora_weights", "task_type", "peft_type"}
_REMEDIES = {
    "target_parameters": "Leave it out, and pass expert_lora_r to adapt fused experts",
    "modules_to_save": "Leave it out; target_modules may name the LM head and the embedding",
    "trainable_token_indices": "Leave it out, and pass add_tokens to train new tokens",
}


def flags_of_lora_config(config: Any, model_type: Callable[[], str]) -> dict[str, Any]:
    """Return the flags that train the adapters which PEFT would build from `config`.

    Args:
        config: A `peft.LoraConfig`.
        model_type: Returns that of the base. Without `target_modules`, PEFT chooses them by it.
    """
    from peft import LoraConfig
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as TARGETS_BY_MODEL_TYPE

    if type(config) is not LoraConfig:
        raise InputError(f"peft_config cannot be a {type(config).__name__}.\nGive a peft.LoraConfig.")
    default = LoraConfig()
    for name in (field.name for field in dataclasses.fields(config)):
        value, usual = getattr(config, name), getattr(default, name)
        if name not in _TRANSLATED | _IGNORED and value != usual and (value or usual or value == 0):
            raise _refusal(name, value, _REMEDIES.get(name, "Leave it out"))
    if config.task_type not in (None, "CAUSAL_LM", "FEATURE_EXTRACTION"):
        raise _refusal("task_type", config.task_type, 'Give "CAUSAL_LM"')

    init = "lora" if config.init_lora_weights is True else str(config.init_lora_weights).partition("_niter_")[0]
    if init not in ("lora", "gaussian", "pissa"):
        raise _refusal("init_lora_weights", config.init_lora_weights, 'Give True, "gaussian" or "pissa"')
    targets = config.target_modules or TARGETS_BY_MODEL_TYPE.get(model_type())
    if not targets or (isinstance(targets, str) and targets != "all-linear"):
        raise _refusal("target_modules", targets, 'Give a list of names, or "all-linear"')
    flags = {flag: getattr(config, field) for field, flag in _FLAG_OF_FIELD.items()}
    if init != "lora":
        # PEFT's default leaves the choice to the other settings.
        flags["init"] = init
    return flags | {"target_modules": [targets] if isinstance(targets, str) else sorted(targets)}


def check_same_adapters(config: Any, inherited: AdapterConfig) -> None:
    """Raise `InputError` if the `peft.LoraConfig` would change the rank, scale or kind of continued adapters."""
    for field, flag in _FLAG_OF_FIELD.items():
        asked, found = getattr(config, field), getattr(inherited, flag)
        if asked != found and field != "lora_dropout":
            raise InputError(
                f"peft_config has {field}={asked!r}, and the adapters of {inherited.init_from} have {found!r}.\n"
                "Leave peft_config out."
            )


def _refusal(field: str, value: Any, remedy: str) -> InputError:
    return InputError(f"peft_config has {field}={value!r}, which adaptgrit cannot honour.\n{remedy}.")
