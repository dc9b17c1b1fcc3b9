"""A checkpoint's state.json. The stored keys are spelled out here, so that no rename in the code changes a file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from adaptgrit.objectives.microbatches import MicrobatchPlan
from adaptgrit.objectives.registry import OBJECTIVES


@dataclass(frozen=True)
class TrainState:
    """Where a run stands, apart from its tensors."""

    step: int
    # By the objective's name.
    plans: dict[str, MicrobatchPlan]
    loss_scale: float
    num_processes: int
    # The held-out scores at step 0.
    initial_scores: dict[str, float] = field(default_factory=dict)
    # Whether --save_minutes alone asked for this checkpoint.
    is_timed: bool = False

    def to_json(self) -> dict[str, Any]:
        stored_names = {kind.name: kind.stored_name() for kind in OBJECTIVES}
        return {
            "step": self.step,
            "fit": {stored_names[name]: plan_to_json(plan) for name, plan in self.plans.items()},
            "loss_scale": self.loss_scale,
            "num_processes": self.num_processes,
            "before": self.initial_scores,
            "is_timed": self.is_timed,
        }

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        names = {kind.stored_name(): kind.name for kind in OBJECTIVES}
        return cls(
            step=content["step"],
            plans={names.get(stored, stored): _plan_from_json(plan) for stored, plan in content["fit"].items()},
            loss_scale=content["loss_scale"],
            num_processes=content["num_processes"],
            initial_scores=content.get("before", {}),
            is_timed=content.get("is_timed", False),
        )


def plan_to_json(plan: MicrobatchPlan) -> dict[str, Any]:
    """Return a plan as state.json stores it and as `adaptgrit plan --json` prints it."""
    return {
        "tokens": plan.max_tokens,
        "recompute": plan.checkpointing,
        "kept_tokens": plan.kept_tokens,
        "lanes": plan.concurrency,
        "plain_blocks": plan.plain_blocks,
        "tile_tokens": plan.tile_tokens,
    }


def _plan_from_json(content: Mapping[str, Any]) -> MicrobatchPlan:
    return MicrobatchPlan(
        content["tokens"],
        content["recompute"],
        content["kept_tokens"],
        content.get("lanes", 1),
        content.get("plain_blocks", 0),
        content.get("tile_tokens", 0),
    )
