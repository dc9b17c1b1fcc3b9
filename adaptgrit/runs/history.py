"""A run's checkpoints over time: which to resume from, and which to remove."""

import logging
from pathlib import Path

from adaptgrit.atomic import aside, is_on_google_drive, remove_folder, remove_leftovers
from adaptgrit.config.settings import NUM_TIMED_KEPT
from adaptgrit.errors import InputError
from adaptgrit.objectives.registry import OBJECTIVES
from adaptgrit.ownership import find_foreign_file
from adaptgrit.runs.checkpoint import CHECKPOINT_FILES, Checkpoint, is_timed, list_checkpoints, read_checkpoint
from adaptgrit.runs.manifest import Damaged
from adaptgrit.runs.metrics import read_scores, trim_metrics

logger = logging.getLogger(__name__)

_FEWEST_ON_DRIVE = 2


def newest_intact(run_folder: Path) -> tuple[Path, Checkpoint] | None:
    """Return the newest checkpoint that is not damaged, with its folder, or None if the run has no checkpoint."""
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
    """Take a run folder back to a step's checkpoint, or to its start. Later, damaged checkpoints are renamed."""
    for pattern in ("checkpoint-*", "adapter", "*.json", "*.jsonl", "*.yaml", "*.html"):
        remove_leftovers(run_folder, pattern)
    for folder in list_checkpoints(run_folder):
        if _step_of(folder) > (step or 0):
            folder.rename(run_folder / aside(folder, "damaged").name.removeprefix("."))
    trim_metrics(run_folder, -1 if step is None else step)


def prune(run_folder: Path, limit: int | None) -> dict[Path, Path]:
    """Remove all but the newest `limit` checkpoints and the best. Timed ones go once two newer ones exist.

    A checkpoint that holds a file of the user's stays. Returns each such checkpoint, with that file.
    """
    checkpoints, spared = list_checkpoints(run_folder), {}
    surplus = set(filter(is_timed, checkpoints[:-NUM_TIMED_KEPT]))
    if limit:
        # Drive uploads lazily, so a deletion can reach it before the checkpoint that made it safe.
        limit = max(limit, _FEWEST_ON_DRIVE) if is_on_google_drive(run_folder) else limit
        # Timed ones go first, so that they displace as few as possible of those that were asked for by step.
        older = sorted((f for f in checkpoints[:-1] if f not in surplus), key=lambda folder: not is_timed(folder))
        surplus |= set(older[: max(0, len(older) + 1 - limit)])
    for folder in sorted(surplus - {best_checkpoint(run_folder)}):
        if foreign := find_foreign_file(folder, CHECKPOINT_FILES):
            spared[folder] = foreign
        else:
            remove_folder(folder)
    return spared


def best_checkpoint(run_folder: Path) -> Path | None:
    merits = merits_of(read_scores(run_folder))
    scored = [folder for folder in list_checkpoints(run_folder) if _step_of(folder) in merits]
    return max(scored, key=lambda folder: merits[_step_of(folder)], default=None)


def num_evaluations_since_best(scores: dict[int, dict[str, float]]) -> int:
    """Count the evaluations after the best one. Step 0 has no checkpoint to go back to, so it is never the best."""
    merits = [merit for step, merit in sorted(merits_of(scores).items()) if step]
    return len(merits) - 1 - merits.index(max(merits)) if merits else 0


def merits_of(scores: dict[int, dict[str, float]]) -> dict[int, float]:
    """Return the merit of each evaluated step."""
    first_scores = {name: value for step in sorted(scores, reverse=True) for name, value in scores[step].items()}
    return {step: merit(found, first_scores) for step, found in scores.items()}


def merit(scores: dict[str, float], first_scores: dict[str, float]) -> float:
    """Return the one number by which the best checkpoint is picked: the sum of the objectives' terms."""
    return sum(kind.merit(scores, first_scores) for kind in OBJECTIVES)


def _step_of(folder: Path) -> int:
    return int(folder.name.rpartition("-")[2])
