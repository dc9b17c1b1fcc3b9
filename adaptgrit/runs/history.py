"""A run's checkpoints over time: which to resume from, and which to remove."""

import logging
from pathlib import Path

from adaptgrit.atomic import aside, remove_folder, remove_leftovers
from adaptgrit.errors import InputError
from adaptgrit.runs.checkpoint import Checkpoint, list_checkpoints, read_checkpoint
from adaptgrit.runs.manifest import Damaged
from adaptgrit.runs.metrics import read_scores, trim_metrics

logger = logging.getLogger(__name__)


def newest_whole(run_folder: Path) -> tuple[Path, Checkpoint] | None:
    checkpoints = list_checkpoints(run_folder)
    for folder in reversed(checkpoints):
        try:
            return folder, read_checkpoint(folder, resuming=True)
        except Damaged as damage:
            logger.warning("%s It is passed over.", str(damage).splitlines()[0])
    if checkpoints:
        raise InputError(
            f"{run_folder} has no whole checkpoint to resume from.\n"
            "Restore one, or start a new run in another --output_dir; --init_from needs no optimizer.safetensors."
        )
    return None


def rewind(run_folder: Path, step: int | None) -> None:
    """To just after a step's checkpoint, or to the start. Later ones are damaged, and are kept under another name."""
    for pattern in ("checkpoint-*", "adapter", "*.json", "*.jsonl", "*.yaml", "*.html"):
        remove_leftovers(run_folder, pattern)
    for folder in list_checkpoints(run_folder):
        if _step_of(folder) > (step or 0):
            folder.rename(run_folder / aside(folder, "damaged").name.removeprefix("."))
    trim_metrics(run_folder, -1 if step is None else step)


def prune(run_folder: Path, limit: int) -> None:
    """Keeps the newest `limit` checkpoints, and the best."""
    best = best_checkpoint(run_folder)
    for folder in list_checkpoints(run_folder)[:-limit]:
        if folder != best:
            remove_folder(folder)


def best_checkpoint(run_folder: Path) -> Path | None:
    merits = merits_of(read_scores(run_folder))
    scored = [folder for folder in list_checkpoints(run_folder) if _step_of(folder) in merits]
    return max(scored, key=lambda folder: merits[_step_of(folder)], default=None)


def num_scorings_since_best(scores: dict[int, dict[str, float]]) -> int:
    """Step 0 has no checkpoint to go back to, so it is never the best."""
    merits = [merit for step, merit in sorted(merits_of(scores).items()) if step]
    return len(merits) - 1 - merits.index(max(merits)) if merits else 0


def merits_of(scores: dict[int, dict[str, float]]) -> dict[int, float]:
    first_loss = next((found["loss_gen"] for found in scores.values() if "loss_gen" in found), None) or 1.0
    return {step: merit(found, first_loss) for step, found in scores.items()}


def merit(scores: dict[str, float], first_loss: float) -> float:
    """A point of nDCG@10 weighs as much as 1% of the reply loss before training."""
    return scores.get("ndcg@10", 0.0) - scores.get("loss_gen", 0.0) / first_loss


def _step_of(folder: Path) -> int:
    return int(folder.name.rpartition("-")[2])
