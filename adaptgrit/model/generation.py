"""Generates replies, through transformers' own `generate` and its key-value cache.

transformers' default copies the whole cache for each new token, which for a batch of long prompts takes as long as the
attention itself.
"""

import inspect
import json
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache, GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList
from transformers.cache_utils import DynamicLayer

from adaptgrit.model.base.pretrained import BaseModel
from adaptgrit.model.grit import GritModel
from adaptgrit.system.devices import seed_of

_TOKENS_PER_GROWTH = 64


class _GrowingLayer(DynamicLayer):
    """`keys` and `values` are views of longer buffers."""

    keys: torch.Tensor
    values: torch.Tensor
    _buffers: tuple[torch.Tensor, ...] = ()

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        start = self.get_seq_length()
        end = start + keys.shape[2]
        # Beam search replaces the views with tensors of its own.
        if not self._buffers or end > self._buffers[0].shape[2] or self.keys.data_ptr() != self._buffers[0].data_ptr():
            sizes = ((*new.shape[:2], end + _TOKENS_PER_GROWTH, new.shape[3]) for new in (keys, values))
            self._buffers = tuple(keys.new_empty(size) for size in sizes)
            if start:
                self._buffers[0][:, :, :start], self._buffers[1][:, :, :start] = self.keys, self.values
        self._buffers[0][:, :, start:end], self._buffers[1][:, :, start:end] = keys, values
        self.keys, self.values = (buffer[:, :, :end] for buffer in self._buffers)
        return self.keys, self.values


def growing_cache(lm: PreTrainedModel) -> DynamicCache | None:
    """Return an empty cache for a model whose every layer keeps all its keys and values, and None for any other."""
    if not lm._supports_default_dynamic_cache():
        return None
    cache = DynamicCache(config=lm.config.get_text_config(decoder=True))
    if not cache.layers or any(type(layer) is not DynamicLayer for layer in cache.layers):
        return None
    cache.layers = [_GrowingLayer() for _ in cache.layers]
    return cache


def generation_settings(base: BaseModel, stop_tokens: Sequence[str]) -> dict[str, Any]:
    """Return the base's generation_config.json, with the tokens that training ended replies with as stops too."""
    path = base.files.folder / "generation_config.json"
    content = json.loads(path.read_bytes()) if path.is_file() else {}
    content.pop("_from_model_config", None)
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        content.setdefault(name, getattr(base.config.get_text_config(), name, None))
    own = content["eos_token_id"]
    stops = [*base.tokenizer.convert_tokens_to_ids(list(stop_tokens)), *(own if isinstance(own, list) else [own])]
    content["eos_token_id"] = [token for token in dict.fromkeys(stops) if token is not None] or None
    return {name: value for name, value in content.items() if value is not None}


def generation_config(settings: dict[str, Any]) -> GenerationConfig:
    """Return the settings of one call, which must say `do_sample` and `max_new_tokens`, as transformers takes them."""
    unused = ("max_length",) if settings["do_sample"] else ("max_length", "temperature", "top_p", "top_k")
    own = {name: value for name, value in settings.items() if name not in unused}
    # A static cache would have transformers compile the model.
    pad = next(iter(settings.get("eos_token_id", [])), 0)
    return GenerationConfig(**own | {"pad_token_id": pad, "use_cache": True, "cache_implementation": None})


@torch.no_grad()
def continue_prompts(
    model: GritModel, prompts: Sequence[Sequence[int]], settings: dict[str, Any], seed: int | None = None, **hooks: Any
) -> list[list[int]]:
    """Return each prompt's new tokens, without the one that ended the reply. `hooks` go to `generate`."""
    stops, longest = settings.get("eos_token_id", []), max(map(len, prompts))
    ids = [[0] * (longest - len(prompt)) + list(prompt) for prompt in prompts]
    mask = [[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    input_ids, attention_mask = (torch.tensor(rows, device=model.device) for rows in (ids, mask))
    lm = model.unpacked_lm()
    if len(prompts) > 1 and (cache := growing_cache(lm)) is not None:
        # Later releases of transformers rename the argument.
        hooks = hooks | {"cache" if "cache" in inspect.signature(lm.forward).parameters else "past_key_values": cache}
    with ExitStack() as drawing:
        if settings["do_sample"] and seed is not None:
            hooks = _with_own_generator(hooks, seed, drawing)
        sequences = lm.generate(
            input_ids=input_ids, attention_mask=attention_mask, generation_config=generation_config(settings), **hooks
        )
    replies = sequences[:, longest:].tolist()
    return [reply[: next((n for n, token in enumerate(reply) if token in stops), None)] for reply in replies]


def _with_own_generator(hooks: dict[str, Any], seed: int, drawing: ExitStack) -> dict[str, Any]:
    """Add hooks that make `generate` sample from a generator of its own, which it has no argument for.

    The mode that redirects the draw slows every torch call, so it is on only from the logits to the stop check.
    """
    mode = _SeededSampling(seed)

    def before_draw(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        drawing.enter_context(mode)
        return logits

    def after_draw(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        drawing.close()
        return ids.new_zeros(len(ids), dtype=torch.bool)

    criteria = StoppingCriteriaList([after_draw, *hooks.get("stopping_criteria", [])])
    return hooks | {"logits_processor": LogitsProcessorList([before_draw]), "stopping_criteria": criteria}


class _SeededSampling(TorchFunctionMode):
    """Gives this thread's `torch.multinomial` a seeded generator. It is a CPU's, so all devices draw alike."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed_of(seed))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.multinomial:
            return func(*args, **kwargs or {})
        probabilities, *rest = args
        return func(probabilities.cpu(), *rest, **kwargs or {}, generator=self._generator).to(probabilities.device)
