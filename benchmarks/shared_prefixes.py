"""Rows a second behind a long system prompt, with and without shared prefixes, and how far the gradients differ."""

import argparse
import random
import time
from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoTokenizer

from adaptgrit.model.grit import GritModel
from benchmarks.data import SMOL
from benchmarks.harness import isolated, judge, print_header, print_row
from benchmarks.speed.ours import training

_GOAL, _MAX_GRADIENT_GAP = 4, 1e-5


def rows_behind_a_prompt(model: str, count: int, prefix_tokens: int, row_tokens: int) -> list[dict[str, Any]]:
    """Return conversations of random words, half question and half reply, whose lengths vary by a fifth either way."""
    tokenizer, generator = AutoTokenizer.from_pretrained(model), random.Random(0)
    words = [word for word in map(tokenizer.decode, range(1000, 5000)) if word[0] == " " and word[1:].isalpha()]

    def message(role: str, num_tokens: int) -> dict[str, str]:
        # The chat template adds about five tokens to a message.
        return {"role": role, "content": "".join(generator.choices(words, k=num_tokens - 5)).strip()}

    system = message("system", prefix_tokens)
    halves = [round(row_tokens / 2 * generator.uniform(0.8, 1.2)) for _ in range(count)]
    return [{"messages": [system, message("user", half), message("assistant", half)]} for half in halves]


def measure(flags: dict[str, Any], shares: bool, num_steps: int) -> tuple[float, torch.Tensor, int, int]:
    """Return the fastest of some steps in seconds, the first gradient, and the peak and forecast bytes."""
    unshared = patch.object(GritModel, "shares_prefixes_in", return_value=False)
    with nullcontext() if shares else unshared, training(flags) as trainer:
        module, seconds = trainer.module, []
        for _ in range(num_steps):
            start = time.perf_counter()
            module.compute_gradients(trainer.schedule.batch(1))
            gradient = torch.cat([parameter.grad.flatten() for parameter in module.adapters.parameters]).cpu()
            seconds.append(time.perf_counter() - start)
        return min(seconds), gradient, module.peak_memory_bytes, module.memory.forecast_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--dtype", default="bf16")
    for name, default in {"batch_size": 32, "prefix_tokens": 600, "row_tokens": 100, "steps": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    rows = rows_behind_a_prompt(options.model, options.batch_size, options.prefix_tokens, options.row_tokens)
    flags = {"model": options.model, "dtype": options.dtype, "train_data": rows, "batch_size": len(rows)}
    # Under PiSSA both factors have a gradient from the first step.
    flags |= {"init": "pissa", "retention_weight": 0, "max_steps": 1, "eval_fraction": 0}
    shared, whole = (isolated(measure, flags, shares, options.steps) for shares in (True, False))
    print_header("Prefix", "Rows a second", "Peak GiB", "Forecast GiB")
    for name, (seconds, _, peak, forecast) in {"Shared": shared, "In every row": whole}.items():
        print_row([name, f"{len(rows) / seconds:.2f}", f"{peak / 2**30:.2f}", f"{forecast / 2**30:.2f}"])
    gain, gap = whole[0] / shared[0], float((shared[1] - whole[1]).norm() / whole[1].norm())
    targets = {f"{gain:.2f} times the rows a second": gain >= _GOAL}
    if options.dtype == "fp32":
        targets[f"The gradients differ by {gap:.1e}"] = gap < _MAX_GRADIENT_GAP
    else:
        print(f"\nThe gradients differ by {gap:.1e}. The limit is for fp32 alone.")
    judge(targets)


if __name__ == "__main__":
    main()
