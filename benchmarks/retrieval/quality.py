"""nDCG@10 on test rows, by the single vector and reranked, alone and with keywords."""

import json
import time
from pathlib import Path
from typing import Any

import numpy as np
from sentence_transformers import SentenceTransformer

import adaptgrit
from adaptgrit.objectives.evaluator import Score, interval
from adaptgrit.reporting.results import format_scores
from adaptgrit.retrieval.metrics import CUTOFF, ranking_scores
from benchmarks.documents import WHOLE_PASSAGES, write_documents
from benchmarks.harness import read_rows
from benchmarks.study.questions import ENCODER, SMALL
from benchmarks.study.tasks import Rows, read_task

# The data set of each run, and its flags.
RUNS: dict[str, tuple[str, dict[str, Any]]] = {
    "pubmedqa": ("pubmedqa", {}),
    "pubmedqa-4bit": ("pubmedqa", {"bits": 4}),
    "pubmedqa-granite": ("pubmedqa", {"model": "ibm-granite/granite-4.0-350m", "bits": 4}),
    "xquad": ("xquad", {}),
    "banking77": ("banking77", {}),
    "documents": ("documents", {}),
}
_HELD_OUT_SHARE = 0.2
_NUM_BANKING_ROWS = 2500


def read_test_rows(task: str, data: Path) -> Rows:
    if task == "documents":
        return read_test_rows("xquad", data) + read_test_rows("pubmedqa", data)
    return [row for row in read_task(task, data).held_out["test"] if "query" in row]


def passages_of(rows: Rows) -> list[str]:
    return list(dict.fromkeys(row["pos"][0] for row in rows))


def write_corpus(path: Path, passages: list[str]) -> Path:
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in passages))
    return path


def measure(name: str, data: Path, folder: Path) -> dict[str, Any]:
    task, flags = RUNS[name]
    test = read_test_rows(task, data)
    search: dict[str, Any] = {"corpus": write_corpus(folder / f"{task}.corpus.jsonl", passages_of(test))}
    if task == "documents":
        documents = write_documents(folder / "texts", passages_of(test))
        rows = {
            "train_data": adaptgrit.synthesize("spans", documents, folder / "spans.jsonl", overwrite=True)["output"]
        }
        search = {"corpus": documents, "passage_tokens": WHOLE_PASSAGES}
    elif task == "banking77":
        source = read_task(task, data)
        validation = source.held_out["validation"]
        rows = {"train_data": source.train, "source_max_rows": _NUM_BANKING_ROWS, "eval_data": validation}
    else:
        rows = {"train_data": data / task / "train.jsonl", "eval_fraction": _HELD_OUT_SHARE}
    start = time.perf_counter()
    run = adaptgrit.train(**{"model": SMALL} | flags | rows, output_dir=folder / name, resume=True)
    seconds = time.perf_counter() - start
    merged = adaptgrit.merge(run, folder / name / "merged", overwrite=True)
    scores = adaptgrit.eval(merged, test, rerank=30, output=folder / f"{name}.rows.jsonl", overwrite=True, **search)
    return {"seconds to train": round(seconds), "notes": run.findings["notes"], "scores": f"\n{format_scores(scores)}"}


def measure_in_sentence_transformers(data: Path, folder: Path) -> dict[str, Any]:
    """Score the PubMedQA merge's single vector, and MiniLM's, with nothing of ours but the metric."""
    test = read_test_rows("pubmedqa", data)
    passages, scores = passages_of(test), {}
    for name, source in (("merge", str(folder / "pubmedqa" / "merged")), ("MiniLM", ENCODER)):
        model = SentenceTransformer(source, device="cpu")
        cosines = model.encode_query([row["query"] for row in test]) @ model.encode_document(passages, batch_size=8).T
        judged = [{passages.index(row["pos"][0]): 1} for row in test]
        scores[name] = Score.mean_of(ranking_scores(np.argsort(-cosines)[:, :CUTOFF], judged)["ndcg@10"])
    lines = read_rows(folder / "pubmedqa.rows.jsonl")
    for name, key in (("reranked", "reranked"), ("reranked with keywords", "reranked_with_bm25")):
        scores[name] = Score.mean_of(np.array([line[key]["ndcg@10"] for line in lines]))
    return {
        name: [
            score.value,
            interval(score.resampled),
            "less MiniLM",
            interval(score.resampled - scores["MiniLM"].resampled),
        ]
        for name, score in scores.items()
    }
