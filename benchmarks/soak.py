"""Is anything lost to SIGKILL? Kills a run, and merges of it, at random moments, then compares it with a whole run.

A checkpoint is saved at every step, so many kills land in a save. Each start is forked, to spare the import of torch.
"""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file

import adaptgrit
import adaptgrit.export.merge
import adaptgrit.training.launch
from adaptgrit.runs.checkpoint import list_checkpoints, read_checkpoint
from adaptgrit.runs.history import read_metrics
from benchmarks.harness import judge
from benchmarks.synthetic import chat_rows, pair_rows, random_model


def kill_during(work: Callable[[], object], has_begun: Callable[[], bool], delay: float) -> bool:
    """Whether it was still running. The delay counts from when the work of interest has begun."""

    def quietly() -> None:
        sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
        work()

    process = multiprocessing.get_context("fork").Process(target=quietly)
    process.start()
    while process.is_alive() and not has_begun():
        time.sleep(0.001)
    time.sleep(delay)
    process.kill()
    process.join()
    if process.exitcode not in (0, -9):
        raise SystemExit(f"a start failed by itself, with status {process.exitcode}")
    return process.exitcode == -9


def is_writing(folder: Path, name: str, since: set[Path]) -> bool:
    return bool(set(folder.glob(f".{name}*.partial")) - since)


def check_folders(run: Path, merged: Path, whole_merge: Path) -> int:
    """Raises if a folder that looks whole is not. Returns the newest checkpoint's step."""
    steps = [read_checkpoint(folder, resuming=True).state.step for folder in list_checkpoints(run)]
    if (run / "adapter").exists():
        load_file(run / "adapter" / "adapter_model.safetensors")
    if merged.exists():
        load_file(merged / "model.safetensors")
        assert {path.name for path in merged.iterdir()} == {path.name for path in whole_merge.iterdir()}
    return max(steps, default=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    generator, moments = random.Random(arguments.seed), Counter()
    # OpenMP's threads do not survive a fork.
    torch.set_num_threads(1)

    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        run, merged = root / "run", root / "merged"
        flags = {"model": random_model("toy", root), "train_data": [pair_rows(10, 40), chat_rows(7, 40)], "bits": 4}
        flags |= {"init": "pissa", "lora_dropout": 0.1, "optim": "adamw_8bit", "batch_size": 4, "resume": True}
        flags |= {"max_steps": 4 * arguments.kills, "save_steps": 1, "save_total_limit": 1, "logging_steps": 10**6}
        whole = adaptgrit.train(**flags, output_dir=root / "whole").output_dir
        whole_merge = adaptgrit.merge(whole, root / "whole-merged").output_dir

        newest, went_back = 0, False
        while moments.total() < arguments.kills and newest < flags["max_steps"]:
            merges = newest > 0 and generator.random() < 0.3
            folder, prefix = (root, "merged") if merges else (run, generator.choice(["checkpoint", "adapter"]))
            work = (
                partial(adaptgrit.merge, run, merged, overwrite=True)
                if merges
                else partial(adaptgrit.train, **flags, output_dir=run)
            )
            leftovers = set(folder.glob(".*.partial"))
            delay = generator.uniform(0, generator.choice([0.01, 0.3]))
            if kill_during(work, partial(is_writing, folder, prefix, leftovers), delay):
                moments["in a merge" if merges else "in a save" if is_writing(run, "", leftovers) else "in a step"] += 1
            step = check_folders(run, merged, whole_merge)
            went_back |= step < newest or len(read_metrics(run)) > step + 1
            newest = step

        adaptgrit.train(**flags, output_dir=run)
        weights = [(folder / "adapter" / "adapter_model.safetensors").read_bytes() for folder in (run, whole)]
        losses = [[line["loss"] for line in read_metrics(folder)] for folder in (run, whole)]
    judge(
        {
            f"{moments.total()} kills: {dict(moments)}": moments.total() == arguments.kills,
            "No more than the unsaved step was ever lost": not went_back,
            "Weights and losses equal an uninterrupted run's, bit for bit": weights[0] == weights[1]
            and losses[0] == losses[1],
        }
    )


if __name__ == "__main__":
    main()
