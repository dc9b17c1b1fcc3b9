"""The LoRA recipes of LLaMA-Factory, ms-swift and TRL mean here what they mean there."""

import dataclasses
import shlex

import pytest
import trl

from adaptgrit.cli.parser import parse, translate
from adaptgrit.config.files import resolve_train_config
from adaptgrit.config.flags import flatten

# The keys that each trainer's own LoRA examples use, with values of ours.
LLAMA_FACTORY = """
--model_name_or_path base --trust_remote_code --stage sft --do_train --finetuning_type lora --lora_rank 4
--lora_target all --pissa_init --pissa_iter 16 --pissa_convert --dataset a.json --template qwen3 --cutoff_len 512
--max_samples 50 --overwrite_cache --preprocessing_num_workers 2 --dataloader_num_workers 2 --logging_steps 5
--save_steps 50 --plot_loss --overwrite_output_dir --save_only_model false --report_to none --bf16 --ddp_timeout 100
--flash_attn auto --packing false --enable_thinking --include_num_input_tokens_seen --freeze_vision_tower
"""
MS_SWIFT = """
--model base --tuner_type lora --tuner_backend peft --dataset a.jsonl#50 --torch_dtype bfloat16 --max_length 512
--per_device_eval_batch_size 1 --target_modules all-linear --save_steps 50 --save_total_limit 2 --logging_steps 5
--dataloader_num_workers 2 --dataset_num_proc 2 --load_from_cache_file true --split_dataset_ratio 0.1 --eval_steps 50
--model_author 某人 someone --model_name robot --use_hf true --attn_impl sdpa --loss_scale default
"""
TRL = "--model_name_or_path base --dataset_name a.jsonl --use_peft --packing --eos_token x --loss_type nll"


def translated(line):
    values, notes = translate(parse(["train", "--output_dir", "out", *shlex.split(line)])[1])
    return flatten(resolve_train_config(None, values)), " ".join(notes)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (LLAMA_FACTORY, {"init": "pissa", "lora_alpha": 8, "learning_rate": 5e-5, "num_train_epochs": 3}),
        ("--model base --stage sft", {"lora_r": 8, "lora_alpha": 16, "batch_size": 8, "warmup_ratio": 0}),
        (LLAMA_FACTORY + " --lora_alpha 4 --learning_rate 1e-3", {"lora_alpha": 4, "learning_rate": 1e-3}),
        (MS_SWIFT, {"lora_r": 8, "lora_alpha": 32, "batch_size": 16, "weight_decay": 0.1, "adam_beta2": 0.95}),
        (MS_SWIFT + " --per_device_train_batch_size 3", {"batch_size": 18, "lr_scheduler_type": "cosine"}),
        (MS_SWIFT + " --gradient_accumulation_steps 4", {"batch_size": 4}),
    ],
    ids=range(6),
)
def test_what_a_recipe_leaves_out_has_its_own_trainers_default(line, expected):
    assert translated(line)[0].items() >= expected.items()


def test_trls_defaults_are_those_of_the_installed_trl_and_the_others_are_named():
    theirs = {each.name: each.default for kind in (trl.ModelConfig, trl.SFTConfig) for each in dataclasses.fields(kind)}
    same = "lora_r", "lora_alpha", "lora_dropout", "learning_rate", "num_train_epochs", "weight_decay", "max_grad_norm"
    settings, notes = translated(TRL)
    assert {name: settings[name] for name in same} == {name: theirs[name] for name in same}
    assert settings["generative_max_len"] == theirs["max_length"]
    assert settings["batch_size"] == theirs["per_device_train_batch_size"]
    assert "Unlike in TRL, every projection is adapted" in notes
