"""Tokens a second on a mixture of experts, beside TRL + PEFT with the same adapters, and the time of loading it.

Stock transformers cannot quantise fused experts, so the baseline has no 4-bit row.
"""

import argparse
import dataclasses
import time
from pathlib import Path
from typing import Any
from unittest import mock

from adaptgrit.training import set_up
from adaptgrit.utils.sizes import GIB
from benchmarks.harness import isolated, judge, print_header, print_row, read_rows
from benchmarks.speed.comparison import Figures, best_peer, compare, loss_gap, max_loss_gap
from benchmarks.speed.ours import time_adaptgrit
from benchmarks.speed.work import Work

_PACKED = {"gradient_checkpointing": False, "per_device_train_batch_size": 1, "packing": True, "max_length": 1024}
_GOAL = 2


def time_four_bits(work: Work) -> tuple[Any, float]:
    """Return the timing of steps with 4-bit PiSSA, and the seconds of loading, splitting and self-testing the model."""
    load_model, seconds = set_up.load_model, []

    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        loaded = load_model(*arguments)
        seconds.append(time.perf_counter() - start)
        return loaded

    with mock.patch.object(set_up, "load_model", timed):
        return time_adaptgrit(dataclasses.replace(work, bits=4), init="pissa"), seconds[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--steps", type=int, default=2)
    options = parser.parse_args()
    chats = read_rows(options.data / "self_instruct" / "chat.jsonl", options.rows)
    work = Work(options.model, bits=16, max_length=512, num_steps=options.steps, chats=chats)
    results = list(compare(work, None, {"packed to 1,024": _PACKED}, holds_memory=False))
    sides = [side for side in results if isinstance(side, Figures)]
    if len(sides) < len(results):
        raise SystemExit("A trainer failed. Its traceback stands above.")
    timing, loading_seconds = isolated(time_four_bits, work)
    print_header("Trainer", "Tokens a second", "Peak GiB")
    for entry in (*sides, Figures("adaptgrit, 4-bit PiSSA", sides[0].size, timing)):
        row = entry.as_json()
        speed = "{:.0f} ({:.0f} to {:.0f})".format(row["tokens_per_second"], *row["spread"])
        print_row([row["side"], speed, f"{row['peak_bytes'] / GIB:.2f}"])
    print(f"\nA step has {sides[0].size.num_tokens:,} tokens. Loading with 4-bit PiSSA took {loading_seconds:.0f} s.")
    gain, gap = best_peer(sides).seconds / sides[0].seconds, loss_gap(sides)
    targets = {f"{gain:.2f} times the baseline": gain >= _GOAL}
    judge(targets | {f"The first losses at 16 bits differ by {gap:.0e}": gap < max_loss_gap()})


if __name__ == "__main__":
    main()
