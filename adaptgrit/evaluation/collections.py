"""Builds retrieval test collections from training pairs or from BEIR data sets."""

import logging
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from adaptgrit.dataset.examples import Pair, Text
from adaptgrit.dataset.passages import Passage, Passages
from adaptgrit.dataset.sources.beir import BeirSource
from adaptgrit.dataset.sources.source import SlicedSource, Source
from adaptgrit.errors import InputError
from adaptgrit.objectives.evaluator import score_ranking
from adaptgrit.objectives.scores import Score
from adaptgrit.retrieval.metrics import CUTOFF, Grades
from adaptgrit.retrieval.search import Ranking

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class JudgedRow:
    """A row of the data: its file, line and number, the index of its query, and those of its own positives."""

    location: dict[str, Any]
    query: int
    positives: Container[int]


@dataclass(frozen=True)
class Collection:
    """Queries, the passages to rank for them, and relevance judgements (qrels).

    `judged` has one entry per query, and `ids` one per passage.
    """

    queries: list[Text]
    judged: list[Grades]
    passages: list[Text]
    ids: list[str]
    # By query, the passage that is the query itself, and so is no result.
    own_passages: dict[int, int] = field(default_factory=dict)
    rows: list[JudgedRow] = field(default_factory=list)
    # The same passages with their files, if they are those of --corpus.
    corpus: Sequence[Passage] = ()

    def new_ranking(self, depth: int = CUTOFF) -> Ranking:
        """Return an empty ranking for these queries. As in trec_eval, a tie goes to the id that sorts last."""
        order = sorted(range(len(self.ids)), key=self.ids.__getitem__)
        return Ranking(len(self.queries), len(self.passages), depth + bool(self.own_passages), np.argsort(order))

    def score(self, ranking: Ranking) -> dict[str, Score]:
        """Return nDCG, recall and MRR for each query, from a filled `new_ranking`."""
        return self.score_top(ranking.passages)

    def score_top(self, top: np.ndarray) -> dict[str, Score]:
        """Do what `score` does, from the indices of each query's best passages."""
        for query, own in self.own_passages.items():
            others = top[query][top[query] != own]
            # No passage has the index -1, so it is never relevant.
            top[query] = np.pad(others, (0, top.shape[1] - len(others)), constant_values=-1)
        return score_ranking(top[:, :CUTOFF], self.judged)


def collection_of_pairs(rows: Sequence[tuple[dict[str, Any], Pair]]) -> Collection:
    """Return a collection that ranks each distinct query against all the pairs' positives and negatives.

    Each pair comes with its location. A passage's text serves as its id, so that tie-breaking does not depend on the
    order of the rows.
    """
    numbers: dict[Text, int] = {}
    judged: dict[Text, dict[int, float]] = {}
    for _, pair in rows:
        for text in pair.positives + pair.negatives:
            numbers.setdefault(text, len(numbers))
        judged.setdefault(pair.query, {}).update({numbers[text]: 1 for text in pair.positives})
    number_of = {query: number for number, query in enumerate(judged)}
    located = [
        JudgedRow(where, number_of[pair.query], [numbers[text] for text in pair.positives]) for where, pair in rows
    ]
    return Collection(list(judged), list(judged.values()), list(numbers), [text.text for text in numbers], rows=located)


def is_beir_source(source: Source) -> bool:
    """Return whether `source` is a BEIR data set or a slice of one."""
    return isinstance(source.parts[0] if isinstance(source, SlicedSource) else source, BeirSource)


def collection_of_beir(given: Source) -> Collection:
    """Return a collection that ranks a BEIR data set's judged queries, or a slice of them, against its corpus."""
    source = given.parts[0] if isinstance(given, SlicedSource) else given
    assert isinstance(source, BeirSource)
    judgements = source.read_judgements()
    if isinstance(given, SlicedSource):
        judgements = dict(list(judgements.items())[given.span(len(judgements))])
    queries, lines = {}, {}
    for number, (raw, row) in enumerate(zip(source.queries.rows(), Passages([source.queries], "query"), strict=True)):
        queries[row.name], lines[row.name] = row.text, {"line": raw.line(number), "row": number + 1, "id": row.name}
    passages = {row.name: row.text for row in Passages([source.corpus], "document")}
    if not judgements or not passages:
        raise InputError(
            f"{source.name} has no {'passages' if judgements else 'judgements'}.\nGive a folder with data."
        )
    if absent := [query for query in judgements if query not in queries]:
        raise InputError(f'{source.queries.name} has no id "{absent[0]}".\nAdd the query, or remove it from the qrels.')
    numbers = {name: number for number, name in enumerate(passages)}
    missing = sorted({name for grades in judgements.values() for name in grades} - numbers.keys())
    if missing:
        logger.warning(
            '%s lacks %d judged ids, such as "%s". They count as missed.', source.corpus.name, len(missing), missing[0]
        )
    numbers |= {name: number for number, name in enumerate(missing, len(passages))}
    judged: list[Grades] = [{numbers[name]: grade for name, grade in grades.items()} for grades in judgements.values()]
    # As in BEIR, a query does not find itself, as ArguAna's would. Where queries are numbered after the passages that
    # answer them, that passage is judged relevant, and stays.
    own_passages = {
        row: numbers[query]
        for row, (query, grades) in enumerate(judgements.items())
        if query in passages and grades.get(query, 0) <= 0
    }
    texts = [queries[query] for query in judgements]
    located = [
        JudgedRow({"file": source.queries.name} | lines[query], row, {n for n, grade in grades.items() if grade > 0})
        for row, (query, grades) in enumerate(zip(judgements, judged, strict=True))
    ]
    return Collection(texts, judged, list(passages.values()), list(passages), own_passages, located)
