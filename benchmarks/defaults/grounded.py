"""Answers after training on XQuAD's grounded rows, from the three passages that BM25 finds, as `ask` shows them."""

import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import adaptgrit
from adaptgrit.dataset.answer_prompt import AnswerPrompt
from adaptgrit.evaluation.end_to_end import Question, score_answers
from adaptgrit.objectives.evaluator import Score
from adaptgrit.retrieval.bm25 import Bm25Index
from benchmarks.defaults.data import SEEDS, SMOL
from benchmarks.harness import isolated, kept_result, print_header, print_row, read_rows
from benchmarks.study.tables import format_change
from benchmarks.study.tasks import Rows

MAX_REFUSED = 0.05
_NUM_QUESTIONS, _NUM_SOURCES, _MAX_NEW_TOKENS = 88, 3, 32
_VARIANTS: dict[str, dict[str, Any]] = {"default": {}, "no distractors": {"distractor_fraction": 0}}


def _rows(data: Path, split: str) -> tuple[Rows, Rows]:
    """Return the rows to train on and to ask. Validation asks of every fourth passage of the training rows."""
    rows = read_rows(data / "xquad" / "grounded_train.jsonl")
    if split == "test":
        return rows, read_rows(data / "xquad" / "grounded_test.jsonl")
    held = sorted({row["context"] for row in rows})[::4]
    return [row for row in rows if row["context"] not in held], [row for row in rows if row["context"] in held]


def measure(data: Path, split: str, num_rows: int | None, flags: dict[str, Any]) -> dict[str, list[float]]:
    """Train on so many rows, or on all for None and on none for 0. Return each metric's value for each question."""
    train, asked = _rows(data, split)
    passages = list(dict.fromkeys(row["context"] for row in asked))
    index, asked = Bm25Index.build(passages), asked[:: len(asked) // _NUM_QUESTIONS][:_NUM_QUESTIONS]
    shown = [[passages[n] for n in np.argsort(-index.scores(row["question"]))[:_NUM_SOURCES]] for row in asked]
    prompts = [{"prompt": AnswerPrompt().fill(row["question"], each)} for row, each in zip(asked, shown, strict=True)]
    with tempfile.TemporaryDirectory() as name:
        model: str | Path = SMOL
        if num_rows != 0:
            options = flags | {"source_max_rows": num_rows or 0, "dtype": "bf16", "quiet": True}
            model = adaptgrit.train(model=SMOL, train_data=train, output_dir=Path(name) / "run", **options).output_dir
        replies = adaptgrit.generate(model, input=prompts, max_new_tokens=_MAX_NEW_TOKENS, temperature=0, dtype="bf16")
    questions = [Question(row["question"], (row["answer"],), frozenset([row["context"]])) for row in asked]
    scores = score_answers(questions, [row["reply"] for row in replies], shown)
    return {metric: score.sums.tolist() for metric, score in scores.items()}


def _show_rows(data: Path, folder: Path, split: str, variants: list[str], seeds: tuple[int, ...]) -> dict[str, bool]:
    def result(num_rows: int | None, variant: str, seed: int) -> Any:
        path = folder / f"{split},{'all' if num_rows is None else num_rows},{variant},{seed}.json"
        return kept_result(path, partial(isolated, measure, data, split, num_rows, _VARIANTS[variant] | {"seed": seed}))

    print_header("Rows", "Variant", "Answer F1", "Less the base's", "Refused", "Right citation")
    targets, base = {}, result(0, "default", 0)
    for num_rows in (100, None):
        for variant in variants:
            runs = [result(num_rows, variant, seed) for seed in seeds]
            if not all([base, *runs]):
                continue
            own, other = (
                [Score.mean_of(np.array(run["answer_f1"])) for run in each] for each in (runs, [base] * len(runs))
            )
            f1, refused, cited = (
                np.mean([run[name] for run in runs]) for name in ("answer_f1", "wrong_abstention", "right_citation")
            )
            print_row(
                [
                    num_rows or "All",
                    variant,
                    f"{f1:.3f}",
                    format_change("f1", own, other),
                    f"{refused:.1%}",
                    f"{cited:.1%}",
                ]
            )
            targets[f"{num_rows or 'all'} rows, {variant}"] = (
                f1 > statistics.mean(base["answer_f1"]) and refused <= MAX_REFUSED
            )
    return targets


def show_tuning(data: Path, folder: Path) -> dict[str, bool]:
    _show_rows(data, folder, "validation", list(_VARIANTS), SEEDS[:1])
    return {}


def show(data: Path, folder: Path) -> dict[str, bool]:
    return _show_rows(data, folder, "test", ["default"], SEEDS)
