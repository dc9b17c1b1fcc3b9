"""The settings that depend on the base model."""

import dataclasses
import logging
from typing import Any

from adaptgrit.config.flags import with_values
from adaptgrit.config.settings import ObjectiveConfig, TrainConfig
from adaptgrit.errors import InputError
from adaptgrit.pretrained.base import BaseModel
from adaptgrit.pretrained.conventions import POOLING_KEYS, read_conventions

logger = logging.getLogger(__name__)

_EMBEDDING_DEFAULTS = {
    "attn": "bbcc",
    "pooling_method": "mean",
    "query_instruction": "",
    "passage_instruction": "",
    "instruction_separator": "\n",
    "pool_instruction": False,
}


def adapt_to_base(config: TrainConfig, base: BaseModel) -> TrainConfig:
    base.check_vector_sizes(config.objective.matryoshka_dims, "--matryoshka_dims")
    embedding = _embedding_settings(config.objective, base)
    # An instruction that the base brings is already in the base's format.
    brings_prompts = embedding.get("query_instruction") or embedding.get("passage_instruction")
    if config.data.chat_template == "gritlm" and not config.objective.embedding_template:
        embedding["embedding_template"] = "plain" if brings_prompts else "gritlm"
    return with_values(
        config,
        model=base.files.name,
        revision=base.files.revision,
        bits=_bits(config, base),
        **_lengths_within_context(config, base, quiet=not config.data.train_data),
        **embedding,
    )


def _bits(config: TrainConfig, base: BaseModel) -> int:
    if not base.is_quantised:
        return config.base.bits
    if config.adapter.init == "pissa":
        raise InputError(
            f"{base.files.name} is stored in 4 bits, and PiSSA has to split the weights before they are quantised.\n"
            "Give its 16-bit original with --bits 4, or use --init lora."
        )
    if config.base.bits != 4:
        logger.info("The base is stored in 4 bits, so it is trained as --bits 4.")
    return 4


def _lengths_within_context(config: TrainConfig, base: BaseModel, quiet: bool) -> dict[str, Any]:
    limit = base.max_positions
    lengths = {name: value for name, value in dataclasses.asdict(config.batch).items() if name.endswith("_max_len")}
    too_long = [name for name, length in lengths.items() if limit and length > limit]
    if too_long and not quiet:
        logger.info("The model takes %d tokens at most, so that is the value of --%s.", limit, ", --".join(too_long))
    return dict.fromkeys(too_long, limit)


def _embedding_settings(objective: ObjectiveConfig, base: BaseModel) -> dict[str, Any]:
    unset = [name for name in _EMBEDDING_DEFAULTS if getattr(objective, name) in (None, "auto")]
    found = read_conventions(base.files.folder) if objective.embeds else {}
    if found and objective.query_instruction is None and objective.passage_instruction is None:
        found |= _instructions_of(found["query_prompt"], found["passage_prompt"])
    inherited = {name: found[name] for name in unset if name in found}
    if inherited.get("pooling_method", "mean") not in POOLING_KEYS:
        raise InputError(
            f"{base.files.name} pools by {found['pooling_method']}, which adaptgrit does not.\n"
            "Choose a --pooling_method."
        )
    if found.get("unsupported"):
        logger.warning("The base's own %s module is neither trained nor exported.", " and ".join(found["unsupported"]))
    if inherited:
        kept = ", ".join(f"--{name} {value!r}" for name, value in inherited.items())
        logger.info("From the base's sentence-transformers files: %s.", kept)
    return {name: _EMBEDDING_DEFAULTS[name] for name in unset} | inherited


def _instructions_of(query_prompt: str, passage_prompt: str) -> dict[str, str]:
    """Settings that give exactly these prompts."""
    separator = "\n" if all(prompt.endswith("\n") for prompt in (query_prompt, passage_prompt) if prompt) else ""
    return {
        "query_instruction": query_prompt.removesuffix(separator),
        "passage_instruction": passage_prompt.removesuffix(separator),
        "instruction_separator": separator,
    }
