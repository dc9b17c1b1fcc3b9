"""Writes a merged folder's config, its tokenizer, and the files that let it embed in sentence-transformers.

The base's own files are edited. transformers would save them in its newest form, which its older releases and other
tools read wrongly: without a top-level `rope_theta`, for one, they silently use 10,000.
"""

import json
import logging
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from adaptgrit.dataset.examples import Text
from adaptgrit.dataset.tokenization.encoding import Encoder
from adaptgrit.dataset.tokenization.special_tokens import special_tokens
from adaptgrit.model.base.hub import PASSAGE_PROMPT_NAMES, POOLING_KEYS
from adaptgrit.model.base.pretrained import BaseModel, attention_options, load_tokenizer
from adaptgrit.model.generation import generation_settings
from adaptgrit.model.reference_outputs import REFERENCE_TEXTS
from adaptgrit.runs.manifest import Manifest
from adaptgrit.runs.merged_folders import copied_files
from adaptgrit.runs.peft_adapter import as_trained, save_tokenizer

logger = logging.getLogger(__name__)

_SETTINGS_FILE = "config_sentence_transformers.json"

# Keys that would make a loader import code. They are kept only under --trust_remote_code.
_CODE_KEYS = ("auto_map", *(f"{kind}_implementation" for kind in ("attn", "_attn", "experts", "_experts")))
# TEI runs a model bidirectionally only if its config has this entry, and llama.cpp's converter then does so too.
TEI_FLAG = ("use_bidirectional_attention", True)
# The families for which TEI's source reads it, and whose merges it loads.
BIDIRECTIONAL_IN_TEI = ("qwen3",)


def write_model_files(folder: Path, base: BaseModel, manifest: Manifest, dtype: torch.dtype, unties: bool) -> None:
    """Write the config, tokenizer and generation config, and copy the base's other files."""
    for path in copied_files(base):
        shutil.copyfile(path, folder / path.name)
    write_json(folder / "config.json", _merged_config(base, manifest, dtype, unties))
    write_json(folder / "generation_config.json", generation_settings(base, manifest.stop_tokens))
    _write_tokenizer(folder, base, manifest)


def write_embedding_files(folder: Path, base: BaseModel, manifest: Manifest) -> bool:
    """Write the sentence-transformers files, and return whether they were written.

    If sentence-transformers cannot be made to tokenise as training did, this warns and writes nothing.
    """
    objective, batch = manifest.settings.objective, manifest.settings.batch
    tokenizer_args = _tokenizer_args(folder, base, manifest)
    if tokenizer_args is None:
        steps = [f"begin each text with {manifest.sink_token}"] if manifest.sink_token else []
        if objective.pooling_method == "lasttoken":
            steps.append(f"append {manifest.eos_token} to each text and take the last token's state")
        logger.warning(
            "sentence-transformers cannot be made to add the special tokens that training did, so its files are left "
            "out. To embed, %s.",
            ", and ".join(steps),
        )
        return False
    # Use sentence-transformers' long-standing module types and pooling keys, which vLLM and llama.cpp also read.
    modules = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    listed = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (kind, path) in enumerate(modules.items())
    ]
    write_json(folder / "modules.json", listed)
    transformer: dict[str, Any] = {
        "max_seq_length": batch.passage_max_len,
        "query_length": batch.query_max_len,
        "do_lower_case": False,
        "config_args": {"is_causal": objective.embeds_causally},
        "model_args": attention_options(base.config),
        "tokenizer_args": tokenizer_args,
    }
    if base.config.get_text_config() is not base.config:
        # The text model within a multimodal one reads its own config.
        transformer["config_args"]["text_config"] = {"is_causal": objective.embeds_causally}
        # Given token types, Gemma builds its masks as for images, and its sliding window then differs from training's.
        transformer["processing_kwargs"] = {"text": {"return_mm_token_type_ids": False}}
    write_json(folder / "sentence_bert_config.json", transformer)
    pooling = {"word_embedding_dimension": base.vector_width, "include_prompt": objective.pool_instruction}
    pooling |= {key: method == objective.pooling_method for method, key in POOLING_KEYS.items()}
    write_json(folder / "1_Pooling" / "config.json", pooling)
    settings = {"model_type": "SentenceTransformer", **_prompt_settings(base, manifest), "similarity_fn_name": "cosine"}
    write_json(folder / _SETTINGS_FILE, settings)
    return True


def mark_for_embedding_servers(folder: Path, base: BaseModel, with_tei_flag: bool) -> None:
    """Add the config's entries that vLLM and TEI need beside sentence-transformers' files.

    With those files, vLLM refuses a context longer than a passage, for chat too, unless `model_max_length` allows it.
    """
    config = json.loads((folder / "config.json").read_bytes())
    entries = {"model_max_length": base.max_positions} if base.max_positions else {}
    write_json(folder / "config.json", entries | config | (dict([TEI_FLAG]) if with_tei_flag else {}))


def write_json(path: Path, content: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n")


def _prompt_settings(base: BaseModel, manifest: Manifest) -> dict[str, Any]:
    """Return the base's named prompts and its default one, with the trained prompts for queries and documents."""
    path = base.files.folder / _SETTINGS_FILE
    own = json.loads(path.read_bytes()) if path.is_file() else {}
    prompts = own.get("prompts") or {}
    synonyms = dict.fromkeys(prompts.keys() & PASSAGE_PROMPT_NAMES, manifest.prompts["document"])
    return {"prompts": prompts | synonyms | manifest.prompts, "default_prompt_name": own.get("default_prompt_name")}


def _tokenizer_args(folder: Path, base: BaseModel, manifest: Manifest) -> dict[str, Any] | None:
    """Return the tokenizer arguments with which sentence-transformers tokenises as training did, or None if none do.

    They apply only to the tokenizer that sentence-transformers loads, so they do not affect chat prompts.
    """
    load = partial(AutoTokenizer.from_pretrained, folder, trust_remote_code=base.trust_remote_code)
    tokenizer = load()
    arguments: dict[str, Any] = {"padding_side": "right", "truncation_side": "right"}
    arguments["pad_token"] = tokenizer.pad_token or tokenizer.eos_token
    # The argument would split a special token in a prompt too.
    if manifest.settings.objective.split_special_tokens and not any(
        token in prompt for token in special_tokens(tokenizer.backend_tokenizer) for prompt in manifest.prompts.values()
    ):
        arguments["split_special_tokens"] = True
    pools_eos = manifest.settings.objective.pooling_method == "lasttoken"
    encoder = Encoder(tokenizer, "", pools_eos, sink_token=manifest.sink_token)
    expected = encoder.encode_text(Text(REFERENCE_TEXTS[0]), max_length=2**16).tokens.ids.tolist()
    if tokenizer(REFERENCE_TEXTS[0])["input_ids"] == expected:
        return arguments
    arguments |= {"add_bos_token": expected[0] == tokenizer.bos_token_id, "add_eos_token": bool(encoder.trailing)}
    if encoder.trailing and encoder.trailing[-1] != tokenizer.eos_token_id:
        arguments["eos_token"] = tokenizer.convert_ids_to_tokens(encoder.trailing[-1])
    if manifest.sink_token and not encoder.leading:
        # As a BOS, the token also comes before a caller's own prompt, which a stored prompt would not.
        arguments |= {"bos_token": manifest.sink_token, "add_bos_token": True}
    return arguments if load(**arguments)(REFERENCE_TEXTS[0])["input_ids"] == expected else None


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
    # The base may name a class without the LM head. A multimodal one keeps its own, even if the run built another.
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
        source = base.files.folder / name
        if source.is_file():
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
