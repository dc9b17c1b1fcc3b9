"""Runs with the default retention beside the same runs without it, at 4 bits with PiSSA in bf16, on test rows.

The same command goes on where it stopped, and several copies of it share the work.
"""

import argparse
import math
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import adaptgrit
from adaptgrit.objectives.evaluator import Score, interval
from adaptgrit.runs.folder import read_samples
from benchmarks.data import SMOL, read_splits
from benchmarks.harness import isolated, judge, kept_result, print_header, print_row, read_rows

MAX_CHAT_LOSS_RISE, MAX_NDCG_LOST, MAX_REPLY_LOSS_RISE = 0.05, 0.01, 0.02
SEEDS = (1, 2, 3)
TASKS = ("demo", "taskmaster", "banking77")
_EVERYDAY_PROMPTS = Path(__file__).with_name("everyday_prompts.txt")


def _flags_of(task: str, data: Path) -> dict[str, Any]:
    """Only the length of the runs on public data is set, to keep each to a few minutes."""
    if task == "demo":
        return {"config": "quickstart"}
    rows = read_splits(data, task, every=15 if task == "taskmaster" else 25)
    return {"train_data": rows["train"], "eval_data": rows["test"], "max_steps": 20 if task == "taskmaster" else 60}


def measure(data: Path, task: str, model: str, seed: int, retains: bool) -> dict[str, Any]:
    """Return a run's scores by example and its findings on chat. The first seed also answers the everyday prompts."""
    flags = _flags_of(task, data) | {"model": model, "seed": seed, "bits": 4, "init": "pissa", "dtype": "bf16"}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name) / "run"
        run = adaptgrit.train(**flags, retention_weight="auto" if retains else 0, output_dir=folder, quiet=True)
        scores = {}
        if retrieval := read_samples(folder)["after"]["retrieval"]:
            scores["ndcg@10"] = retrieval["ndcg@10"], [1] * len(retrieval["ndcg@10"])
        if chats := [row for row in read_rows(folder / "held_out.jsonl") if "loss" in row]:
            scores["loss_gen"] = [row["loss"] * row["tokens"] for row in chats], [row["tokens"] for row in chats]
        replies = []
        if retains and seed == SEEDS[0]:
            prompts = [{"prompt": line} for line in _EVERYDAY_PROMPTS.read_text().splitlines()]
            replies = adaptgrit.generate(folder, input=prompts, max_new_tokens=48, temperature=0)
    return {"scores": scores, "chat": run.findings["chat"], "notes": run.findings["notes"], "replies": replies}


def _format_change(metric: str, own: list[Score], other: list[Score]) -> str:
    change, resampled = _mean(own) - _mean(other), _resample(own) - _resample(other)
    if metric == "loss_gen":
        return "{:+.1%} ({:+.1%} to {:+.1%})".format(
            *(value / _mean(other) for value in (change, *interval(resampled)))
        )
    return "{:+.3f} ({:+.3f} to {:+.3f})".format(change, *interval(resampled))


def _mean(by_seed: list[Score]) -> float:
    return float(np.mean([score.value for score in by_seed]))


def _resample(by_seed: list[Score]) -> np.ndarray:
    """Resample the seeds and the examples. Rows of as many seeds and examples draw the same, so differences pair up."""
    by_example = np.stack([score.resampled for score in by_seed])
    seeds = np.random.RandomState(1).randint(len(by_seed), size=by_example.shape)
    return np.take_along_axis(by_example, seeds, axis=0).mean(0)


def _chat_rise(runs: list[dict[str, Any]]) -> list[float]:
    return [run["chat"]["after"]["loss"] / run["chat"]["before"]["loss"] - 1 for run in runs]


def _mean_and_interval(shares: list[float]) -> str:
    """Give the t interval over the three seeds."""
    mean = statistics.mean(shares)
    half = 4.303 * statistics.stdev(shares) / math.sqrt(3)
    return f"{mean:+.1%} ({mean - half:+.1%} to {mean + half:+.1%})"


def _runs(data: Path, folder: Path, task: str, model: str, retains: bool) -> list[Any]:
    paths = {seed: folder / f"{task},{Path(model).name},{seed},{'kept' if retains else 'free'}.json" for seed in SEEDS}
    return [
        kept_result(path, partial(isolated, measure, data, task, model, seed, retains)) for seed, path in paths.items()
    ]


def _show(task: str, kept: list[Any], free: list[Any]) -> dict[str, bool]:
    """Print a task's row, from its runs with retention and without, and return its targets."""
    targets = {f"{task}: chat loss": statistics.mean(_chat_rise(kept)) <= MAX_CHAT_LOSS_RISE}
    levels, changes = [], []
    for metric in kept[0]["scores"]:
        own, other = ([Score(*map(np.array, run["scores"][metric])) for run in runs] for runs in (kept, free))
        levels.append(f"{metric} {_mean(other):.3f}")
        changes.append(_format_change(metric, own, other))
        if metric == "loss_gen":
            targets[f"{task}: reply loss"] = _mean(own) <= _mean(other) * (1 + MAX_REPLY_LOSS_RISE)
        else:
            targets[f"{task}: nDCG@10"] = _mean(own) >= _mean(other) - MAX_NDCG_LOST
    rises = [_mean_and_interval(_chat_rise(runs)) for runs in (free, kept)]
    divergences = [statistics.mean(run["chat"]["after"]["kl_from_start"] for run in runs) for runs in (free, kept)]
    print_row([task, *rises, *(f"{kl:.2f}" for kl in divergences), "; ".join(levels), "; ".join(changes)])
    return targets


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=["demo"])
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--output_dir", type=Path, default=Path("build/retention"))
    arguments, targets = parser.parse_args(), {}
    print_header("Task", "Chat loss without", "With", "KL without", "With", "Task's score without", "Change with")
    for task in arguments.tasks:
        runs = partial(_runs, arguments.data, arguments.output_dir, task, arguments.model)
        kept, free = runs(retains=True), runs(retains=False)
        if all(kept + free):
            targets |= _show(task, kept, free)
    judge(targets)


if __name__ == "__main__":
    main()
