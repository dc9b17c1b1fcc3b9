"""Reads an embedding model's pooling, attention, prompts and length limits from its sentence-transformers files."""

import json
from pathlib import Path
from typing import Any

from adaptgrit.errors import InputError, summarise

# Maps each --pooling_method to its key in sentence-transformers' long-standing pooling config format.
POOLING_KEYS = {
    "cls": "pooling_mode_cls_token",
    "mean": "pooling_mode_mean_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
# The names under which sentence-transformers looks for a document's prompt, in order.
PASSAGE_PROMPT_NAMES = ("document", "passage", "corpus")


def read_conventions(folder: Path) -> dict[str, Any]:
    """Return the flag values that the folder's sentence-transformers files imply, or {} if it has no such files.

    The "unsupported" entry lists the model's sentence-transformers modules that no flag can reproduce.
    """
    if not (folder / "modules.json").is_file():
        return {}
    try:
        return _parse_files(folder)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"the sentence-transformers files in {folder} cannot be read ({summarise(error)}).\n"
            "Download the model again, or remove its modules.json."
        ) from None


def _parse_files(folder: Path) -> dict[str, Any]:
    def read_json(*names: str) -> Any:
        return json.loads(path.read_bytes()) if (path := folder.joinpath(*names)).is_file() else {}

    paths = {module["type"].rpartition(".")[2]: module["path"] for module in read_json("modules.json")}
    pooling = json.loads((folder / paths["Pooling"] / "config.json").read_bytes()) if "Pooling" in paths else {}
    method_by_key = {key: method for method, key in POOLING_KEYS.items()}
    methods = pooling.get("pooling_mode") or [
        method_by_key.get(key, key) for key, on in pooling.items() if key.startswith("pooling_mode_") and on
    ]
    transformer = read_json("sentence_bert_config.json")
    overrides = transformer.get("config_kwargs") or transformer.get("config_args") or {}
    tokenizer = transformer.get("processor_kwargs") or transformer.get("tokenizer_args") or {}
    prompts = read_json("config_sentence_transformers.json").get("prompts") or {}
    max_length = transformer.get("max_seq_length") or read_json("tokenizer_config.json").get("model_max_length")
    max_length = max_length and min(max_length, 2**30)
    config = read_json("config.json") | overrides
    return {
        "pooling_method": methods if isinstance(methods, str) else "+".join(methods) or "mean",
        "attn": "cccc" if (config | (overrides.get("text_config") or {})).get("is_causal", True) else "bbcc",
        "pool_instruction": pooling.get("include_prompt", True),
        "query_prompt": prompts.get("query") or "",
        "passage_prompt": next(filter(None, map(prompts.get, PASSAGE_PROMPT_NAMES)), ""),
        "query_max_len": transformer.get("query_length") or max_length,
        "passage_max_len": transformer.get("document_length") or max_length,
        "sink_token": tokenizer.get("bos_token") if tokenizer.get("add_bos_token") else None,
        "split_special_tokens": bool(tokenizer.get("split_special_tokens")),
        "unsupported": sorted(paths.keys() - {"Transformer", "Pooling", "Normalize"}),
    }
