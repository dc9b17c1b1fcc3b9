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
    return {objective.name: objective for kind in OBJECTIVES if (objective := kind(config)).is_enabled}
