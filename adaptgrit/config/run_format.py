"""The names of a run folder's files, and the upgrade of an older folder's records to the present format."""

import json
import re
from pathlib import Path
from typing import Any

from safetensors import safe_open

# Covers a run folder and its checkpoints. To raise it, teach `read_records` the step from the format before.
FORMAT_VERSION = 2

MANIFEST_FILE = "adaptgrit.json"
STATE_FILE = "state.json"
FACTORS_FILE = "factors.safetensors"
# In a checkpoint or a merged folder whose search was calibrated on held-out questions.
CALIBRATION_FILE = "adaptgrit_calibration.json"
ADAPTER_FOLDER = "adapter"
PEFT_CONFIG = "adapter_config.json"
PEFT_WEIGHTS = "adapter_model.safetensors"
# The prefix of every tensor's key in PEFT_WEIGHTS.
PEFT_PREFIX = "base_model.model."
# Keys in the metadata of an exported adapter's weights: the token that its attention sink needs, and its new tokens.
PEFT_SINK_KEY = "attention_sink_token"
PEFT_TOKENS_KEY = "added_tokens"
# The base revision in what PEFT itself saves of a `load_peft_model` that is wrong on the published weights.
PEFT_RESIDUAL_REVISION = "weights-changed-by-adaptgrit"
# What a merged folder records of its run.
RECORD_FILE = "adaptgrit_merge.json"
# Some merges hold the hashes of the texts that they were trained on. None is written, since they give the texts away.
MERGED_ROWS_FILE = ".adaptgrit_rows"


# Each flag that an older run may lack, with the value that gives such a run's behaviour. A flag's own default is
# for new runs, and may differ.
ADDED_SETTINGS: dict[str, Any] = {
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
    "greater_is_better": None,
    "ignore_columns": (),
    "init_from": None,
    "load_best_model_at_end": False,
    "loraplus_lr_ratio": 1.0,
    "loss_gen_type": "mixed",
    "match": None,
    "matmul": "dense",
    "matryoshka_dims": (),
    "max_new_tokens": None,
    "metric_for_best_model": None,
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
    "spans_per_passage": 0,
    "split_special_tokens": False,
    "system": None,
    "teacher_temperature": 1.0,
    "text_field": None,
    "use_dora": False,
    "use_rslora": False,
    "warmup_steps": None,
}


# The other keys that a manifest of format 1 may lack. None stands for something that was not recorded.
_ADDED_KEYS: dict[str, Any] = {
    "adapted_embedding": None,
    "answer_prompt": None,
    "example_fingerprints": None,
    "held_out_fingerprints": None,
    "is_wrapper": False,
    "lineage": {
        "parent": None,
        "train_data": {},
        "eval_data": {},
        "versions": {},
        "inherits": {"embedding": False, "generation": False},
    },
    "named_templates": {},
    "retention_fingerprints": [],
    "sink_failure": None,
    "sink_layers": [],
    "sink_token": None,
    "splits_by_order": True,
}


def read_records(folder: Path, with_state: bool = False) -> dict[str, Any]:
    """Return the manifest of a run or a checkpoint in the present format. No other code knows of older ones.

    Args:
        folder: A run folder or a checkpoint, which is left as it is.
        with_state: Whether to read the checkpoint's state.json too, into the key "state".
    """
    records = json.loads((folder / MANIFEST_FILE).read_bytes())
    if with_state:
        records["state"] = {"after": {}} | json.loads((folder / STATE_FILE).read_bytes())
    if records["format_version"] == 1:
        return _upgrade_from_format_1(records, folder)
    if records["format_version"] == FORMAT_VERSION:
        records["settings"] = ADDED_SETTINGS | records["settings"]
    return records


def _upgrade_from_format_1(old: dict[str, Any], folder: Path) -> dict[str, Any]:
    records: dict[str, Any] = _ADDED_KEYS | old | {"format_version": 2, "settings": ADDED_SETTINGS | old["settings"]}
    records.setdefault("has_peft_adapter", not records["settings"]["add_tokens"])
    records["adapters"] = old.get("adapters") or _adapters_from_shapes(records, folder)
    unrecorded_base = {"architecture": "", "quantised": [], "key_mapping": {}, "as_causal_lm": True}
    records["base"] = {"as_causal_lm": False} | (old.get("base") or unrecorded_base)
    records["not_inherited"] = []
    if old.get("has_auto_rate"):
        records["not_inherited"].append("learning_rate")
    if "split_special_tokens" not in old["settings"]:
        records["not_inherited"].append("split_special_tokens")
    if "state" in old:
        names, added = {"embed": "contrastive", "score": "sft"}, {"lanes": 1, "plain_blocks": 0, "tile_tokens": 0}
        plans = {names.get(name, name): added | plan for name, plan in old["state"]["fit"].items()}
        records["state"] = {"before": {}, "is_timed": False} | old["state"] | {"plans": plans}
    return records


def _adapters_from_shapes(records: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Describe the adapters of a checkpoint that lists only their layers. They all had the same scale."""
    if not (folder / FACTORS_FILE).exists():
        return {}
    settings, adapters = records["settings"], {}
    divisor = settings["lora_r"] ** 0.5 if settings["use_rslora"] else settings["lora_r"]
    common = {"scale": settings["lora_alpha"] / divisor, "dora": settings["use_dora"]}
    with safe_open(folder / FACTORS_FILE, "numpy") as file:
        for name in records["targets"]:
            rank, num_inputs = file.get_slice(f"{name}.lora_A.weight").get_shape()
            num_outputs, _ = file.get_slice(f"{name}.lora_B.weight").get_shape()
            if name == records["adapted_embedding"]:
                kind = "embedding"
            else:
                # A projection lies in a numbered block, and the LM head does not.
                kind = "linear" if re.search(r"\.\d+\.", name) else "head"
            adapters[name] = {"kind": kind, "shape": [num_outputs, num_inputs], "rank": rank} | common
    return adapters
