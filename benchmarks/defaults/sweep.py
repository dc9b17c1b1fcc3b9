"""One run of the learning-rate sweep: SFT on Taskmaster's dialogues, scored on validation and test rows."""

import tempfile
from pathlib import Path
from typing import Any

from adaptgrit.backends.devices import backend_of, pick_device
from adaptgrit.config.files import resolve_train_config
from adaptgrit.progress import untracked
from adaptgrit.training.rates import learning_rate
from adaptgrit.training.setup.build import set_up_trainer


def held_out_losses(train_file: Path, held_out_files: dict[str, Path], flags: dict[str, Any]) -> dict[str, float]:
    """Train, and return the reply loss on each held-out file. Nothing is scored before training, or saved."""
    device = pick_device()
    with tempfile.TemporaryDirectory() as folder, backend_of(device).training(device):
        files = {"train_data": [str(train_file)], "eval_data": [str(path) for path in held_out_files.values()]}
        trainer = set_up_trainer(resolve_train_config(None, flags | files | {"output_dir": folder}))
        num_steps = trainer.schedule.num_steps
        for step in range(1, num_steps + 1):
            trainer.module.train_step(trainer.schedule.batch(step), learning_rate(trainer.lr_config, step, num_steps))
        held_out = trainer.validator.held_out
        (evaluation,) = trainer.module.evaluate(held_out, untracked)
        sizes = [len(part.sequence_numbers("conversations")) for part in held_out.parts]
    by_file = evaluation.scores["loss_gen"].grouped(sizes)
    return dict(zip(held_out_files, (by_file.sums / by_file.weights).tolist(), strict=True))
