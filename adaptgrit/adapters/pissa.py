"""PiSSA (Meng et al. 2024): the adapter starts as a weight's principal components, and the rest is frozen."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from adaptgrit.adapters.factors import Factors, WeightFreezer, add_product
from adaptgrit.adapters.spec import AdapterSpec
from adaptgrit.backends.devices import seeded

# Trained weights have flat spectra, so the randomised SVD needs spare columns and several power iterations.
_SPARE_COLUMNS = 16
_POWER_ITERATIONS = 8


def principal_factors(matrix: torch.Tensor, rank: int, scale: float) -> Factors:
    """Return factors whose scaled product best approximates `matrix`. Each takes the roots of the singular values."""
    num_columns = min(rank + _SPARE_COLUMNS, *matrix.shape)
    left, values, right = torch.svd_lowrank(matrix, q=num_columns, niter=_POWER_ITERATIONS)
    roots = (values[:rank] / scale).sqrt()
    return Factors((right[:, :rank] * roots).T.contiguous(), (left[:, :rank] * roots).contiguous())


@dataclass
class PissaSplitter:
    """Splits weights one at a time. At 4 bits it also sums the squared quantisation error, with and without PiSSA."""

    freezer: WeightFreezer
    num_rounds: int
    seed: int
    plain_error: float = 0.0
    split_error: float = 0.0

    def split(self, name: str, matrices: Iterable[torch.Tensor], spec: AdapterSpec, bits: int) -> Factors:
        """Return the initial factors of the projection `name`, which is frozen in `bits`.

        `matrices` has its [out, in] weight, or that of each of its experts.
        """
        found = []
        for expert, matrix in enumerate(matrices):
            with seeded(matrix.device, self.seed, "pissa", name, *([expert] if spec.kind == "experts" else [])):
                found.append(self._split_matrix(matrix.float(), spec, bits))
        return Factors.stack(found) if spec.kind == "experts" else found[0]

    def _split_matrix(self, weight: torch.Tensor, spec: AdapterSpec, bits: int) -> Factors:
        factors = principal_factors(weight, spec.rank, spec.scale)
        if bits != 4:
            return factors
        unexplained = weight - self.freezer.freeze_dense(weight, factors, spec.scale)
        # Each further round lets the adapter also absorb what quantising the last residual lost.
        for _ in range(self.num_rounds - 1):
            factors = principal_factors(unexplained, spec.rank, spec.scale)
            unexplained = weight - self.freezer.freeze_dense(weight, factors, spec.scale)
        self.plain_error += (weight - self.freezer.freeze_dense(weight)).square().sum().item()
        self.split_error += add_product(unexplained, factors, -spec.scale).square().sum().item()
        return factors

    @property
    def error_saved(self) -> float | None:
        """The share of plain NF4's error that the splits so far removed, in the Frobenius norm."""
        return 1 - (self.split_error / self.plain_error) ** 0.5 if self.plain_error else None
