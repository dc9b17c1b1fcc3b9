"""The loop owns time: when to step, record, score and save."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable
from typing import Any

from adaptgrit.errors import Interrupted, RunError
from adaptgrit.evaluation.held_out import evaluate
from adaptgrit.export.peft_adapter import write_peft_adapter
from adaptgrit.model.devices import peak_memory_bytes
from adaptgrit.model.outputs import ProbeRecord, encode_probes
from adaptgrit.planning.allocator import trim_allocators
from adaptgrit.progress import Track, untracked
from adaptgrit.results import TrainResult
from adaptgrit.runs.checkpoint import Checkpoint
from adaptgrit.runs.folder import ADAPTER_FOLDER
from adaptgrit.runs.history import prune
from adaptgrit.runs.metrics import append_metrics, read_scores, sync_metrics
from adaptgrit.training.setup import Run
from adaptgrit.training.step import train_step

logger = logging.getLogger(__name__)

# Takes a step's line of metrics and the run's number of steps.
ShowStep = Callable[[dict[str, Any], int], None]

_MAX_STEPS_NOT_FINITE = 5


def run_training(run: Run, show_step: ShowStep, track: Track = untracked) -> TrainResult:
    try:
        after = _train(run, show_step, track)
    except Interrupted:
        if run.state.step > run.saved_step:
            _save(run)
        if run.state.step:
            logger.info("Step %d is saved. The same command with --resume goes on from there.", run.state.step)
        raise
    return TrainResult(output_dir=run.folder, num_steps=run.state.step, before=run.state.before, after=after)


def _train(run: Run, show_step: ShowStep, track: Track) -> dict[str, float]:
    """Returns the last step's held-out scores."""
    options, num_steps = run.config.run, run.job.schedule.num_steps
    scores = _score_if_due(run, track)
    run.state.before = run.state.before if run.state.step else scores
    num_not_finite = 0
    for step in range(run.state.step + 1, num_steps + 1):
        line = _take_step(run, step)
        _record(run, line)
        show_step(line, num_steps)
        num_not_finite = 0 if math.isfinite(line["grad_norm"]) else num_not_finite + 1
        if num_not_finite:
            _report_not_finite(step, fatal=num_not_finite == min(_MAX_STEPS_NOT_FINITE, num_steps))
        scores = _score_if_due(run, track)
        if step == num_steps or (step % options.save_steps == 0 and not num_not_finite):
            _save(run)
    return scores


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


def _record(run: Run, line: dict[str, Any]) -> None:
    if run.world.is_main:
        append_metrics(run.folder, line)


def _score_if_due(run: Run, track: Track) -> dict[str, float]:
    step, every, held_out = run.state.step, run.config.run.eval_steps, run.job.data.held_out
    if not held_out.parts or not (step in (0, run.job.schedule.num_steps) or (every and step % every == 0)):
        return {}
    # A resumed run has scored the step that it starts from, unless it was stopped in doing so.
    if known := run.world.gather(read_scores(run.folder).get(step) if run.world.is_main else None)[0]:
        return known
    trim_allocators()
    scores = run.memory.retrying(
        lambda: evaluate(run.model, run.world, held_out, run.memory.fit, run.memory.running, track), "evaluation"
    )
    _record(run, {"step": step} | {f"eval_{name}": value for name, value in scores.items()})
    logger.info("Held out, at step %d: %s", step, "  ".join(f"{name} {value:.3f}" for name, value in scores.items()))
    return scores


def _save(run: Run) -> None:
    """Every rank holds the adapters and their optimizer whole, so rank 0 writes alone and gathers nothing."""
    trim_allocators()
    tokenizer = run.job.base.tokenizer
    probes = ProbeRecord(encode_probes(tokenizer), run.untrained_outputs, run.probe_outputs())
    run.state.fit, run.saved_step = run.memory.fit, run.state.step
    if not run.world.is_main:
        return
    checkpoint = Checkpoint(run.manifest, run.state, run.adapters.factors, run.principal, probes)
    sync_metrics(run.folder)
    # The adapter goes first: a run that dies between the two repeats the step, and so writes both again.
    write_peft_adapter(run.folder / ADAPTER_FOLDER, checkpoint, tokenizer)
    checkpoint.write(run.folder, run.optimizer.state_tensors())
    if limit := run.config.run.save_total_limit:
        prune(run.folder, limit)
