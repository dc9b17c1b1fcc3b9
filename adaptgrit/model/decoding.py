"""Runs a model a few tokens at a time, with a KV cache, and returns the logits of the next token.

`PaddedBatch` runs prompts that start together, through the stock model. A scheduler's replies come and go, so it takes
a `PagedDecoder`, in which they share each step, or for other models a `SeparateDecoder`, in which they take turns.
"""

import inspect
import logging
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer

from adaptgrit.dataset.tokens import Tokens, pack
from adaptgrit.kernels.placement import to_device
from adaptgrit.model.grit import GritModel
from adaptgrit.model.precision import (
    centred,
    excess_error,
    failure_of,
    recording_routing,
    relative_error,
    replaying_routing,
)

logger = logging.getLogger(__name__)

# What families and releases of transformers call their cache.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
# These refuse a `DynamicCache`, and make a cache of their own.
_FAMILIES_WITH_OWN_CACHE = ("minimax", "reformer", "rwkv", "xlnet", "xlstm")
_TOKENS_PER_GROWTH = 64
_SELF_TEST_CAPACITY = 64

# The new tokens of each sequence, by any key that names it.
Feeds = Mapping[Any, Sequence[int]]


class PaddedBatch:
    """Sequences that run as left-padded rows. Any model can decode so. Without a `cache`, the model makes its own."""

    def __init__(self, lm: PreTrainedModel, device: torch.device, cache: Any = None) -> None:
        self._lm, self._device, self._cache = lm, device, cache
        self._parameters = inspect.signature(lm.forward).parameters
        self._cache_name = next(filter(self._parameters.__contains__, _CACHE_NAMES), _CACHE_NAMES[0])
        # The tokens so far, with -1 for padding.
        self._ids = torch.empty(1, 0, dtype=torch.long, device=device)

    @property
    def can_branch(self) -> bool:
        """Whether the first step may have one row, which all later rows continue. Padding then follows it."""
        layers = getattr(self._cache, "layers", None)
        return bool(layers and all(isinstance(layer, _GrowingLayer) for layer in layers))

    def step(self, feeds: Sequence[Sequence[int]]) -> torch.Tensor:
        """Append tokens to each row, and return the logits that follow. Only the prompts may differ in length."""
        num_new, is_first = max(map(len, feeds)), self._ids.numel() == 0
        new_ids = torch.tensor([[-1] * (num_new - len(ids)) + list(ids) for ids in feeds], device=self._device)
        self._ids = torch.cat([self._ids.expand(len(feeds), -1), new_ids], dim=1)
        mask = (self._ids >= 0).long()
        optional = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0), "logits_to_keep": 1}
        options = {name: value for name, value in optional.items() if name in self._parameters}
        # Some families adjust their inputs here. Phi-3 drops its cache at the length where its RoPE changes.
        inputs = self._lm.prepare_inputs_for_generation(
            self._ids.clamp(min=0),
            next_sequence_length=None if self._cache is None else num_new,
            attention_mask=mask if len(feeds) > 1 else None,
            is_first_iteration=is_first,
            use_cache=True,
            **{self._cache_name: self._cache},
            **options,
        )
        output = self._lm(**inputs, return_dict=True)
        self._cache = next((output[name] for name in _CACHE_NAMES if name in output), self._cache)
        return output.logits[:, -1]


def new_cache(lm: PreTrainedModel, batch_size: int) -> DynamicCache | None:
    """Return an empty cache for a `PaddedBatch`, or None if the model must make its own."""
    if lm.config.model_type in _FAMILIES_WITH_OWN_CACHE:
        return None
    cache = DynamicCache(config=lm.config.get_text_config(decoder=True))
    if batch_size > 1 and all(type(layer) is DynamicLayer for layer in cache.layers):
        cache.layers = [_GrowingLayer() for _ in cache.layers]
    return cache


class _GrowingLayer(DynamicLayer):
    """A layer's cache in which `keys` and `values` are views of longer buffers.

    `DynamicLayer` copies them for each new token, which for a batch of long prompts takes as long as attention itself.
    """

    keys: torch.Tensor
    values: torch.Tensor
    _buffers: tuple[torch.Tensor, ...] = ()

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        start = self.get_seq_length()
        end = start + keys.shape[2]
        # One row that has become several is a shared prefix, and is copied into each.
        if not self._buffers or end > self._buffers[0].shape[2] or len(keys) > len(self._buffers[0]):
            sizes = ((*new.shape[:2], end + _TOKENS_PER_GROWTH, new.shape[3]) for new in (keys, values))
            self._buffers = tuple(keys.new_empty(size) for size in sizes)
            if start:
                self._buffers[0][:, :, :start], self._buffers[1][:, :, :start] = self.keys, self.values
        self._buffers[0][:, :, start:end], self._buffers[1][:, :, start:end] = keys, values
        self.keys, self.values = (buffer[:, :, :end] for buffer in self._buffers)
        return self.keys, self.values


class SeparateDecoder:
    """Runs the sequences in turn, each as a batch of its own. It has the methods of `PagedDecoder`."""

    splits_prompts = False

    def __init__(self, model: GritModel) -> None:
        self._batches: dict[Hashable, PaddedBatch] = defaultdict(
            partial(PaddedBatch, model.unpacked_lm(), model.device)
        )

    def step(self, feeds: Feeds) -> torch.Tensor:
        return torch.cat([self._batches[key].step([ids]) for key, ids in feeds.items()])

    def forget(self, key: Hashable) -> None:
        self._batches.pop(key, None)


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

    # Whether a prompt may be fed over several steps.
    splits_prompts = True

    def __init__(self, model: GritModel, capacity: int) -> None:
        self._model, self._capacity = model, capacity
        # Freed slots are taken again first, so that a CPU never touches the pages of those it does not need.
        self._free = list(range(capacity))[::-1]
        self._slots: dict[Hashable, list[int]] = {}
        # How many of a sequence's first slots are another's.
        self._num_borrowed: dict[Hashable, int] = {}
        self._layers: dict[nn.Module, tuple[torch.Tensor, torch.Tensor]] = {}

    def continue_from(self, key: Hashable, prefix: Hashable) -> None:
        """Start a sequence with all the tokens of another, which must stay as it is for as long as this one lasts."""
        self._slots[key] = list(self._slots[prefix])
        self._num_borrowed[key] = len(self._slots[key])

    def step(self, feeds: Feeds) -> torch.Tensor:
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
        """Free a sequence's cache, if it has any."""
        self._free += self._slots.pop(key, [])[self._num_borrowed.pop(key, 0) :][::-1]

    def _groups(self, feeds: Feeds) -> list[_Group]:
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
            column = sinks.float().repeat_interleave(num_new).view(1, key.shape[1], -1, 1)
            scores = torch.cat([scores, column.expand(count, -1, -1, -1)], dim=-1)
        output = scores.softmax(-1)[..., : key.shape[2]].to(value.dtype) @ value
    else:
        output = F.scaled_dot_product_attention(query, key, value, visible, scale=scale)
    return output.reshape(count, num_heads, num_new, -1).transpose(1, 2)


@torch.no_grad()
def build_decoder(model: GritModel, test_ids: Sequence[int], capacity: int) -> PagedDecoder | SeparateDecoder:
    """Return the fastest decoder that gives the stock model's logits for the tokens `test_ids`, with its cache."""
    failure = _paging_obstacle(model) or failure_of(lambda: _self_test(model, test_ids))
    if failure:
        logger.info("Replies take turns instead of sharing a batch, because %s.", failure)
        return SeparateDecoder(model)
    decoder = PagedDecoder(model, capacity)
    # The cache is allocated in the first step, which should not be a request's.
    decoder.step({"allocation": test_ids[:1]})
    decoder.forget("allocation")
    return decoder


def _paging_obstacle(model: GritModel) -> str | None:
    if model.mixers:
        return "the model has recurrent or convolutional layers"
    if not (model.packs_sequences and model.uses_chunked_loss):
        return "the model does not run packed sequences"
    return None if model.can_run_concurrently else "the model's RoPE depends on the length of its batch"


def _self_test(model: GritModel, test_ids: Sequence[int]) -> str | None:
    """Feed two sequences of unequal lengths, and then one more token of each, to both decoders. Return any fault."""
    ids = list(test_ids[: _SELF_TEST_CAPACITY // 2])
    steps: list[Feeds] = [
        {"long": ids[:-1], "short": ids[:-2]},
        {"long": ids[-1:], "short": ids[:1]},
    ]

    def logits_of(decoder: PagedDecoder | SeparateDecoder) -> torch.Tensor:
        return centred(torch.cat([decoder.step(feeds) for feeds in steps]))

    with model.in_fp32(), recording_routing(model.lm) as routing:
        exact = logits_of(SeparateDecoder(model))

    def error_of(decoder: PagedDecoder | SeparateDecoder) -> float:
        with model.precise_logits(), replaying_routing(model.lm, routing):
            return relative_error(logits_of(decoder), exact)

    with model.in_fp32(packs=True):
        excess = excess_error(error_of(PagedDecoder(model, _SELF_TEST_CAPACITY)), model.dtype)
    # The logits of four tokens measure rounding only roughly, so it is allowed for twice.
    plain_error = 0.0 if model.dtype == torch.float32 else 2 * error_of(SeparateDecoder(model))
    excess = excess or excess_error(error_of(PagedDecoder(model, _SELF_TEST_CAPACITY)), model.dtype, plain_error)
    return excess and f"batched, its logits are {excess}"
