"""The merged value of each stored tensor: added in fp32 or better, and rounded once."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from adaptgrit.config.settings import MergeBase
from adaptgrit.errors import InputError
from adaptgrit.model.architecture import Projection
from adaptgrit.model.devices import DTYPES
from adaptgrit.model.factors import Freezer, add_product
from adaptgrit.model.stored_weights import StoredWeights
from adaptgrit.runs.checkpoint import Checkpoint


@dataclass
class RoundingCost:
    """Sums of squares over the adapted weights."""

    change: float = 0.0
    error: float = 0.0

    @property
    def share(self) -> float:
        """The size of the rounding error against that of what training changed."""
        return (self.error / self.change) ** 0.5 if self.change else 0.0


class WeightMerger:
    def __init__(
        self,
        weights: StoredWeights,
        checkpoint: Checkpoint,
        base: MergeBase,
        dtype: torch.dtype | None,
        device: torch.device,
    ) -> None:
        """A `dtype` of None keeps each tensor's stored type."""
        settings = checkpoint.manifest.settings
        self._weights, self._checkpoint, self._base, self._dtype, self._device = (
            weights,
            checkpoint,
            base,
            dtype,
            device,
        )
        self._freezer = Freezer(settings.base.bits, DTYPES[settings.base.dtype], settings.adapter.scale)
        self._used = weights.keys.used
        self._num_values: Counter[torch.dtype] = Counter()
        self.rounding = RoundingCost()

    @property
    def written_dtype(self) -> torch.dtype:
        return self._num_values.most_common(1)[0][0]

    def merge(self, key: str) -> tuple[str, torch.Tensor]:
        """The key to write, and its tensor."""
        tensor, name = self._weights.read(key), self._weights.keys.names.get(key, "")
        projection = self._weights.projections.get(name)
        quantised = self._weights.as_quantised(name, tensor, self._freezer.dtype, self._device)
        if key in self._used and (quantised or tensor.is_floating_point()):
            dtype = self._dtype or (self._weights.declared_dtype if quantised else tensor.dtype)
            if name in self._weights.vocabulary:
                tensor = self._vocabulary(key, name, tensor, dtype)
            elif projection is None:
                tensor = _narrowed(key, tensor, dtype)
            else:
                frozen = quantised.dequantise() if quantised else self._frozen(projection, tensor)
                merged = self._add_adapter(key, projection.name, frozen, dtype).cpu()
                tensor = merged.T if projection.transposed else merged
            self._num_values[dtype] += tensor.numel()
        return key.removeprefix(self._weights.keys.wrapper_prefix), tensor

    @property
    def unties(self) -> bool:
        """An adapter on one of two tied matrices makes them differ."""
        adapted = any(matrix.name in self._checkpoint.factors for matrix in self._weights.vocabulary.values())
        return adapted and bool(self._weights.ties)

    def untied(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The matrix that was stored only under its twin's key."""
        key_of = {name: key for key, name in self._weights.keys.names.items()}
        stored = [key_of[name] for name in self._weights.vocabulary if name in key_of]
        for name in self._weights.vocabulary.keys() - key_of.keys() if self.unties else ():
            tensor = self._weights.read(stored[0])
            yield name, self._vocabulary(name, name, tensor, self._dtype or tensor.dtype)

    def _vocabulary(self, key: str, name: str, stored: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        module, added = name.removesuffix(".weight"), self._checkpoint.added_rows
        if added:
            rows = added.get(module, added[self._weights.embedding_weight.removesuffix(".weight")])
            stored = stored.float().index_copy_(0, torch.tensor(self._weights.added_ids), rows)
        return self._add_adapter(key, module, stored, dtype)

    def _frozen(self, projection: Projection, stored: torch.Tensor) -> torch.Tensor:
        """Under 4 bits, a projection without an adapter was trained around in its quantised form too."""
        weight = projection.as_out_in(stored, self._device)
        principal = self._checkpoint.principal.get(projection.name)
        return self._freezer.freeze_dense(weight, principal) if self._base == "trained" else weight

    def _add_adapter(self, key: str, name: str, frozen: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        factors, principal = self._checkpoint.factors.get(name), self._checkpoint.principal.get(name)
        if factors is None:
            return _narrowed(key, frozen, dtype)
        change = factors.minus(principal).to(self._device)
        exact = add_product(frozen, factors if self._base == "trained" else change, self._freezer.scale)
        if factors.magnitude is not None:
            exact *= (factors.magnitude.to(exact.device) / exact.norm(dim=1).clamp_min(1e-12))[:, None]
        rounded = _narrowed(key, exact, dtype)
        self.rounding.error += exact.sub(rounded).square_().sum().item()
        # |BA|^2 = sum((B^T B) * (A A^T)), which needs no full matrix.
        a, b = change.a.double(), change.b.double()
        self.rounding.change += self._freezer.scale**2 * ((b.T @ b) * (a @ a.T)).sum().item()
        return rounded


def _narrowed(key: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    result = tensor.to(dtype)
    if dtype == torch.float16 and result.isinf().any() and not tensor.isinf().any():
        raise InputError(f"{key} has values too large for fp16.\nPass --dtype bf16 or fp32.")
    return result
