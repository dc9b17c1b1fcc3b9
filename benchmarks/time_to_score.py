"""The whole-process time of the shortest run that classifies Banking77 with a fixed accuracy, beside TRL with PEFT.

Each trainer takes more and more rows, doubling, until a run reaches the score. adaptgrit has its defaults. TRL has the
same adapters, one epoch, and the best of three learning rates on the fewest rows, whose search is not timed.
`adaptgrit eval` scores them all, untimed. The same command goes on where it stopped.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import adaptgrit
from benchmarks.data import SMOL, Rows
from benchmarks.harness import isolated, judge, kept_result, print_header, print_row, read_rows

# The accuracy was fixed before anything was timed.
_ACCURACY, _LEAST_SPEED_UP = 0.4, 2.5
_NUMBERS_OF_ROWS, _NUM_TEST_ROWS = (400, 800, 1600, 3200), 308
_RATES_OF_TRL = (1e-3, 3e-3, 1e-2)


def _chats(data: Path, split: str, count: int) -> Rows:
    """Return this many evenly spaced rows, as conversations whose reply is the intent."""
    pairs = read_rows(data / "banking77" / f"{split}.jsonl")
    chosen = (pairs[number * len(pairs) // count] for number in range(count))
    return [
        {
            "prompt": [{"role": "user", "content": pair["query"]}],
            "completion": [{"role": "assistant", "content": pair["pos"][0]}],
        }
        for pair in chosen
    ]


def _train_in_trl(rows: Path, folder: Path, rate: float) -> None:
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    lora = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=16, target_modules="all-linear")
    settings = SFTConfig(
        output_dir=str(folder),
        model_init_kwargs={"dtype": torch.bfloat16},
        learning_rate=rate,
        gradient_checkpointing=False,
        num_train_epochs=1,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
    )
    trainer = SFTTrainer(SMOL, settings, train_dataset=Dataset.from_list(read_rows(rows)), peft_config=lora)
    trainer.train()
    trainer.model.merge_and_unload().save_pretrained(folder)
    trainer.processing_class.save_pretrained(folder)


def _measure(data: Path, num_rows: int, rate_of_trl: float | None) -> dict[str, Any]:
    """Train in a new process, in TRL if there is a rate for it, and score the result."""
    with tempfile.TemporaryDirectory() as folder:
        rows, model = Path(folder, "rows.jsonl"), Path(folder, "model")
        rows.write_text("".join(json.dumps(row) + "\n" for row in _chats(data, "train", num_rows)))
        start = time.perf_counter()
        if rate_of_trl:
            isolated(_train_in_trl, rows, model, rate_of_trl)
        else:
            flags = ["--model", SMOL, "--train_data", rows, "--output_dir", model]
            subprocess.run([sys.executable, "-m", "adaptgrit", "train", *flags], check=True, stdout=sys.stderr)
        seconds = time.perf_counter() - start
        scores = adaptgrit.eval(model, _chats(data, "test", _NUM_TEST_ROWS), match="label", max_new_tokens=24)
    return {"rows": num_rows, "rate": rate_of_trl, "seconds": seconds, "accuracy": scores["accuracy"]}


def _shortest_run(data: Path, folder: Path, rates: tuple[float | None, ...]) -> dict[str, Any]:
    for num_rows in _NUMBERS_OF_ROWS:
        paths = {rate: folder / f"{num_rows},{rate}.json" for rate in rates}
        runs = [kept_result(path, partial(_measure, data, num_rows, rate)) for rate, path in paths.items()]
        best = max(runs, key=lambda run: run["accuracy"])
        if best["accuracy"] >= _ACCURACY:
            return best
        rates = (best["rate"],)
    raise SystemExit(f"No run reached an accuracy of {_ACCURACY}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--output_dir", type=Path, default=Path("build/time-to-score"))
    arguments = parser.parse_args()
    ours, theirs = (_shortest_run(arguments.data, arguments.output_dir, rates) for rates in ((None,), _RATES_OF_TRL))
    print_header("Trainer", "Rows", "Accuracy", "Seconds")
    for name, run in {"adaptgrit": ours, f"TRL at {theirs['rate']:g}": theirs}.items():
        print_row([name, run["rows"], f"{run['accuracy']:.3f}", f"{run['seconds']:.0f}"])
    ratio = theirs["seconds"] / ours["seconds"]
    judge({f"TRL takes {ratio:.2f} times as long": ratio >= _LEAST_SPEED_UP})


if __name__ == "__main__":
    main()
