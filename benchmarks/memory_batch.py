"""Is a batch ten times as large free? SmolLM2-135M at 4 bits, under 2.5 GiB, on 32 and on 320 pairs a step.

PAIRS is a JSONL file of at least 320 retrieval rows.
"""

import argparse
import itertools
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import adaptgrit
from adaptgrit.objectives.runner import Microbatches
from adaptgrit.system.backend import Executor
from adaptgrit.system.cpu import ThreadedExecutor
from adaptgrit.system.devices import CPU, peak_memory_bytes
from adaptgrit.utils.sizes import GIB
from benchmarks.harness import isolated, judge, print_header, print_row, read_rows

BUDGET_GIB = 2.5
_TITLES = (
    "Pairs",
    "Tokens",
    "Share run twice",
    "First forward",
    "Second forward and backward",
    "Rest",
    "All",
    "Peak GiB",
)


def measure(pairs: Path, batch_size: int) -> tuple[float, ...]:
    """Return the `_TITLES` that follow the first. Times are milliseconds for each token of the step."""
    seconds, tokens_by_grad = Counter[str](), Counter[bool]()

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            start, result = time.perf_counter(), function(*arguments)
            seconds[function.__name__] += time.perf_counter() - start
            return result

        return run

    def counted(batch: Microbatches, microbatch: list[int], embed: Any = Microbatches.embed) -> torch.Tensor:
        tokens_by_grad[torch.is_grad_enabled()] += batch.size(microbatch)
        return embed(batch, microbatch)

    with tempfile.TemporaryDirectory() as folder, ExitStack() as patches:
        patches.enter_context(mock.patch.object(Microbatches, "embed", counted))
        for kind, name in itertools.product((Executor, ThreadedExecutor), ("forward", "backward")):
            patches.enter_context(mock.patch.object(kind, name, timed(getattr(kind, name))))
        flags = {"bits": 4, "batch_size": batch_size, "max_steps": 1, "max_memory": f"{BUDGET_GIB}GiB"}
        adaptgrit.train(
            dtype="bf16",
            model="HuggingFaceTB/SmolLM2-135M",
            train_data=pairs,
            output_dir=folder,
            eval_fraction=0,
            spans_per_passage=0,
            **flags,
        )
        (step,) = read_rows(Path(folder) / "metrics.jsonl")
    parts = seconds["forward"], seconds["backward"], step["seconds"] - seconds.total(), step["seconds"]
    per_token = (1000 * part / step["tokens"] for part in parts)
    return step["tokens"], tokens_by_grad[False] / step["tokens"], *per_token, peak_memory_bytes(CPU) / GIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path, metavar="PAIRS")
    pairs = parser.parse_args().pairs
    print_header(*_TITLES)
    results = []
    for batch_size in (32, 320):
        results.append(isolated(measure, pairs, batch_size))
        print_row([batch_size, f"{results[-1][0]:,}", *(f"{figure:.2f}" for figure in results[-1][1:])])
    time_growth, memory_growth = (results[1][column] / results[0][column] - 1 for column in (-2, -1))
    judge(
        {
            "Both stay within the budget": all(peak <= BUDGET_GIB for *_, peak in results),
            f"Peak memory grows by {memory_growth:.1%} (under 10%)": memory_growth < 0.1,
            f"Time per token grows by {time_growth:.1%} (under 10%)": time_growth < 0.1,
        }
    )


if __name__ == "__main__":
    main()
