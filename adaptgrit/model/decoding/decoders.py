"""Chooses how a model decodes: all sequences in one batch where a probe shows that to be right, or else one by one."""

import inspect
import logging
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol

import torch

from adaptgrit.model.agreement import MAX_NOISE_FACTOR, TOLERANCES, centred, failure_of, relative_error
from adaptgrit.model.decoding.paged import PagedDecoder
from adaptgrit.model.grit import GritModel

logger = logging.getLogger(__name__)

# What families and releases of transformers call their cache.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_PROBE_CAPACITY = 64


class Decoder(Protocol):
    # Whether a prompt may be fed over several steps.
    splits_prompts: bool

    def step(self, feeds: Mapping[Hashable, Sequence[int]]) -> torch.Tensor:
        """Append tokens to each sequence, and return the logits that follow each one's last."""

    def forget(self, key: Hashable) -> None:
        """Free a sequence's cache, if it has any."""


class SeparateDecoder:
    """Gives each sequence the stock model's own cache, and runs them in turn. Any model can decode so."""

    splits_prompts = False

    def __init__(self, model: GritModel) -> None:
        self._lm, self._device = model.unpacked_lm(), model.device
        parameters = inspect.signature(self._lm.forward).parameters
        self._cache_name = next(name for name in _CACHE_NAMES if name in parameters)
        self._options = {"use_cache": True} | ({"logits_to_keep": 1} if "logits_to_keep" in parameters else {})
        self._caches: dict[Hashable, Any] = {}

    def step(self, feeds: Mapping[Hashable, Sequence[int]]) -> torch.Tensor:
        logits = []
        for key, ids in feeds.items():
            cache = {self._cache_name: self._caches.get(key)}
            output = self._lm(input_ids=torch.tensor([ids], device=self._device), **cache, **self._options)
            self._caches[key] = next(output[name] for name in _CACHE_NAMES if name in output)
            logits.append(output.logits[0, -1])
        return torch.stack(logits)

    def forget(self, key: Hashable) -> None:
        self._caches.pop(key, None)


@torch.no_grad()
def build_decoder(model: GritModel, probe: Sequence[int], capacity: int) -> Decoder:
    """Return the fastest decoder that gives the stock model's logits for the tokens `probe`, with its cache."""
    if failure := _paging_obstacle(model) or failure_of(lambda: _paging_mismatch(model, probe)):
        logger.info("Replies take turns instead of sharing a batch, because %s.", failure)
        return SeparateDecoder(model)
    decoder = PagedDecoder(model, capacity)
    decoder.step({"allocation": probe[:1]})
    decoder.forget("allocation")
    return decoder


def _paging_obstacle(model: GritModel) -> str | None:
    if model.mixers:
        return "the model has recurrent or convolutional layers"
    if not (model.packs_sequences and model.uses_chunked_loss):
        return "the model does not run packed sequences"
    return None if model.can_run_concurrently else "the model's RoPE depends on the length of its batch"


def _paging_mismatch(model: GritModel, probe: Sequence[int]) -> str | None:
    """Feed two sequences of unequal lengths, and then one more token of each."""
    ids, results = list(probe[: _PROBE_CAPACITY // 2]), []
    for decoder in (PagedDecoder(model, _PROBE_CAPACITY), SeparateDecoder(model)):
        steps = [{"long": ids[:-1], "short": ids[:-2]}, {"long": ids[-1:], "short": ids[:1]}]
        with model.precise_logits():
            results.append(centred(torch.cat([decoder.step(feeds) for feeds in steps])))  # type: ignore[arg-type]
    error = relative_error(*results)
    return f"batched, its logits change by {error:.1e}" if error > MAX_NOISE_FACTOR * TOLERANCES[model.dtype] else None
