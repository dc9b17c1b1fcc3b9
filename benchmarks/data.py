"""The public models and data that the benchmarks use. docs/performance.md says what the folder DATA holds."""

from pathlib import Path
from typing import Any

from benchmarks.harness import read_rows

Rows = list[dict[str, Any]]

SMOL, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def read_splits(data: Path, name: str, every: int) -> dict[str, Rows]:
    """Return the "train", "validation" and "test" rows of a data set, with one training row in `every` set aside."""
    rows = read_rows(data / name / "train.jsonl")
    train = [row for number, row in enumerate(rows) if number % every]
    return {"train": train, "validation": rows[::every], "test": read_test_rows(data, name)}


def read_test_rows(data: Path, name: str) -> Rows:
    """Return a data set's test rows. PubMedQA's are a BEIR folder, in which each question has one abstract."""
    if name != "pubmedqa":
        return read_rows(data / name / "test.jsonl")
    folder = data / name / "beir"
    queries = {row["_id"]: row["text"] for row in read_rows(folder / "queries.jsonl")}
    abstracts = {row["_id"]: row["text"] for row in read_rows(folder / "corpus.jsonl")}
    judgements = [line.split("\t") for line in (folder / "qrels" / "test.tsv").read_text().splitlines()[1:]]
    return [{"query": queries[query], "pos": [abstracts[abstract]]} for query, abstract, _ in judgements]
