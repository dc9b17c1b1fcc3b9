"""How a base that already embeds does so, read from its sentence-transformers files."""

import json
from pathlib import Path
from typing import Any

from adaptgrit.errors import InputError, summarise

# sentence-transformers' long-standing key for each of our poolings.
POOLING_KEYS = {
    "cls": "pooling_mode_cls_token",
    "mean": "pooling_mode_mean_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


def read_conventions(folder: Path) -> dict[str, Any]:
    """Values for the flags, and under "unsupported" what the base does that no flag can. Empty for other bases."""
    if not (folder / "modules.json").is_file():
        return {}
    try:
        return _read(folder)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"the sentence-transformers files in {folder} cannot be read ({summarise(error)}).\n"
            "Download the model again, or remove its modules.json."
        ) from None


def _read(folder: Path) -> dict[str, Any]:
    def content(*names: str) -> Any:
        return json.loads(path.read_bytes()) if (path := folder.joinpath(*names)).is_file() else {}

    paths = {module["type"].rpartition(".")[2]: module["path"] for module in content("modules.json")}
    pooling = json.loads((folder / paths["Pooling"] / "config.json").read_bytes()) if "Pooling" in paths else {}
    by_key = {key: method for method, key in POOLING_KEYS.items()}
    methods = pooling.get("pooling_mode") or [
        by_key.get(key, key) for key, on in pooling.items() if key.startswith("pooling_mode_") and on
    ]
    transformer = content("sentence_bert_config.json")
    overrides = transformer.get("config_kwargs") or transformer.get("config_args") or {}
    prompts = content("config_sentence_transformers.json").get("prompts") or {}
    longest = transformer.get("max_seq_length") or content("tokenizer_config.json").get("model_max_length")
    longest = longest and min(longest, 2**30)
    return {
        "pooling_method": methods if isinstance(methods, str) else "+".join(methods) or "mean",
        "attn": "cccc" if (content("config.json") | overrides).get("is_causal", True) else "bbcc",
        "pool_instruction": pooling.get("include_prompt", True),
        "query_prompt": prompts.get("query") or "",
        "passage_prompt": next(filter(None, map(prompts.get, ("document", "passage", "corpus"))), ""),
        "query_max_len": transformer.get("query_length") or longest,
        "passage_max_len": transformer.get("document_length") or longest,
        "unsupported": sorted(paths.keys() - {"Transformer", "Pooling", "Normalize"}),
    }
