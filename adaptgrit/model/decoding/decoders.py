"""Chooses how a model decodes: all sequences in one batch where a probe shows that to be right, or else one by one."""

import inspect
import logging
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol

import torch

from adaptgrit.model.agreement import centred, excess_error, failure_of, relative_error
from adaptgrit.model.decoding.paged import PagedDecoder
from adaptgrit.model.grit import GritModel
from adaptgrit.model.routing import recording_routing, replaying_routing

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
    """Feed two sequences of unequal lengths, and then one more token of each, to both decoders."""
    ids = list(probe[: _PROBE_CAPACITY // 2])
    steps: list[Mapping[Hashable, Sequence[int]]] = [
        {"long": ids[:-1], "short": ids[:-2]},
        {"long": ids[-1:], "short": ids[:1]},
    ]

    def logits_of(decoder: Decoder) -> torch.Tensor:
        return centred(torch.cat([decoder.step(feeds) for feeds in steps]))

    with model.in_fp32(), recording_routing(model.lm) as routing:
        exact = logits_of(SeparateDecoder(model))

    def error_of(decoder: Decoder) -> float:
        with model.precise_logits(), replaying_routing(model.lm, routing):
            return relative_error(logits_of(decoder), exact)

    with model.in_fp32(packs=True):
        excess = excess_error(error_of(PagedDecoder(model, _PROBE_CAPACITY)), model.dtype)
    # The logits of four tokens measure rounding only roughly, so it is allowed for twice.
    plain_error = 2 * error_of(SeparateDecoder(model))
    excess = excess or excess_error(error_of(PagedDecoder(model, _PROBE_CAPACITY)), model.dtype, plain_error)
    return excess and f"batched, its logits are {excess}"
