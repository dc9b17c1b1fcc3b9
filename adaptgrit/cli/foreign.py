"""The flags of transformers, gritlm, PiSSA, Alpaca and TRL, as adaptgrit's own. docs/migrating.md lists them.

Each is honoured, or noted as needless, or refused with the alternative.
"""

import json
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from adaptgrit.config.files import read_named_config
from adaptgrit.config.flags import NOT_NEGATIVE, POSITIVE, Flag, flags_of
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
    """`values` are the native flags so far, and `given` the foreign ones; `beneath` are those of --config."""

    values: dict[str, Any]
    given: dict[str, str]
    beneath: dict[str, Any]
    notes: list[str] = field(default_factory=list)

    def put(self, flag: str, name: str, value: Any) -> None:
        declared = flags_of(TrainConfig)[name]
        if value == "auto":
            return
        if self.values.get(name, "auto") != "auto" and declared.convert(self.values[name]) != declared.convert(value):
            raise InputError(
                f"--{flag} means --{name} {_words(value)}, but that is {_words(self.values[name])}.\nKeep one."
            )
        self.values[name] = value

    def setting(self, name: str) -> Any:
        return flags_of(TrainConfig)[name].convert(self.values[name]) if name in self.values else self.beneath.get(name)

    def is_on(self, flag: str) -> bool:
        return flag in self.given and Flag(flag, bool, False, "").convert(self.given[flag])

    def count(self, flag: str, default: int) -> int:
        return Flag(flag, int, default, "", POSITIVE).convert(self.given.get(flag, default))


# Takes the translation, the flag's name and its value.
Rule = Callable[[Translation, str, str], None]


def _same_as(name: str) -> Rule:
    return lambda done, flag, value: done.put(flag, name, value)


def _means(name: str, value: Any) -> Rule:
    return lambda done, flag, _: done.put(flag, name, value)


def _needless(reason: str) -> Rule:
    return lambda done, flag, _: done.notes.append(f"--{flag} is not needed: {reason}.")


def _refused(cause: str, remedy: str) -> Rule:
    def refuse(done: Translation, flag: str, value: str) -> None:
        raise InputError(f"--{flag} {value} cannot be honoured: {cause}.\n{remedy}.")

    return refuse


def _nothing(done: Translation, flag: str, value: str) -> None:
    """For a value that is the default here too, or that another flag's rule reads."""


def _switch(on: Rule, off: Rule = _nothing) -> Rule:
    return lambda done, flag, value: (on if done.is_on(flag) else off)(done, flag, value)


def _one_of(**rules: Rule) -> Rule:
    return lambda done, flag, value: rules.get(
        value.lower(), _refused("it has no counterpart", f"Use {' or '.join(rules)}")
    )(done, flag, value)


def _only(usual: float) -> Rule:
    def check(done: Translation, flag: str, value: str) -> None:
        if Flag(flag, float, usual, "", NOT_NEGATIVE).convert(value) != usual:
            _refused(f"it is fixed at {usual:g}", "Leave it out")(done, flag, value)

    return check


def _batch(done: Translation, flag: str, value: str) -> None:
    per_device, num_steps = done.count("per_device_train_batch_size", 8), done.count("gradient_accumulation_steps", 1)
    done.put(flag, "batch_size", per_device * num_steps * _num_processes(done))


def _generative_batch(done: Translation, flag: str, value: str) -> None:
    """gritlm accumulates conversations only where it does not cache gradients."""
    caches = done.is_on("negatives_cross_device") or done.is_on("no_gen_gas")
    num_steps = 1 if caches else done.count("gradient_accumulation_steps", 1)
    done.put(flag, "generative_batch_size", done.count(flag, 1) * num_steps * _num_processes(done))


def _num_processes(done: Translation) -> int:
    if place := find_placement():
        return place.size
    if wanted := done.setting("num_processes"):
        return wanted
    import torch

    return max(1, torch.cuda.device_count())


def _no_scoring(done: Translation, flag: str, value: str) -> None:
    done.values["eval_steps"] = "none"


def _scoring_by_steps(done: Translation, flag: str, value: str) -> None:
    if not done.setting("eval_steps"):
        done.values["eval_steps"] = str(done.setting("logging_steps") or 500)


def _last_save_only(done: Translation, flag: str, value: str) -> None:
    done.values["save_steps"] = _NEVER
    done.values.setdefault("save_minutes", "0")


def _resume(done: Translation, flag: str, value: str) -> None:
    if value.lower() in ("false", "none"):
        return
    run = Path(done.setting("output_dir") or "").expanduser()
    newest = sorted(run.glob("checkpoint-*[0-9]"), key=lambda path: (len(path.name), path.name))[-1:]
    if value.lower() != "true" and Path(value).expanduser().resolve() not in (
        path.resolve() for path in (run, *newest)
    ):
        _refused(
            "a run resumes from the newest checkpoint in its --output_dir",
            "Pass --resume, or start a new run with --init_from",
        )(done, flag, value)
    done.put(flag, "resume", True)


def _fsdp(done: Translation, flag: str, value: str) -> None:
    if value.strip().lower() not in ("", "false"):
        done.put(flag, "parallel", "replicate" if re.search("no_shard|shard_grad_op", value) else "shard")
    if "offload" in value:
        done.notes.append("--fsdp offload is not needed: the fit decides what goes to the host.")


def _deepspeed(done: Translation, flag: str, value: str) -> None:
    done.notes.append("--deepspeed is not needed: the base is sharded if it would not fit, and the rest is small.")
    try:
        content = dict(json.loads(value if value.lstrip().startswith("{") else Path(value).read_bytes()))
    except (OSError, ValueError, TypeError):
        done.notes.append(f"{value} cannot be read, so any optimizer or schedule in it is not applied.")
        return
    for key in ("optimizer", "scheduler", "train_batch_size", "gradient_accumulation_steps"):
        text = f" {json.dumps(content.get(key))}"
        if re.search(r'[ \[]-?\d|"type": "(?!AdamW?"|WarmupLR"|WarmupDecayLR")', text, re.IGNORECASE):
            _refused(f"its {key} has values of its own", "Give them as flags, and leave --deepspeed out")(
                done, flag, value
            )
        if '"WarmupLR"' in text:
            done.put(flag, "lr_scheduler_type", "constant_with_warmup")
    done.put(flag, "max_grad_norm", content.get("gradient_clipping", "auto"))


def _data(done: Translation, flag: str, value: str) -> None:
    given = done.given
    name = value + (f":{given['dataset_config']}" if "dataset_config" in given else "")
    split = given.get("dataset_split") or given.get("dataset_train_split")
    # PiSSA's tasks are folders, each with a number of rows to take.
    tasks = [task.partition(":") for task in given.get("sub_task", "").split()]
    files = [f"{name}/{task}/{split or 'train'}.json" + f"[:{count}]" * bool(count) for task, _, count in tasks]
    done.put(flag, "train_data", files or [name + (f"@{split}" if split else "")])
    scores = (given.get("eval_strategy") or given.get("evaluation_strategy") or "no") != "no"
    if flag == "dataset_name" and scores and not (done.setting("eval_data") or done.setting("eval_fraction")):
        done.put(flag, "eval_data", [f"{name}@{given.get('dataset_test_split', 'test')}"])
    if flag == "data_path" and not done.setting("chat_template"):
        done.notes.append("Rows are put in the model's chat template. For Alpaca's prompt, add --chat_template alpaca.")


def _part_of_data(done: Translation, flag: str, value: str) -> None:
    if not done.given.keys() & {"data_path", "dataset_name"}:
        _refused("it goes with --data_path", "Write it in --train_data, as NAME:CONFIG@SPLIT")(done, flag, value)


def _start(done: Translation, flag: str, value: str) -> None:
    if re.fullmatch(r"pissa_niter_\d+", value):
        done.notes.append(f"--{flag} {value} is taken as pissa, whose fast SVD always runs 8 power iterations.")
        value = "pissa"
    if "adapter_name_or_path" not in done.given:
        _one_of(true=_means("init", "lora"), gaussian=_means("init", "gaussian"), pissa=_means("init", "pissa"))(
            done, flag, value
        )


def _earlier_adapter(done: Translation, flag: str, value: str) -> None:
    """PiSSA's scripts name a folder inside a residual model."""
    found = [path for path in (Path(done.setting("model") or "", value), Path(value)) if path.is_dir()]
    if not found:
        _refused("it is no local folder", "Give the original model with --init pissa, or download the adapter")(
            done, flag, value
        )
    done.put(flag, "init_from", str(found[0]))


def _quantising(usual: Rule) -> Rule:
    def check(done: Translation, flag: str, value: str) -> None:
        is_quantised = done.setting("bits") == 4 or done.is_on("qlora") or done.is_on("load_in_4bit")
        (usual if is_quantised else _needless("the base is not quantised"))(done, flag, value)

    return check


_REPLIES = "only replies are trained on"
_FITTED = _needless("memory is fitted automatically")
_UNPADDED = _needless("batches are always packed, without padding or attention across rows")
_SELF_SET = _needless("processes, blocks and kernels are chosen automatically")
_LORA = _switch(_needless("adapters are what is trained"), _needless("adaptgrit trains LoRA all the same"))
_NF4 = _needless("4 bits are always NF4 with double quantisation")
_ONLY_NF4 = _refused("4 bits are always NF4 with double quantisation", "Leave it out, or use --bits 16")
_SCORING = _one_of(no=_no_scoring, steps=_scoring_by_steps, epoch=_means("eval_each_epoch", True))
_PRECISIONS = {"auto": "auto", "bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}

RULES: dict[str, Rule] = {
    # transformers
    "per_device_train_batch_size": _batch,
    "gradient_accumulation_steps": _batch,
    **dict.fromkeys(("per_device_eval_batch_size", "gradient_checkpointing", "gradient_checkpointing_kwargs"), _FITTED),
    "save_strategy": _one_of(steps=_nothing, epoch=_means("save_each_epoch", True), no=_last_save_only),
    "eval_strategy": _SCORING,
    "evaluation_strategy": _SCORING,
    "bf16": _switch(_means("dtype", "bf16")),
    "fp16": _switch(_means("dtype", "fp16")),
    "group_by_length": _UNPADDED,
    "resume_from_checkpoint": _resume,
    "save_only_model": _needless("checkpoints are adapter-sized, and can always be resumed"),
    "save_safetensors": _needless("every tensor is saved as safetensors"),
    **dict.fromkeys(("attn_implementation", "ddp_backend", "ddp_find_unused_parameters", "ddp_timeout"), _SELF_SET),
    **dict.fromkeys(("fsdp_transformer_layer_cls_to_wrap", "fsdp_config", "local_rank", "use_liger_kernel"), _SELF_SET),
    "fsdp": _fsdp,
    "deepspeed": _deepspeed,
    "adam_beta1": _only(0.9),
    "adam_beta2": _only(0.999),
    "adam_epsilon": _only(1e-8),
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
    **dict.fromkeys(("no_gen_gas", "no_emb_gas", "split_emb", "split_emb_full"), _FITTED),
    "use_unique_indices": _needless("each objective always passes over all its rows before it repeats one"),
    "max_example_num_per_dataset": _same_as("source_max_rows"),
    "lora": _LORA,
    "qlora": _switch(_means("bits", "4")),
    # PiSSA and Alpaca
    "data_path": _data,
    "dataset_split": _part_of_data,
    "sub_task": _part_of_data,
    "init_lora_weights": _start,
    "init_weights": _start,
    "adapter_name_or_path": _earlier_adapter,
    "lora_rank": _same_as("lora_r"),
    "model_max_length": _same_as("generative_max_len"),
    "merge": _same_as("merge_and_save"),
    "quant_type": _quantising(lambda done, flag, value: (_NF4 if value == "nf4" else _ONLY_NF4)(done, flag, value)),
    "double_quant": _quantising(_switch(_NF4, _ONLY_NF4)),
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
    "lora_target_modules": lambda done, flag, value: done.put(flag, "target_modules", value.split()),
    "model_revision": _same_as("revision"),
    "torch_dtype": _one_of(**{long: _means("dtype", short) for long, short in _PRECISIONS.items()}),
}

# Other tools' values for flags that adaptgrit has too.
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
    """The native arguments, and the lines to show. A native command line comes back as it is, with none."""
    given = {name: " ".join(words) if words else "True" for name, words in arguments.items() if name in RULES}
    native = {name: value for name, value in arguments.items() if name not in RULES and value is not None}
    done = Translation(dict(native), given, read_named_config(native.get("config")))
    _respell(done.values)
    for flag, value in given.items():
        RULES[flag](done, flag, value)
    _respell(done.values)
    if not given and done.values == native:
        return arguments, []
    _apply_their_defaults(done)
    if given and "resume" not in native and not _ADAPTER_FLAGS & {*given, *done.values}:
        done.notes.append("The command names no adapter, so it trains LoRA, and not the whole model.")
    words = [f"--{name} {_words(value)}" for name, value in done.values.items() if name != "as_json"]
    return done.values, [*done.notes, f"In adaptgrit's own flags: {' '.join(words)}"]


def _apply_their_defaults(done: Translation) -> None:
    if done.given.keys() & _GRITLM_FLAGS:
        if "passage_max_len" in done.values and not done.setting("generative_max_len"):
            done.values["generative_max_len"] = done.values["passage_max_len"]
        if not done.setting("chat_template"):
            done.notes.append("Prompts are in the model's format. For gritlm's, add --chat_template gritlm.")
        if done.setting("loss_gen_factor") is None and done.setting("mode") not in ("embedding", "generative"):
            done.notes.append("The two losses are balanced. For gritlm's plain sum, add --loss_gen_factor 1.")
    if done.given.keys() & {"bf16", "fp16"} and not done.setting("dtype"):
        done.notes.append("Half precision is still used on a GPU. For fp32, add --dtype fp32.")


def _respell(values: dict[str, Any]) -> None:
    for name, synonyms in SYNONYMS.items():
        if values.get(name) in synonyms:
            values[name] = synonyms[values[name]]
    names = [name for entry in values.pop("target_modules", []) for name in re.split(r"[,\s]+", entry) if name]
    if names:
        values["target_modules"] = names
    if values.get("report_to") == ["all"]:
        values["report_to"] = ["tensorboard", "wandb"]
    # transformers reads a fraction as a share of the run, and 0 as unset.
    if re.fullmatch(r"0?\.\d+", values.get("warmup_steps", "")):
        values["warmup_ratio"] = values.pop("warmup_steps")
    elif values.get("warmup_steps") == "0" and "warmup_ratio" in values:
        del values["warmup_steps"]


def _words(value: Any) -> str:
    return shlex.join(map(str, value if isinstance(value, list) else [value]))
