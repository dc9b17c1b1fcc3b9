"""A key-value cache that grows in place.

transformers' default copies the whole cache for each new token, which for a batch of long prompts takes as long as the
attention itself.
"""

from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer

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
