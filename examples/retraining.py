"""Trains three successive runs on growing data, and checks each against all that came before it.

python examples/retraining.py PAIRS.jsonl CHATS.jsonl WORK [MODEL]

Each run takes a larger part of both files, and starts from the last one's adapters. The script can be run again after a
stop, and then resumes.
"""

import json
import sys
from pathlib import Path
from typing import Any

import adaptgrit

# The pairs and the conversations that exist at the time of each run.
SIZES = ((1000, 100), (2000, 200), (3000, 300))
SETTINGS = {"eval_fraction": 0.1, "max_steps": 12, "generative_batch_size": 4, "resume": True, "quiet": True}


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def train_three(pairs: Path, chats: Path, work: Path, model: str) -> None:
    everything = [read_rows(pairs), read_rows(chats)]
    start: dict[str, Any] = {"model": model}
    trained: set[str] = set()
    for number, sizes in enumerate(SIZES, 1):
        rows = [row for source, size in zip(everything, sizes, strict=True) for row in source[:size]]
        losses: list[dict[str, Any]] = []
        run = adaptgrit.train(
            **start, **SETTINGS, train_data=rows, output_dir=work / f"run-{number}", callback=losses.append
        )
        held_lines = {result["line"] for result in read_rows(run.output_dir / "held_out.jsonl")}
        held_out = [rows[line - 1] for line in held_lines]
        trained |= {json.dumps(row) for line, row in enumerate(rows, 1) if line not in held_lines}
        num_leaked = sum(json.dumps(row) in trained for row in held_out)
        print(f"Run {number}: {len(rows):,} rows, {len(losses)} steps taken now.")
        print(f"  held out: {len(held_out):,}, of which any run has trained on {num_leaked}")
        for name, title in (("ndcg@10", "nDCG@10"), ("loss_gen", "reply loss")):
            print(f"  {title}: {run.before[name]:.3f} -> {run.after[name]:.3f}")
        start = {"init_from": run}


if __name__ == "__main__":
    train_three(*map(Path, sys.argv[1:4]), model=(*sys.argv[4:], "HuggingFaceTB/SmolLM2-135M-Instruct")[0])
