"""PiSSA (Meng et al. 2024): the adapter starts as a weight's principal components, and the rest is frozen."""

from dataclasses import dataclass

import torch

from adaptgrit.adapters.factors import Factors, WeightFreezer, add_product
from adaptgrit.backends.devices import seeded

# Trained weights have flat spectra, so the randomised SVD needs spare columns and several power iterations.
_SPARE_COLUMNS = 16
_POWER_ITERATIONS = 8


def principal_factors(matrix: torch.Tensor, rank: int, scale: float) -> Factors:
    """Factors whose scaled product is the best rank-`rank` approximation, with the singular values shared evenly."""
    num_columns = min(rank + _SPARE_COLUMNS, *matrix.shape)
    left, values, right = torch.svd_lowrank(matrix, q=num_columns, niter=_POWER_ITERATIONS)
    roots = (values[:rank] / scale).sqrt()
    return Factors((right[:, :rank] * roots).T.contiguous(), (left[:, :rank] * roots).contiguous())


@dataclass
class PissaSplitter:
    """Splits weights one by one, and under 4 bits sums the squared error with and without the split."""

    freezer: WeightFreezer
    rank: int
    num_rounds: int
    seed: int
    plain_error: float = 0.0
    split_error: float = 0.0

    def split(self, name: str, weight: torch.Tensor) -> Factors:
        weight = weight.float()
        with seeded(weight.device, self.seed, "pissa", name):
            factors = principal_factors(weight, self.rank, self.freezer.scale)
            if self.freezer.bits != 4:
                return factors
            unexplained = weight - self.freezer.freeze_dense(weight, factors)
            # Each further round lets the adapter also absorb what quantising the last residual lost.
            for _ in range(self.num_rounds - 1):
                factors = principal_factors(unexplained, self.rank, self.freezer.scale)
                unexplained = weight - self.freezer.freeze_dense(weight, factors)
        self.plain_error += (weight - self.freezer.freeze_dense(weight, None)).square().sum().item()
        self.split_error += add_product(unexplained, factors, -self.freezer.scale).square().sum().item()
        return factors

    @property
    def error_saved(self) -> float | None:
        """The share of plain NF4's error that the splits so far removed, in the Frobenius norm."""
        return 1 - (self.split_error / self.plain_error) ** 0.5 if self.plain_error else None
