"""What the commands return. As a path, each result stands for the folder that was written."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Verdict = Literal["verified", "cannot tell", "another model"]


@dataclass(frozen=True, kw_only=True)
class _WrittenFolder:
    output_dir: Path

    def __fspath__(self) -> str:
        return str(self.output_dir)


@dataclass(frozen=True, kw_only=True)
class MergeResult(_WrittenFolder):
    """A merged folder.

    `deviation` is the relative distance of its outputs on the probe texts from the trained model's, and
    `training_change` that of the untrained model's. Their keys are "logits" and "embeddings", as far as these
    apply. `verified` says that the deviation is within rounding, and far smaller than the change. Where it is false,
    `verdict` says why: "cannot tell" if rounding hides the change, and "another model" for a 4-bit run that is
    merged into the original base. A merge that is found wrong raises `RunError`.
    `serving` is the part of the model card that shows how to use the folder.
    """

    deviation: dict[str, float]
    training_change: dict[str, float]
    verified: bool
    serving: str
    verdict: Verdict = "verified"


@dataclass(frozen=True, kw_only=True)
class TrainResult(_WrittenFolder):
    """A finished run. `before` and `after` hold the scores on the held-out rows, if there were any.

    `best_checkpoint` is the one that scored best. The folder itself always stands for the newest.
    """

    num_steps: int
    before: dict[str, float]
    after: dict[str, float]
    best_checkpoint: Path | None = None
    merged: MergeResult | None = None
