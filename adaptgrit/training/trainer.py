"""The loop owns time: when to step, record, score and save."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable
from typing import Any

from adaptgrit.backends.devices import peak_memory_bytes
from adaptgrit.errors import Interrupted
from adaptgrit.progress import Track, untracked
from adaptgrit.results import TrainResult
from adaptgrit.runs.history import best_checkpoint
from adaptgrit.training.module import train_step
from adaptgrit.training.run import Run
from adaptgrit.training.saving import Diverged, Saver
from adaptgrit.training.validation import has_run_out_of_patience, score_if_due

logger = logging.getLogger(__name__)

# Takes a step's line of metrics and the run's number of steps.
ShowStep = Callable[[dict[str, Any], int], None]

_MAX_STEPS_NOT_FINITE = 5


def run_training(run: Run, show_step: ShowStep, track: Track = untracked) -> TrainResult:
    saver = Saver(run)
    try:
        if run.world.is_main:
            run.trackers.start(run.folder, run.config, run.state.step)
        _train(run, saver, show_step, track)
    except Interrupted:
        saver.save()
        if run.state.step:
            logger.info("Step %d is saved. The same command with --resume goes on from there.", run.state.step)
        raise
    except Diverged:
        raise
    except Exception:
        saver.rescue()
        raise
    finally:
        run.trackers.close()
    return TrainResult(
        output_dir=run.folder,
        num_steps=run.state.step,
        before=run.state.before,
        after=run.scores.get(run.state.step, {}),
        best_checkpoint=best_checkpoint(run.folder) if run.world.is_main else None,
    )


def _train(run: Run, saver: Saver, show_step: ShowStep, track: Track) -> None:
    options, num_steps = run.config.run, run.job.schedule.num_steps
    score_if_due(run, track)
    run.state.before = run.scores.get(0, {})
    num_not_finite = 0
    for step in range(run.state.step + 1, num_steps + 1):
        if has_run_out_of_patience(run):
            logger.info("Stopping early: %d scorings have brought no new best.", options.early_stopping_patience)
            break
        line = _take_step(run, step)
        num_not_finite = 0 if math.isfinite(line["grad_norm"]) else num_not_finite + 1
        saver.may_replace = not num_not_finite
        run.record(line)
        show_step(line, num_steps)
        if num_not_finite:
            _report_not_finite(step, fatal=num_not_finite == min(_MAX_STEPS_NOT_FINITE, num_steps))
        is_best = score_if_due(run, track)
        is_due = is_best or step == num_steps or run.is_due(options.save_steps, options.save_each_epoch)
        if not num_not_finite and (is_due or saver.is_time_to_save(line["seconds"])):
            saver.save(is_timed=not is_due)
    saver.finish()


def _take_step(run: Run, step: int) -> dict[str, Any]:
    start = time.perf_counter()
    plan = run.job.schedule.plan(step)
    metrics = run.memory.retrying(lambda: train_step(run, plan), f"step {step}")
    run.state.step = step
    return {
        "step": step,
        **dataclasses.asdict(metrics),
        "tokens": plan.num_tokens,
        "seconds": time.perf_counter() - start,
        "peak_memory_bytes": peak_memory_bytes(run.model.device) + run.optimizer.paged_bytes,
    }


def _report_not_finite(step: int, fatal: bool) -> None:
    if fatal:
        raise Diverged(f"the gradient has stopped being finite (step {step})")
    logger.warning("The gradient of step %d is not finite, so its update is skipped.", step)
