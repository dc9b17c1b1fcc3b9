"""From bare documents to scores on real questions, with a model that is trained on synthetic rows alone.

The documents are XQuAD's and PubMedQA's test passages. Each stage is kept in --output_dir, so the benchmark resumes.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import adaptgrit
from adaptgrit.reporting.results import format_scores, format_synthesis
from benchmarks.harness import judge, read_rows
from benchmarks.study.questions import ENCODER, LARGER, SMALL
from benchmarks.study.tasks import Rows, read_task

# Scoring keeps each passage whole, as the data sets' own judgements do.
WHOLE_PASSAGES = 4096
_REPLY_TOKENS = 48


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the study's data folder")
    parser.add_argument("--output_dir", type=Path, default=Path("build/documents"))
    parser.add_argument("--max_passages", type=int, default=200, help="passages to write questions for")
    parser.add_argument("--num_questions", type=int, default=60, help="real questions to answer")
    parser.add_argument("--dtype", default="bf16")
    args = parser.parse_args()
    folder, dtype = args.output_dir, args.dtype
    once = partial(_once, folder)

    real = read_rows(args.data / "xquad" / "test.jsonl") + read_task("pubmedqa", args.data).held_out["test"]
    passages = list(dict.fromkeys(row["pos"][0] for row in real))
    documents = write_documents(folder / "documents", passages)
    writing = partial(adaptgrit.synthesize, LARGER, documents, folder / "rows.jsonl", dtype=dtype, overwrite=True)
    print(
        format_synthesis(written := once("synthesis", partial(writing, max_passages=args.max_passages, batch_size=25)))
    )

    before, after = (str(folder / name) for name in ("before", "after"))
    train = partial(adaptgrit.train, model=SMALL, dtype=dtype, resume=True, save_minutes=5)
    # One step too small to change a weight gives the untrained model with its sink kept.
    untrained = {"train_data": written["output"], "batch_size": 2, "max_steps": 1, "learning_rate": 1e-12}
    once("before", lambda: train(**untrained, output_dir=before).num_steps)
    batches = {"batch_size": 16, "generative_batch_size": 8, "max_steps": 20, "spans_per_passage": 0}
    once("after", lambda: train(**batches, train_data=written["output"], output_dir=after).num_steps)

    evaluate = partial(adaptgrit.eval, dtype=dtype, passage_tokens=WHOLE_PASSAGES, max_new_tokens=_REPLY_TOKENS)
    from_before = once("retrieval", partial(evaluate, [before, after, ENCODER], real, corpus=documents))
    from_bm25 = once("retrieval-bm25", partial(evaluate, ["bm25", after], real, corpus=documents))
    print("", format_scores(from_before), "", format_scores(from_bm25), sep="\n")

    for name, rows in (("synthetic", read_rows(Path(written["held_out"]))), ("real", _real_answers(args))):
        corpus = write_documents(folder / f"half-{name}", _with_half_removed(passages, rows))
        scores = once(f"answers-{name}", partial(evaluate, [before, after], rows, corpus=corpus))
        print(f"\nAnswers to {name} questions, with half of their passages removed", format_scores(scores), sep="\n")
    judge(
        {
            "ahead of step 0 beyond the interval": from_before["rows"][1]["difference_intervals"]["ndcg@10"][0] > 0,
            "the hybrid is not behind BM25": from_bm25["hybrid_rows"][0]["differences"]["ndcg@10"] >= 0,
        }
    )


def _once(folder: Path, name: str, stage: Callable[[], Any]) -> Any:
    if not (path := folder / f"{name}.json").exists():
        path.write_text(json.dumps(stage()))
    return json.loads(path.read_bytes())


def write_documents(folder: Path, passages: list[str]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for number, text in enumerate(passages):
        (folder / f"{number:04}.txt").write_text(text, encoding="utf-8")
    return folder


def _real_answers(args: argparse.Namespace) -> Rows:
    """Return questions of PubMedQA's other half, with their authors' conclusions. The test questions come without."""
    answers = {row["prompt"]: row["completion"] for row in read_rows(args.data / "pubmedqa" / "answers.jsonl")}
    pairs = read_rows(args.data / "pubmedqa" / "train.jsonl", args.num_questions)
    return [{"question": row["query"], "context": row["pos"][0], "answer": answers[row["query"]]} for row in pairs]


def _with_half_removed(passages: list[str], rows: Rows) -> list[str]:
    """Return the passages together with the rows' own, less every second one of those."""
    own = list(
        dict.fromkeys(next((text for text in passages if row["context"] in text), row["context"]) for row in rows)
    )
    return [text for text in dict.fromkeys(passages + own) if text not in own[1::2]]


if __name__ == "__main__":
    main()
