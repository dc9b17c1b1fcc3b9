"""Translates the flags of transformers, gritlm, PiSSA, Alpaca and TRL into adaptgrit's native flags.

Each foreign flag is translated, or ignored with a note, or refused with an alternative. docs/migrating.md lists them.
"""

import json
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from adaptgrit.config.files import read_named_config
from adaptgrit.config.flags import POSITIVE, Flag, flags_of
from adaptgrit.config.settings import TrainConfig
from adaptgrit.distributed.placement import find_placement
from adaptgrit.errors import InputError

_GRITLM_FLAGS = {
    "normalized",
    "negatives_cross_device",
    "per_device_generative_bs",
    "use_unique_indices",
    "lora",
    "qlora",
}
# A --save_steps that no run reaches.
_NEVER = "1000000000"
_ADAPTER_FLAGS = {
    "init",
    "init_from",
    "lora_r",
    "lora",
    "qlora",
    "use_lora",
    "use_peft",
    "init_weights",
    "config",
}


@dataclass
class Translation:
    """The state of translating one command line.

    `values` holds the native flags so far, `given` the foreign flags, and `from_config` the settings of --config.
    `notes` collects the lines to show to the user.
    """

    values: dict[str, Any]
    given: dict[str, str]
    from_config: dict[str, Any]
    notes: list[str] = field(default_factory=list)

    def put(self, flag: str, name: str, value: Any) -> None:
        """Set the native flag `name` for the foreign `flag`. Raise `InputError` if it is already set differently."""
        declared = flags_of(TrainConfig)[name]
        if value == "auto":
            return
        if self.values.get(name, "auto") != "auto" and declared.convert(self.values[name]) != declared.convert(value):
            wanted, current = _shell_quoted(value), _shell_quoted(self.values[name])
            raise InputError(f"--{flag} means --{name} {wanted}, but that is {current}.\nKeep one.")
        self.values[name] = value

    def setting(self, name: str) -> Any:
        """Return a native flag's typed value from the command line, or else from --config, or else None."""
        return (
            flags_of(TrainConfig)[name].convert(self.values[name])
            if name in self.values
            else self.from_config.get(name)
        )

    def is_on(self, flag: str) -> bool:
        """Return whether a foreign boolean flag was given and is true."""
        return flag in self.given and Flag(flag, bool, False, "").convert(self.given[flag])

    def count(self, flag: str, default: int) -> int:
        """Return a foreign flag's value as a positive integer, or `default` if it was not given."""
        return Flag(flag, int, default, "", POSITIVE).convert(self.given.get(flag, default))


# Handles one foreign flag. Called with the translation, the flag's name and its value.
Rule = Callable[[Translation, str, str], None]


def _same_as(name: str) -> Rule:
    """Return a rule that passes the flag's value on to the native flag `name`."""
    return lambda state, flag, value: state.put(flag, name, value)


def _means(name: str, value: Any) -> Rule:
    """Return a rule that sets the native flag `name` to a fixed value."""
    return lambda state, flag, _: state.put(flag, name, value)


def _needless(reason: str) -> Rule:
    """Return a rule that ignores the flag, with a note that says why."""
    return lambda state, flag, _: state.notes.append(f"--{flag} is not needed: {reason}.")


def _refused(cause: str, remedy: str) -> Rule:
    """Return a rule that raises `InputError`."""

    def refuse(state: Translation, flag: str, value: str) -> None:
        raise InputError(f"--{flag} {value} cannot be honoured: {cause}.\n{remedy}.")

    return refuse


def _nothing(state: Translation, flag: str, value: str) -> None:
    """Do nothing: the value is adaptgrit's default too, or another flag's rule reads it."""


def _switch(on: Rule, off: Rule = _nothing) -> Rule:
    """Return a rule for a boolean flag, which applies `on` or `off`."""
    return lambda state, flag, value: (on if state.is_on(flag) else off)(state, flag, value)


def _one_of(**rules: Rule) -> Rule:
    """Return a rule that applies the rule named by the flag's value, and refuses any other value."""
    return lambda state, flag, value: rules.get(
        value.lower(), _refused("it has no counterpart", f"Use {' or '.join(rules)}")
    )(state, flag, value)


def _batch(state: Translation, flag: str, value: str) -> None:
    """Set the global --batch_size to per-device batch size x accumulation steps x processes."""
    per_device, num_steps = state.count("per_device_train_batch_size", 8), state.count("gradient_accumulation_steps", 1)
    state.put(flag, "batch_size", per_device * num_steps * _num_processes(state))


def _generative_batch(state: Translation, flag: str, value: str) -> None:
    """Set the global --generative_batch_size from gritlm's per-device one.

    gritlm accumulates gradients over conversations only when it does not use gradient caching.
    """
    caches_gradients = state.is_on("negatives_cross_device") or state.is_on("no_gen_gas")
    num_steps = 1 if caches_gradients else state.count("gradient_accumulation_steps", 1)
    state.put(flag, "generative_batch_size", state.count(flag, 1) * num_steps * _num_processes(state))


def _num_processes(state: Translation) -> int:
    """Return the launcher's world size, or else --num_processes, or else the number of GPUs (at least 1)."""
    if place := find_placement():
        return place.size
    if wanted := state.setting("num_processes"):
        return wanted
    import torch

    return max(1, torch.cuda.device_count())


def _no_evaluation(state: Translation, flag: str, value: str) -> None:
    state.values["eval_steps"] = "none"


def _evaluation_by_steps(state: Translation, flag: str, value: str) -> None:
    if not state.setting("eval_steps"):
        state.values["eval_steps"] = str(state.setting("logging_steps") or 500)


def _last_save_only(state: Translation, flag: str, value: str) -> None:
    state.values["save_steps"] = _NEVER
    state.values.setdefault("save_minutes", "0")


def _resume(state: Translation, flag: str, value: str) -> None:
    """Translate --resume_from_checkpoint, which may only name the run folder or its newest checkpoint."""
    if value.lower() in ("false", "none"):
        return
    run = Path(state.setting("output_dir") or "").expanduser()
    newest = sorted(run.glob("checkpoint-*[0-9]"), key=lambda path: (len(path.name), path.name))[-1:]
    if value.lower() != "true" and Path(value).expanduser().resolve() not in (
        path.resolve() for path in (run, *newest)
    ):
        _refused(
            "a run resumes from the newest checkpoint in its --output_dir",
            "Pass --resume, or start a new run with --init_from",
        )(state, flag, value)
    state.put(flag, "resume", True)


def _fsdp(state: Translation, flag: str, value: str) -> None:
    if value.strip().lower() not in ("", "false"):
        state.put(flag, "parallel", "replicate" if re.search("no_shard|shard_grad_op", value) else "shard")
    if "offload" in value:
        state.notes.append("--fsdp offload is not needed: the fit decides what goes to the host.")


def _deepspeed(state: Translation, flag: str, value: str) -> None:
    """Take gradient clipping and a WarmupLR schedule from a DeepSpeed config.

    Refuse a config that sets numbers of its own for the optimizer, schedule or batch, or an unsupported type.
    """
    state.notes.append("--deepspeed is not needed: the base is sharded if it would not fit, and the rest is small.")
    try:
        content = dict(json.loads(value if value.lstrip().startswith("{") else Path(value).read_bytes()))
    except (OSError, ValueError, TypeError):
        state.notes.append(f"{value} cannot be read, so any optimizer or schedule in it is not applied.")
        return
    for key in ("optimizer", "scheduler", "train_batch_size", "gradient_accumulation_steps"):
        text = f" {json.dumps(content.get(key))}"
        if re.search(r'[ \[]-?\d|"type": "(?!AdamW?"|WarmupLR"|WarmupDecayLR")', text, re.IGNORECASE):
            _refused(f"its {key} has values of its own", "Give them as flags, and leave --deepspeed out")(
                state, flag, value
            )
        if '"WarmupLR"' in text:
            state.put(flag, "lr_scheduler_type", "constant_with_warmup")
    state.put(flag, "max_grad_norm", content.get("gradient_clipping", "auto"))


def _data(state: Translation, flag: str, value: str) -> None:
    """Build --train_data, and --eval_data where TRL would evaluate, from the flags that name a data set."""
    given = state.given
    name = value + (f":{given['dataset_config']}" if "dataset_config" in given else "")
    split = given.get("dataset_split") or given.get("dataset_train_split")
    files = []
    # Each of PiSSA's sub-tasks is FOLDER or FOLDER:COUNT, where COUNT is the number of rows to take.
    for entry in given.get("sub_task", "").split():
        task, _, count = entry.partition(":")
        file = f"{name}/{task}/{split or 'train'}.json"
        files.append(f"{file}[:{count}]" if count else file)
    state.put(flag, "train_data", files or [name + (f"@{split}" if split else "")])
    evaluates = (given.get("eval_strategy") or given.get("evaluation_strategy") or "no") != "no"
    if flag == "dataset_name" and evaluates and not (state.setting("eval_data") or state.setting("eval_fraction")):
        state.put(flag, "eval_data", [f"{name}@{given.get('dataset_test_split', 'test')}"])
    if flag == "data_path" and not state.setting("chat_template"):
        state.notes.append(
            "Rows are put in the model's chat template. For Alpaca's prompt, add --chat_template alpaca."
        )


def _part_of_data(state: Translation, flag: str, value: str) -> None:
    """Check that a flag which `_data` reads comes with a flag that names the data set."""
    if not state.given.keys() & {"data_path", "dataset_name"}:
        _refused("it goes with --data_path", "Write it in --train_data, as NAME:CONFIG@SPLIT")(state, flag, value)


def _adapter_init(state: Translation, flag: str, value: str) -> None:
    """Translate PEFT's `init_lora_weights` into --init, unless an existing adapter is loaded."""
    if re.fullmatch(r"pissa_niter_\d+", value):
        state.notes.append(f"--{flag} {value} is taken as pissa, whose fast SVD always runs 8 power iterations.")
        value = "pissa"
    if "adapter_name_or_path" not in state.given:
        _one_of(true=_means("init", "lora"), gaussian=_means("init", "gaussian"), pissa=_means("init", "pissa"))(
            state, flag, value
        )


def _earlier_adapter(state: Translation, flag: str, value: str) -> None:
    """Translate --adapter_name_or_path into --init_from.

    The model's folder is searched first, because PiSSA's scripts name a subfolder of the residual model.
    """
    found = [path for path in (Path(state.setting("model") or "", value), Path(value)) if path.is_dir()]
    if not found:
        _refused("it is no local folder", "Give the original model with --init pissa, or download the adapter")(
            state, flag, value
        )
    state.put(flag, "init_from", str(found[0]))


def _if_quantised(usual: Rule) -> Rule:
    """Return a rule that applies `usual` if the base is quantised, and otherwise ignores the flag with a note."""

    def check(state: Translation, flag: str, value: str) -> None:
        is_quantised = state.setting("bits") == 4 or state.is_on("qlora") or state.is_on("load_in_4bit")
        (usual if is_quantised else _needless("the base is not quantised"))(state, flag, value)

    return check


_REPLIES = "only replies are trained on"
_AUTO_MEMORY = _needless("memory is fitted automatically")
_UNPADDED = _needless("batches are always packed, without padding or attention across rows")
_AUTO_CHOSEN = _needless("processes, blocks and kernels are chosen automatically")
_LORA = _switch(_needless("adapters are what is trained"), _needless("adaptgrit trains LoRA all the same"))
_NF4 = _needless("4 bits are always NF4 with double quantisation")
_ONLY_NF4 = _refused("4 bits are always NF4 with double quantisation", "Leave it out, or use --bits 16")
_EVAL_STRATEGY = _one_of(no=_no_evaluation, steps=_evaluation_by_steps, epoch=_means("eval_each_epoch", True))
_PRECISIONS = {"auto": "auto", "bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}

RULES: dict[str, Rule] = {
    # transformers
    "per_device_train_batch_size": _batch,
    "gradient_accumulation_steps": _batch,
    **dict.fromkeys(
        ("per_device_eval_batch_size", "gradient_checkpointing", "gradient_checkpointing_kwargs"), _AUTO_MEMORY
    ),
    "save_strategy": _one_of(steps=_nothing, epoch=_means("save_each_epoch", True), no=_last_save_only),
    "eval_strategy": _EVAL_STRATEGY,
    "evaluation_strategy": _EVAL_STRATEGY,
    "bf16": _switch(_means("dtype", "bf16")),
    "fp16": _switch(_means("dtype", "fp16")),
    "group_by_length": _UNPADDED,
    "resume_from_checkpoint": _resume,
    "save_only_model": _needless("checkpoints are adapter-sized, and can always be resumed"),
    "save_safetensors": _needless("every tensor is saved as safetensors"),
    **dict.fromkeys(("attn_implementation", "ddp_backend", "ddp_find_unused_parameters", "ddp_timeout"), _AUTO_CHOSEN),
    **dict.fromkeys(
        ("fsdp_transformer_layer_cls_to_wrap", "fsdp_config", "local_rank", "use_liger_kernel"), _AUTO_CHOSEN
    ),
    "fsdp": _fsdp,
    "deepspeed": _deepspeed,
    **dict.fromkeys(("do_train", "do_eval"), _needless("the data that is given decides")),
    **dict.fromkeys(("dataloader_num_workers", "remove_unused_columns"), _needless("rows are tokenised once, ahead")),
    **dict.fromkeys(
        ("logging_strategy", "logging_dir", "run_name"), _needless("every step is logged in the run folder")
    ),
    "overwrite_output_dir": _needless("a run is never overwritten"),
    "cache_dir": _needless("HF_HOME says where downloads go"),
    # gritlm
    "normalized": _switch(
        _needless("vectors are always normalised"), _refused("vectors are always normalised", "Leave it out")
    ),
    "negatives_cross_device": _switch(
        _needless("negatives always span the whole batch"),
        _refused("negatives always span the whole batch", "Leave it out, or lower the batch"),
    ),
    "per_device_generative_bs": _generative_batch,
    **dict.fromkeys(("no_gen_gas", "no_emb_gas", "split_emb", "split_emb_full"), _AUTO_MEMORY),
    "use_unique_indices": _needless("each objective always passes over all its rows before it repeats one"),
    "max_example_num_per_dataset": _same_as("source_max_rows"),
    "lora": _LORA,
    "qlora": _switch(_means("bits", "4")),
    # PiSSA and Alpaca
    "data_path": _data,
    "dataset_split": _part_of_data,
    "sub_task": _part_of_data,
    "init_lora_weights": _adapter_init,
    "init_weights": _adapter_init,
    "adapter_name_or_path": _earlier_adapter,
    "lora_rank": _same_as("lora_r"),
    "model_max_length": _same_as("generative_max_len"),
    "merge": _same_as("merge_and_save"),
    "quant_type": _if_quantised(lambda state, flag, value: (_NF4 if value == "nf4" else _ONLY_NF4)(state, flag, value)),
    "double_quant": _if_quantised(_switch(_NF4, _ONLY_NF4)),
    "use_lora": _LORA,
    "full_finetune": _switch(
        _refused("adaptgrit trains adapters only", "Leave it out, and raise --lora_r for more capacity")
    ),
    # TRL
    "dataset_name": _data,
    "dataset_config": _part_of_data,
    "dataset_train_split": _part_of_data,
    "max_seq_length": _same_as("generative_max_len"),
    "max_length": _same_as("generative_max_len"),
    "dataset_text_field": _same_as("text_field"),
    "dataset_test_split": _part_of_data,
    "eos_token": _needless("replies end in the template's own token, at which the merged model stops"),
    **dict.fromkeys(
        ("assistant_only_loss", "completion_only_loss"),
        _switch(_needless(_REPLIES), _refused(_REPLIES, 'Give whole texts under "text"')),
    ),
    "push_to_hub": _switch(_refused("training uploads nothing", "Use `adaptgrit merge --push_to_hub OWNER/NAME`")),
    "load_in_8bit": _switch(_refused("the base has 4 or 16 bits", "Use --bits 4")),
    "lora_modules_to_save": _refused("no layer is trained whole", "Name it in --target_modules, or use --add_tokens"),
    "packing": _UNPADDED,
    "load_in_4bit": _switch(_means("bits", "4")),
    "use_peft": _LORA,
    "lora_target_modules": lambda state, flag, value: state.put(flag, "target_modules", value.split()),
    "model_revision": _same_as("revision"),
    "torch_dtype": _one_of(**{long: _means("dtype", short) for long, short in _PRECISIONS.items()}),
}

# For flags that adaptgrit shares with other tools: their spelling of a value, and adaptgrit's.
SYNONYMS: dict[str, dict[str, str]] = {
    "attn": {"bb": "bbcc", "cc": "cccc"},
    "bits": {"32": "16"},
    "dtype": {long: short for long, short in _PRECISIONS.items() if long != short},
    "max_steps": {"-1": "none"},
    "optim": {
        **dict.fromkeys(("adamw_hf", "adamw_torch_fused", "adamw_apex_fused"), "adamw_torch"),
        **dict.fromkeys(("adamw_bnb_8bit", "adamw_torch_8bit"), "adamw_8bit"),
    },
}


def translate(arguments: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the arguments as native flags, and the notes to show to the user.

    A command line that is already native is returned unchanged, with no notes.
    """
    given = {name: " ".join(words) if words else "True" for name, words in arguments.items() if name in RULES}
    native = {name: value for name, value in arguments.items() if name not in RULES and value is not None}
    state = Translation(dict(native), given, read_named_config(native.get("config")))
    _respell(state.values)
    for flag, value in given.items():
        RULES[flag](state, flag, value)
    _respell(state.values)
    if not given and state.values == native:
        return arguments, []
    _apply_their_defaults(state)
    if given and "resume" not in native and not _ADAPTER_FLAGS & {*given, *state.values}:
        state.notes.append("The command names no adapter, so it trains LoRA, and not the whole model.")
    words = [f"--{name} {_shell_quoted(value)}" for name, value in state.values.items() if name != "as_json"]
    return state.values, [*state.notes, f"In adaptgrit's own flags: {' '.join(words)}"]


def _apply_their_defaults(state: Translation) -> None:
    """Apply the other tool's defaults where they carry over, and add a note where adaptgrit's differ."""
    if state.given.keys() & _GRITLM_FLAGS:
        if "passage_max_len" in state.values and not state.setting("generative_max_len"):
            state.values["generative_max_len"] = state.values["passage_max_len"]
        if not state.setting("chat_template"):
            state.notes.append("Prompts are in the model's format. For gritlm's, add --chat_template gritlm.")
        if state.setting("loss_gen_factor") is None and state.setting("mode") not in ("embedding", "generative"):
            state.notes.append("The two losses are balanced. For gritlm's plain sum, add --loss_gen_factor 1.")
    if state.given.keys() & {"bf16", "fp16"} and not state.setting("dtype"):
        state.notes.append("Half precision is still used on a GPU. For fp32, add --dtype fp32.")


def _respell(values: dict[str, Any]) -> None:
    """Rewrite other tools' spellings of native flags' values, in place."""
    for name, synonyms in SYNONYMS.items():
        if values.get(name) in synonyms:
            values[name] = synonyms[values[name]]
    names = [name for entry in values.pop("target_modules", []) for name in re.split(r"[,\s]+", entry) if name]
    if names:
        values["target_modules"] = names
    if values.get("report_to") == ["all"]:
        values["report_to"] = ["tensorboard", "wandb"]
    # transformers reads a fractional --warmup_steps as a ratio of the total steps, and 0 as unset.
    if re.fullmatch(r"0?\.\d+", values.get("warmup_steps", "")):
        values["warmup_ratio"] = values.pop("warmup_steps")
    elif values.get("warmup_steps") == "0" and "warmup_ratio" in values:
        del values["warmup_steps"]


def _shell_quoted(value: Any) -> str:
    """Return a value or a list of values as it would be typed in a shell."""
    return shlex.join(map(str, value if isinstance(value, list) else [value]))
