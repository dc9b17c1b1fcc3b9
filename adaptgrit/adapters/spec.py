"""Which layers get an adapter, and the shape, rank and scale of each."""

import math
from dataclasses import dataclass

from adaptgrit.config.settings import AdapterConfig
from adaptgrit.errors import InputError
from adaptgrit.pretrained.architecture import MatrixKind, count_active_experts, select_targets
from adaptgrit.pretrained.base import BaseModel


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
    def is_in_block(self) -> bool:
        return self.kind in ("linear", "experts")

    @property
    def parameter_shapes(self) -> list[tuple[int, ...]]:
        """The shapes of A, of B and, under DoRA, of the magnitudes."""
        *stack, out_features, in_features = self.shape
        shapes = [(*stack, self.rank, in_features), (*stack, out_features, self.rank)]
        return [*shapes, (*stack, out_features)] if self.use_dora else shapes

    @property
    def num_parameters(self) -> int:
        return sum(map(math.prod, self.parameter_shapes))


def resolve_adapters(base: BaseModel, config: AdapterConfig) -> dict[str, AdapterSpec]:
    """Return the adapters that the flags ask for, by the name of the layer that each adapts."""
    targets = select_targets(base.skeleton, base.projections, config.target_modules)
    if config.expert_lora_r and not any(target.num_experts for target in targets):
        raise InputError(
            f"--expert_lora_r has no use here: no fused experts of {base.files.name} are targeted.\nLeave it out."
        )
    if config.use_dora or config.expert_lora_r == 0:
        targets = [target for target in targets if not target.num_experts]
    if not targets:
        raise InputError(
            "only experts are targeted, and they get no adapter.\nLeave out --use_dora and --expert_lora_r."
        )
    num_active = count_active_experts(base.skeleton)
    specs = {target.name: spec_for(target.name, target.kind, target.shape, config, num_active) for target in targets}
    widest = max(targets, key=lambda target: min(target.shape[-2:]))
    if config.lora_r > (limit := min(widest.shape[-2:])) and not widest.num_experts:
        raise InputError(
            f"--lora_r {config.lora_r} is larger than every targeted layer, even {widest.name}, which is "
            f"{widest.out_features} x {widest.in_features}.\nUse a rank of at most {limit}."
        )
    return specs


def spec_for(
    name: str, kind: MatrixKind, shape: tuple[int, ...], config: AdapterConfig, num_active_experts: int = 1
) -> AdapterSpec:
    """Return the adapter of the layer `name`. This is the one place that turns flags into a rank and a scale.

    By default the experts that a token goes through share the rank of one layer. No rank exceeds its matrix's width.
    """
    rank = config.lora_r
    if kind == "experts":
        rank = config.expert_lora_r or max(1, rank // num_active_experts)
    return AdapterSpec(kind, shape, min(rank, *shape[-2:]), config.scale, config.use_dora)
