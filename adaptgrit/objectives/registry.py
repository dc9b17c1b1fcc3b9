"""The objectives that a run can train."""

from adaptgrit.config.settings import TrainConfig
from adaptgrit.objectives.base import Objective
from adaptgrit.objectives.contrastive import Contrastive
from adaptgrit.objectives.retention import Retention
from adaptgrit.objectives.sft import Sft

# In the order in which they are reported.
OBJECTIVES: list[type[Objective]] = [Contrastive, Sft, Retention]


def enabled_objectives(config: TrainConfig) -> dict[str, Objective]:
    """Return the objectives that these settings train, by name."""
    objectives = [kind(config) for kind in OBJECTIVES]
    return {objective.name: objective for objective in objectives if objective.is_enabled}
