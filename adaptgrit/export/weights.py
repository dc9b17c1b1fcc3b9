"""Computes the merged value of each stored tensor: added in fp32 or better, and rounded once."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from adaptgrit.adapters.factors import Factors, add_product
from adaptgrit.backends.devices import CPU
from adaptgrit.config.settings import MergeBase
from adaptgrit.errors import InputError
from adaptgrit.model.spec import ModelSpec
from adaptgrit.pretrained.architecture import Projection
from adaptgrit.pretrained.stored_weights import StoredWeights
from adaptgrit.runs.checkpoint import Checkpoint

_NUM_SAMPLED_ROWS = 8
# The tolerance for merging in fp32 before the one rounding, relative to a row's largest value.
_FP32_SLACK = 1e-6


@dataclass
class RoundingCost:
    """Sums of squares over the adapted weights: of what training changed, and of the error of rounding them."""

    change: float = 0.0
    error: float = 0.0

    @property
    def share(self) -> float:
        """The size of the rounding error against that of what training changed."""
        return (self.error / self.change) ** 0.5 if self.change else 0.0


@dataclass(frozen=True)
class RowSample:
    """A few rows of an adapted [out, in] weight, computed apart from the merge, that the written weight must match."""

    rows: torch.Tensor
    values: torch.Tensor
    dtype: torch.dtype

    @classmethod
    def of(cls, frozen: torch.Tensor, factors: Factors, scale: float, dtype: torch.dtype) -> "RowSample":
        rows, factors = torch.linspace(0, len(frozen) - 1, _NUM_SAMPLED_ROWS).long(), factors.to(CPU)
        values = frozen[rows.to(frozen.device)].cpu().double() + scale * factors.b[rows].double() @ factors.a.double()
        if factors.magnitude is not None:
            values = F.normalize(values, dim=1) * factors.magnitude[rows, None]
        return cls(rows, values.float(), dtype)

    def matches(self, weight: torch.Tensor) -> bool:
        """Whether the sampled rows are the exact values rounded to `dtype`, however small the adapter's change is."""
        least_error = (self.values.to(self.dtype).float() - self.values).abs()
        slack = _FP32_SLACK * self.values.abs().amax(1, keepdim=True)
        return bool(((weight[self.rows].float() - self.values).abs() <= least_error + slack).all())


class WeightMerger:
    """Merges a checkpoint's adapters into its base, a tensor at a time, through the key mapping that loading uses."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: StoredWeights,
        checkpoint: Checkpoint,
        merge_into: MergeBase,
        dtype: torch.dtype | None,
        device: torch.device,
    ) -> None:
        """A `dtype` of None keeps each tensor's stored dtype."""
        self.weights, self._checkpoint = weights, checkpoint
        self._merge_into, self._dtype, self._device = merge_into, dtype, device
        self._spec, self._freezer = spec, spec.freezer
        self._used = weights.key_mapping.used
        self._num_parameters: Counter[torch.dtype] = Counter()
        self.rounding = RoundingCost()
        # The dtypes in which some tensor has lost digits.
        self.rounded_to: set[torch.dtype] = set()
        # By the weight's name.
        self.samples: dict[str, RowSample] = {}

    @property
    def replaces_quantised_base(self) -> bool:
        """Whether training saw the 4-bit base and this is the original, which is by design another model."""
        return self._merge_into == "original" and self._freezer.bits == 4

    @property
    def written_dtype(self) -> torch.dtype:
        return self._num_parameters.most_common(1)[0][0]

    def merge(self, key: str) -> tuple[str, torch.Tensor]:
        """Return the key under which to write a stored tensor, and its merged value."""
        tensor, name = self.weights.read(key), self.weights.key_mapping.names.get(key, "")
        projection = self.weights.projections.get(name)
        quantised = self.weights.as_quantised(name, tensor, self._freezer.dtype, self._device)
        if key in self._used and (quantised or tensor.is_floating_point()):
            dtype = self._dtype or (self.weights.declared_dtype if quantised else tensor.dtype)
            if name in self.weights.vocabulary:
                tensor = self._merge_vocabulary(key, name, tensor, dtype)
            elif projection is None:
                tensor = self._cast(key, tensor, dtype)
            else:
                frozen = quantised.dequantise() if quantised else self._frozen(projection, tensor)
                self._sample_rows(projection.name, frozen, dtype)
                merged = self._add_adapter(key, projection.name, frozen, dtype).cpu()
                tensor = merged.T if projection.transposed else merged
            self._num_parameters[dtype] += tensor.numel()
        return key.removeprefix(self.weights.key_mapping.wrapper_prefix), tensor

    @property
    def unties(self) -> bool:
        """Whether the embedding and the LM head were tied and no longer are, since one of them has an adapter."""
        adapted = any(matrix.name in self._checkpoint.factors for matrix in self.weights.vocabulary.values())
        return adapted and bool(self.weights.ties)

    def untied(self) -> Iterator[tuple[str, torch.Tensor]]:
        """If merging unties the embedding and the LM head, yield the one that the base does not store, with its key."""
        key_of = {name: key for key, name in self.weights.key_mapping.names.items()}
        stored = [key_of[name] for name in self.weights.vocabulary if name in key_of]
        for name in self.weights.vocabulary.keys() - key_of.keys() if self.unties else ():
            tensor = self.weights.read(stored[0])
            yield name, self._merge_vocabulary(name, name, tensor, self._dtype or tensor.dtype)

    def _merge_vocabulary(self, key: str, name: str, stored: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        module, added = name.removesuffix(".weight"), self._checkpoint.added_rows
        if added:
            rows = added.get(module, added[self.weights.embedding_weight.removesuffix(".weight")])
            stored = stored.float().index_copy_(0, torch.tensor(self.weights.added_ids), rows)
        return self._add_adapter(key, module, stored, dtype)

    def _frozen(self, projection: Projection, stored: torch.Tensor) -> torch.Tensor:
        """Return the weight that the adapter is added to. At 4 bits, training saw unadapted ones quantised too."""
        weight = projection.as_out_in(stored, self._device)
        if self._merge_into == "original":
            return weight
        if principal := self._checkpoint.principal.get(projection.name):
            return self._freezer.freeze_dense(weight, principal, self._spec.adapters[projection.name].scale)
        return self._freezer.freeze_dense(weight)

    def _sample_rows(self, name: str, frozen: torch.Tensor, dtype: torch.dtype) -> None:
        if factors := self._checkpoint.factors.get(name):
            added = factors if self._merge_into == "trained" else factors.minus(self._checkpoint.principal.get(name))
            scale = self._spec.adapters[name].scale
            added = added.plus(self._checkpoint.sink_changes.get(name), scale)
            self.samples[f"{name}.weight"] = RowSample.of(frozen, added, scale, dtype)

    def _add_adapter(self, key: str, name: str, frozen: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        factors, principal = self._checkpoint.factors.get(name), self._checkpoint.principal.get(name)
        if factors is None:
            return self._cast(key, frozen, dtype)
        change, scale = factors.minus(principal).to(self._device), self._spec.adapters[name].scale
        added = factors if self._merge_into == "trained" else change
        exact = add_product(frozen, added.plus(self._checkpoint.sink_changes.get(name), scale), scale)
        if factors.magnitude is not None:
            exact *= (factors.magnitude.to(exact.device) / exact.norm(dim=1).clamp_min(1e-12))[:, None]
        rounded = self._cast(key, exact, dtype)
        self.rounding.error += exact.sub(rounded).square_().sum().item()
        # |BA|^2 = sum((B^T B) * (A A^T)), which needs no full matrix.
        a, b = change.a.double(), change.b.double()
        self.rounding.change += scale**2 * ((b.T @ b) * (a @ a.T)).sum().item()
        return rounded

    def _cast(self, key: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        result = tensor.to(dtype)
        if dtype == torch.float16 and result.isinf().any() and not tensor.isinf().any():
            raise InputError(f"{key} has values too large for fp16.\nPass --dtype bf16 or fp32.")
        if dtype not in (tensor.dtype, *self.rounded_to) and not torch.equal(result.to(tensor.dtype), tensor):
            self.rounded_to.add(dtype)
        return result
