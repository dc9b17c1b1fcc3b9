"""Continuing from a checkpoint, perhaps on another GPU or with other held-out rows."""

import dataclasses
import logging
import math
from dataclasses import dataclass
from pathlib import Path

import torch

from adaptgrit.backends.devices import half_dtype, pick_dtype
from adaptgrit.config.filenames import MANIFEST_FILE
from adaptgrit.config.settings import TrainConfig
from adaptgrit.progress import Track
from adaptgrit.runs.checkpoint import Checkpoint, read_optimizer_state
from adaptgrit.runs.folder import SAMPLES_FILE
from adaptgrit.runs.manifest import Damaged, read_manifest
from adaptgrit.runs.metrics import read_scores, retire_scores
from adaptgrit.runs.rebuilding import check_rebuilt
from adaptgrit.training.run import Run
from adaptgrit.training.validation import Scoring, score_held_out

logger = logging.getLogger(__name__)


def pick_run_dtype(config: TrainConfig, folder: Path, device: torch.device) -> str:
    """A bf16 run that is resumed on a GPU without bf16, as Colab may hand out, goes on in fp16."""
    is_resumed = config.run.resume and (folder / MANIFEST_FILE).exists()
    if is_resumed and config.base.dtype == "bf16" != half_dtype(device):
        logger.info("%s has no bf16 arithmetic, so the run uses fp16.", torch.cuda.get_device_name(device))
        return "fp16"
    return pick_dtype(config.base.dtype, device)


def restore(run: Run, stored: Checkpoint, source: Path) -> None:
    """Load a checkpoint's adapters and optimizer, and check that they give the model that was saved."""
    run.adapters.load(stored.factors, stored.added_rows)
    run.optimizer.load_state(read_optimizer_state(source))
    has_same_dtype = stored.manifest.settings.base.dtype == run.config.base.dtype
    loss_scale = stored.state.loss_scale if has_same_dtype else run.state.loss_scale
    run.state = dataclasses.replace(run.state, step=stored.state.step, loss_scale=loss_scale)
    run.saved_step = stored.state.step
    check_rebuilt(run.model, stored, source)
    logger.info("Resuming from %s.", source)


@dataclass(frozen=True)
class HeldOutReview:
    """Whether the run's scores so far were taken on other rows, and the untrained model's on the present ones."""

    has_changed: bool = False
    untrained: Scoring | None = None


def review_held_out(run: Run, track: Track) -> HeldOutReview:
    """Compare the held-out rows with those that the run was scored on. Call it before `restore`."""
    fingerprints = run.manifest.held_out_fingerprints
    earlier, before, has_scores = run.world.gather(_read_earlier(run.folder) if run.world.is_main else None)[0]
    if not fingerprints:
        # Nothing will be scored, so the scores so far stay, under the name of their own rows.
        run.manifest = dataclasses.replace(run.manifest, held_out_fingerprints=earlier)
        return HeldOutReview()
    # A run that began with --init_from keeps no copy of the adapters that it began with.
    can_rescore = not run.config.adapter.init_from
    untrained = score_held_out(run, track) if can_rescore and (earlier != fingerprints or not before) else None
    if earlier is None:
        # Without a record of the rows, they are told by the untrained model's scores.
        has_changed = bool(untrained and before and not _agree(untrained.scores, before))
    else:
        has_changed = has_scores and earlier != fingerprints
    if has_changed:
        logger.warning(
            "%s held-out rows are not those that the run was scored on. The scores so far are set aside as "
            "earlier_eval_* in metrics.jsonl, and count towards neither the best checkpoint nor early stopping.",
            "To judge by the untrained model's scores, the" if earlier is None else "The",
        )
    return HeldOutReview(has_changed, untrained)


def forget_scores(folder: Path) -> None:
    retire_scores(folder)
    (folder / SAMPLES_FILE).unlink(missing_ok=True)


def _read_earlier(folder: Path) -> tuple[list[str] | None, dict[str, float] | None, bool]:
    """The held-out fingerprints that the run recorded, its scores at step 0, and whether it has any scores."""
    try:
        fingerprints = read_manifest(folder).held_out_fingerprints
    except Damaged:
        fingerprints = None
    scores = read_scores(folder)
    return fingerprints, scores.get(0), bool(scores)


def _agree(found: dict[str, float], stored: dict[str, float]) -> bool:
    """Stricter than 16-bit rounding, since the mean losses of two sets of like rows can be closer than that."""
    return found.keys() == stored.keys() and all(math.isclose(found[k], stored[k], rel_tol=1e-3) for k in found)
