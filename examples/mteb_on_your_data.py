"""Scores a merged model with MTEB, on a BEIR folder of your own: python mteb_on_your_data.py MERGED BEIR_FOLDER"""

import csv
import json
import sys
from pathlib import Path
from typing import Any

import mteb
from datasets import Dataset
from mteb.abstasks.retrieval import AbsTaskRetrieval
from sentence_transformers import SentenceTransformer


class LocalRetrieval(AbsTaskRetrieval):
    metadata = mteb.TaskMetadata(
        name="LocalRetrieval",
        description="A BEIR folder on this machine.",
        dataset={"path": "local", "revision": "1"},
        type="Retrieval",
        eval_splits=["test"],
        eval_langs=["eng-Latn"],
        main_score="ndcg_at_10",
    )
    folder: Path

    def load_data(self, *_: Any, **__: Any) -> None:
        judgements: dict[str, dict[str, int]] = {}
        for query, passage, grade in list(
            csv.reader((self.folder / "qrels/test.tsv").read_text().splitlines(), delimiter="\t")
        )[1:]:
            judgements.setdefault(query, {})[passage] = int(grade)
        corpus, queries = (self._read(name) for name in ("corpus", "queries"))
        split = {
            "corpus": corpus,
            "queries": queries.filter(lambda row: row["id"] in judgements),
            "relevant_docs": judgements,
            "top_ranked": None,
        }
        self.dataset, self.data_loaded = {"default": {"test": split}}, True

    def _read(self, name: str) -> Dataset:
        rows = map(json.loads, (self.folder / f"{name}.jsonl").read_bytes().splitlines())
        return Dataset.from_list(
            [{"id": str(row["_id"]), "title": row.get("title", ""), "text": row["text"]} for row in rows]
        )


def ndcg_at_10(merged: str, folder: str) -> float:
    task = LocalRetrieval()
    task.folder = Path(folder)
    # MTEB's cache knows a model by its name, and would return an earlier merge's result.
    return mteb.evaluate(SentenceTransformer(merged), task, cache=None).task_results[0].get_score()


if __name__ == "__main__":
    print(f"nDCG@10: {ndcg_at_10(*sys.argv[1:]):.4f}")
