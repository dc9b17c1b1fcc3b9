"""Which layers get an adapter, and the shape, rank and scale of each."""

import math
from dataclasses import dataclass

from transformers import PreTrainedModel

from adaptgrit.config.settings import AdapterConfig
from adaptgrit.pretrained.architecture import MatrixKind, select_targets


@dataclass(frozen=True)
class AdapterSpec:
    """The adapter of one weight W, which training turns into W + scale * B @ A.

    `shape` is W's, as [out, in]. Any leading dimensions stack matrices, as fused experts do, and each gets its own
    A and B. The embedding and the LM head count as [vocabulary, hidden size].
    """

    kind: MatrixKind
    shape: tuple[int, ...]
    rank: int
    scale: float
    use_dora: bool = False

    @property
    def parameter_shapes(self) -> list[tuple[int, ...]]:
        """The shapes of A, of B and, under DoRA, of the magnitudes."""
        *stack, out_features, in_features = self.shape
        shapes = [(*stack, self.rank, in_features), (*stack, out_features, self.rank)]
        return [*shapes, (*stack, out_features)] if self.use_dora else shapes

    @property
    def num_parameters(self) -> int:
        return sum(map(math.prod, self.parameter_shapes))


def resolve_adapters(lm: PreTrainedModel, config: AdapterConfig) -> dict[str, AdapterSpec]:
    """Return the adapters that the flags ask for, by the name of the layer that each adapts."""
    return {
        target.name: spec_for(target.name, target.kind, (target.out_features, target.in_features), config)
        for target in select_targets(lm, config.target_modules, config.lora_r)
    }


def spec_for(name: str, kind: MatrixKind, shape: tuple[int, ...], config: AdapterConfig) -> AdapterSpec:
    """Return the adapter of the layer `name`. This is the one place that turns flags into a rank and a scale."""
    return AdapterSpec(kind, shape, config.lora_r, config.scale, config.use_dora)
