"""A run's checkpoints over time: which to resume from, and which to remove."""

import logging
from pathlib import Path

from adaptgrit.atomic import aside, remove_folder, remove_leftovers
from adaptgrit.runs.checkpoint import Checkpoint, list_checkpoints, read_checkpoint
from adaptgrit.runs.manifest import Damaged
from adaptgrit.runs.metrics import read_scores, trim_metrics

logger = logging.getLogger(__name__)


def newest_whole(run_folder: Path) -> tuple[Path, Checkpoint] | None:
    for folder in reversed(list_checkpoints(run_folder)):
        try:
            return folder, read_checkpoint(folder, resuming=True)
        except Damaged as damage:
            logger.warning("%s It is passed over.", str(damage).splitlines()[0])
    return None


def rewind(run_folder: Path, step: int | None) -> None:
    """To just after a step's checkpoint, or to the start. Later ones are damaged, and are kept under another name."""
    for pattern in ("checkpoint-*", "adapter", "*.json", "*.jsonl", "*.yaml"):
        remove_leftovers(run_folder, pattern)
    for folder in list_checkpoints(run_folder):
        if _step_of(folder) > (step or 0):
            folder.rename(run_folder / aside(folder, "damaged").name.removeprefix("."))
    trim_metrics(run_folder, -1 if step is None else step)


def prune(run_folder: Path, limit: int) -> None:
    """Keeps the newest `limit` checkpoints, and the best."""
    checkpoints, scores = list_checkpoints(run_folder), read_scores(run_folder)
    first_loss = next((found["loss_gen"] for found in scores.values() if "loss_gen" in found), 1.0)

    def merit(folder: Path) -> float:
        """A point of nDCG@10 weighs as much as 1% of the reply loss before training."""
        found = scores[_step_of(folder)]
        return found.get("ndcg@10", 0.0) - found.get("loss_gen", 0.0) / (first_loss or 1.0)

    best = max((folder for folder in reversed(checkpoints) if _step_of(folder) in scores), key=merit, default=None)
    for folder in checkpoints[:-limit]:
        if folder != best:
            remove_folder(folder)


def _step_of(folder: Path) -> int:
    return int(folder.name.rpartition("-")[2])
