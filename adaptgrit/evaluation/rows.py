"""The lines of `eval --output`: how one model did on each row."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from adaptgrit.dataset.reading import LocatedExample
from adaptgrit.evaluation.collections import Collection
from adaptgrit.objectives.scores import Score
from adaptgrit.retrieval.by_row import rank_of_row


def retrieval_rows(collection: Collection, top: np.ndarray) -> Iterator[dict[str, Any]]:
    """`top` has the indices of each query's best passages."""
    scores = collection.score_top(top)
    for row in collection.rows:
        relevant = {number for number, grade in collection.judged[row.query].items() if grade > 0}
        rank, rival = rank_of_row(top[row.query].tolist(), row.positives, relevant)
        yield {
            **row.location,
            "query": collection.queries[row.query].text,
            "rank": rank,
            "beaten_by": None if rival is None else collection.passages[rival].text,
            **{name: float(score.sums[row.query]) for name, score in scores.items()},
        }


def reply_rows(conversations: Sequence[LocatedExample], scores: dict[str, Score]) -> Iterator[dict[str, Any]]:
    """A conversation that has no reply within the length limit has the loss None."""
    if not (loss := scores.get("loss_gen")):
        return
    for number, row in enumerate(conversations):
        num_tokens = int(loss.weights[number])
        found = {"loss": float(loss.sums[number]) / num_tokens if num_tokens else None, "tokens": num_tokens}
        match = {"exact_match": bool(scores["exact_match"].sums[number])} if "exact_match" in scores else {}
        yield row.location | found | match
