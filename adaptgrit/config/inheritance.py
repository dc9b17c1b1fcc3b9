"""Reads the settings that a run inherits from --init_from. They are defaults, which any flag overrides."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from adaptgrit.config.flags import convert_values, flags_of
from adaptgrit.config.run_format import (
    ADAPTER_FOLDER,
    MANIFEST_FILE,
    PEFT_CONFIG,
    PEFT_PREFIX,
    PEFT_RESIDUAL_REVISION,
    PEFT_SINK_KEY,
    PEFT_TOKENS_KEY,
    PEFT_WEIGHTS,
    RECORD_FILE,
    read_records,
)
from adaptgrit.config.settings import AdapterConfig, TrainConfig
from adaptgrit.utils.errors import InputError, summarise

_WAY_OF_EMBEDDING = {
    *("attn", "pooling_method", "embedding_template", "temperature", "matryoshka_dims", "pool_instruction"),
    *("query_instruction", "passage_instruction", "instruction_separator", "query_max_len", "passage_max_len"),
}
_INHERITED_FROM_RUN = {
    *flags_of(AdapterConfig).keys() - {"init_from"},
    *("model", "revision", "bits", "learning_rate", "attention_sink", "generative_max_len", *_WAY_OF_EMBEDDING),
    # These decide which examples the parent's rows give. The flags that name columns are for its files alone.
    *("data_encoding", "ignore_columns", "score_threshold", "eval_fraction"),
    *("distractor_fraction", "abstain_fraction", "count_unanswerable", "num_sources", "split_special_tokens"),
}
# A PEFT adapter continues at a low learning rate: whatever its label, its factors may be as large as PiSSA's.
_PEFT_RATE = 2e-4
# PEFT options that are refused, because the loaded adapter would compute something different from what PEFT does.
_UNSUPPORTED = ("modules_to_save", "lora_bias", "layer_replication", "alora_invocation_tokens", "use_qalora")


def inherited_settings(name: str, model: str | None) -> dict[str, Any]:
    """Return the typed settings to inherit from the run, checkpoint or PEFT adapter in the folder `name`.

    `model` is the user's --model, if any. If it differs from the recorded one, the revision is not inherited.
    """
    folder = Path(name).expanduser()
    try:
        if (folder / MANIFEST_FILE).is_file():
            values = _run_settings(folder)
        elif (folder / PEFT_CONFIG).is_file():
            values = _peft_settings(folder) | _residual_base(folder, model)
            if run := run_of_adapter(folder):
                # The adapter is for the unquantised base, and has a rank of its own.
                values |= {key: value for key, value in _run_settings(run).items() if key in _WAY_OF_EMBEDDING}
        else:
            raise InputError(
                f"--init_from {name} is neither a run nor a PEFT adapter.\n"
                "Give a local folder; fetch an adapter from the Hub with `hf download NAME --local-dir FOLDER`."
            )
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
        raise InputError(
            f"--init_from {name} cannot be read ({summarise(error)}).\nCopy it again, as safetensors."
        ) from None
    if model not in (None, values["model"]):
        values["revision"] = None
    return convert_values(values, TrainConfig)


def run_of_adapter(folder: Path) -> Path | None:
    """Return the run whose own adapter folder this is, if it is one."""
    folder = folder.absolute()
    return folder.parent if folder.name == ADAPTER_FOLDER and folder.with_name(MANIFEST_FILE).is_file() else None


def embedding_settings_of_merge(folder: Path) -> dict[str, Any]:
    """Return the typed settings with which a merged folder embeds, or {} if it is no merge or never learned to."""
    path = folder / RECORD_FILE
    if not path.is_file():
        return {}
    try:
        record = json.loads(path.read_bytes())
        if record["mode"] == "generative":
            return {}
        values = {key: record[key] for key in _WAY_OF_EMBEDDING if key in record}
        values["split_special_tokens"] = record.get("split_special_tokens", False)
        values |= _instructions_in_use({"settings": record, "prompts": record["prompts"]})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({summarise(error)}).\nMerge again, or remove the file.") from None
    return convert_values(values, TrainConfig)


def _run_settings(folder: Path) -> dict[str, Any]:
    manifest = read_records(folder)
    settings = manifest["settings"] | _instructions_in_use(manifest)
    embeds = settings["mode"] != "generative" or manifest["lineage"]["inherits"]["embedding"]
    if settings["attention_sink"] == "off" and (not embeds or settings["attn"] == "cccc"):
        # That run had no bidirectional vectors, so the question is still open.
        settings["attention_sink"] = "auto"
    return {key: settings[key] for key in _INHERITED_FROM_RUN.difference(manifest["not_inherited"]) if key in settings}


def _instructions_in_use(manifest: dict[str, Any]) -> dict[str, str]:
    """Return the instruction flags that give a run's prompts, which may have come from its rows."""
    settings = manifest["settings"]

    def instruction_of(prompt: str) -> str:
        if settings["embedding_template"] == "gritlm":
            return prompt.removeprefix("<|user|>\n").removesuffix("<|embed|>\n").removesuffix("\n")
        separator = settings["instruction_separator"]
        return prompt.removesuffix("\n" if separator is None else separator)

    roles = {"query_instruction": "query", "passage_instruction": "document"}
    return {flag: instruction_of(manifest["prompts"][role]) for flag, role in roles.items()}


def _residual_base(folder: Path, model: str | None) -> dict[str, Any]:
    """Return the base model's settings for a `pissa_init` or `loftq_init` adapter, or {} for any other.

    PiSSA's and LoftQ's scripts save such an adapter inside its residual model's folder and label it as plain LoRA,
    although it is valid only on that model.
    """
    if not folder.resolve().name.endswith(("pissa_init", "loftq_init")):
        return {}
    residual = folder.resolve().parent
    if not (residual / "config.json").is_file() or (model and Path(model).expanduser().resolve() != residual):
        raise InputError(
            f"{folder} belongs to the residual model that it was saved in, and would be wrong on any other.\n"
            "Give that as --model, or the original with --init pissa."
        )
    return {"model": str(residual), "revision": None}


def _peft_settings(folder: Path) -> dict[str, Any]:
    """Translate a PEFT adapter's config into flags. Raise `InputError` if adaptgrit cannot continue training it."""
    config = json.loads((folder / PEFT_CONFIG).read_bytes())
    init = config.get("init_lora_weights", True)
    if init not in (True, False, "gaussian", "eva", "orthogonal"):
        raise InputError(
            f"{folder} was made with init_lora_weights={init!r}, so it belongs to an altered base.\n"
            "Convert it to plain LoRA with PEFT first."
        )
    if config.get("revision") == PEFT_RESIDUAL_REVISION:
        raise InputError(
            f"{folder} belongs to the weights that load_peft_model made for it, and would be wrong on the base.\n"
            "Load that model again, call its load_adapter with this folder, and pass it to adaptgrit.save_run."
        )
    unsupported = [key for key in _UNSUPPORTED if config.get(key)]
    if config.get("bias", "none") != "none":
        unsupported.append("bias")
    if config["peft_type"] != "LORA" or unsupported:
        what = unsupported[0] if unsupported else config["peft_type"]
        raise InputError(
            f"{folder} uses {what}, which adaptgrit cannot continue.\nMerge it with PEFT, and train on that."
        )
    with safe_open(folder / PEFT_WEIGHTS, "numpy") as file:
        keys, metadata = file.keys(), file.metadata() or {}
    if config.get("trainable_token_indices") and PEFT_TOKENS_KEY not in metadata:
        raise InputError(
            f"{folder} uses trainable_token_indices, which adaptgrit can continue only in its own adapters.\n"
            "Merge it with PEFT, and train on that."
        )
    parameters = config.get("target_parameters") or []
    if other := next((name for name in parameters if "experts." not in name), None):
        raise InputError(
            f"{folder} adapts {other}, and of bare parameters adaptgrit adapts only the experts, never a router.\n"
            "Merge it with PEFT, and train on that."
        )
    layers = sorted({key.removeprefix(PEFT_PREFIX).partition(".lora_")[0] for key in keys if ".lora_" in key})
    # PEFT stores the adapter of a parameter under the name of its module.
    layers = [layer for layer in layers if not (parameters and layer.endswith((".experts", ".base_layer")))]
    is_by_name = isinstance(config["target_modules"], list) and not (
        config.get("layers_to_transform") is not None or config.get("exclude_modules")
    )
    # Drop target names that match no layer, which PEFT ignores too.
    names = (
        [name for name in config["target_modules"] if any(f".{layer}".endswith(f".{name}") for layer in layers)]
        if is_by_name
        # A wrapper has another prefix than its text model, on which the adapter may have been made.
        else [layer.removeprefix("model.") for layer in layers]
    )
    values = {key: config.get(key) for key in ("revision", "lora_alpha", "lora_dropout", "use_rslora", "use_dora")}
    values |= {"lora_r": config["r"], "attention_sink": "off"}
    if PEFT_SINK_KEY in metadata:
        alpha = config["lora_alpha"] / config["r"] * (config["r"] - 1)
        values |= {"lora_r": config["r"] - 1, "lora_alpha": alpha, "attention_sink": "keep"}
    return values | {
        "model": config.get("base_model_name_or_path"),
        "target_modules": sorted([*names, *parameters]),
        "add_tokens": json.loads(metadata.get(PEFT_TOKENS_KEY, "[]")),
        "learning_rate": _PEFT_RATE,
    }
