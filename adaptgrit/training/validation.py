"""Scoring the held-out rows during a run, and what follows from the scores."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from adaptgrit.backends.allocator import trim_allocators
from adaptgrit.errors import summarise
from adaptgrit.evaluation.held_out import Retrieved, evaluate
from adaptgrit.evaluation.samples import sample_answers, sample_retrievals
from adaptgrit.progress import Track
from adaptgrit.reporting.page import record_samples
from adaptgrit.runs.history import num_scorings_since_best
from adaptgrit.training.run import Run

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scoring:
    """The held-out scores of one model and, on rank 0, its samples for the report."""

    scores: dict[str, float]
    samples: dict[str, Any] | None


def score_if_due(run: Run, track: Track) -> bool:
    """Returns whether this step has been scored now, and is the best so far."""
    step, options = run.state.step, run.config.run
    is_due = step in (0, run.job.schedule.num_steps) or run.is_due(options.eval_steps, options.eval_each_epoch)
    # A resumed run has scored the step that it starts from, unless it was stopped in doing so.
    if not run.job.data.held_out.parts or not is_due or step in run.scores:
        return False
    record_scoring(run, step, score_held_out(run, track))
    return num_scorings_since_best(run.scores) == 0


def score_held_out(run: Run, track: Track) -> Scoring:
    held_out = run.job.data.held_out
    trim_allocators()
    scores, retrieved = run.memory.retrying(
        lambda: evaluate(run.model, run.world, held_out, run.memory.fit, run.memory.running, track), "evaluation"
    )
    # Ranks act on the scores, so all take the same.
    scores = run.world.gather(scores)[0]
    return Scoring(scores, _take_samples(run, retrieved, "loss_gen" in scores) if run.world.is_main else None)


def record_scoring(run: Run, step: int, scoring: Scoring) -> None:
    run.scores[step] = scores = scoring.scores
    run.record({"step": step} | {f"eval_{name}": value for name, value in scores.items()})
    logger.info("Held out, at step %d: %s", step, "  ".join(f"{name} {value:.3f}" for name, value in scores.items()))
    if scoring.samples:
        with _without_samples_on_failure():
            record_samples(run.folder, step, scoring.samples)


def has_run_out_of_patience(run: Run) -> bool:
    patience = run.config.run.early_stopping_patience
    return bool(patience and num_scorings_since_best(run.scores) >= patience)


def _take_samples(run: Run, retrieved: list[Retrieved], answers: bool) -> dict[str, Any] | None:
    """One rank cannot generate from a sharded base."""
    job, generates = run.job, answers and not run.world.is_sharded
    with _without_samples_on_failure():
        found = sample_answers(run.model, job.data.held_out, job.base, job.stop_tokens) if generates else []
        return {"retrievals": sample_retrievals(retrieved, job.base), "answers": found}
    return None


@contextmanager
def _without_samples_on_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.warning("The report gets no samples of this step (%s).", summarise(error))
