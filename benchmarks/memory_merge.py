"""Does merging stream? The peak resident memory of merging and verifying a random model in bf16."""

import argparse
import tempfile
import time
from pathlib import Path

import adaptgrit
from adaptgrit.model.devices import CPU, peak_memory_bytes
from benchmarks.harness import isolated, judge
from benchmarks.synthetic import SHAPES, random_model

MOST_BYTES = 5e9


def merge_and_measure(run: Path, output_dir: Path) -> tuple[adaptgrit.MergeResult, int, float]:
    start = time.perf_counter()
    return adaptgrit.merge(run, output_dir), peak_memory_bytes(CPU), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default="tinyllama-1.1b")
    parser.add_argument("--dtype", default="auto", help="of the one training step; a 7B takes 15 GB in bf16")
    parser.add_argument("--models", type=Path, default=Path("build/models"), help="where random models are kept")
    arguments = parser.parse_args()
    base = isolated(random_model, arguments.model, arguments.models)
    with tempfile.TemporaryDirectory(dir=arguments.models) as name:
        flags = {"train_data": [{"text": "abc"}], "dtype": arguments.dtype, "learning_rate": 1e-3}
        run = isolated(adaptgrit.train, model=base, output_dir=Path(name) / "run", **flags)
        result, peak, seconds = isolated(merge_and_measure, run.output_dir, Path(name) / "merged")
    print(f"{arguments.model}: {seconds:.0f} s, deviation {result.deviation}, untrained {result.training_change}")
    judge({f"The peak is {peak / 1e9:.2f} GB (under 5)": peak < MOST_BYTES, "It is verified": result.verified})


if __name__ == "__main__":
    main()
