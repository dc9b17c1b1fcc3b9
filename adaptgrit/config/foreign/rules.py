"""The rule for each flag of transformers, gritlm, PiSSA, Alpaca, TRL, alignment-handbook, LLaMA-Factory and ms-swift.

Each foreign flag is translated, or ignored with a note, or refused with an alternative. docs/flags.md lists them.
"""

import json
import re
from pathlib import Path
from typing import Any

from adaptgrit.config.foreign import data_rules
from adaptgrit.config.foreign.state import Rule, Translation, refusal

# A --save_steps that no run reaches.
_NEVER = "1000000000"
_PRECISIONS = {"auto": "auto", "bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


def _same_as(name: str) -> Rule:
    """Return a rule that passes the flag's value on to the native flag `name`."""
    return lambda state, flag, value: state.put(flag, name, value)


def _means(name: str, value: Any) -> Rule:
    """Return a rule that sets the native flag `name` to a fixed value."""
    return lambda state, flag, _: state.put(flag, name, value)


def _needless(reason: str) -> Rule:
    """Return a rule that ignores the flag, with a note that says why."""
    return lambda state, flag, _: state.notes.append(f"--{flag} is not needed: {reason}.")


def _refused(cause: str, remedy: str = "Leave it out") -> Rule:
    """Return a rule that raises `InputError`."""

    def refuse(state: Translation, flag: str, value: str) -> None:
        raise refusal(flag, value, cause, remedy)

    return refuse


def _nothing(state: Translation, flag: str, value: str) -> None:
    """Do nothing: the value is adaptgrit's default too, or another flag's rule reads it."""


def _switch(on: Rule, off: Rule = _nothing) -> Rule:
    """Return a rule for a boolean flag, which applies `on` or `off`."""
    return lambda state, flag, value: (on if state.is_on(flag) else off)(state, flag, value)


def _one_of(**rules: Rule) -> Rule:
    """Return a rule that applies the rule named by the flag's value, and refuses any other value."""
    other = _refused("it has no counterpart", f"Use {' or '.join(rules)}")
    return lambda state, flag, value: rules.get(value.lower(), other)(state, flag, value)


def _only(expected: str, usual: Rule, other: Rule) -> Rule:
    """Return a rule that applies `usual` if the flag's value matches the pattern `expected`, and otherwise `other`."""
    return lambda state, flag, value: (usual if re.fullmatch(expected, value) else other)(state, flag, value)


def _always(fact: str, remedy: str = "Leave it out") -> Rule:
    """Return a rule for a boolean flag that is needless if true and refused if false, both because of `fact`."""
    return _switch(_needless(fact), _refused(fact, remedy))


def _goes_with(*leaders: str) -> Rule:
    """Return a rule for a flag that the rule of one of `leaders` reads, and that has no effect without it."""

    def check(state: Translation, flag: str, value: str) -> None:
        if state.words.keys().isdisjoint(leaders):
            raise refusal(flag, value, f"it goes with --{leaders[0]}", "Leave it out")

    return check


def _if_quantised(usual: Rule) -> Rule:
    """Return a rule that applies `usual` if the base is quantised, and otherwise ignores the flag with a note."""

    def check(state: Translation, flag: str, value: str) -> None:
        is_quantised = state.setting("bits") == 4 or state.is_on("qlora") or state.is_on("load_in_4bit")
        is_quantised = is_quantised or "4" in (state.given.get("quantization_bit"), state.given.get("quant_bits"))
        (usual if is_quantised else _needless("the base is not in 4 bits"))(state, flag, value)

    return check


def _batch(state: Translation, flag: str, value: str) -> None:
    """Set the global --batch_size to per-device batch size x accumulation steps x processes."""
    state.put(flag, "batch_size", state.global_batch())


def _generative_batch(state: Translation, flag: str, value: str) -> None:
    """Set the global --generative_batch_size from gritlm's per-device one.

    gritlm accumulates gradients over conversations only when it does not use gradient caching.
    """
    caches_gradients = state.is_on("negatives_cross_device") or state.is_on("no_gen_gas")
    num_steps = 1 if caches_gradients else state.count("gradient_accumulation_steps", 1)
    state.put(flag, "generative_batch_size", state.count(flag, 1) * num_steps * state.num_processes())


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
    resumable = [path.resolve() for path in (run, *newest)]
    if value.lower() != "true" and Path(value).expanduser().resolve() not in resumable:
        cause = "a run resumes from the newest checkpoint in its --output_dir"
        raise refusal(flag, value, cause, "Pass --resume, or start a new run with --init_from")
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
            raise refusal(
                flag, value, f"its {key} has values of its own", "Give them as flags, and leave --deepspeed out"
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
        rule = _one_of(true=_means("init", "lora"), gaussian=_means("init", "gaussian"), pissa=_means("init", "pissa"))
        rule(state, flag, value)


def _earlier_adapter(state: Translation, flag: str, value: str) -> None:
    """Translate --adapter_name_or_path into --init_from.

    The model's folder is searched first, because PiSSA's scripts name a subfolder of the residual model.
    """
    found = [path for path in (Path(state.setting("model") or "", value), Path(value)) if path.is_dir()]
    if not found:
        remedy = "Give the original model with --init pissa, or download the adapter"
        raise refusal(flag, value, "it is no local folder", remedy)
    state.put(flag, "init_from", str(found[0]))


def _targets(state: Translation, flag: str, value: str) -> None:
    """Translate a list of modules to adapt. LLaMA-Factory's `all` is PEFT's `all-linear`."""
    state.put(flag, "target_modules", ["all-linear"] if value == "all" else value.replace(",", " ").split())


_REPLIES = "only replies are trained on"
_NO_TASK = _needless("the rows decide the task")
_TASKS = "adaptgrit trains on conversations, raw text and retrieval pairs only"
_ADAPTERS = _needless("adapters are what is trained")
_ADAPTERS_ONLY = _refused("adaptgrit trains adapters only", "Leave it out, and raise --lora_r for more capacity")
_NF4 = _needless("4 bits are always NF4 with double quantisation")
_ONLY_NF4 = _refused("4 bits are always NF4 with double quantisation", "Leave it out, or use --bits 16")
_ONLY_THE_END = _refused("a long row always loses its end")

# In both tables, flags that are treated alike stand in one string, with spaces between them.
_RULE_OF: dict[str, Rule] = {
    # Data
    "data_path dataset_name": data_rules.named_data,
    "dataset_config dataset_split dataset_train_split dataset_test_split sub_task": data_rules.part_of_data,
    "dataset eval_dataset val_dataset": data_rules.translate_dataset_list,
    "dataset_dir max_samples": _goes_with("dataset", "eval_dataset"),
    "datasets dataset_mixture": data_rules.mixture,
    "dataset_mixer": data_rules.mixer,
    "dataset_splits": _goes_with("dataset_mixer"),
    " ".join(data_rules.SHARE_FLAGS): data_rules.held_out_share,
    "dataset_text_field": _same_as("text_field"),
    "max_example_num_per_dataset": _same_as("source_max_rows"),
    "mix_strategy": _only("concat", _nothing, _refused("the data sets are shuffled together", "Use --source_weights")),
    "strict": _switch(_nothing, _needless("a bad row stops the run, unless you pass --skip_bad_rows")),
    # Tokens
    "model_max_length max_seq_length max_length cutoff_len": _same_as("generative_max_len"),
    "truncation_mode": _only("keep_start", _nothing, _ONLY_THE_END),
    "truncation_strategy": _only("right", _nothing, _ONLY_THE_END),
    "chat_template_path": _same_as("chat_template"),
    "default_system": _same_as("system"),
    "auto_insert_empty_system_msg": _switch(_refused("no empty message is added", "Leave it out, or use --system")),
    "tokenizer_name_or_path": _refused("the tokenizer is the model's"),
    "resize_vocab": _switch(_refused("only named tokens are added", "Use --add_tokens")),
    # Objectives
    "stage": _only("sft", _NO_TASK, _refused(_TASKS, "Leave it out for SFT or raw text")),
    "lora_task_type": _only("CAUSAL_LM", _NO_TASK, _refused(_TASKS)),
    "assistant_only_loss completion_only_loss": _always(_REPLIES, 'Give whole texts under "text"'),
    "train_on_prompt": _switch(_refused(_REPLIES)),
    "mask_history": _switch(
        _refused("every reply is trained on", 'Leave it out, and give earlier replies "weight": 0')
    ),
    "loss_scale": _only("default", _nothing, _refused("every reply is trained on", 'Give other replies "weight": 0')),
    "loss_type": _only("(chunked_)?nll", _nothing, _refused("the SFT loss is the cross-entropy")),
    "normalized": _always("vectors are always normalised"),
    "negatives_cross_device": _always("negatives always span the whole batch", "Leave it out, or lower the batch"),
    # The base
    "model_revision": _same_as("revision"),
    "bf16": _switch(_means("dtype", "bf16")),
    "fp16": _switch(_means("dtype", "fp16")),
    "torch_dtype": _one_of(**{long: _means("dtype", short) for long, short in _PRECISIONS.items()}),
    "qlora load_in_4bit": _switch(_means("bits", "4")),
    "load_in_8bit": _switch(_means("bits", "8")),
    "quantization_bit quant_bits": _only(
        "4|8", _same_as("bits"), _refused("the base has 4, 8 or 16 bits", "Give 4 or 8, or leave it out")
    ),
    "quant_type bnb_4bit_quant_type quantization_type": _if_quantised(_only("nf4", _NF4, _ONLY_NF4)),
    "quantization_method quant_method": _if_quantised(_only("bnb|bitsandbytes", _NF4, _ONLY_NF4)),
    "double_quant double_quantization use_bnb_nested_quant bnb_4bit_use_double_quant": _if_quantised(
        _switch(_NF4, _ONLY_NF4)
    ),
    "freeze_vision_tower freeze_multi_modal_projector freeze_vit freeze_aligner": _always(
        "only the text model is trained"
    ),
    # Adapters
    "lora use_lora use_peft": _switch(_ADAPTERS, _needless("adaptgrit trains LoRA all the same")),
    "finetuning_type train_type tuner_type": _only("lora", _ADAPTERS, _ADAPTERS_ONLY),
    "full_finetune": _switch(_ADAPTERS_ONLY),
    "lora_rank": _same_as("lora_r"),
    "lora_target lora_target_modules": _targets,
    "lora_bias": _only("none", _nothing, _refused("no bias is trained")),
    "lora_modules_to_save modules_to_save additional_target": _refused(
        "no layer is trained whole", "Name it in --target_modules, or use --add_tokens"
    ),
    "init_lora_weights init_weights": _adapter_init,
    "pissa_init": _switch(_means("init", "pissa")),
    "adapter_name_or_path": _earlier_adapter,
    "create_new_adapter": _switch(_refused("the earlier adapter is trained further", "Merge it, and train on that")),
    # The run
    "per_device_train_batch_size gradient_accumulation_steps": _batch,
    "per_device_generative_bs": _generative_batch,
    "lr_scheduler_kwargs": _only("{}", _nothing, _refused("the schedules take no options")),
    "fsdp": _fsdp,
    "deepspeed": _deepspeed,
    "eval_strategy evaluation_strategy": _one_of(
        no=_no_evaluation, steps=_evaluation_by_steps, epoch=_means("eval_each_epoch", True)
    ),
    "predict_with_generate": _switch(_refused("replies are generated only for a scorer", "Name one with --match")),
    "save_strategy": _one_of(steps=_nothing, epoch=_means("save_each_epoch", True), no=_last_save_only),
    "resume_from_checkpoint": _resume,
    "merge": _same_as("merge_and_save"),
    "push_to_hub": _switch(_refused("training uploads nothing", "Use `adaptgrit merge --push_to_hub OWNER/NAME`")),
}

# Flags that are ignored whatever their value, by the reason that the note gives.
NOT_NEEDED = {
    "memory is fitted automatically": (
        "per_device_eval_batch_size gradient_checkpointing gradient_checkpointing_kwargs use_unsloth_gc "
        "disable_gradient_checkpointing activation_offloading no_gen_gas no_emb_gas split_emb split_emb_full"
    ),
    "batches are always packed, without padding or attention across rows": (
        "packing neat_packing eval_packing packing_strategy padding_free pad_token pad_to_multiple_of group_by_length"
    ),
    "processes, blocks and kernels are chosen automatically": (
        "ddp_backend ddp_find_unused_parameters ddp_timeout local_rank fsdp_config fsdp_transformer_layer_cls_to_wrap "
        "attn_implementation attn_impl flash_attn use_flash_attention_2 use_liger_kernel enable_liger_kernel "
        "use_unsloth torch_compile tuner_backend use_logits_to_keep model_type check_model"
    ),
    "rows are tokenised once, ahead": (
        "dataloader_num_workers dataset_num_proc preprocessing_num_workers remove_unused_columns "
        "streaming dataset_streaming load_from_cache_file lazy_tokenize"
    ),
    "every step is logged in the run folder": (
        "logging_strategy logging_dir logging_first_step log_level run_name add_version "
        "disable_tqdm plot_loss include_num_input_tokens_seen"
    ),
    "checkpoints are adapter-sized, and can always be resumed": "save_only_model",
    "every tensor is saved as safetensors": "save_safetensors",
    "a run is never overwritten": "overwrite_output_dir",
    "`adaptgrit merge --push_to_hub` uploads": "hub_model_id hub_strategy hub_private_repo",
    "HF_HOME says where downloads go": "cache_dir",
    "names are always looked up on the Hugging Face Hub": "use_hf",
    "the data that is given decides": "do_train do_eval",
    "rows are always shuffled": "shuffle_dataset dataset_shuffle",
    "--seed also decides the order of the rows": "data_seed",
    "each objective always passes over all its rows before it repeats one": "use_unique_indices",
    "it only fills in ms-swift's self-cognition data set": "model_author model_name",
    "rows are tokenised again whenever they change": "overwrite_cache",
    "the fast tokenizer is always used": "use_fast_tokenizer",
    "rows are put in the model's chat template, unless --chat_template names another": "template",
    "replies end in the template's own token, at which the merged model stops": "eos_token",
    "thinking is on for each reply that has reasoning": "enable_thinking",
    "the loss is always a mean over all devices' tokens": "average_tokens_across_devices",
    "it follows --dtype": "bnb_4bit_quant_storage bnb_4bit_compute_dtype",
    "adapters are always kept in fp32": "lora_dtype pure_bf16 upcast_layernorm",
    "PiSSA's fast SVD always runs 8 power iterations": "pissa_iter",
    "the exported adapter is always converted to plain LoRA": "pissa_convert",
}

RULES: dict[str, Rule] = {flag: rule for flags, rule in _RULE_OF.items() for flag in flags.split()}
RULES |= {flag: _needless(reason) for reason, flags in NOT_NEEDED.items() for flag in flags.split()}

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
