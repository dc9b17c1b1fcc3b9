"""How long a run takes: its tokens and FLOPs from its schedule, and its time on this machine from a short trial."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from adaptgrit.config.flags import with_values
from adaptgrit.config.settings import TrainConfig
from adaptgrit.dataset.corpus import Corpus
from adaptgrit.objectives.base import sequence_lengths
from adaptgrit.objectives.evaluator import HeldOutSequences, evenly_spaced
from adaptgrit.planning.duration import count_work, step_flops
from adaptgrit.system.devices import backend_of, pick_device
from adaptgrit.training.set_up import LoadedRun, build_trainer, load_run
from adaptgrit.training.trainer import Trainer

# After a warm-up step, steps are timed for about this long, and at most this many.
_TRIAL_SECONDS, _MAX_STEPS_TIMED = 12, 16
_NUM_HELD_OUT_TIMED = 48


def time_run(config: TrainConfig) -> dict[str, float]:
    """Return the seconds that `train` would spend "starting", in "steps", "evaluating" and "saving".

    The model is loaded as for the run, in a temporary folder. A few steps are timed, and scaled by their FLOPs.
    """
    with tempfile.TemporaryDirectory(prefix="adaptgrit-") as folder, backend_of(pick_device()).training(pick_device()):
        start = time.perf_counter()
        loaded = load_run(with_values(config, output_dir=folder, resume=False, report_to=(), merge_and_save=False))
        held_out, run = loaded.run.data.held_out, loaded.run
        sample = _sample_of(held_out)
        trainer = build_trainer(
            replace(loaded, run=replace(run, data=replace(run.data, held_out=sample))), is_kept=False
        )
        seconds = {"starting": time.perf_counter() - start, "steps": _time_steps(trainer, loaded)}

        options, schedule = config.run, run.schedule
        num_evaluations = 1 + schedule.num_due_from(1, options.eval_steps, options.eval_each_epoch)
        validator = trainer.validator
        each_evaluation = _seconds_of(partial(validator.evaluate, calibrates=True))
        scale = max(1, _num_tokens(held_out)) / max(1, _num_tokens(sample))
        each_evaluation += validator.held_out_seconds * (scale - 1)
        # The untrained model is not calibrated.
        seconds["evaluating"] = num_evaluations * each_evaluation - scale * validator.calibration_seconds

        num_saves = max(num_evaluations - 1, schedule.num_due_from(1, options.save_steps, options.save_each_epoch))
        seconds["saving"] = num_saves * _seconds_of(partial(trainer.saver.save, replace(trainer.state, step=1)))
    return seconds


def _time_steps(trainer: Trainer, loaded: LoadedRun) -> float:
    """Return the seconds of all the run's steps. The first is slower than the others, so it counts apart."""
    module, schedule, config = trainer.module, trainer.schedule, trainer.config
    flops_of = partial(step_flops, loaded.flops, module.model, module.objectives, config.draws_noise)

    def time_step(step: int) -> tuple[float, float]:
        batch = schedule.batch(step)
        return _seconds_of(partial(module.train_step, batch, 0.0)), sum(flops_of(batch).values())

    first_seconds, first_flops = time_step(1)
    seconds = flops = 0.0
    for step in evenly_spaced(range(2, schedule.num_steps + 1), _MAX_STEPS_TIMED):
        more_seconds, more_flops = time_step(step)
        seconds, flops = seconds + more_seconds, flops + more_flops
        if seconds > _TRIAL_SECONDS:
            break
    remaining_flops = sum(count_work(schedule, flops_of).flops.values()) - first_flops
    return first_seconds + (remaining_flops * seconds / flops if flops else 0)


def _seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _sample_of(corpus: Corpus) -> Corpus:
    """Return the same share of each source's examples, of both kinds."""
    stride = max(1, (corpus.count("pairs") + corpus.count("conversations")) // _NUM_HELD_OUT_TIMED)
    parts = (replace(it, pairs=it.pairs[::stride], conversations=it.conversations[::stride]) for it in corpus.parts)
    return replace(corpus, parts=tuple(parts))


def _num_tokens(corpus: Corpus) -> int:
    """Count the tokens that an evaluation runs. A query or a passage that several pairs have runs once."""
    if not corpus.parts:
        return 0
    total = int(sequence_lengths(corpus, ["conversations"]).sum())
    for kind in ("queries", "passages"):
        sequences = HeldOutSequences.of(corpus, kind)
        total += int(sequence_lengths(corpus, [kind])[np.unique(sequences.keys, return_index=True)[1]].sum())
    return total
