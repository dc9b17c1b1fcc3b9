"""Does preparation scale? Time and peak memory of `adaptgrit data` on synthetic rows, and of a second start.

Half the rows are retrieval triples and half are chats. Each start is a process of its own, and each size has an empty
cache. Memory is the proportional set size of that process and its workers, so a page that they share counts once.
"""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.harness import judge

MAX_GROWTH_MB = 300
# The most that the seconds per row may grow from the smallest size to the largest.
MAX_SLOWDOWN = 1.5
WORDS = "the a of and in to lamp water seed pump leaf root light tank basil mint soil grows needs holds fills daily"


@dataclass(frozen=True)
class Start:
    seconds: float
    peak_mb: float
    from_cache: bool


def write_rows(folder: Path, num_rows: int) -> list[Path]:
    generator, words = random.Random(0), WORDS.split()

    def text(length: int) -> str:
        return " ".join(generator.choices(words, k=generator.randint(length // 2, length * 3 // 2)))

    paths = [folder / "pairs.jsonl", folder / "chats.jsonl"]
    with paths[0].open("w") as pairs, paths[1].open("w") as chats:
        for number in range(num_rows // 2):
            print(json.dumps({"query": f"{text(8)} {number}", "pos": [text(30)], "neg": [text(30)]}), file=pairs)
            messages = [{"role": "user", "content": f"{text(10)} {number}"}, {"role": "assistant", "content": text(25)}]
            print(json.dumps({"messages": messages}), file=chats)
    return paths


def prepare(model: str, paths: list[str]) -> None:
    """Runs in the measured process. Imports take the same time at every size, so the clock starts after them."""
    import adaptgrit.training.preview

    began = time.perf_counter()
    report = adaptgrit.data(model=model, train_data=paths)
    from_cache = all(source["from_cache"] for source in report["sources"])
    print(json.dumps({"seconds": time.perf_counter() - began, "from_cache": from_cache}))


def measure_start(model: str, paths: list[Path], cache: Path) -> Start:
    command = [sys.executable, "-m", __spec__.name, "--model", model, "--prepare", *map(str, paths)]
    peak = 0
    with psutil.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"ADAPTGRIT_CACHE": str(cache)}) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                members = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_full_info().pss for member in members))
            time.sleep(0.1)
        if process.returncode:
            raise SystemExit(process.returncode)
        return Start(peak_mb=peak / 1e6, **json.load(process.stdout))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 200_000, 1_000_000])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prepare", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.prepare:
        prepare(arguments.model, arguments.prepare)
        return

    print(f"{arguments.model}, {len(os.sched_getaffinity(0))} cores\n")
    print("| Rows | Seconds | Per 100,000 rows | Peak MB | Second start, seconds | Peak MB |" + "\n" + "|---" * 6 + "|")
    rates, peaks, reused = [], [], []
    for num_rows in sorted(arguments.rows):
        with tempfile.TemporaryDirectory() as name:
            paths = write_rows(Path(name), num_rows)
            first, second = (measure_start(arguments.model, paths, Path(name) / "cache") for _ in range(2))
        rates.append(first.seconds / num_rows * 100_000)
        peaks.append((first.peak_mb, second.peak_mb))
        reused.append(second.from_cache and not first.from_cache)
        figures = f"{first.seconds:.1f} | {rates[-1]:.1f} | {first.peak_mb:,.0f} | {second.seconds:.1f}"
        print(f"| {num_rows:,} | {figures} | {second.peak_mb:,.0f} |", flush=True)

    slowdown = rates[-1] / rates[0]
    growth = max(largest - smallest for smallest, largest in zip(peaks[0], peaks[-1], strict=True))
    targets = {
        f"Time per row changes by a factor of {slowdown:.2f} (at most {MAX_SLOWDOWN})": slowdown <= MAX_SLOWDOWN,
        f"Peak memory grows by {growth:,.0f} MB (under {MAX_GROWTH_MB})": growth < MAX_GROWTH_MB,
        "A second start skips tokenising": all(reused),
    }
    judge(targets)


if __name__ == "__main__":
    main()
