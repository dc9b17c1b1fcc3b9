"""The names of a run folder's files, and the upgrade of an older folder's records to the present format."""

from typing import Any

MANIFEST_FILE = "adaptgrit.json"
ADAPTER_FOLDER = "adapter"
PEFT_CONFIG = "adapter_config.json"
PEFT_WEIGHTS = "adapter_model.safetensors"
# The prefix of every tensor's key in PEFT_WEIGHTS.
PEFT_PREFIX = "base_model.model."
# Keys in the metadata of an exported adapter's weights: the token that its attention sink needs, and its new tokens.
PEFT_SINK_KEY = "attention_sink_token"
PEFT_TOKENS_KEY = "added_tokens"
# What a merged folder records of its run.
RECORD_FILE = "adaptgrit_merge.json"
# Some merges hold the hashes of the texts that they were trained on. None is written, since they give the texts away.
MERGED_ROWS_FILE = ".adaptgrit_rows"


# Each flag that a run of format 1 may lack, with the value that gives such a run's behaviour. A flag's own default is
# for new runs, and may differ.
MEANING_OF_ABSENT: dict[str, Any] = {
    "abstain_fraction": 0.0,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
    "add_tokens": (),
    "attention_sink": "off",
    "column_names": (),
    "count_unanswerable": False,
    "dataloader_drop_last": False,
    "distill_weight": 0.0,
    "distractor_fraction": 0.0,
    "early_stopping_patience": None,
    "embedding_template": None,
    "eval_each_epoch": False,
    "eval_fraction": 0.0,
    "expert_lora_r": None,
    "ignore_columns": (),
    "init_from": None,
    "loraplus_lr_ratio": 1.0,
    "loss_gen_type": "mixed",
    "matryoshka_dims": (),
    "neftune_noise_alpha": 0.0,
    "num_sources": 3,
    "repeat_of": None,
    "report_to": (),
    "retention_batch_size": None,
    "retention_data": (),
    "retention_weight": 0.0,
    "save_each_epoch": False,
    "save_minutes": 0.0,
    "score_threshold": None,
    "split_special_tokens": False,
    "teacher_temperature": 1.0,
    "text_field": None,
    "use_dora": False,
    "use_rslora": False,
    "warmup_steps": None,
}
