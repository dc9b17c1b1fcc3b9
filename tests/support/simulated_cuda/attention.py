"""Reference kernels, with CUDA's own argument checks, for its two variable-length attention operators.

They are registered below torch's wrappers, schemas and derivative formulas, so all of those are the real ones.
"""

import itertools
from dataclasses import dataclass
from functools import partial

import torch

from tests.support.simulated_cuda.placement import DEVICE, place_of

_UNBOUNDED = -1
# Its kernels stay registered for as long as it lives.
_library = torch.library.Library("aten", "IMPL")


@dataclass(frozen=True)
class _Attention:
    """Over states of [tokens, heads, dim]. Query i sees the keys of its own sequence from i - left to i + right.

    Where a sequence has more keys than queries, i counts from the key that aligns the last query with the last key.
    """

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    cu_seqlens: torch.Tensor
    max_seqlen: int
    scale: float | None
    left: int
    right: int
    cu_keys: torch.Tensor | None = None

    def __post_init__(self):
        states = (self.query, self.key, self.value)
        _require(all(place_of(x) == DEVICE for x in (*states, self.cu_seqlens)), "all inputs must be on CUDA")
        _require(self.cu_seqlens.dtype == torch.int32, "cu_seqlens must have dtype int32")
        _require(len({x.dtype for x in states}) == 1, "query, key and value must have the same dtype")
        _require(all(x.stride(-1) == 1 for x in states), "the last dimension must be contiguous")
        _require(self.query.shape[-1] * self.query.itemsize % 16 == 0, "a head must be a multiple of 16 bytes")
        # A card would not raise for these two: it would leave part of the output unwritten.
        _require(self.cu_seqlens.diff().max() <= self.max_seqlen, "max_seqlen is less than the longest sequence")
        _require(self.cu_seqlens[-1] == len(self.query), "cu_seqlens does not end at the number of tokens")

    def forward(self):
        return self._join([weights @ value for _, _, _, value, weights in self._sequences()])

    def backward(self, grad_output):
        """The gradients of query, key and value."""
        gradients = []
        for span, query, key, value, weights in self._sequences():
            grad = grad_output[span].float().transpose(0, 1)
            grad_weights = grad @ value.mT
            grad_scores = weights * (grad_weights - (grad_weights * weights).sum(-1, keepdim=True)) * self._scale
            grad_key, grad_value = (self._sum_groups(x) for x in (grad_scores.mT @ query, weights.mT @ grad))
            gradients.append((grad_scores @ key, grad_key, grad_value))
        return tuple(self._join(pieces) for pieces in zip(*gradients, strict=True))

    @property
    def _scale(self):
        return self.query.shape[-1] ** -0.5 if self.scale is None else self.scale

    @property
    def _group_size(self):
        return self.query.shape[1] // self.key.shape[1]

    def _sequences(self):
        """Each one's span of tokens, its fp32 states as [heads, length, dim], and its attention weights."""
        key_edges = itertools.pairwise((self.cu_seqlens if self.cu_keys is None else self.cu_keys).tolist())
        for (start, end), keys in zip(itertools.pairwise(self.cu_seqlens.tolist()), key_edges, strict=True):
            query = self.query[start:end].float().transpose(0, 1)
            key, value = (x[slice(*keys)].float().transpose(0, 1) for x in (self.key, self.value))
            key, value = (x.repeat_interleave(self._group_size, dim=0) for x in (key, value))
            num_keys, offset = key.shape[1], key.shape[1] - (end - start)
            left, right = (num_keys if reach < 0 else reach for reach in (self.left, self.right))
            visible = torch.ones(end - start, num_keys, dtype=torch.bool).tril(offset + right).triu(offset - left)
            scores = (query @ key.mT * self._scale).masked_fill(~visible, -torch.inf)
            yield slice(start, end), query, key, value, scores.softmax(-1)

    def _sum_groups(self, gradient):
        return gradient.unflatten(0, (-1, self._group_size)).sum(1)

    def _join(self, pieces):
        return torch.cat(pieces, dim=1).transpose(0, 1).to(self.query.dtype).contiguous()


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _flash(states, cu_q, cu_k, max_q, max_k, dropout, is_causal, options):
    _require(place_of(cu_k) == DEVICE, "all inputs must be on CUDA")
    _require(cu_k.dtype == torch.int32, "cu_seqlens must have dtype int32")
    _require(cu_k.diff().max() <= max_k and cu_k[-1] == len(states[1]), "cu_seqlens_k does not describe the keys")
    _require(states[0].dtype in (torch.float16, torch.bfloat16), "FlashAttention only support fp16 and bf16 data type")
    _require(states[0].shape[-1] <= 256, "FlashAttention only supports head dimension at most 256")
    _require(not dropout, "attention dropout is not simulated")
    left, right = (options.get(f"window_size_{side}", _UNBOUNDED) for side in ("left", "right"))
    return _Attention(*states, cu_q, max_q, options.get("scale"), left, 0 if is_causal else right, cu_k)


def _flash_forward(card, query, key, value, cu_q, cu_k, max_q, max_k, dropout, is_causal, debug, **options):
    _require(card.is_ampere_or_later, "FlashAttention only supports Ampere GPUs or newer.")
    output = _flash((query, key, value), cu_q, cu_k, max_q, max_k, dropout, is_causal, options).forward()
    logsumexp, seed = torch.empty(query.shape[1], len(query)), torch.empty(2, dtype=torch.uint64)
    return output, logsumexp, seed, torch.empty(0), torch.empty(0)


def _flash_backward(grad, query, key, value, out, lse, cu_q, cu_k, max_q, max_k, dropout, is_causal, *_, **options):
    return _flash((query, key, value), cu_q, cu_k, max_q, max_k, dropout, is_causal, options).backward(grad)


def _efficient(states, bias, cu_seqlens, max_seqlen, dropout, mask_type, options):
    query, key, _ = states
    _require(all(x.ndim == 4 and len(x) == 1 for x in states), "cu_seqlen only supports batch_size=1")
    _require(query.shape[2] == key.shape[2], "query and key must have the same number of heads")
    _require(bias is None and not dropout and not options.get("window_size"), "only plain attention is simulated")
    right = 0 if mask_type else _UNBOUNDED
    return _Attention(*(x[0] for x in states), cu_seqlens, max_seqlen, options.get("scale"), _UNBOUNDED, right)


def _efficient_forward(card, query, key, value, bias, cu_q, cu_k, max_q, max_k, dropout, mask, keeps_lse=False, **rest):
    _require(query.dtype != torch.bfloat16 or card.is_ampere_or_later, "cutlassF: no kernel found to launch!")
    output = _efficient((query, key, value), bias, cu_q, min(max_q, max_k), dropout, mask, rest).forward()
    logsumexp = torch.empty(len(cu_q) - 1, query.shape[2], -(-max_q // 32) * 32 if keeps_lse else 0)
    return output[None].clone(), logsumexp, torch.tensor(0), torch.tensor(0), max_q, max_k


def _efficient_backward(
    grad, query, key, value, bias, out, cu_q, cu_k, max_q, max_k, lse, dropout, seed, offset, mask, *_, **options
):
    _require(lse.numel(), "the forward pass kept no logsumexp")
    gradients = _efficient((query, key, value), bias, cu_q, min(max_q, max_k), dropout, mask, options).backward(grad[0])
    return *(gradient[None].clone() for gradient in gradients), None


def install(card):
    _library.impl("_flash_attention_forward", partial(_flash_forward, card), "CPU")
    _library.impl("_flash_attention_backward", _flash_backward, "CPU")
    _library.impl("_efficient_attention_forward", partial(_efficient_forward, card), "CPU")
    _library.impl("_efficient_attention_backward", _efficient_backward, "CPU")
