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
from benchmarks.data import MINILM, SMOL, Rows, read_splits, read_test_rows
from benchmarks.harness import read_rows

RUNS = ("pubmedqa", "xquad", "banking77", "documents")
_HELD_OUT_SHARE = 0.2
_NUM_BANKING_ROWS = 2500
# Scoring keeps each passage whole, as the data sets' own judgements do.
_WHOLE_PASSAGES = 4096


def passages_of(rows: Rows) -> list[str]:
    return list(dict.fromkeys(row["pos"][0] for row in rows))


def write_corpus(path: Path, passages: list[str]) -> Path:
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in passages))
    return path


def _write_documents(folder: Path, passages: list[str]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for number, text in enumerate(passages):
        (folder / f"{number:04}.txt").write_text(text, encoding="utf-8")
    return folder


def measure(task: str, data: Path, folder: Path) -> dict[str, Any]:
    sources = ("xquad", "pubmedqa") if task == "documents" else (task,)
    test = [row for source in sources for row in read_test_rows(data, source)]
    search: dict[str, Any] = {"corpus": write_corpus(folder / f"{task}.corpus.jsonl", passages_of(test))}
    if task == "documents":
        documents = _write_documents(folder / "texts", passages_of(test))
        rows = {
            "train_data": adaptgrit.synthesize("spans", documents, folder / "spans.jsonl", overwrite=True)["output"]
        }
        search = {"corpus": documents, "passage_tokens": _WHOLE_PASSAGES}
    elif task == "banking77":
        splits = read_splits(data, task, every=14)
        rows = {"train_data": splits["train"], "source_max_rows": _NUM_BANKING_ROWS, "eval_data": splits["validation"]}
    else:
        rows = {"train_data": data / task / "train.jsonl", "eval_fraction": _HELD_OUT_SHARE}
    start = time.perf_counter()
    run = adaptgrit.train(model=SMOL, **rows, output_dir=folder / task, resume=True)
    seconds = time.perf_counter() - start
    merged = adaptgrit.merge(run, folder / task / "merged", overwrite=True)
    scores = adaptgrit.eval(merged, test, rerank=30, output=folder / f"{task}.rows.jsonl", overwrite=True, **search)
    return {"seconds to train": round(seconds), "notes": run.findings["notes"], "scores": f"\n{format_scores(scores)}"}


def measure_in_sentence_transformers(data: Path, folder: Path) -> dict[str, Any]:
    """Score the PubMedQA merge's single vector, and MiniLM's, with nothing of ours but the metric."""
    test = read_test_rows(data, "pubmedqa")
    passages, scores = passages_of(test), {}
    for name, source in (("merge", str(folder / "pubmedqa" / "merged")), ("MiniLM", MINILM)):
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
