"""How well `eval --output` finds wrong labels: python -m benchmarks.wrong_labels DATA

It gives 3% of Banking77's training rows another intent, trains on all rows, and scores those same rows.
"""

import argparse
import json
import random
from pathlib import Path

import adaptgrit

FLIPPED_SHARE, WORST_SHARE = 0.03, 0.05


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with banking77/train.jsonl")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--output_dir", type=Path, default=Path("build/wrong-labels"))
    options = parser.parse_args()
    rows = [json.loads(line) for line in (options.data / "banking77" / "train.jsonl").read_text().splitlines()]
    intents, generator = sorted({row["pos"][0] for row in rows}), random.Random(0)
    flipped = generator.sample(range(len(rows)), round(FLIPPED_SHARE * len(rows)))
    for number in flipped:
        rows[number]["pos"] = [generator.choice([each for each in intents if each not in rows[number]["pos"]])]
    run = adaptgrit.train(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        train_data=rows,
        max_steps=options.steps,
        output_dir=options.output_dir / "run",
        dtype=options.dtype,
        resume=True,
        quiet=True,
    )
    adaptgrit.eval(run, rows, output=(output := options.output_dir / "rows.jsonl"), overwrite=True, dtype=options.dtype)
    results = sorted(map(json.loads, output.read_text().splitlines()), key=lambda result: -result["rank"])
    worst = {result["line"] - 1 for result in results[: round(WORST_SHARE * len(rows))]}
    found = len(worst.intersection(flipped))
    print(f"{found} of {len(flipped)} flipped rows ({found / len(flipped):.0%}) are among the worst {len(worst)}.")


if __name__ == "__main__":
    main()
