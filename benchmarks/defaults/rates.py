"""The default learning rate beside a sweep: SFT on Taskmaster's dialogues in bf16, without retention, on one seed.

The sweep doubles or halves the rate until the best on the validation rows has a worse one on each side.
"""

import math
from dataclasses import asdict, astuple, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from adaptgrit.config.files import resolve_train_config
from adaptgrit.model.base.pretrained import open_base
from adaptgrit.model.base.weights import StoredWeights
from adaptgrit.training.optimizer import default_learning_rate, learning_rate
from benchmarks.defaults.data import GRANITE, SMOL, read_splits
from benchmarks.harness import kept_result, print_header, print_row
from benchmarks.speed.ours import training

MAX_EXCESS = 0.02
_UNIT, _FEWEST_RATES = 1e-3, 4
_HELD_OUT = ("validation", "test")


@dataclass(frozen=True)
class Cell:
    """The flags of `train` that the sweep varies, apart from the rate."""

    model: str
    bits: int
    init: str
    lora_r: int
    batch_size: int
    max_steps: int = 24

    @property
    def flags(self) -> dict[str, Any]:
        return asdict(self) | {"dtype": "bf16", "mode": "generative", "retention_weight": 0}

    @cached_property
    def default_rate(self) -> float:
        config = resolve_train_config(None, self.flags | {"output_dir": "."})
        base = open_base(self.model)
        rms = StoredWeights(base, base.skeleton).typical_rms(base.skeleton)
        return default_learning_rate(config, base.config.hidden_size, rms, self.max_steps)


CELLS = [
    *(Cell(SMOL, 16, init, rank, size) for init in ("lora", "pissa") for size in (4, 16) for rank in (8, 16, 128)),
    *(Cell(SMOL, 16, init, 16, 4, max_steps=96) for init in ("lora", "pissa")),
    Cell(GRANITE, 4, "lora", 128, 4),
    Cell(GRANITE, 4, "pissa", 16, 4),
]


def held_out_losses(data: Path, cell: Cell, rate: float) -> dict[str, float]:
    """Train, and return the reply loss on the validation and the test rows. Nothing else is scored, or saved."""
    rows = read_splits(data, "taskmaster", every=15)
    sources = {"train_data": rows["train"], "eval_data": [rows[name] for name in _HELD_OUT]}
    with training(cell.flags | sources | {"learning_rate": rate}) as trainer:
        for step in range(1, cell.max_steps + 1):
            trainer.module.train_step(
                trainer.schedule.batch(step), learning_rate(trainer.config.optimizer, step, cell.max_steps)
            )
        held_out = trainer.validator.held_out
        (evaluation,) = trainer.module.evaluate(held_out)
    by_split = evaluation.scores["loss_gen"].grouped(
        [len(part.sequence_numbers("conversations")) for part in held_out.parts]
    )
    return dict(zip(_HELD_OUT, (by_split.sums / by_split.weights).tolist(), strict=True))


def _losses_at(rate: float, cell: Cell, data: Path, folder: Path) -> dict[str, float] | None:
    name = ",".join(map(str, (Path(cell.model).name, *astuple(cell)[1:], f"{rate:g}")))
    return kept_result(folder / f"{name}.json", partial(held_out_losses, data, cell, rate))


def sweep(cell: Cell, data: Path, folder: Path) -> dict[float, dict[str, float]] | None:
    """Return the losses by rate, the default's among them, or None if another process is at this cell."""
    below = _UNIT * 2 ** math.floor(math.log2(cell.default_rate / _UNIT))
    wanted, found = [below, 2 * below, cell.default_rate], {}
    while wanted:
        rate = wanted.pop(0)
        if not (losses := _losses_at(rate, cell, data, folder)):
            return None
        found[rate] = losses
        if not wanted:
            ladder = [each for each in found if math.log2(each / _UNIT).is_integer()]
            best = min(ladder, key=lambda each: found[each]["validation"])
            wanted = [each for each in (best / 2, best * 2) if each not in found]
            if not wanted and len(found) < _FEWEST_RATES:
                wanted = [2 * max(ladder)]
    return found


def show(data: Path, folder: Path) -> dict[str, bool]:
    print_header(
        "Model", "Bits", "Init", "Rank", "Batch", "Steps", "Rates", "Default", "Its test loss", "Best rate", "Excess"
    )
    targets = {}
    for cell in CELLS:
        if found := sweep(cell, data, folder):
            losses = {rate: each["test"] for rate, each in found.items()}
            best, own = min(losses, key=losses.__getitem__), losses[cell.default_rate]
            excess = own / losses[best] - 1
            figures = len(found), f"{cell.default_rate:g}", f"{own:.3f}", f"{best:g}", f"{excess:.1%}"
            print_row([Path(cell.model).name, *astuple(cell)[1:], *figures])
            targets[f"{cell}: {excess:.1%} above the best"] = excess <= MAX_EXCESS
    return targets
