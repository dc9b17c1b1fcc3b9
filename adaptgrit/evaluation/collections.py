"""Builds retrieval test collections from training pairs or from BEIR data sets."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from adaptgrit.dataset.examples import Pair, Text
from adaptgrit.dataset.passages import Passages
from adaptgrit.dataset.sources.beir import BeirSource
from adaptgrit.dataset.sources.source import SlicedSource, Source
from adaptgrit.errors import InputError
from adaptgrit.retrieval.metrics import CUTOFF, Grades
from adaptgrit.retrieval.search import Ranking

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Collection:
    """Queries, the passages to rank for them, and relevance judgements (qrels).

    `judged` has one entry per query, and `ids` one per passage.
    """

    queries: list[Text]
    judged: list[Grades]
    passages: list[Text]
    ids: list[str]

    def new_ranking(self) -> Ranking:
        """Return an empty ranking for these queries. As in trec_eval, a tie goes to the id that sorts last."""
        order = sorted(range(len(self.ids)), key=self.ids.__getitem__)
        return Ranking(len(self.queries), len(self.passages), CUTOFF, np.argsort(order))


def collection_of_pairs(pairs: Sequence[Pair]) -> Collection:
    """Return a collection that ranks each distinct query against all the pairs' positives and negatives.

    A passage's text serves as its id, so that tie-breaking does not depend on the order of the rows.
    """
    numbers: dict[Text, int] = {}
    judged: dict[Text, dict[int, float]] = {}
    for pair in pairs:
        for text in pair.positives + pair.negatives:
            numbers.setdefault(text, len(numbers))
        judged.setdefault(pair.query, {}).update({numbers[text]: 1 for text in pair.positives})
    return Collection(list(judged), list(judged.values()), list(numbers), [text.text for text in numbers])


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
    queries = {row.name: row.text for row in Passages([source.queries], "query")}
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
    return Collection([queries[query] for query in judgements], judged, list(passages.values()), list(passages))
