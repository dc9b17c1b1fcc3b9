"""Attention by batched matmuls, for CPUs on which torch's flash attention multiplies through a slow library.

The scores are computed a tile at a time, so that they stay in the cache, and again in the backward pass. With
P = softmax(Q K^T) and O = P V:

    dV = P^T dO        dS = softmax'(dO V^T)        dQ = dS K        dK = dS^T Q

The query heads that share a key head are further rows of one matrix. The scores are in fp32, as in flash attention.
"""

import itertools
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from adaptgrit.kernels.attention import Visibility, per_sequence

MATMUL_ATTENTION = "matmul attention"
# Measured: with more keys, flash attention is as fast.
MOST_KEYS = 1024
# For one text of so few tokens and no backward pass, flash attention's single call is the faster.
_FEW_KEYS = 64
_SCORES_PER_TILE = 2**19
# Causal attention skips the keys that lie beyond a block of this many queries. Smaller blocks multiply slowly.
_QUERY_BLOCK = 128
# oneDNN compiles a kernel for each shape, so lengths are rounded up to multiples of this.
_LENGTH_MULTIPLE = 16


class _Tile(NamedTuple):
    """A batch of blocks of queries, each of one sequence and key head. Padding points at the row after the last."""

    # Rows of the states as [num_tokens * num_key_heads + 1, ...]: [batch, num_queries] and [batch, num_keys].
    query_rows: torch.Tensor
    key_rows: torch.Tensor
    # Is added to the scores of the last keys, [batch or 1, num_queries, 1, num_masked]. All see the keys before them.
    mask: torch.Tensor


def matmul_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, sees: Visibility, scale: float
) -> torch.Tensor:
    """The attention `Kernel`."""
    is_one_short_text = torch.is_inference_mode_enabled() and len(sees.lengths) == 1 and len(key) <= _FEW_KEYS
    if sees.is_windowed or sees.most_keys > MOST_KEYS or is_one_short_text:
        return per_sequence(query, key, value, sees, scale)
    return attend_in_tiles(query, key, value, sees, scale)


def attend_in_tiles(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    sees: Visibility,
    scale: float,
    key_sources: torch.Tensor | None = None,
) -> torch.Tensor:
    """Ignores any window. Where sequences share keys, `key_sources` has the row of `key` for each key of `sees`."""
    heads = query.shape[1], key.shape[1]
    tiles = _tiles(sees.lengths, sees.key_lengths or sees.lengths, sees.causal, *heads, key_sources)
    return _MatmulAttention.apply(query, key, value, tiles, scale)


class _MatmulAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, tiles: list[_Tile], scale: float
    ) -> torch.Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.tiles, ctx.scale = tiles, scale
        _, num_key_heads, dim = key.shape
        queries, keys, values = (_as_rows(x, num_key_heads) for x in (query, key, value))
        outputs = torch.empty_like(queries)
        for tile in tiles:
            q, k = _gather(queries, tile.query_rows, dim), _gather(keys, tile.key_rows, dim)
            probabilities = _probabilities(q, k, tile.mask, scale).to(value.dtype)
            _scatter(outputs, tile.query_rows, probabilities @ _gather(values, tile.key_rows, dim))
        return outputs[:-1].view(query.shape)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        _, num_key_heads, dim = key.shape
        queries, keys, values, grad_outputs = (_as_rows(x, num_key_heads) for x in (query, key, value, grad_output))
        grad_queries = torch.empty_like(queries)
        grad_keys, grad_values = (torch.zeros_like(keys, dtype=torch.float32) for _ in range(2))
        for tile in ctx.tiles:
            q, grad_o = (_gather(rows, tile.query_rows, dim) for rows in (queries, grad_outputs))
            k, v = (_gather(rows, tile.key_rows, dim) for rows in (keys, values))
            p = _probabilities(q, k, tile.mask, ctx.scale)
            grad_s = torch._softmax_backward_data(grad_o.float() @ v.float().mT, p, -1, p.dtype).to(q.dtype)
            _scatter(grad_queries, tile.query_rows, grad_s @ k)
            # torch copies a batch that is transposed on the left, so that place goes to the smaller operand.
            for total, part in ((grad_keys, q.mT @ grad_s), (grad_values, grad_o.mT @ p.to(q.dtype))):
                total.index_add_(0, tile.key_rows.flatten(), part.mT.flatten(0, 1).float())
        gradients = (grad_queries.mul_(ctx.scale), grad_keys.mul_(ctx.scale), grad_values)
        pairs = zip(gradients, (query, key, value), strict=True)
        return *(rows[:-1].view(states.shape).to(states.dtype) for rows, states in pairs), None, None


def _probabilities(q: torch.Tensor, k: torch.Tensor, mask: torch.Tensor, scale: float) -> torch.Tensor:
    scores = q.float() @ (k.float() * scale).mT
    first_masked = scores.shape[2] - mask.shape[3]
    scores.unflatten(1, (mask.shape[1], -1))[..., first_masked:].add_(mask)
    return scores.softmax(-1)


def _as_rows(states: torch.Tensor, num_key_heads: int) -> torch.Tensor:
    """Return a row for each token and key head, and then one of zeros."""
    rows = states.new_empty(len(states) * num_key_heads + 1, states.shape[1:].numel() // num_key_heads)
    rows[:-1].view(states.shape).copy_(states)
    rows[-1] = 0
    return rows


def _gather(rows: torch.Tensor, indices: torch.Tensor, dim: int) -> torch.Tensor:
    return rows.index_select(0, indices.flatten()).view(len(indices), -1, dim)


def _scatter(rows: torch.Tensor, indices: torch.Tensor, values: torch.Tensor) -> None:
    rows.index_copy_(0, indices.flatten(), values.view(indices.numel(), -1))


@lru_cache(maxsize=4)
@torch.inference_mode(False)
def _tiles(
    lengths: tuple[int, ...],
    key_lengths: tuple[int, ...],
    causal: bool,
    num_heads: int,
    num_key_heads: int,
    key_sources: torch.Tensor | None,
) -> list[_Tile]:
    """Return tiles that cover each query once. Every layer of a micro-batch asks for the same ones."""
    group_size = num_heads // num_key_heads
    by_size: dict[tuple[int, int], list[int]] = {}
    for index, sizes in enumerate(zip(lengths, key_lengths, strict=True)):
        by_size.setdefault((_round_up(sizes[0]), _round_up(sizes[1])), []).append(index)
    tiles = []
    for (length, key_length), indices in by_size.items():
        query_rows = _padded_rows(lengths, indices, length, num_key_heads)
        key_rows = _padded_rows(key_lengths, indices, key_length, num_key_heads)
        if key_sources is not None:
            tokens = F.pad(key_sources, (0, 1), value=sum(lengths))[key_rows // num_key_heads]
            key_rows = tokens * num_key_heads + key_rows % num_key_heads
        own, total = torch.tensor([lengths, key_lengths])[:, indices, None].repeat_interleave(num_key_heads, 1)
        num_visible = total.expand(-1, length)
        if causal:
            num_visible = (total - own + torch.arange(length) + 1).clamp(max=key_length)
        most = _QUERY_BLOCK if causal else max(_QUERY_BLOCK, _SCORES_PER_TILE // (group_size * key_length))
        block = _round_up(-(-length // -(-length // most)))
        for start in range(0, length, block):
            limits = num_visible[:, start : start + block]
            num_keys = _round_up(int(limits.max()))
            num_tiles = -(-limits.numel() * group_size * num_keys // _SCORES_PER_TILE)
            pieces = (query_rows[:, start : start + block], key_rows[:, :num_keys], limits)
            for queries, keys, own_limits in zip(*(piece.chunk(num_tiles) for piece in pieces), strict=True):
                tiles.append(_Tile(queries, keys, _mask(own_limits, num_keys)))
    return tiles


def _mask(num_visible: torch.Tensor, num_keys: int) -> torch.Tensor:
    """Return a tile's mask, given how many keys each query sees, [batch, num_queries]."""
    if (num_visible == num_visible[0]).all():
        num_visible = num_visible[:1]
    is_visible = torch.arange(int(num_visible.min()), num_keys) < num_visible[..., None, None]
    return torch.zeros(()).where(is_visible, -torch.inf)


def _padded_rows(lengths: tuple[int, ...], indices: list[int], length: int, num_key_heads: int) -> torch.Tensor:
    """Return the rows of the sequences at `indices`, as [len(indices) * num_key_heads, length]."""
    starts = torch.tensor(list(itertools.accumulate(lengths, initial=0)))
    tokens = starts[:-1][indices, None, None] + torch.arange(length)
    rows = tokens * num_key_heads + torch.arange(num_key_heads)[:, None]
    return rows.where(tokens < starts[1:][indices, None, None], starts[-1] * num_key_heads).flatten(0, 1)


def _round_up(length: int) -> int:
    return -(-length // _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE
