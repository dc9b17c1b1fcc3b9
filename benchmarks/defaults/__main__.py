"""Measures the defaults of `train`, and prints a table for each question. It downloads SmolLM2-135M and Granite 4.0.

DATA holds taskmaster/, banking77/ and xquad/, as for benchmarks.study. The same command goes on where it stopped, and
several copies of it share the work. Use a new --output_dir after a change to training.
"""

import argparse
from pathlib import Path

from benchmarks.defaults import grounded, merge, rates, retention
from benchmarks.harness import judge

QUESTIONS = {
    "rates": rates.show,
    "retention": retention.show,
    "retention-cost": retention.show_cost,
    "merge": merge.show,
    "grounded-tuning": grounded.show_tuning,
    "grounded": grounded.show,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--questions", nargs="+", choices=list(QUESTIONS), default=list(QUESTIONS))
    parser.add_argument("--output_dir", type=Path, default=Path("build/defaults"))
    arguments, targets = parser.parse_args(), {}
    for name in arguments.questions:
        print(f"\n## {name}\n")
        targets |= QUESTIONS[name](arguments.data, arguments.output_dir / name)
    judge(targets)


if __name__ == "__main__":
    main()
