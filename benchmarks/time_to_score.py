"""The whole-process time of the shortest run that reaches a fixed score on a task, beside TRL with PEFT.

Each trainer takes more and more rows, doubling, until a run reaches the score. adaptgrit has its defaults. TRL takes
one epoch, and is given up on once a run that falls short has taken the time that its goal allows. `adaptgrit eval`
scores them all, untimed. The same command goes on where it stopped.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import adaptgrit
from benchmarks.data import SMOL, Rows
from benchmarks.harness import isolated, judge, kept_result, print_header, print_row, read_rows

# The score was fixed before anything was timed.
_SCORE, _NUM_DOUBLINGS = 0.4, 4


@dataclass(frozen=True)
class Peer:
    """TRL's settings. It tries its `rates` on the fewest rows, untimed, and should take `goal` times our time."""

    name: str
    rates: tuple[float, ...]
    lora: dict[str, Any]
    checkpoints_activations: bool
    goal: float


# The first has our adapters, and the second those of TRL's guide to PEFT.
_PEERS = (
    Peer("TRL, tuned", (1e-3, 3e-3, 1e-2), {"r": 16, "lora_alpha": 16, "target_modules": "all-linear"}, False, 2.5),
    Peer("TRL as documented", (2e-4,), {"r": 32, "lora_alpha": 16, "lora_dropout": 0.05}, True, 4),
)


@dataclass(frozen=True)
class Task:
    name: str
    match: Literal["label", "answer"]
    metric: str
    fewest_rows: int
    num_test_rows: int

    def rows(self, data: Path, split: str, count: int) -> Rows:
        """Return this many evenly spaced rows. Banking77's are conversations whose reply is the intent."""
        rows = read_rows(data / self.name / (f"grounded_{split}.jsonl" if self.name == "xquad" else f"{split}.jsonl"))
        rows = [rows[number * len(rows) // count] for number in range(count)]
        if self.name == "xquad":
            return rows
        turns = ({"user": row["query"], "assistant": row["pos"][0]} for row in rows)
        return [{"messages": [{"role": role, "content": text} for role, text in each.items()]} for each in turns]


TASKS = {
    "banking77": Task("banking77", "label", "accuracy", fewest_rows=400, num_test_rows=308),
    "xquad": Task("xquad", "answer", "answer_f1", fewest_rows=20, num_test_rows=64),
}


def _train_in_trl(chats: Path, folder: Path, peer: Peer, rate: float) -> None:
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    lora = LoraConfig(task_type="CAUSAL_LM", **peer.lora)
    settings = SFTConfig(
        output_dir=str(folder),
        model_init_kwargs={"dtype": torch.bfloat16},
        learning_rate=rate,
        gradient_checkpointing=peer.checkpoints_activations,
        num_train_epochs=1,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
    )
    turns = [{"prompt": row["messages"][:-1], "completion": row["messages"][-1:]} for row in read_rows(chats)]
    trainer = SFTTrainer(SMOL, settings, train_dataset=Dataset.from_list(turns), peft_config=lora)
    trainer.train()
    trainer.model.merge_and_unload().save_pretrained(folder)
    trainer.processing_class.save_pretrained(folder)


def _measure(task: Task, data: Path, num_rows: int, peer: Peer | None, rate: float | None) -> dict[str, Any]:
    """Train in a new process, in TRL if there is a `peer`, and score the result."""
    with tempfile.TemporaryDirectory() as folder:
        rows, chats, model = (Path(folder, name) for name in ("rows.jsonl", "chats.jsonl", "model"))
        rows.write_text("".join(json.dumps(row) + "\n" for row in task.rows(data, "train", num_rows)))
        if peer:
            # TRL gets the same prompts, without distractors, which would only cost it time.
            adaptgrit.data(model=SMOL, mode="generative", train_data=rows, distractor_fraction=0, dump=chats)
        start = time.perf_counter()
        if peer:
            isolated(_train_in_trl, chats, model, peer, rate)
        else:
            flags = ["--model", SMOL, "--mode", "generative", "--train_data", rows, "--output_dir", model]
            subprocess.run([sys.executable, "-m", "adaptgrit", "train", *flags], check=True, stdout=sys.stderr)
        seconds = time.perf_counter() - start
        test = task.rows(data, "test", task.num_test_rows)
        scores = adaptgrit.eval(model, test, mode="generative", match=task.match, max_new_tokens=24)
    return {"rows": num_rows, "rate": rate, "seconds": seconds, "score": scores[task.metric]}


def _shortest_run(
    task: Task, data: Path, folder: Path, peer: Peer | None = None, most_seconds: float = math.inf
) -> dict[str, Any]:
    """Return the first run that reaches the score, or else the last that was tried."""
    trainer = peer.name if peer else "adaptgrit"
    rates: tuple[float | None, ...] = peer.rates if peer else (None,)
    for num_rows in (task.fewest_rows * 2**count for count in range(_NUM_DOUBLINGS + 1)):
        paths = {rate: folder / f"{task.name},{trainer},{num_rows},{rate}.json" for rate in rates}
        runs = [kept_result(path, partial(_measure, task, data, num_rows, peer, rate)) for rate, path in paths.items()]
        best = max(runs, key=lambda run: run["score"])
        if best["score"] >= _SCORE or best["seconds"] >= most_seconds:
            break
        rates = (best["rate"],)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--output_dir", type=Path, default=Path("build/time-to-score"))
    arguments, targets = parser.parse_args(), {}
    print_header("Task", "Trainer", "Rate", "Rows", "Score", "Seconds")
    for name in arguments.tasks:
        shortest_run = partial(_shortest_run, TASKS[name], arguments.data, arguments.output_dir)
        runs = {"adaptgrit": (ours := shortest_run())}
        for peer in _PEERS:
            runs[peer.name] = theirs = shortest_run(peer, peer.goal * ours["seconds"])
            ratio, bound = theirs["seconds"] / ours["seconds"], "" if theirs["score"] >= _SCORE else "more than "
            targets[f"{name}: {peer.name} takes {bound}{ratio:.2f} times as long"] = (
                ours["score"] >= _SCORE and ratio >= peer.goal
            )
        for side, run in runs.items():
            print_row([name, side, run["rate"] or "", run["rows"], f"{run['score']:.3f}", f"{run['seconds']:.0f}"])
    judge(targets)


if __name__ == "__main__":
    main()
