"""Continuing from a checkpoint, perhaps on another GPU or with other held-out rows."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

import torch

from adaptgrit.config.run_format import MANIFEST_FILE
from adaptgrit.config.settings import TrainConfig
from adaptgrit.model.fastpaths.self_tests import errors_against_fp32
from adaptgrit.model.grit import GritModel
from adaptgrit.model.precision import FP32_TOLERANCE
from adaptgrit.model.reference_outputs import ProbeRecord
from adaptgrit.runs.checkpoint import Checkpoint, read_optimizer_state
from adaptgrit.runs.folder import SAMPLES_FILE
from adaptgrit.runs.history import read_scores, retire_scores
from adaptgrit.runs.manifest import Damaged, Manifest, read_manifest
from adaptgrit.runs.rebuilding import check_rebuilt
from adaptgrit.system.devices import DTYPES, half_dtype, pick_dtype
from adaptgrit.system.distributed import World
from adaptgrit.training.step import TrainModule
from adaptgrit.training.validation import Validation, Validator

logger = logging.getLogger(__name__)


def pick_run_dtype(config: TrainConfig, folder: Path, device: torch.device) -> str:
    """Resolve --dtype. A bf16 run that is resumed on a GPU without bf16, as Colab may hand out, goes on in fp16."""
    is_resumed = config.run.resume and (folder / MANIFEST_FILE).exists()
    if is_resumed and config.base.dtype == "bf16" != half_dtype(device):
        logger.info("%s has no bf16 arithmetic, so the run uses fp16.", torch.cuda.get_device_name(device))
        return "fp16"
    if is_resumed and config.base.dtype == "bf16" != pick_dtype("auto", device):
        logger.info("This CPU has no bf16 instructions, so the run would go on much faster with --dtype fp32.")
    return pick_dtype(config.base.dtype, device)


def restore(module: TrainModule, stored: Checkpoint, source: Path) -> None:
    """Load a checkpoint's adapters and optimizer, and check that they give the model that was saved."""
    module.adapters.load(stored.factors, stored.added_rows)
    module.optimizer.load_state(read_optimizer_state(source))
    if DTYPES[stored.manifest.settings.base.dtype] == module.model.dtype:
        module.scaler.scale = stored.state.loss_scale
    check_rebuilt(module.model, stored, source)
    logger.info("Resuming from %s.", source)


@dataclass(frozen=True)
class HeldOutReview:
    """How the held-out rows of a resumed run relate to those that it was evaluated on before."""

    # Of the rows that the run's scores belong to, for its manifest.
    fingerprints: list[str] | None
    has_changed: bool = False
    # The untrained model's scores on the present rows, where they had to be taken.
    untrained: Validation | None = None


def review_held_out(
    validator: Validator, manifest: Manifest, model: GritModel, probes: ProbeRecord, world: World
) -> HeldOutReview:
    """Compare the held-out rows with the earlier ones. Call it before `restore`, as it needs the untrained model."""
    fingerprints = manifest.held_out_fingerprints
    earlier, before, has_scores = world.gather(_read_earlier(validator.folder) if world.is_main else None)[0]
    if not fingerprints:
        # Nothing will be evaluated, so the scores so far stay, under the name of their own rows.
        return HeldOutReview(earlier)
    # A run that began with --init_from keeps no copy of the adapters that it began with.
    has_untrained = not manifest.settings.adapter.init_from
    untrained = validator.evaluate() if has_untrained and (earlier != fingerprints or not before) else None
    if earlier is None:
        # Without a record of the rows, they are told by the untrained model's scores.
        has_changed = bool(untrained and before and not _agree(untrained.scores, before, model, probes, world))
    else:
        has_changed = has_scores and earlier != fingerprints
    if has_changed:
        logger.warning(
            "%s held-out rows are not those that the run was scored on. The scores so far are set aside as "
            "earlier_eval_* in metrics.jsonl, and count towards neither the best checkpoint nor early stopping.",
            "To judge by the untrained model's scores, the" if earlier is None else "The",
        )
    return HeldOutReview(fingerprints, has_changed, untrained)


def forget_scores(folder: Path) -> None:
    """Set aside the scores and samples that were taken on other held-out rows."""
    retire_scores(folder)
    (folder / SAMPLES_FILE).unlink(missing_ok=True)


def _read_earlier(folder: Path) -> tuple[list[str] | None, dict[str, float] | None, bool]:
    """Return the held-out fingerprints that the run recorded, its scores at step 0, and whether it has any scores."""
    try:
        fingerprints = read_manifest(folder).held_out_fingerprints
    except Damaged:
        fingerprints = None
    scores = read_scores(folder)
    return fingerprints, scores.get(0), bool(scores)


def _agree(
    found: dict[str, float], stored: dict[str, float], model: GritModel, probes: ProbeRecord, world: World
) -> bool:
    """Whether two evaluations of the untrained model agree as closely as its outputs do with fp32."""
    tolerance = world.gather(max(FP32_TOLERANCE, *errors_against_fp32(model, probes.texts)))[0]
    return found.keys() == stored.keys() and all(math.isclose(found[k], stored[k], rel_tol=tolerance) for k in found)
