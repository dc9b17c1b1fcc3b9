"""Runs with the default retention beside the same runs without it, at 4 bits with PiSSA in bf16, on test rows."""

import math
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import adaptgrit
from adaptgrit.dataset.samplers import StepBatch
from adaptgrit.objectives.evaluator import Score
from adaptgrit.runs.folder import read_samples
from benchmarks.defaults.data import GRANITE, SEEDS, SMOL, read_splits
from benchmarks.harness import isolated, kept_result, print_header, print_row, read_rows
from benchmarks.speed.ours import training
from benchmarks.study.tables import format_change

MAX_CHAT_LOSS_RISE, MAX_NDCG_LOST, MAX_REPLY_LOSS_RISE = 0.05, 0.01, 0.02
MAX_COST, _NUM_STEPS_TIMED = 0.15, 5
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


def _seconds_of_steps(flags: dict[str, Any]) -> tuple[int, float, float]:
    """Return a step's tokens, and its median seconds without retention and with it. The two take turns."""
    seconds: dict[bool, list[float]] = {False: [], True: []}
    with training(flags | {"model": SMOL, "bits": 4, "dtype": "bf16", "attention_sink": "off"}) as trainer:
        for step in range(1, _NUM_STEPS_TIMED + 2):
            whole = trainer.schedule.batch(step)
            own = StepBatch(step, {name: batch for name, batch in whole.batches.items() if name != "retention"})
            for retains, batch in ((False, own), (True, whole)):
                start = time.perf_counter()
                trainer.module.train_step(batch, 0.0)
                seconds[retains].append(time.perf_counter() - start)
    return own.num_tokens, *(statistics.median(each[1:]) for each in seconds.values())


def show_cost(data: Path, _: Path) -> dict[str, bool]:
    """Time default steps. Run it alone, on a quiet machine."""
    print_header("Rows", "Tokens a step", "Seconds without", "With", "Cost")
    targets = {}
    for name in ("xquad", "taskmaster", "banking77"):
        tokens, without, kept = isolated(_seconds_of_steps, {"train_data": [str(data / name / "train.jsonl")]})
        print_row([name, f"{tokens:,}", f"{without:.2f}", f"{kept:.2f}", f"{kept / without - 1:.0%}"])
        targets[f"{name}: the cost of retention"] = kept <= without * (1 + MAX_COST)
    return targets


def _chat_rise(runs: list[dict[str, Any]]) -> list[float]:
    return [run["chat"]["after"]["loss"] / run["chat"]["before"]["loss"] - 1 for run in runs]


def _mean_and_interval(shares: list[float]) -> str:
    """Give a t interval over three seeds, and the bare value for one."""
    mean = statistics.mean(shares)
    if len(shares) != 3:
        return f"{mean:+.1%}"
    half = 4.303 * statistics.stdev(shares) / math.sqrt(3)
    return f"{mean:+.1%} ({mean - half:+.1%} to {mean + half:+.1%})"


def _runs(data: Path, folder: Path, task: str, model: str, seeds: tuple[int, ...], retains: bool) -> list[Any]:
    paths = {seed: folder / f"{task},{Path(model).name},{seed},{'kept' if retains else 'free'}.json" for seed in seeds}
    return [
        kept_result(path, partial(isolated, measure, data, task, model, seed, retains)) for seed, path in paths.items()
    ]


def show(data: Path, folder: Path) -> dict[str, bool]:
    print_header(
        "Model", "Task", "Chat loss without", "With", "KL without", "With", "Task's score without", "Change with"
    )
    targets = {}
    for model, seeds in ((SMOL, SEEDS), (GRANITE, SEEDS[:1])):
        for task in TASKS:
            kept, free = (_runs(data, folder, task, model, seeds, retains) for retains in (True, False))
            if not all(kept + free):
                continue
            name = f"{Path(model).name}, {task}"
            targets[f"{name}: chat loss"] = statistics.mean(_chat_rise(kept)) <= MAX_CHAT_LOSS_RISE
            levels, changes = [], []
            for metric in kept[0]["scores"]:
                own, other = ([Score(*map(np.array, run["scores"][metric])) for run in runs] for runs in (kept, free))
                after, without = (statistics.mean(score.value for score in each) for each in (own, other))
                levels.append(f"{metric} {without:.3f}")
                changes.append(format_change(metric, own, other))
                if metric == "loss_gen":
                    targets[f"{name}: reply loss"] = after <= without * (1 + MAX_REPLY_LOSS_RISE)
                else:
                    targets[f"{name}: nDCG@10"] = after >= without - MAX_NDCG_LOST
            rises = [_mean_and_interval(_chat_rise(runs)) for runs in (free, kept)]
            divergences = [
                statistics.mean(run["chat"]["after"]["kl_from_start"] for run in runs) for runs in (free, kept)
            ]
            print_row(
                [
                    Path(model).name,
                    task,
                    *rises,
                    *(f"{kl:.2f}" for kl in divergences),
                    "; ".join(levels),
                    "; ".join(changes),
                ]
            )
    return targets
