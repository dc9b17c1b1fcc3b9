"""Writes the files that let a merged folder embed in sentence-transformers."""

import json
import logging
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from adaptgrit.dataset.examples import Text
from adaptgrit.dataset.tokenization.encoding import Encoder
from adaptgrit.dataset.tokenization.quoting import special_tokens
from adaptgrit.export.side_files import write_json
from adaptgrit.model.outputs import PROBE_TEXTS
from adaptgrit.pretrained.base import BaseModel, attention_options
from adaptgrit.pretrained.conventions import PASSAGE_PROMPT_NAMES, POOLING_KEYS
from adaptgrit.runs.manifest import Manifest

logger = logging.getLogger(__name__)

_SETTINGS_FILE = "config_sentence_transformers.json"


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
    write_json(
        folder / "modules.json",
        [
            {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for number, (kind, path) in enumerate(modules.items())
        ],
    )
    direction: dict[str, Any] = {"is_causal": objective.embeds_causally}
    processing = {}
    if base.config.get_text_config() is not base.config:
        # A wrapper's text model reads its own config.
        direction["text_config"] = dict(direction)
        # Given token types, Gemma builds its masks as for images, and its sliding window then differs from training's.
        processing = {"processing_kwargs": {"text": {"return_mm_token_type_ids": False}}}
    write_json(
        folder / "sentence_bert_config.json",
        {
            "max_seq_length": batch.passage_max_len,
            "query_length": batch.query_max_len,
            "do_lower_case": False,
            "config_args": direction,
            "model_args": attention_options(base.config),
            "tokenizer_args": tokenizer_args,
            **processing,
        },
    )
    write_json(
        folder / "1_Pooling" / "config.json",
        {
            "word_embedding_dimension": base.vector_width,
            "include_prompt": objective.pool_instruction,
        }
        | {key: method == objective.pooling_method for method, key in POOLING_KEYS.items()},
    )
    write_json(
        folder / _SETTINGS_FILE,
        {"model_type": "SentenceTransformer", **_prompt_settings(base, manifest), "similarity_fn_name": "cosine"},
    )
    return True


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

    def load(**arguments: Any) -> Any:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=base.trust_remote_code, **arguments)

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
    expected = encoder.encode_text(Text(PROBE_TEXTS[0]), max_length=2**16).tokens.ids.tolist()
    if tokenizer(PROBE_TEXTS[0])["input_ids"] == expected:
        return arguments
    arguments |= {"add_bos_token": expected[0] == tokenizer.bos_token_id, "add_eos_token": bool(encoder.trailing)}
    if encoder.trailing and encoder.trailing[-1] != tokenizer.eos_token_id:
        arguments["eos_token"] = tokenizer.convert_ids_to_tokens(encoder.trailing[-1])
    if manifest.sink_token and not encoder.leading:
        # As a BOS, the token also comes before a caller's own prompt, which a stored prompt would not.
        arguments |= {"bos_token": manifest.sink_token, "add_bos_token": True}
    return arguments if load(**arguments)(PROBE_TEXTS[0])["input_ids"] == expected else None
