"""Writes a merged folder's config and tokenizer. They start from the base's own files, and change only what must.

transformers would save them in its newest form, which older releases and other tools read wrongly: without a top-level
`rope_theta`, for one, they silently use 10,000.
"""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from adaptgrit.export.target import copied_files
from adaptgrit.export.tokenizer import as_trained, save_tokenizer
from adaptgrit.model.generation import generation_settings
from adaptgrit.pretrained.base import BaseModel, load_tokenizer
from adaptgrit.runs.manifest import Manifest

# Keys that would make a loader import code. They are kept only under --trust_remote_code.
_CODE_KEYS = ("auto_map", *(f"{_}{part}_implementation" for part in ("attn", "experts") for _ in ("", "_")))
# TEI runs a model bidirectionally only if its config has this entry, and llama.cpp's converter then does so too.
TEI_FLAG = ("use_bidirectional_attention", True)
# The families for which TEI's source reads it, and whose merges it loads.
BIDIRECTIONAL_IN_TEI = ("qwen3",)


def write_json(path: Path, content: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n")


def write_model_files(folder: Path, base: BaseModel, manifest: Manifest, dtype: torch.dtype, unties: bool) -> None:
    """Write the config, tokenizer and generation config, and copy the base's other files."""
    for path in copied_files(base):
        shutil.copyfile(path, folder / path.name)
    write_json(folder / "config.json", _merged_config(base, manifest, dtype, unties))
    write_json(folder / "generation_config.json", generation_settings(base, manifest.stop_tokens))
    _write_tokenizer(folder, base, manifest)


def mark_for_embedding_servers(folder: Path, base: BaseModel, with_tei_flag: bool) -> None:
    """Add the config's entries that vLLM and TEI need beside sentence-transformers' files.

    With those files, vLLM refuses a context longer than a passage, for chat too, unless `model_max_length` allows it.
    """
    config = json.loads((folder / "config.json").read_bytes())
    entries = {"model_max_length": base.max_positions} if base.max_positions else {}
    write_json(folder / "config.json", entries | config | (dict([TEI_FLAG]) if with_tei_flag else {}))


def _merged_config(base: BaseModel, manifest: Manifest, dtype: torch.dtype, unties: bool) -> dict[str, Any]:
    config = json.loads((base.files.folder / "config.json").read_bytes())
    text_config = config.get("text_config") or config
    for section in (config, text_config):
        for key in ("quantization_config", "_name_or_path", *(() if base.trust_remote_code else _CODE_KEYS)):
            section.pop(key, None)
        if section.get("model_type") in ("llama", *BIDIRECTIONAL_IN_TEI):
            # The base may be a merge that was made for TEI.
            section.pop(TEI_FLAG[0], None)
        # Without this key, sentence-transformers' override of it is dropped.
        section["is_causal"] = True
        section |= dict.fromkeys({"dtype"} | (section.keys() & {"torch_dtype"}), str(dtype).removeprefix("torch."))
        if unties:
            section |= dict.fromkeys({"tie_word_embeddings"} | (section.keys() & {"tie_embedding"}), False)
        if base.added_tokens and (section is text_config or "vocab_size" in section):
            section["vocab_size"] = base.config.get_text_config().vocab_size
    # The base may name a class without the LM head. A wrapper keeps its own, even if the run built another.
    if manifest.has_head and (text_config is config or not config.get("architectures")):
        config["architectures"] = [type(base.skeleton).__name__]
    return config


def _write_tokenizer(folder: Path, base: BaseModel, manifest: Manifest) -> None:
    """Save the trained tokenizer, and bring the older files that say the same things into line with it."""
    tokenizer = as_trained(base.tokenizer, manifest)
    save_tokenizer(tokenizer, base.added_tokens, folder)
    added = {token: tokenizer.convert_tokens_to_ids(token) for token in base.added_tokens}
    template = tokenizer.chat_template
    if isinstance(template, dict):
        template = [{"name": name, "template": text} for name, text in template.items()]

    def update(name: str, change: Callable[[dict[str, Any]], None]) -> None:
        if (source := base.files.folder / name).is_file():
            content = json.loads(source.read_bytes())
            change(content)
            if "chat_template" in content:
                content["chat_template"] = template
            write_json(folder / name, content)

    def update_eos(content: dict[str, Any]) -> None:
        stored = content.get("eos_token")
        if (stored.get("content") if isinstance(stored, dict) else stored) != tokenizer.eos_token:
            content["eos_token"] = tokenizer.eos_token

    def update_config(content: dict[str, Any]) -> None:
        update_eos(content)
        if not base.trust_remote_code:
            content.pop("auto_map", None)
        if added:
            content["tokenizer_class"] = json.loads((folder / "tokenizer_config.json").read_bytes())["tokenizer_class"]
        if "added_tokens_decoder" in content:
            tokens = tokenizer.added_tokens_decoder
            content["added_tokens_decoder"] |= {str(number): tokens[number].__getstate__() for number in added.values()}

    update("tokenizer_config.json", update_config)
    update("special_tokens_map.json", update_eos)
    update("added_tokens.json", lambda content: content.update(added))
    # That file is the processor's, whose template may differ from the tokenizer's by placing images.
    if tokenizer.chat_template != load_tokenizer(base.files, base.trust_remote_code).chat_template:
        update("chat_template.json", lambda _: None)
    if not added and (original := base.files.folder / "tokenizer.json").is_file():
        shutil.copyfile(original, folder / original.name)
