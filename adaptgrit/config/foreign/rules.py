"""The rule for each flag of transformers, gritlm, PiSSA, Alpaca, TRL, alignment-handbook, LLaMA-Factory and ms-swift.

Each foreign flag is translated, or ignored with a note, or refused with an alternative. docs/migrating.md lists them.
"""

import json
import re
from pathlib import Path
from typing import Any

from adaptgrit.config.flags import NOT_NEGATIVE, POSITIVE, Flag
from adaptgrit.config.foreign.state import (
    Rule,
    Translation,
    count_processes,
    global_batch,
    means,
    needless,
    nothing,
    one_of,
    refused,
    same_as,
    switch,
)

_NAME_THE_DATA = "Leave it out, and name the files or Hub data sets in --train_data"
# The flags that hold out a share of the training rows.
SHARE_FLAGS = ("val_size", "split_dataset_ratio", "test_split_size")
# The keys of an entry of LLaMA-Factory's dataset_info.json that say where its rows are, or that the rows show too.
_PLAIN_INFO = {"file_name", "hf_hub_url", "ms_hub_url", "om_hub_url", "subset", "split", "formatting", "tags"}
_USUAL_TAGS = {
    *("role", "from", "content", "value", "user", "human", "assistant", "gpt"),
    *("tool", "observation", "function_call", "system"),
}
# The pairs of an entry's "columns" that adaptgrit's layouts read in the same way.
_USUAL_COLUMNS = [
    ("prompt", "instruction"),
    ("query", "input"),
    ("response", "output"),
    ("messages", "conversations"),
    *((name, name) for name in ("messages", "history", "system", "tools")),
]


def named_data(state: Translation, flag: str, value: str) -> None:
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
    if flag == "dataset_name" and _lacks_eval_data(state):
        state.put(flag, "eval_data", [f"{name}@{given.get('dataset_test_split', 'test')}"])
    if flag == "data_path" and not state.setting("chat_template"):
        state.notes.append(
            "Rows are put in the model's chat template. For Alpaca's prompt, add --chat_template alpaca."
        )


def part_of_data(state: Translation, flag: str, value: str) -> None:
    """Check that a flag which `named_data` reads comes with a flag that names the data set."""
    if not state.given.keys() & {"data_path", "dataset_name"}:
        refused("it goes with --data_path", "Write it in --train_data, as NAME:CONFIG@SPLIT")(state, flag, value)


def goes_with(*leaders: str) -> Rule:
    """Return a rule for a flag that the rule of one of `leaders` reads, and that has no effect without it."""

    def check(state: Translation, flag: str, value: str) -> None:
        if state.words.keys().isdisjoint(leaders):
            refused(f"it goes with --{leaders[0]}", "Leave it out")(state, flag, value)

    return check


def held_out_share(state: Translation, flag: str, value: str) -> None:
    """Translate the size of a held-out split into --eval_fraction, if it is a fraction and not a number of rows."""
    share = Flag(flag, float, 0, "", NOT_NEGATIVE).convert(value)
    if not share or state.overrides.get("eval_data") or "eval_fraction" in state.overrides:
        return
    if share >= 1:
        refused("rows are held out by share, not by count", "Give a fraction, such as 0.05")(state, flag, value)
    state.put(flag, "eval_fraction", value)


def listed_data(state: Translation, flag: str, value: str) -> None:
    """Translate LLaMA-Factory's and ms-swift's lists of training or held-out data sets.

    LLaMA-Factory's are names in dataset_info.json, joined by commas. ms-swift's are paths or Hub names, each of which
    may end in #COUNT to take that many random rows.
    """
    target = "train_data" if flag == "dataset" else "eval_data"
    if target in state.overrides:
        return
    index = Path(state.given.get("dataset_dir", "data"), "dataset_info.json").expanduser()
    registered = _read_index(index)
    entries, counts = [], []
    for word in (name.strip() for words in state.words[flag] for name in words.split(",") if name.strip()):
        name, count = word.rsplit("#", 1) if re.search(r"#\d+$", word) else (word, "0")
        if name.startswith("swift/self-cognition"):
            refused("its {{NAME}} and {{AUTHOR}} would not be filled in", "Give a file with those rows")(
                state, flag, name
            )
        if name in registered:
            name = _registered_entry(state, flag, name, registered[name], index)
        elif not re.search(r"[/.]", name) and not Path(name).exists():
            refused(f"it is no path, and {index} does not list it", _name_the_data(flag))(state, flag, name)
        entries.append(f"{name}[:{state.count('max_samples', 1)}]" if "max_samples" in state.words else name)
        counts.append(count)
    state.put(flag, target, entries)
    if any(map(int, counts)):
        if target == "eval_data":
            refused("held-out rows are not sampled", "Write [:COUNT] in place of #COUNT")(state, flag, value)
        state.put(flag, "source_max_rows", counts)


def mixer(state: Translation, flag: str, value: str) -> None:
    """Translate alignment-handbook's mapping from data sets to the share of their first rows that is trained on."""
    shares = _parse_json(value)
    if not isinstance(shares, dict) or not shares:
        refused("it is no mapping from data sets to shares", _NAME_THE_DATA)(state, flag, value)
    splits = state.words.get("dataset_splits", ["train", "test"])
    if unknown := [split for split in splits if "train" not in split and "test" not in split]:
        refused("it is named neither train nor test", "Leave it out")(state, "dataset_splits", unknown[0])
    entries = []
    for name, share in shares.items():
        percent = round(100 * Flag(flag, float, 1, "", POSITIVE).convert(share), 6)
        if percent > 100 or not percent.is_integer():
            refused("a share is a whole percentage up to 1", "Round it, as in 0.25")(state, flag, f"{name}: {share}")
        rows = "" if percent == 100 else f"[:{percent:.0f}%]"
        entries += [f"{name}@{split}{rows}" for split in splits if "train" in split]
    state.put(flag, "train_data", entries)
    held_out = [f"{name}@{split}" for name in shares for split in splits if "train" not in split]
    if held_out and _lacks_eval_data(state):
        state.put(flag, "eval_data", held_out)


def mixture(state: Translation, flag: str, value: str) -> None:
    """Translate TRL's list of data sets, or alignment-handbook's mapping that holds such a list under "datasets"."""
    content = _parse_json(value)
    options = dict(content) if isinstance(content, dict) else {"datasets": content}
    parts = options.pop("datasets", None)
    if not (isinstance(parts, list) and parts and all(isinstance(part, dict) for part in parts)):
        refused("it holds no list of data sets", _NAME_THE_DATA)(state, flag, value)
    if (share := options.pop("test_split_size", None)) is not None:
        held_out_share(state, "test_split_size", str(share))
    if options.pop("seed", None) is not None:
        state.notes.append(f"The seed of --{flag} is not needed: --seed decides the order and the held-out rows.")
    if options:
        refused("it has no counterpart", "Leave that key out")(state, flag, next(iter(options)))
    if "train_data" in state.overrides:
        needless("--train_data is given")(state, flag, value)
        return
    assert isinstance(parts, list)
    state.put(flag, "train_data", [_mixture_entry(state, flag, part) for part in parts])
    if any(part.get("columns") for part in parts):
        state.notes.append(f"The columns of --{flag} are not needed: the names of a row's columns decide its layout.")
    weights = [1 if part.get("weight") is None else part["weight"] for part in parts]
    if any(weight != 1 for weight in weights):
        state.put(flag, "source_weights", weights)
        state.notes.append(f"A weight of --{flag} under 1 takes another share of the rows in each epoch.")


def _mixture_entry(state: Translation, flag: str, part: dict[str, Any]) -> str:
    """Return the entry of --train_data for one data set of a mixture."""
    known = ("id", "path", "config", "name", "split", "columns", "weight")
    if unknown := [key for key, value in part.items() if key not in known and value is not None]:
        refused(f"{unknown[0]} has no counterpart", _NAME_THE_DATA)(state, flag, json.dumps(part))
    if not (name := part.get("id") or part.get("path")):
        refused("it has no id or path", _NAME_THE_DATA)(state, flag, json.dumps(part))
    return _entry(name, part.get("config") or part.get("name"), part.get("split"))


def _registered_entry(state: Translation, flag: str, name: str, info: Any, index: Path) -> str:
    """Return the file or Hub split that dataset_info.json gives for a name, unless it also changes the reading."""
    if not isinstance(info, dict) or not info.keys() & {"file_name", "hf_hub_url"}:
        refused(f"{index} gives it no file_name or hf_hub_url", _name_the_data(flag))(state, flag, name)
    unusual = [key for key, value in info.items() if value and key not in (*_PLAIN_INFO, "columns")]
    columns = info.get("columns") or {}
    if not isinstance(columns, dict) or any(pair not in _USUAL_COLUMNS for pair in columns.items()):
        unusual.append("columns")
    if unusual:
        remedy = _name_the_data(flag) + (", with --dataset_field for other columns" if "columns" in unusual else "")
        refused(f'its "{unusual[0]}" in {index} cannot be applied', remedy)(state, flag, name)
    if "hf_hub_url" in info:
        # The reader of a local file applies its tags itself.
        if not _USUAL_TAGS.issuperset(map(str, dict(info.get("tags") or {}).values())):
            refused(f'its "tags" in {index} apply to local files only', "Download its rows")(state, flag, name)
        return _entry(info["hf_hub_url"], info.get("subset"), info.get("split", "train"))
    return str(index.parent / str(info["file_name"]))


def _name_the_data(flag: str) -> str:
    return _NAME_THE_DATA if flag == "dataset" else _NAME_THE_DATA.replace("--train_data", "--eval_data")


def _entry(name: Any, config: Any, split: Any) -> str:
    """Return NAME:CONFIG@SPLIT, without the parts that are not given."""
    return f"{name}{f':{config}' if config else ''}{f'@{split}' if split else ''}"


def _lacks_eval_data(state: Translation) -> bool:
    """Return whether an evaluation strategy is on, and no other flag says which rows it evaluates."""
    given = state.given
    evaluates = (given.get("eval_strategy") or given.get("evaluation_strategy") or "no") != "no"
    has_share = any(Flag(flag, float, 0, "").convert(given.get(flag, 0)) for flag in SHARE_FLAGS)
    return evaluates and not (has_share or state.setting("eval_data") or state.setting("eval_fraction"))


def _read_index(path: Path) -> dict[str, Any]:
    """Return the entries of a dataset_info.json, or none if it cannot be read."""
    try:
        content = _parse_json(path.read_bytes())
    except OSError:
        return {}
    return content if isinstance(content, dict) else {}


def _parse_json(text: str | bytes) -> Any:
    """Return the parsed value, or None if the text is not JSON."""
    try:
        return json.loads(text)
    except ValueError:
        return None


# A --save_steps that no run reaches.
_NEVER = "1000000000"


def _batch(state: Translation, flag: str, value: str) -> None:
    """Set the global --batch_size to per-device batch size x accumulation steps x processes."""
    state.put(flag, "batch_size", global_batch(state))


def _generative_batch(state: Translation, flag: str, value: str) -> None:
    """Set the global --generative_batch_size from gritlm's per-device one.

    gritlm accumulates gradients over conversations only when it does not use gradient caching.
    """
    caches_gradients = state.is_on("negatives_cross_device") or state.is_on("no_gen_gas")
    num_steps = 1 if caches_gradients else state.count("gradient_accumulation_steps", 1)
    state.put(flag, "generative_batch_size", state.count(flag, 1) * num_steps * count_processes(state))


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
        refused(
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
            refused(f"its {key} has values of its own", "Give them as flags, and leave --deepspeed out")(
                state, flag, value
            )
        if '"WarmupLR"' in text:
            state.put(flag, "lr_scheduler_type", "constant_with_warmup")
    state.put(flag, "max_grad_norm", content.get("gradient_clipping", "auto"))


def _adapter_init(state: Translation, flag: str, value: str) -> None:
    """Translate PEFT's `init_lora_weights` into --init, unless an existing adapter is loaded."""
    if re.fullmatch(r"pissa_niter_\d+", value):
        state.notes.append(f"--{flag} {value} is taken as pissa, whose fast SVD always runs 8 power iterations.")
        value = "pissa"
    if "adapter_name_or_path" not in state.given:
        one_of(true=means("init", "lora"), gaussian=means("init", "gaussian"), pissa=means("init", "pissa"))(
            state, flag, value
        )


def _earlier_adapter(state: Translation, flag: str, value: str) -> None:
    """Translate --adapter_name_or_path into --init_from.

    The model's folder is searched first, because PiSSA's scripts name a subfolder of the residual model.
    """
    found = [path for path in (Path(state.setting("model") or "", value), Path(value)) if path.is_dir()]
    if not found:
        refused("it is no local folder", "Give the original model with --init pissa, or download the adapter")(
            state, flag, value
        )
    state.put(flag, "init_from", str(found[0]))


def _if_quantised(usual: Rule) -> Rule:
    """Return a rule that applies `usual` if the base is quantised, and otherwise ignores the flag with a note."""

    def check(state: Translation, flag: str, value: str) -> None:
        is_quantised = state.setting("bits") == 4 or state.is_on("qlora") or state.is_on("load_in_4bit")
        is_quantised = is_quantised or "4" in (state.given.get("quantization_bit"), state.given.get("quant_bits"))
        (usual if is_quantised else needless("the base is not quantised"))(state, flag, value)

    return check


def _targets(state: Translation, flag: str, value: str) -> None:
    """Translate a list of modules to adapt. LLaMA-Factory's `all` is PEFT's `all-linear`."""
    state.put(flag, "target_modules", ["all-linear"] if value == "all" else value.replace(",", " ").split())


def _only(expected: str, usual: Rule, other: Rule) -> Rule:
    """Return a rule that applies `usual` if the flag's value matches the pattern `expected`, and otherwise `other`."""
    return lambda state, flag, value: (usual if re.fullmatch(expected, value) else other)(state, flag, value)


_REPLIES = "only replies are trained on"
_TASKS = "adaptgrit trains on conversations, raw text and retrieval pairs only"
_NO_SYSTEM = refused("no system message is added to the rows", "Leave it out, and write the message into each row")
_AUTO_MEMORY = needless("memory is fitted automatically")
_UNPADDED = needless("batches are always packed, without padding or attention across rows")
_AUTO_CHOSEN = needless("processes, blocks and kernels are chosen automatically")
_ADAPTERS = needless("adapters are what is trained")
_LORA = switch(_ADAPTERS, needless("adaptgrit trains LoRA all the same"))
_NF4 = needless("4 bits are always NF4 with double quantisation")
_ONLY_NF4 = refused("4 bits are always NF4 with double quantisation", "Leave it out, or use --bits 16")
_EVAL_STRATEGY = one_of(no=_no_evaluation, steps=_evaluation_by_steps, epoch=means("eval_each_epoch", True))
_QUANT_TYPE = _if_quantised(_only("nf4", _NF4, _ONLY_NF4))
_DOUBLE_QUANT = _if_quantised(switch(_NF4, _ONLY_NF4))
_QUANT_BITS = _only("4", means("bits", "4"), refused("the base has 4 or 16 bits", "Give 4, or leave it out"))
_ADAPTERS_ONLY = refused("adaptgrit trains adapters only", "Leave it out, and raise --lora_r for more capacity")
_WHOLE_LAYERS = refused("no layer is trained whole", "Name it in --target_modules, or use --add_tokens")
_TOKENISED_AHEAD = needless("rows are tokenised once, ahead")
_LOGGED = needless("every step is logged in the run folder")
_SHUFFLED = needless("rows are always shuffled")
_TEXT_ONLY = "only the text model is trained"
_ONLY_THE_END = refused("a long row always loses its end", "Leave it out")
_PRECISIONS = {"auto": "auto", "bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}

RULES: dict[str, Rule] = {
    # transformers
    "per_device_train_batch_size": _batch,
    "gradient_accumulation_steps": _batch,
    **dict.fromkeys(
        ("per_device_eval_batch_size", "gradient_checkpointing", "gradient_checkpointing_kwargs"), _AUTO_MEMORY
    ),
    "save_strategy": one_of(steps=nothing, epoch=means("save_each_epoch", True), no=_last_save_only),
    "eval_strategy": _EVAL_STRATEGY,
    "evaluation_strategy": _EVAL_STRATEGY,
    "bf16": switch(means("dtype", "bf16")),
    "fp16": switch(means("dtype", "fp16")),
    "group_by_length": _UNPADDED,
    "resume_from_checkpoint": _resume,
    "save_only_model": needless("checkpoints are adapter-sized, and can always be resumed"),
    "save_safetensors": needless("every tensor is saved as safetensors"),
    **dict.fromkeys(("attn_implementation", "ddp_backend", "ddp_find_unused_parameters", "ddp_timeout"), _AUTO_CHOSEN),
    **dict.fromkeys(
        ("fsdp_transformer_layer_cls_to_wrap", "fsdp_config", "local_rank", "use_liger_kernel"), _AUTO_CHOSEN
    ),
    "fsdp": _fsdp,
    "deepspeed": _deepspeed,
    **dict.fromkeys(("do_train", "do_eval"), needless("the data that is given decides")),
    **dict.fromkeys(("dataloader_num_workers", "remove_unused_columns"), _TOKENISED_AHEAD),
    **dict.fromkeys(("logging_strategy", "logging_dir", "run_name"), _LOGGED),
    **dict.fromkeys(("log_level", "logging_first_step", "disable_tqdm"), _LOGGED),
    **dict.fromkeys(
        ("hub_model_id", "hub_strategy", "hub_private_repo"), needless("`adaptgrit merge --push_to_hub` uploads")
    ),
    **dict.fromkeys(
        ("load_best_model_at_end", "metric_for_best_model", "greater_is_better"),
        needless("the best checkpoint is kept beside the last, and `adaptgrit merge` takes either"),
    ),
    "data_seed": needless("--seed also decides the order of the rows"),
    "average_tokens_across_devices": needless("the loss is always a mean over all devices' tokens"),
    "torch_compile": _AUTO_CHOSEN,
    "lr_scheduler_kwargs": _only("{}", nothing, refused("the schedules take no options", "Leave it out")),
    "overwrite_output_dir": needless("a run is never overwritten"),
    "cache_dir": needless("HF_HOME says where downloads go"),
    # gritlm
    "normalized": switch(
        needless("vectors are always normalised"), refused("vectors are always normalised", "Leave it out")
    ),
    "negatives_cross_device": switch(
        needless("negatives always span the whole batch"),
        refused("negatives always span the whole batch", "Leave it out, or lower the batch"),
    ),
    "per_device_generative_bs": _generative_batch,
    **dict.fromkeys(("no_gen_gas", "no_emb_gas", "split_emb", "split_emb_full"), _AUTO_MEMORY),
    "use_unique_indices": needless("each objective always passes over all its rows before it repeats one"),
    "max_example_num_per_dataset": same_as("source_max_rows"),
    "lora": _LORA,
    "qlora": switch(means("bits", "4")),
    # PiSSA and Alpaca
    "data_path": named_data,
    "dataset_split": part_of_data,
    "sub_task": part_of_data,
    "init_lora_weights": _adapter_init,
    "init_weights": _adapter_init,
    "adapter_name_or_path": _earlier_adapter,
    "lora_rank": same_as("lora_r"),
    "model_max_length": same_as("generative_max_len"),
    "merge": same_as("merge_and_save"),
    "quant_type": _QUANT_TYPE,
    "double_quant": _DOUBLE_QUANT,
    "use_lora": _LORA,
    "full_finetune": switch(_ADAPTERS_ONLY),
    # TRL
    "dataset_name": named_data,
    "dataset_config": part_of_data,
    "dataset_train_split": part_of_data,
    "max_seq_length": same_as("generative_max_len"),
    "max_length": same_as("generative_max_len"),
    "dataset_text_field": same_as("text_field"),
    "dataset_test_split": part_of_data,
    "eos_token": needless("replies end in the template's own token, at which the merged model stops"),
    **dict.fromkeys(
        ("assistant_only_loss", "completion_only_loss"),
        switch(needless(_REPLIES), refused(_REPLIES, 'Give whole texts under "text"')),
    ),
    "push_to_hub": switch(refused("training uploads nothing", "Use `adaptgrit merge --push_to_hub OWNER/NAME`")),
    "load_in_8bit": switch(refused("the base has 4 or 16 bits", "Use --bits 4")),
    "lora_modules_to_save": _WHOLE_LAYERS,
    "packing": _UNPADDED,
    "load_in_4bit": switch(means("bits", "4")),
    "use_peft": _LORA,
    "lora_target_modules": _targets,
    "model_revision": same_as("revision"),
    "torch_dtype": one_of(**{long: means("dtype", short) for long, short in _PRECISIONS.items()}),
    "datasets": mixture,
    **dict.fromkeys(SHARE_FLAGS, held_out_share),
    "chat_template_path": same_as("chat_template"),
    "lora_task_type": _only("CAUSAL_LM", needless("the rows decide the task"), refused(_TASKS, "Leave it out")),
    "bnb_4bit_quant_type": _QUANT_TYPE,
    **dict.fromkeys(("use_bnb_nested_quant", "bnb_4bit_use_double_quant"), _DOUBLE_QUANT),
    **dict.fromkeys(("bnb_4bit_quant_storage", "bnb_4bit_compute_dtype"), needless("it follows --dtype")),
    **dict.fromkeys(("dataset_num_proc", "dataset_streaming", "streaming"), _TOKENISED_AHEAD),
    **dict.fromkeys(("padding_free", "packing_strategy", "eval_packing", "pad_token"), _UNPADDED),
    "activation_offloading": _AUTO_MEMORY,
    "pad_to_multiple_of": _UNPADDED,
    "shuffle_dataset": _SHUFFLED,
    "loss_type": _only("(chunked_)?nll", nothing, refused("the SFT loss is the cross-entropy", "Leave it out")),
    "truncation_mode": _only("keep_start", nothing, _ONLY_THE_END),
    # alignment-handbook
    "dataset_mixer": mixer,
    "dataset_splits": goes_with("dataset_mixer"),
    "dataset_mixture": mixture,
    "preprocessing_num_workers": _TOKENISED_AHEAD,
    "use_flash_attention_2": _AUTO_CHOSEN,
    "tokenizer_name_or_path": refused("the tokenizer is the model's", "Leave it out"),
    "auto_insert_empty_system_msg": switch(_NO_SYSTEM),
    # LLaMA-Factory and ms-swift
    "stage": _only("sft", needless("the rows decide the task"), refused(_TASKS, "Leave it out for SFT or raw text")),
    **dict.fromkeys(("finetuning_type", "train_type", "tuner_type"), _only("lora", _ADAPTERS, _ADAPTERS_ONLY)),
    **dict.fromkeys(("dataset", "eval_dataset", "val_dataset"), listed_data),
    **dict.fromkeys(("dataset_dir", "max_samples"), goes_with("dataset", "eval_dataset")),
    "cutoff_len": same_as("generative_max_len"),
    "lora_target": _targets,
    **dict.fromkeys(("additional_target", "modules_to_save"), _WHOLE_LAYERS),
    "pissa_init": switch(means("init", "pissa")),
    **dict.fromkeys(("quantization_bit", "quant_bits"), _QUANT_BITS),
    **dict.fromkeys(("quantization_method", "quant_method"), _if_quantised(_only("bnb|bitsandbytes", _NF4, _ONLY_NF4))),
    "quantization_type": _QUANT_TYPE,
    "double_quantization": _DOUBLE_QUANT,
    "template": needless("rows are put in the model's chat template, unless --chat_template names another"),
    **dict.fromkeys(("system", "default_system"), _NO_SYSTEM),
    "train_on_prompt": switch(refused(_REPLIES, "Leave it out")),
    "mask_history": switch(refused("every reply is trained on", 'Leave it out, and give earlier replies "weight": 0')),
    "use_hf": needless("names are always looked up on the Hugging Face Hub"),
    **dict.fromkeys(("flash_attn", "attn_impl", "enable_liger_kernel", "use_unsloth"), _AUTO_CHOSEN),
    "neat_packing": _UNPADDED,
    "overwrite_cache": needless("rows are tokenised again whenever they change"),
    **dict.fromkeys(("plot_loss", "include_num_input_tokens_seen", "add_version"), _LOGGED),
    "pissa_iter": needless("PiSSA's fast SVD always runs 8 power iterations"),
    "pissa_convert": needless("the exported adapter is always converted to plain LoRA"),
    **dict.fromkeys(("model_author", "model_name"), needless("it only fills in ms-swift's self-cognition data set")),
    **dict.fromkeys(("tuner_backend", "use_logits_to_keep", "model_type", "check_model"), _AUTO_CHOSEN),
    **dict.fromkeys(("use_unsloth_gc", "disable_gradient_checkpointing"), _AUTO_MEMORY),
    **dict.fromkeys(("load_from_cache_file", "lazy_tokenize"), _TOKENISED_AHEAD),
    **dict.fromkeys(("lora_dtype", "pure_bf16", "upcast_layernorm"), needless("adapters are always kept in fp32")),
    **dict.fromkeys(
        ("freeze_vision_tower", "freeze_multi_modal_projector", "freeze_vit", "freeze_aligner"),
        switch(needless(_TEXT_ONLY), refused(_TEXT_ONLY, "Leave it out")),
    ),
    "dataset_shuffle": _SHUFFLED,
    "lora_bias": _only("none", nothing, refused("no bias is trained", "Leave it out")),
    "loss_scale": _only("default", nothing, refused("every reply is trained on", 'Give other replies "weight": 0')),
    "truncation_strategy": _only("right", nothing, _ONLY_THE_END),
    "enable_thinking": needless("thinking is on for each reply that has reasoning"),
    "resize_vocab": switch(refused("only named tokens are added", "Use --add_tokens")),
    "use_fast_tokenizer": needless("the fast tokenizer is always used"),
    "predict_with_generate": switch(refused("training scores the loss", "Use `adaptgrit eval --match` afterwards")),
    "mix_strategy": _only("concat", nothing, refused("the data sets are shuffled together", "Use --source_weights")),
    "strict": switch(nothing, needless("a bad row stops the run, unless you pass --skip_bad_rows")),
    "create_new_adapter": switch(refused("the earlier adapter is trained further", "Merge it, and train on that")),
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
