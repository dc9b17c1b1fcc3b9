"""A small study of the defaults. It writes table.md and rates.png, and the same command goes on where it stopped.

DATA holds xquad/ and taskmaster/, each with train.jsonl and test.jsonl in the standard layouts.
"""

import argparse
import statistics
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import print_header, print_row
from benchmarks.study.questions import Sweep, final_rows, sweep_arms
from benchmarks.study.trials import METRICS, Scores, Trials, read_splits

_TITLES = ("nDCG@10", "Reply loss")


def run_study(trials: Trials, seeds: Sequence[int]) -> None:
    sweeps = sweep_arms(trials, seeds[0])
    _plot(trials.folder / "rates.png", sweeps, trials.untrained("validation", bits=16))
    rates = {name: best for name, (best, _) in sweeps.items()}
    rows = list(final_rows(trials, rates, seeds))
    with (trials.folder / "table.md").open("w") as file, redirect_stdout(file):
        print_header("Run", "Rate", *_TITLES)
        for name, rate, by_seed in rows:
            spreads = (_spread([scores[metric] for scores in by_seed]) for metric in METRICS)
            print_row([name, f"{rate:g}" if rate else "", *spreads])


def _spread(values: list[float]) -> str:
    return f"{statistics.mean(values):.3f}" + f" ({min(values):.3f} to {max(values):.3f})" * (len(values) > 1)


def _plot(path: Path, sweeps: dict[str, Sweep], untrained: Scores) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    lines = {}
    for axes, metric, title in zip(figure.subplots(1, 2), METRICS, _TITLES, strict=True):
        for number, (name, (_, found)) in enumerate(sweeps.items()):
            if points := {rate: scores[metric] for rate, scores in found.items() if metric in scores}:
                [lines[name]] = axes.plot([*points], [*points.values()], marker="o", color=f"C{number}")
        lines["Untrained"] = axes.axhline(untrained[metric], color="grey", linestyle="--")
        # A run that collapsed would flatten all others, so the axis ends soon after the untrained score.
        best = axes.dataLim.ymin if metric == "loss_gen" else axes.dataLim.ymax
        if gain := best - untrained[metric]:
            axes.set_ylim(*sorted((best + gain / 10, untrained[metric] - gain / 10)))
        axes.set(xscale="log", xlabel="Learning rate", title=f"{title}, on the validation rows")
    names = [*sweeps, "Untrained"]
    figure.legend([lines[name] for name in names], names, loc="outside right center", frameon=False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--output_dir", type=Path, default=Path("build/study"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument(
        "--dtype", default="auto", help="bf16 is faster on a CPU with AVX-512 bf16, and far slower on others"
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    arguments = parser.parse_args()
    common = {"batch_size": 16, "generative_batch_size": 4, "passage_max_len": 64, "warmup_steps": 3}
    common |= {"model": arguments.model, "max_steps": arguments.steps, "dtype": arguments.dtype}
    run_study(Trials(arguments.output_dir, read_splits(arguments.data), common), arguments.seeds)
    print((arguments.output_dir / "table.md").read_text())


if __name__ == "__main__":
    main()
