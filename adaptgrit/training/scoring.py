"""Scoring the held-out rows during a run, and what follows from the scores."""

import logging

from adaptgrit.errors import summarise
from adaptgrit.evaluation.held_out import Retrieved, evaluate
from adaptgrit.evaluation.samples import sample_answers, sample_retrievals
from adaptgrit.planning.allocator import trim_allocators
from adaptgrit.progress import Track
from adaptgrit.reporting.page import record_samples
from adaptgrit.runs.history import num_scorings_since_best
from adaptgrit.training.setup import Run

logger = logging.getLogger(__name__)


def score_if_due(run: Run, track: Track) -> bool:
    """Returns whether this step has been scored now, and is the best so far."""
    step, options, held_out = run.state.step, run.config.run, run.job.data.held_out
    is_due = step in (0, run.job.schedule.num_steps) or run.is_due(options.eval_steps, options.eval_each_epoch)
    # A resumed run has scored the step that it starts from, unless it was stopped in doing so.
    if not held_out.parts or not is_due or step in run.scores:
        return False
    trim_allocators()
    scores, retrieved = run.memory.retrying(
        lambda: evaluate(run.model, run.world, held_out, run.memory.fit, run.memory.running, track), "evaluation"
    )
    # Ranks act on the scores, so all take the same.
    run.scores[step] = run.world.gather(scores)[0]
    run.record({"step": step} | {f"eval_{name}": value for name, value in scores.items()})
    logger.info("Held out, at step %d: %s", step, "  ".join(f"{name} {value:.3f}" for name, value in scores.items()))
    if run.world.is_main:
        _take_samples(run, retrieved, answers="loss_gen" in scores)
    return num_scorings_since_best(run.scores) == 0


def has_run_out_of_patience(run: Run) -> bool:
    patience = run.config.run.early_stopping_patience
    return bool(patience and num_scorings_since_best(run.scores) >= patience)


def _take_samples(run: Run, retrieved: list[Retrieved], answers: bool) -> None:
    """One rank cannot generate from a sharded base."""
    job, generates = run.job, answers and not run.world.in_lockstep
    try:
        found = sample_answers(run.model, job.data.held_out, job.base, job.stop_tokens) if generates else []
        samples = {"retrievals": sample_retrievals(retrieved, job.base), "answers": found}
        record_samples(run.folder, run.state.step, samples)
    except Exception as error:
        logger.warning("The report gets no samples of this step (%s).", summarise(error))
