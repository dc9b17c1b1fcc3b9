"""The arithmetic of one adapted weight. Training and merging both build it here, so that they cannot differ."""

from dataclasses import dataclass

import torch

from adaptgrit.pretrained.nf4 import Quantised, quantise

_ELEMENTS_PER_CHUNK = 2**22
_KEYS = ("lora_A.weight", "lora_B.weight", "lora_magnitude_vector")


@dataclass(frozen=True)
class Factors:
    """An adapter's two fp32 matrices: `a` is [rank, in] and `b` is [out, rank]. DoRA adds a `magnitude` [out].

    Those of fused experts have the experts as a first dimension.
    """

    a: torch.Tensor
    b: torch.Tensor
    magnitude: torch.Tensor | None = None

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        """The tensors, by the suffix of their keys in PEFT's files."""
        return {key: tensor for key, tensor in zip(_KEYS, vars(self).values(), strict=True) if tensor is not None}

    @classmethod
    def stack(cls, by_expert: "list[Factors]") -> "Factors":
        return cls(torch.stack([each.a for each in by_expert]), torch.stack([each.b for each in by_expert]))

    def of_matrix(self, index: int) -> "Factors":
        """Return one expert's factors. Those of a single layer are returned as they are."""
        return Factors(self.a[index], self.b[index]) if self.a.ndim == 3 else self

    def to(self, device: torch.device) -> "Factors":
        return Factors(*(tensor.to(device) for tensor in self.tensors.values()))

    def minus(self, initial: "Factors | None") -> "Factors":
        """Return factors whose product is this one's less that of `initial`. Subtracting doubles the rank."""
        if initial is None:
            return self
        # BA - B0 A0 = B (A - A0) + (B - B0) A0. Stacking [B, -B0] would be equal on paper, but a server that
        # rounds adapters to bf16 would then lose the small change between two large products.
        a, b = torch.cat([self.a - initial.a, initial.a], dim=-2), torch.cat([self.b, self.b - initial.b], dim=-1)
        return Factors(a, b, self.magnitude)

    def plus(self, fixed: "Factors | None", scale: float) -> "Factors":
        """Return factors of a higher rank whose product, at `scale`, also holds that of `fixed` at scale 1."""
        if fixed is None:
            return self
        fixed = fixed.to(self.a.device)
        return Factors(
            torch.cat([self.a, fixed.a], dim=-2), torch.cat([self.b, fixed.b / scale], dim=-1), self.magnitude
        )


def add_product(weight: torch.Tensor, factors: Factors, scale: float) -> torch.Tensor:
    """Return weight + scale * b @ a, in fp32.

    The sum runs in fp64, so that it rounds to the same fp32 values on any device and however the work is divided.
    """
    factors = factors.to(weight.device)
    a = factors.a.double()
    result = torch.empty(weight.shape, dtype=torch.float32, device=weight.device)
    num_rows = max(1, _ELEMENTS_PER_CHUNK // weight.shape[1])
    for start in range(0, len(weight), num_rows):
        rows = slice(start, start + num_rows)
        result[rows] = torch.addmm(weight[rows].double(), factors.b[rows].double(), a, alpha=scale)
    return result


@dataclass(frozen=True)
class WeightFreezer:
    """Turns an original [out, in] weight into the frozen weight that training computes with."""

    bits: int
    dtype: torch.dtype

    def freeze(
        self, weight: torch.Tensor, principal: Factors | None = None, scale: float = 1.0
    ) -> torch.Tensor | Quantised:
        """Subtract PiSSA's `principal` part at the adapter's `scale`, if there is one. Then quantise or cast."""
        residual = weight if principal is None else add_product(weight, principal, -scale)
        return quantise(residual, self.dtype) if self.bits == 4 else residual.to(self.dtype).contiguous()

    def freeze_dense(self, weight: torch.Tensor, principal: Factors | None = None, scale: float = 1.0) -> torch.Tensor:
        """Return the frozen weight as training sees it, dequantised and in fp32."""
        frozen = self.freeze(weight, principal, scale)
        return (frozen.dequantise() if isinstance(frozen, Quantised) else frozen).float()


def factors_to_tensors(factors: dict[str, Factors], prefix: str = "") -> dict[str, torch.Tensor]:
    """Return CPU copies of the factors, under the keys that PEFT gives them."""
    return {
        f"{prefix}{name}.{key}": tensor.detach().to("cpu", copy=True).contiguous()
        for name, pair in factors.items()
        for key, tensor in pair.tensors.items()
    }


def factors_from_tensors(tensors: dict[str, torch.Tensor]) -> dict[str, Factors]:
    names = [key.removesuffix(".lora_A.weight") for key in tensors if key.endswith(".lora_A.weight")]
    return {
        name: Factors(tensors[f"{name}.{_KEYS[0]}"], tensors[f"{name}.{_KEYS[1]}"], tensors.get(f"{name}.{_KEYS[2]}"))
        for name in names
    }
