"""Decodes several sequences a token at a time, with a shared KV cache, and samples each one's tokens."""

import inspect
import logging
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from adaptgrit.dataset.tokens import Tokens, pack, to_device
from adaptgrit.model.generation import generation_config
from adaptgrit.model.grit import GritModel
from adaptgrit.model.precision import (
    centred,
    excess_error,
    failure_of,
    recording_routing,
    relative_error,
    replaying_routing,
)
from adaptgrit.system.devices import CPU, seed_of

logger = logging.getLogger(__name__)


class Sampler:
    """It has a generator of its own, so a seeded reply does not depend on what else is running."""

    def __init__(self, model: GritModel, settings: dict[str, Any], prompt_length: int, seed: int | None) -> None:
        config, _ = model.lm._prepare_generation_config(generation_config(settings))
        config.max_length = prompt_length + config.max_new_tokens
        model.lm._prepare_special_tokens(config, True, CPU)
        self._processors = model.lm._get_logits_processor(config, prompt_length, device=CPU)
        self._generator = torch.Generator() if config.do_sample else None
        if self._generator and seed is None:
            self._generator.seed()
        elif self._generator:
            self._generator.manual_seed(seed_of(seed))

    def choose(self, ids: Sequence[int], logits: torch.Tensor) -> int:
        """Return the token that follows `ids`, given its fp32 logits on the CPU."""
        scores = self._processors(torch.tensor([ids]), logits[None]) if self._processors else logits[None]
        if self._generator is None:
            return int(scores.argmax())
        return int(torch.multinomial(scores.softmax(-1), 1, generator=self._generator))


@dataclass(frozen=True)
class _Group:
    """Sequences that attend in one call. `rows` [count, new] index the step's tokens, `slots` [count, all] the cache.

    `positions` [count, new] are those of the new tokens. A shorter sequence's slots are padded with its last one.
    """

    rows: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor


class PagedDecoder:
    """Holds at most `capacity` tokens in all. It needs a model that runs packed, and has attention in every block."""

    splits_prompts = True

    def __init__(self, model: GritModel, capacity: int) -> None:
        self._model, self._capacity = model, capacity
        # Freed slots are taken again first, so that a CPU never touches the pages of those it does not need.
        self._free = list(range(capacity))[::-1]
        self._slots: dict[Hashable, list[int]] = {}
        self._layers: dict[nn.Module, tuple[torch.Tensor, torch.Tensor]] = {}

    def step(self, feeds: Mapping[Hashable, Sequence[int]]) -> torch.Tensor:
        """Append tokens to each sequence, and return the logits that follow each one's last."""
        model, positions, new_slots = self._model, list[int](), list[int]()
        for key, ids in feeds.items():
            slots = self._slots.setdefault(key, [])
            positions += range(len(slots), len(slots) + len(ids))
            slots += [self._free.pop() for _ in ids]
            new_slots += slots[-len(ids) :]
        batch = pack([Tokens.masked_from(list(ids), 0) for ids in feeds.values()], model.device)
        batch = replace(batch, positions=self._tensor(positions))
        groups, written = self._groups(feeds), self._tensor(new_slots)

        def attend(
            module: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *options: Any
        ) -> torch.Tensor:
            if module not in self._layers:
                self._layers[module] = (
                    key.new_empty(self._capacity, *key.shape[1:]),
                    value.new_empty(self._capacity, *value.shape[1:]),
                )
            keys, values = self._layers[module]
            keys[written], values[written] = key, value
            output = query.new_empty(*query.shape[:2], value.shape[2])
            for group in groups:
                own_keys, own_values = (
                    store.index_select(0, group.slots.flatten()).unflatten(0, group.slots.shape)
                    for store in (keys, values)
                )
                output[group.rows] = _attend(query[group.rows], own_keys, own_values, group.positions, *options)
            return output

        packing = replace(model.packing(batch, causal=True), attend_cached=attend)
        hidden = model.run_packed(model.decoder, batch, packing).last_hidden_state.squeeze(0)
        return model.head(hidden[batch.boundaries[1:] - 1])

    def forget(self, key: Hashable) -> None:
        self._free += self._slots.pop(key, [])[::-1]

    def _groups(self, feeds: Mapping[Hashable, Sequence[int]]) -> list[_Group]:
        """Group the sequences that have as many new tokens, and lengths within a factor of two, to bound padding."""
        members: dict[tuple[int, int], list[tuple[int, list[int]]]] = {}
        first_row = 0
        for key, ids in feeds.items():
            members.setdefault((len(ids), len(self._slots[key]).bit_length()), []).append((first_row, self._slots[key]))
            first_row += len(ids)
        groups = []
        for (num_new, _), sequences in members.items():
            longest, offsets = max(len(slots) for _, slots in sequences), np.arange(num_new)
            rows = [first + offsets for first, _ in sequences]
            positions = [len(slots) - num_new + offsets for _, slots in sequences]
            padded = [slots + slots[-1:] * (longest - len(slots)) for _, slots in sequences]
            groups.append(_Group(*map(self._tensor, (rows, positions, padded))))
        return groups

    def _tensor(self, values: Any) -> torch.Tensor:
        return to_device(np.array(values, np.int64), self._model.device)


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    positions: torch.Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Causal attention of queries at `positions`. All states are [count, tokens, heads, dim]."""
    count, num_new, num_heads, _ = query.shape
    group_size = num_heads // key.shape[2]
    # The query heads that share a key head are laid out as more queries, so that the keys need no repeating.
    query = query.transpose(1, 2).reshape(count, key.shape[2], group_size * num_new, -1)
    key, value = key.transpose(1, 2), value.transpose(1, 2)
    position, columns = positions.repeat(1, group_size)[:, None, :, None], torch.arange(key.shape[2], device=key.device)
    visible = (columns <= position) & (columns > position - window) if window else columns <= position
    if softcap or sinks is not None:
        scores = (query @ key.mT).float() * scale
        scores = (torch.tanh(scores / softcap) * softcap if softcap else scores).masked_fill(~visible, -torch.inf)
        if sinks is not None:
            # A learned logit for each head joins the softmax, and has no value.
            column = (
                sinks.float()[:, None].expand(-1, num_new).reshape(1, key.shape[1], -1, 1).expand(count, -1, -1, -1)
            )
            scores = torch.cat([scores, column], dim=-1)
        output = scores.softmax(-1)[..., : key.shape[2]].to(value.dtype) @ value
    else:
        output = F.scaled_dot_product_attention(query, key, value, visible, scale=scale)
    return output.reshape(count, num_heads, num_new, -1).transpose(1, 2)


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
