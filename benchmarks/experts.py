"""Tokens a second on a mixture of experts with random weights: adaptgrit beside TRL + PEFT, with the same adapters.

Stock transformers cannot quantise fused experts, so the baseline has no 4-bit row.
"""

import argparse
import dataclasses
from pathlib import Path

from adaptgrit.utils.sizes import GIB
from benchmarks.harness import isolated, judge, print_header, print_row
from benchmarks.speed.comparison import Figures, compare, loss_gap, max_loss_gap
from benchmarks.speed.ours import time_adaptgrit
from benchmarks.speed.work import Work
from benchmarks.synthetic import chat_rows, random_model

_PACKED = {"gradient_checkpointing": False, "per_device_train_batch_size": 1, "packing": True, "max_length": 1024}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, default=Path("build/models"), help="where random models are kept")
    model = random_model("qwen3-moe-120m", parser.parse_args().models)
    work = Work(str(model), bits=16, max_length=512, num_steps=3, chats=chat_rows(16, 256, spread=0.3))
    sides = list(compare(work, {}, {"packed to 1,024": _PACKED}, holds_memory=False))
    if not all(isinstance(side, Figures) for side in sides):
        raise SystemExit("A trainer failed. Its traceback stands above.")
    quantised = Figures("adaptgrit, 4 bits", sides[0].size, isolated(time_adaptgrit, dataclasses.replace(work, bits=4)))
    print_header("Trainer", "Tokens a second", "Peak GiB")
    for row in (entry.as_json() for entry in (*sides, quantised)):
        speed = "{:.0f} ({:.0f} to {:.0f})".format(row["tokens_per_second"], *row["spread"])
        print_row([row["side"], speed, f"{row['peak_bytes'] / GIB:.2f}"])
    judge({f"The first losses at 16 bits differ by {loss_gap(sides):.0e}": loss_gap(sides) < max_loss_gap()})


if __name__ == "__main__":
    main()
