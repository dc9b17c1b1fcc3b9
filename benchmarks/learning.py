"""Does a short run teach both skills? Twenty steps of PiSSA on XQuAD and Taskmaster, at 16 and at 4 bits.

DATA holds xquad/ and taskmaster/, each with train.jsonl and test.jsonl in the standard layouts.
"""

import argparse
from pathlib import Path

import adaptgrit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--output_dir", type=Path, default=Path("build/learning"))
    parser.add_argument("--bits", type=int, nargs="+", default=[16, 4])
    parser.add_argument("--seed", type=int, default=42)
    arguments = parser.parse_args()

    print("| Bits | nDCG@10 before | after | Reply loss before | after |\n|---|---|---|---|---|")
    for bits in arguments.bits:
        result = adaptgrit.train(
            model="HuggingFaceTB/SmolLM2-135M-Instruct",
            bits=bits,
            init="pissa",
            train_data=[arguments.data / name / "train.jsonl" for name in ("xquad", "taskmaster")],
            eval_data=[arguments.data / name / "test.jsonl" for name in ("xquad", "taskmaster")],
            batch_size=16,
            generative_batch_size=4,
            passage_max_len=256,
            learning_rate=2e-4,
            warmup_ratio=0.1,
            max_steps=20,
            seed=arguments.seed,
            output_dir=arguments.output_dir / f"bits-{bits}-seed-{arguments.seed}",
        )
        figures = [scores[name] for name in ("ndcg@10", "loss_gen") for scores in (result.before, result.after)]
        print(f"| {bits} | " + " | ".join(f"{figure:.3f}" for figure in figures) + " |", flush=True)


if __name__ == "__main__":
    main()
