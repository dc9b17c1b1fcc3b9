"""Replies, through transformers' own `generate` and its key-value cache."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from transformers import GenerationConfig

from adaptgrit.model.grit import GritModel
from adaptgrit.pretrained.base import BaseModel


def generation_settings(base: BaseModel, stop_tokens: Sequence[str]) -> dict[str, Any]:
    """The base's generation_config.json, which also stops at the tokens that training ended replies with."""
    path = base.files.folder / "generation_config.json"
    content = json.loads(path.read_bytes()) if path.is_file() else {}
    content.pop("_from_model_config", None)
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        content.setdefault(name, getattr(base.config.get_text_config(), name, None))
    own = content["eos_token_id"]
    stops = [*base.tokenizer.convert_tokens_to_ids(list(stop_tokens)), *(own if isinstance(own, list) else [own])]
    content["eos_token_id"] = [token for token in dict.fromkeys(stops) if token is not None] or None
    return {name: value for name, value in content.items() if value is not None}


@torch.no_grad()
def continue_prompts(
    model: GritModel, prompts: Sequence[Sequence[int]], settings: dict[str, Any], **hooks: Any
) -> list[list[int]]:
    """Each prompt's new tokens, without the one that ended it. Nothing else may use the model meanwhile."""
    stops, longest = settings.get("eos_token_id", []), max(map(len, prompts))
    ids = [[0] * (longest - len(prompt)) + list(prompt) for prompt in prompts]
    mask = [[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    # A static cache would have transformers compile the model.
    settings = settings | {"pad_token_id": next(iter(stops), 0), "use_cache": True, "cache_implementation": None}
    settings.pop("max_length", None)
    if not settings["do_sample"]:
        settings = {name: value for name, value in settings.items() if name not in ("temperature", "top_p", "top_k")}
    packs, model.lm.generation_config = model.packs_sequences, GenerationConfig(**settings)
    model.set_packing(False)
    try:
        inputs = [torch.tensor(rows, device=model.device) for rows in (ids, mask)]
        replies = model.lm.generate(input_ids=inputs[0], attention_mask=inputs[1], **hooks)[:, longest:].tolist()
    finally:
        model.set_packing(packs)
    return [reply[: next((n for n, token in enumerate(reply) if token in stops), None)] for reply in replies]
