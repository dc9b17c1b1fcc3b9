"""Is a batch ten times as large free? SmolLM2-135M at 4 bits, under 2.5 GiB, on 32 and on 320 pairs a step.

PAIRS is a JSONL file of at least 320 retrieval rows.
"""

import argparse
import tempfile
from pathlib import Path

import adaptgrit
from adaptgrit.backends.devices import CPU, peak_memory_bytes
from adaptgrit.sizes import GIB
from benchmarks.harness import isolated, judge, print_header, print_row, read_rows

BUDGET_GIB = 2.5


def measure(pairs: Path, batch_size: int) -> tuple[int, float, float]:
    """Tokens a step, milliseconds a token and peak GiB."""
    with tempfile.TemporaryDirectory() as folder:
        flags = {"bits": 4, "batch_size": batch_size, "max_steps": 1, "max_memory": f"{BUDGET_GIB}GiB"}
        adaptgrit.train(model="HuggingFaceTB/SmolLM2-135M", train_data=pairs, output_dir=folder, **flags)
        (step,) = read_rows(Path(folder) / "metrics.jsonl")
    return step["tokens"], 1000 * step["seconds"] / step["tokens"], peak_memory_bytes(CPU) / GIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path, metavar="PAIRS")
    pairs = parser.parse_args().pairs
    print_header("Pairs a step", "Tokens a step", "Milliseconds a token", "Peak GiB")
    results = []
    for batch_size in (32, 320):
        results.append(isolated(measure, pairs, batch_size))
        print_row([batch_size, f"{results[-1][0]:,}", *(f"{figure:.2f}" for figure in results[-1][1:])])
    _, time_growth, memory_growth = (large / small - 1 for small, large in zip(*results, strict=True))
    judge(
        {
            "Both stay within the budget": all(peak <= BUDGET_GIB for *_, peak in results),
            f"Peak memory grows by {memory_growth:.1%} (under 10%)": memory_growth < 0.1,
            f"Time per token grows by {time_growth:.1%} (under 10%)": time_growth < 0.1,
        }
    )


if __name__ == "__main__":
    main()
