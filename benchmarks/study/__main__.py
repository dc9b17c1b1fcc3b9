"""The study of the defaults, and of the trained model against its baselines. It prints a table for each question.

DATA holds xquad/, taskmaster/ and banking77/, each with train.jsonl and test.jsonl in the standard layouts, and
pubmedqa/, with train.jsonl and the test questions in beir/. The same command goes on where it stopped, and several
copies of it share the work. Results are kept by their flags, so use a new --output_dir after a change to training.
"""

import argparse
from pathlib import Path

from benchmarks.study.questions import QUESTIONS
from benchmarks.study.tables import format_table
from benchmarks.study.trials import Study


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--questions", nargs="+", choices=list(QUESTIONS), default=list(QUESTIONS))
    parser.add_argument("--output_dir", type=Path, default=Path("build/study"))
    parser.add_argument("--tables_only", action="store_true", help="print what is finished, and run nothing")
    arguments = parser.parse_args()
    study = Study(arguments.data, arguments.output_dir)
    for name in arguments.questions:
        if not arguments.tables_only:
            for trial in (trial for row in QUESTIONS[name] for trial in row.trials):
                study.run_if_free(trial)
        print(f"## {name}\n\n{format_table(study, QUESTIONS[name])}", flush=True)


if __name__ == "__main__":
    main()
