"""Results for single rows of a data set, and their means by source."""

from collections.abc import Container, Iterable, Sequence
from typing import Any

# A row's rank is known if its positive is among this many best passages.
RANK_DEPTH = 100
_RETRIEVAL_METRICS = ("ndcg@10", "recall@10", "mrr@10")


def rank_of_row(top: Sequence[int], own: Container[int], relevant: Container[int]) -> tuple[int | None, int | None]:
    """Return the rank of a row's best positive, or None past the end of `top`, and the best passage that beat it.

    `relevant` also has the positives that other rows give the same query. Those do not count against this row.
    """
    wrong: list[int] = []
    for passage in top:
        if passage in own:
            return len(wrong) + 1, next(iter(wrong), None)
        if passage not in relevant and passage >= 0:
            wrong.append(passage)
    return None, next(iter(wrong), None)


def scores_by_source(rows: Iterable[dict[str, Any]]) -> dict[str, dict[str, float]]:
    """Return each file's number of rows and its mean scores, with each distinct query counted once."""
    by_file: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        by_file.setdefault(row["file"], []).append(row)
    found: dict[str, dict[str, float]] = {}
    for file, own in by_file.items():
        scores = found.setdefault(file, {"rows": len({row["row"] for row in own})})
        if queries := {row["query"]: row for row in own if "rank" in row}.values():
            scores |= {name: sum(row[name] for row in queries) / len(queries) for name in _RETRIEVAL_METRICS}
        if replies := [row for row in own if row.get("loss") is not None]:
            num_tokens = sum(row["tokens"] for row in replies)
            scores["loss_gen"] = sum(row["loss"] * row["tokens"] for row in replies) / num_tokens
    return found
