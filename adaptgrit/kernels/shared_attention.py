"""Causal attention for a packed batch in which sequences take their first keys and values from earlier ones."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from adaptgrit.kernels.attention import Kernel, Visibility, per_sequence
from adaptgrit.kernels.matmul_attention import MOST_KEYS, attend_in_tiles, matmul_attention
from adaptgrit.kernels.placement import is_on_gpu, to_device

_attend_on_cpu = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_differentiate_on_cpu = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class _Group(NamedTuple):
    """Neighbouring sequences that attend in one call of a kernel, and the rows of all their keys."""

    key_rows: torch.Tensor
    sees: Visibility


class _Block(NamedTuple):
    """Rows of queries that attend to rows of keys: causally if they are the same rows, and otherwise to all."""

    queries: slice
    keys: slice

    @property
    def is_causal(self) -> bool:
        return self.queries == self.keys


@dataclass(frozen=True)
class SharedPrefixes:
    """The tokens of a batch that are computed, and the keys that each of them attends to."""

    # The indices of those tokens, [num_computed].
    computed: torch.Tensor
    # For every token of the batch, the row of its state among them, [num_tokens].
    rows: torch.Tensor
    # Of the whole batch, and of its parts.
    sees: Visibility
    groups: list[_Group]
    blocks: list[_Block]

    @classmethod
    def of(cls, lengths: Sequence[int], shared: Sequence[int], device: torch.device) -> Self:
        """Describe sequences of these `lengths`, each of which takes its first `shared` tokens from the one before."""
        own_lengths = [length - num_shared for length, num_shared in zip(lengths, shared, strict=True)]
        own_rows = torch.arange(sum(own_lengths)).split(own_lengths)
        rows_by_sequence = [own_rows[0]]
        for num_shared, own in zip(shared[1:], own_rows[1:], strict=True):
            rows_by_sequence.append(torch.cat([rows_by_sequence[-1][:num_shared], own]))
        ends = itertools.accumulate(lengths)
        computed = torch.cat([torch.arange(end - num_own, end) for end, num_own in zip(ends, own_lengths, strict=True)])
        rows = to_device(torch.cat(rows_by_sequence).numpy(), device)
        sees = _visibility(tuple(own_lengths), tuple(lengths), device)
        groups = list(_groups(rows, tuple(lengths), tuple(own_lengths)))
        return cls(to_device(computed.numpy(), device), rows, sees, groups, list(_blocks(own_lengths, shared)))


def _visibility(queries: tuple[int, ...], keys: tuple[int, ...], device: torch.device) -> Visibility:
    edges, key_edges = (to_device(np.cumsum((0, *sizes), dtype=np.int32), device) for sizes in (queries, keys))
    return Visibility(queries, edges, True, key_lengths=keys, key_boundaries=key_edges)


def _groups(rows: torch.Tensor, lengths: tuple[int, ...], own_lengths: tuple[int, ...]) -> Iterator[_Group]:
    """Yield groups whose keys, with a copy of its prefix for each sequence, are no more than the computed tokens."""
    first, first_token, max_keys = 0, 0, sum(own_lengths)
    for end in range(1, len(lengths) + 1):
        if end == len(lengths) or sum(lengths[first : end + 1]) > max_keys:
            queries, keys = own_lengths[first:end], lengths[first:end]
            yield _Group(rows[first_token : first_token + sum(keys)], _visibility(queries, keys, rows.device))
            first, first_token = end, first_token + sum(keys)


def _blocks(own_lengths: Sequence[int], shared: Sequence[int]) -> Iterator[_Block]:
    """Yield blocks that cover each visible pair of a query and a key once. A token's causal block comes first.

    The sequences that take a token from another follow that one directly, so their queries are consecutive rows.
    """
    starts = list(itertools.accumulate(own_lengths, initial=0))
    for start, end in itertools.pairwise(starts):
        yield _Block(slice(start, end), slice(start, end))
    for source in range(len(shared)):
        # How many of the source's own tokens each later sequence takes, until one takes none.
        in_common = itertools.accumulate(shared[source + 1 :], min)
        taken = [length - shared[source] for length in itertools.takewhile(shared[source].__lt__, in_common)]
        for last, (more, fewer) in enumerate(itertools.pairwise([*taken, 0]), source + 1):
            if more > fewer:
                queries = slice(starts[source + 1], starts[last + 1])
                yield _Block(queries, slice(starts[source] + fewer, starts[source] + more))


def attend_with_prefixes(
    kernel: Kernel,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    prefixes: SharedPrefixes,
    window: int | None,
    scale: float,
) -> torch.Tensor:
    """Return the attention of the computed tokens, whose states are all [num_computed, heads, dim].

    A `kernel` needs a copy of a prefix's keys for each sequence. Those of one group at a time are made, and made again
    in the backward pass, so a micro-batch takes the memory of the tokens that it computes. On a CPU the copies would
    cost as much as attention, so its two kernels read the keys where they are.
    """
    most_keys = prefixes.sees.most_keys
    if kernel in (per_sequence, matmul_attention) and most_keys <= (window or most_keys) and not is_on_gpu(query):
        if kernel is matmul_attention and most_keys <= MOST_KEYS:
            return attend_in_tiles(query, key, value, prefixes.sees, scale, prefixes.rows)
        return _BlockAttention.apply(query, key, value, prefixes.blocks, scale)

    def run(group: _Group, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        keys, values = copy_rows(keys, group.key_rows), copy_rows(values, group.key_rows)
        return kernel(queries, keys, values, dataclasses.replace(group.sees, window=window), scale)

    if torch.is_grad_enabled():
        run = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
    pieces = query.split([sum(group.sees.lengths) for group in prefixes.groups])
    return torch.cat([run(group, queries, key, value) for group, queries in zip(prefixes.groups, pieces, strict=True)])


def copy_rows(states: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Return `states[rows]`. The gradients of a row's copies are summed in fp32, where 16 bits would round each sum."""
    return _CopyRows.apply(states, rows)


class _CopyRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        ctx.rows, ctx.shape = rows, states.shape
        return states.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad_copies: torch.Tensor) -> tuple[torch.Tensor, None]:
        total = grad_copies.new_zeros(ctx.shape, dtype=torch.float32).index_add_(0, ctx.rows, grad_copies.float())
        return total.to(grad_copies.dtype), None


class _BlockAttention(torch.autograd.Function):
    """Attention as a sum over blocks of keys, as in Hydragen (Juravsky et al. 2024).

    A block gives an output and the log of its softmax's denominator, by which the outputs are weighted. Given the whole
    output and the whole denominator, flash attention's backward pass gives that block's part of each gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, blocks: list[_Block], scale: float
    ) -> torch.Tensor:
        output, log_sums = (query.new_empty(size, dtype=torch.float32) for size in (query.shape, query.shape[:2]))
        for block in blocks:
            rows = block.queries
            states = map(_heads_first, (query[rows], key[block.keys], value[block.keys]))
            part, log_sum = map(_tokens_first, _attend_on_cpu(*states, 0.0, block.is_causal, scale=scale))
            if block.is_causal:
                output[rows], log_sums[rows] = part, log_sum
            else:
                output[rows].lerp_(part.float(), (log_sum - log_sums[rows]).sigmoid()[..., None])
                log_sums[rows] = torch.logaddexp(log_sums[rows], log_sum)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.blocks, ctx.scale = blocks, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, output, log_sums = ctx.saved_tensors
        totals = [states.new_zeros(states.shape) for states in (query, key, value)]
        for block in ctx.blocks:
            rows, keys = block
            states = (grad_output[rows], query[rows], key[keys], value[keys], output[rows], log_sums[rows])
            parts = _differentiate_on_cpu(*map(_heads_first, states), 0.0, block.is_causal, scale=ctx.scale)
            for total, span, part in zip(totals, (rows, keys, keys), parts, strict=True):
                total[span] += _tokens_first(part)
        return *totals, None, None


def _heads_first(states: torch.Tensor) -> torch.Tensor:
    return states.transpose(0, 1)[None]


def _tokens_first(states: torch.Tensor) -> torch.Tensor:
    return states[0].transpose(0, 1)
