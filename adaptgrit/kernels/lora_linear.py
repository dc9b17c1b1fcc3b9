"""Fuses frozen linear layers and their LoRA adapters into one autograd function. PEFT's forward is the reference."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F

from adaptgrit.kernels.elementwise import FEW_ROWS
from adaptgrit.kernels.int8 import Int8Weight, int8_backward, int8_forward
from adaptgrit.kernels.placement import is_on_gpu

Operand = TypeVar("Operand")
Linear = Callable[[torch.Tensor], torch.Tensor]

# cuBLAS's fastest kernels want sizes in multiples of 8 elements, and rows that start on a cache line.
_SIZE_MULTIPLE, _STRIDE_MULTIPLE = 8, 64


class _Memo:
    """Builds an operand for each call or, while it holds them, once for each owner."""

    def __init__(self) -> None:
        self._held: dict[object, Any] | None = None

    def get(self, owner: object, build: Callable[[], Operand]) -> Operand:
        if self._held is None:
            return build()
        if owner not in self._held:
            self._held[owner] = build()
        return self._held[owner]

    def keep(self, keeps: bool) -> None:
        """Hold every operand from now on, or no longer."""
        self._held = {} if keeps else None

    @contextmanager
    def holding(self) -> Iterator[None]:
        outer = self._held
        self._held = {} if outer is None else outer
        try:
            yield
        finally:
            self._held = outer


class OperandCache:
    """One model's adapter `factors` in the compute dtype, its dequantised `weights` and its `int8_weights`.

    It is no thread-local, since a GPU's backward pass runs in a thread of its own.
    """

    def __init__(self) -> None:
        self.factors, self.weights, self.int8_weights = _Memo(), _Memo(), _Memo()
        self.accumulates = self.is_in_int8 = False
        # Makes a layer from a weight and a bias. Once it is set, `LoraGroup.infer` holds such layers in `weights`.
        self.make_linear: Callable[[torch.Tensor, torch.Tensor | None], Linear] | None = None

    @contextmanager
    def in_int8(self) -> Iterator[None]:
        """Within the block, multiply quantised weights in int8. Run the backward passes inside it too."""
        self.is_in_int8 = True
        try:
            yield
        finally:
            self.is_in_int8 = False

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Within the block, add the adapters' gradients straight to `.grad`. `torch.autograd.grad` cannot see them."""
        self.accumulates = True
        try:
            yield
        finally:
            self.accumulates = False


@dataclass(frozen=True)
class LoraLayerOperands:
    """A frozen layer, and the fp32 factors `a` [rank, in] and `b` [out, rank] of its adapter. The rank may be 0.

    The weight and the bias are fetched for one matmul and then dropped, since they may be quantised or sharded.
    """

    a: torch.Tensor
    b: torch.Tensor
    scale: float
    weight: Callable[[], torch.Tensor]
    bias: Callable[[], torch.Tensor | None]
    # Dequantises the weight into a given tensor. None where that would cost a copy.
    write_weight: Callable[[torch.Tensor], None] | None = None
    # Returns a quantised weight in int8. None for a dense one.
    int8_weight: Callable[[], Int8Weight] | None = None
    # A quantised layer's own forward pass, with its bias, which has kernels for a few rows.
    quantised_forward: Linear | None = None


class Outputs(NamedTuple):
    """The layers' outputs side by side and the adapters' rank-sized activations, or the gradients of the two."""

    full: torch.Tensor
    low: torch.Tensor
    # The matrix [full, low], if they are views of one.
    both: torch.Tensor | None = None

    def low_alone(self) -> torch.Tensor:
        """Return `low` for saving. As a view, it would keep the whole output alive."""
        return self.low if self.both is None else self.low.clone()


class LoraGroup:
    """The arithmetic of layers that share an input x, such as q, k and v, or of a single layer.

    W and A are the layers' matrices one above the other, and B has their scaled B's on its diagonal. With u for x after
    any dropout:

        low = u A^T        y = x W^T + bias + low B^T
        d low = dy B       dB = dy^T low       dA = (d low)^T u       dx = dy W + (d low) A

    A `stacked` group dequantises its weights into one matrix [W; A]. One matmul then gives [x W^T, low], and one gives
    dx from [dy, d low], which spares a pass over x and two over dx. Its outputs are not contiguous.
    """

    def __init__(
        self, layers: Sequence[LoraLayerOperands], cache: OperandCache | None = None, may_stack: bool = False
    ) -> None:
        self.layers, self._cache = layers, cache or OperandCache()
        self._can_stack = may_stack and all(layer.write_weight for layer in layers)
        self._is_quantised = all(layer.int8_weight for layer in layers)
        self.widths, ranks = [len(layer.b) for layer in layers], [len(layer.a) for layer in layers]
        self._spans = list(zip(_slices(self.widths), _slices(ranks), strict=True))
        self.in_features, self.out_features = layers[0].a.shape[1], sum(self.widths)
        self._rank = _round_up(sum(ranks), _SIZE_MULTIPLE if self._can_stack else 1)
        self._has_padding = self._rank > sum(ranks)

    @property
    def parameters(self) -> list[torch.Tensor]:
        return [factor for layer in self.layers for factor in (layer.a, layer.b)]

    @property
    def _is_in_int8(self) -> bool:
        return self._is_quantised and self._cache.is_in_int8

    @property
    def _is_stacked(self) -> bool:
        return self._can_stack and not self._is_in_int8

    def forward(self, x: torch.Tensor, u: torch.Tensor) -> Outputs:
        a, b = self._factors(x.dtype)
        if self._is_in_int8:
            outputs = Outputs(int8_forward(x, self._int8_weights()), u @ a.T)
            self._add_biases(outputs.full)
        elif self._is_stacked and u is x:
            outputs = self._new_stacked_outputs(x)
            torch.mm(x, self._stacked_weights(a).T, out=outputs.both)
            self._add_biases(outputs.full)
        else:
            outputs = Outputs(x.new_empty(len(x), self.out_features), u @ a.T)
            merges = u is x and self._merges(x)
            for layer, (columns, _), weight in zip(self.layers, self._spans, self._weights(merges), strict=True):
                if (bias := layer.bias()) is None:
                    torch.mm(x, weight().T, out=outputs.full[:, columns])
                else:
                    torch.addmm(bias, x, weight().T, out=outputs.full[:, columns])
            if merges:
                return outputs
        outputs.full.addmm_(outputs.low, b.T)
        return outputs

    def infer(self, x: torch.Tensor) -> torch.Tensor:
        """Return the layers' outputs side by side, for `x` [..., in] in inference mode, which has no gradients."""
        if self._cache.make_linear and not self._is_in_int8:
            return self._cache.weights.get(self, self._as_dense_linear)(x)
        rows = x.reshape(-1, self.in_features)
        forwards = [layer.quantised_forward for layer in self.layers if layer.quantised_forward]
        if len(rows) <= FEW_ROWS and len(forwards) == len(self.layers) and not self._is_in_int8:
            a, b = self._factors(x.dtype)
            full = torch.cat([forward(rows) for forward in forwards], 1).addmm_(rows @ a.T, b.T)
        else:
            full = self.forward(rows, rows).full
        return full.view(*x.shape[:-1], self.out_features)

    def _as_dense_linear(self) -> Linear:
        """Return y = [x, x A^T] [W, B]^T + bias. The update stays apart from W, so 16 bits do not round it away."""
        assert self._cache.make_linear
        weight = torch.cat([layer.weight() for layer in self.layers])
        (a, b), biases = self._factors(weight.dtype), [layer.bias() for layer in self.layers]
        bias = None
        if any(each is not None for each in biases):
            pairs = zip(biases, self.widths, strict=True)
            bias = torch.cat([weight.new_zeros(width) if each is None else each for each, width in pairs])
        if not len(a):
            return self._cache.make_linear(weight, bias)
        down, both = self._cache.make_linear(a, None), self._cache.make_linear(torch.cat([weight, b], 1), bias)
        return lambda x: both(torch.cat([x, down(x)], -1))

    def join_gradients(self, grad_outputs: Sequence[torch.Tensor]) -> Outputs:
        """Return the gradients of the layers' outputs side by side, with room for that of `low`."""
        first = grad_outputs[0]
        # Copying a single dy beside d low pays only if dx is the wider.
        if self._is_stacked and (len(grad_outputs) > 1 or self.in_features > self.out_features):
            grads = self._new_stacked_outputs(first)
            for (columns, _), gradient in zip(self._spans, grad_outputs, strict=True):
                grads.full[:, columns] = gradient
            return grads
        full = torch.cat(list(grad_outputs), dim=1) if len(grad_outputs) > 1 else first
        return Outputs(full, first.new_empty(len(first), self._rank))

    def backward_adapters(self, grads: Outputs, u: torch.Tensor, low: torch.Tensor) -> list[torch.Tensor | None]:
        """Fill `grads.low`, which may be `low` itself. Return the gradients of `parameters`, unless they accumulate."""
        grad_b = grads.full.T @ low
        torch.mm(grads.full, self._factors(u.dtype)[1], out=grads.low)
        grad_a = (u.T @ grads.low).T
        found = []
        for layer, (columns, ranks) in zip(self.layers, self._spans, strict=True):
            found.append(self._deliver(layer.a, grad_a[ranks], 1.0))
            found.append(self._deliver(layer.b, grad_b[columns, ranks], layer.scale))
        return found

    def backward_input(self, grads: Outputs) -> torch.Tensor:
        """Return dx, for layers without dropout."""
        a = self._factors(grads.full.dtype)[0]
        if grads.both is not None:
            return grads.both @ self._stacked_weights(a)
        if self._merges(grads.full):
            return self._times_weights(grads.full, merges=True)
        return self._times_weights(grads.full, merges=False).addmm_(grads.low, a)

    def backward_dropped_input(self, grads: Outputs) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the gradients of x and of u."""
        return self._times_weights(grads.full, merges=False), grads.low @ self._factors(grads.full.dtype)[0]

    def _add_biases(self, full: torch.Tensor) -> None:
        for layer, (columns, _) in zip(self.layers, self._spans, strict=True):
            bias = layer.bias()
            if bias is not None:
                full[:, columns].add_(bias)

    def _times_weights(self, grad_y: torch.Tensor, merges: bool) -> torch.Tensor:
        if self._is_in_int8:
            return int8_backward(grad_y, self._int8_weights())
        (first, weight), *others = zip(grad_y.split(self.widths, 1), self._weights(merges), strict=True)
        total = first @ weight()
        for gradient, weight in others:
            total.addmm_(gradient, weight())
        return total

    def _deliver(self, parameter: torch.Tensor, gradient: torch.Tensor, scale: float) -> torch.Tensor | None:
        if not parameter.requires_grad:
            return None
        if self._cache.accumulates and parameter.is_leaf and parameter.grad is not None:
            parameter.grad.add_(gradient, alpha=scale)
            return None
        return gradient.to(parameter.dtype) if scale == 1 else gradient.to(parameter.dtype) * scale

    def _factors(self, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the joined A and B in `dtype`."""

        def join() -> tuple[torch.Tensor, torch.Tensor]:
            first = self.layers[0]
            is_single = len(self.layers) == 1 and not self._has_padding
            if is_single and first.a.dtype == dtype and first.scale == 1:
                return first.a.detach(), first.b.detach()
            # Zeros are needed only where the loop below leaves gaps.
            new_a = first.a.new_zeros if self._has_padding else first.a.new_empty
            a = new_a(self._rank, self.in_features, dtype=dtype)
            new_b = a.new_empty if is_single else a.new_zeros
            b = new_b(self.out_features, self._rank)
            for layer, (columns, ranks) in zip(self.layers, self._spans, strict=True):
                a[ranks] = layer.a
                torch.mul(layer.b, layer.scale, out=b[columns, ranks])
            return a, b

        return self._cache.factors.get(self, join)

    def _weights(self, merges: bool) -> list[Callable[[], torch.Tensor]]:
        """Return a function for each layer's dense weight, so that only one need exist at a time."""

        def fetch(layer: LoraLayerOperands) -> torch.Tensor:
            weight = self._cache.weights.get(id(layer), layer.weight)
            return torch.addmm(weight, layer.b, layer.a, alpha=layer.scale) if merges else weight

        return [partial(fetch, layer) for layer in self.layers]

    def _int8_weights(self) -> Int8Weight:
        def join() -> Int8Weight:
            return Int8Weight.join([layer.int8_weight() for layer in self.layers if layer.int8_weight])

        return self._cache.int8_weights.get(self, join)

    def _stacked_weights(self, a: torch.Tensor) -> torch.Tensor:
        """Return [W; A]. Each weight is dequantised by itself, with its own scales, exactly as a merge rebuilds it."""

        def stack() -> torch.Tensor:
            matrix = a.new_empty(self.out_features + self._rank, self.in_features)
            for layer, (rows, _) in zip(self.layers, self._spans, strict=True):
                assert layer.write_weight
                layer.write_weight(matrix[rows])
            matrix[self.out_features :] = a
            return matrix

        return self._cache.weights.get(self, stack)

    def _new_stacked_outputs(self, like: torch.Tensor) -> Outputs:
        width = self.out_features + self._rank
        both = like.new_empty(len(like), _round_up(width, _STRIDE_MULTIPLE))[:, :width]
        return Outputs(both[:, : self.out_features], both[:, self.out_features :], both)

    def _merges(self, rows: torch.Tensor) -> bool:
        """Return whether to add B A to W before the matmul, instead of adding the adapter's output to every row.

        That is cheaper for many rows. It needs true fp32: 16 bits, or a GPU's TF32, would round the update away.
        """
        is_exact = rows.dtype == self.layers[0].a.dtype and not is_on_gpu(rows)
        return is_exact and not (self._is_stacked or self._is_in_int8) and len(rows) > rows.shape[1]


def lora_linear(x: torch.Tensor, group: LoraGroup, dropout: float = 0.0) -> list[torch.Tensor]:
    """Return each layer's output plus its adapter's. `x` [..., in] has the weights' dtype."""
    if torch.is_inference_mode_enabled():
        full = group.infer(x)
        return [full] if len(group.widths) == 1 else list(full.split_with_sizes(group.widths, -1))
    rows = x.reshape(-1, x.shape[-1])
    dropped = F.dropout(rows, dropout) if dropout else None
    outputs = _LoraLinear.apply(rows, dropped, group, *group.parameters)
    return [y.view(*x.shape[:-1], y.shape[-1]) for y in outputs]


class _LoraLinear(torch.autograd.Function):
    """LoRA layers whose only saved activations are the adapters' input u and the rank-sized `low`."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, dropped: torch.Tensor | None, group: LoraGroup, *parameters: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        u = x if dropped is None else dropped
        outputs = group.forward(x, u)
        ctx.save_for_backward(u, outputs.low_alone())
        ctx.group, ctx.has_dropout = group, dropped is not None
        # Autograd forbids changing a function's views in place, which some models do to a layer's output.
        return tuple(part.detach() for part in outputs.full.split(group.widths, 1))

    @staticmethod
    def backward(ctx: Any, *grad_outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grads = ctx.group.join_gradients(grad_outputs)
        grad_parameters = ctx.group.backward_adapters(grads, *ctx.saved_tensors)
        grad_x = grad_dropped = None
        if ctx.needs_input_grad[0] and ctx.has_dropout:
            grad_x, grad_dropped = ctx.group.backward_dropped_input(grads)
        elif ctx.needs_input_grad[0]:
            grad_x = ctx.group.backward_input(grads)
        return grad_x, grad_dropped, None, *grad_parameters


def frozen_linear(x: torch.Tensor, weight: Callable[[], torch.Tensor], bias: torch.Tensor | None) -> torch.Tensor:
    """Return the output of a frozen layer, whose [out, in] weight may be quantised or sharded."""
    return _FrozenMatmul.apply(x, weight, bias)


class _FrozenMatmul(torch.autograd.Function):
    """A frozen layer without an adapter. Backward fetches the weight again, so no dense copy of it is saved."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: Callable[[], torch.Tensor], bias: Any) -> torch.Tensor:
        ctx.weight = weight
        return F.linear(x, weight(), bias)

    @staticmethod
    def backward(ctx: Any, grad_y: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return grad_y @ ctx.weight().to(grad_y.dtype), None, None


def _slices(sizes: Sequence[int]) -> list[slice]:
    return [slice(*edges) for edges in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
