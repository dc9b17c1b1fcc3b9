"""The loop owns time: when to step, record, score and save."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable
from typing import Any

from adaptgrit.errors import Interrupted, RunError
from adaptgrit.export.peft_adapter import write_peft_adapter
from adaptgrit.model.devices import peak_memory_bytes
from adaptgrit.model.outputs import ProbeRecord
from adaptgrit.planning.allocator import trim_allocators
from adaptgrit.progress import Track, untracked
from adaptgrit.reporting.page import write_report
from adaptgrit.results import TrainResult
from adaptgrit.runs.checkpoint import Checkpoint
from adaptgrit.runs.folder import ADAPTER_FOLDER
from adaptgrit.runs.history import best_checkpoint, prune
from adaptgrit.runs.metrics import sync_metrics
from adaptgrit.training.scoring import has_run_out_of_patience, score_if_due
from adaptgrit.training.setup import Run
from adaptgrit.training.step import train_step

logger = logging.getLogger(__name__)

# Takes a step's line of metrics and the run's number of steps.
ShowStep = Callable[[dict[str, Any], int], None]

_MAX_STEPS_NOT_FINITE = 5


def run_training(run: Run, show_step: ShowStep, track: Track = untracked) -> TrainResult:
    try:
        if run.world.is_main:
            run.trackers.start(run.folder, run.config, run.state.step)
        _train(run, show_step, track)
    except Interrupted:
        _save_if_new(run)
        if run.state.step:
            logger.info("Step %d is saved. The same command with --resume goes on from there.", run.state.step)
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


def _train(run: Run, show_step: ShowStep, track: Track) -> None:
    options, num_steps = run.config.run, run.job.schedule.num_steps
    score_if_due(run, track)
    run.state.before = run.state.before or run.scores.get(0, {})
    num_not_finite = 0
    for step in range(run.state.step + 1, num_steps + 1):
        if has_run_out_of_patience(run):
            logger.info("Stopping early: %d scorings have brought no new best.", options.early_stopping_patience)
            break
        line = _take_step(run, step)
        run.record(line)
        show_step(line, num_steps)
        num_not_finite = 0 if math.isfinite(line["grad_norm"]) else num_not_finite + 1
        if num_not_finite:
            _report_not_finite(step, fatal=num_not_finite == min(_MAX_STEPS_NOT_FINITE, num_steps))
        is_best = score_if_due(run, track)
        if (is_best or run.is_due(options.save_steps, options.save_each_epoch)) and not num_not_finite:
            _save_if_new(run)
    _save_if_new(run)
    if run.world.is_main:
        # A resumed run may have had only its scoring left to do.
        _report(run)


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
        raise RunError(
            f"the gradient has stopped being finite (step {step}). Earlier checkpoints are intact.\n"
            "Lower --learning_rate, or use --dtype bf16 or fp32."
        )
    logger.warning("The gradient of step %d is not finite, so its update is skipped.", step)


def _save_if_new(run: Run) -> None:
    """Every rank holds the adapters and their optimizer whole, so rank 0 writes alone and gathers nothing."""
    if run.state.step == run.saved_step:
        return
    trim_allocators()
    probes = ProbeRecord(run.job.probes, run.untrained_outputs, run.probe_outputs())
    run.state.fit, run.saved_step = run.memory.fit, run.state.step
    if not run.world.is_main:
        return
    checkpoint = Checkpoint(
        run.manifest, run.state, run.adapters.factors, run.principal, probes, run.adapters.added_rows
    )
    sync_metrics(run.folder)
    # The adapter goes first: a run that dies between the two repeats the step, and so writes both again.
    if not checkpoint.added_rows:
        write_peft_adapter(run.folder / ADAPTER_FOLDER, checkpoint, run.job.base.tokenizer)
    checkpoint.write(run.folder, run.optimizer.state_tensors())
    if limit := run.config.run.save_total_limit:
        prune(run.folder, limit)
    _report(run)


def _report(run: Run) -> None:
    write_report(run.folder, run.config, run.job.data, run.job.schedule.num_steps, run.memory.forecast_bytes)
