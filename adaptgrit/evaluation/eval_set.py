"""Reads what `adaptgrit eval` scores models on: collections to rank, conversations, and questions for a corpus."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from adaptgrit.config.commands import EvalConfig
from adaptgrit.dataset.examples import Pair, Text
from adaptgrit.dataset.readers.beir import BeirSource
from adaptgrit.dataset.readers.locate import locate_sources
from adaptgrit.dataset.readers.source import SlicedSource, Source, number_python_sources
from adaptgrit.dataset.reading import LocatedExample, Passage, Passages, read_options, read_sources
from adaptgrit.evaluation.answers import answer_tokens
from adaptgrit.evaluation.end_to_end import Exam, Question
from adaptgrit.objectives.evaluator import Collection, JudgedRow
from adaptgrit.rag.asking import choose_retrieval
from adaptgrit.rag.documents.library import read_corpus
from adaptgrit.rag.index import SearchCorpus
from adaptgrit.retrieval.bm25 import split_words
from adaptgrit.retrieval.metrics import Grades
from adaptgrit.utils.errors import InputError

logger = logging.getLogger(__name__)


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


_WORDS_PER_SHINGLE = 5
_SHARED_SHINGLES = 0.6


def find_in_corpus(texts: Sequence[str], passages: Sequence[Passage]) -> dict[str, list[int]]:
    """Return for each text the indices of the passages that it is.

    Those are the ones with the same words and signs, with or without their headings. Failing that, the corpus may be
    split otherwise, so they are the ones that share most of the shorter text's runs of five words, if together they
    have most of the text.
    """
    found: dict[str, list[int]] = {text: [] for text in texts}
    by_words: dict[int, list[str]] = {}
    for text in found:
        by_words.setdefault(hash((*answer_tokens(text),)), []).append(text)
    for number, passage in enumerate(passages):
        for key in {hash((*answer_tokens(passage.text.text[start:]),)) for start in {0, passage.body_start}}:
            for text in by_words.get(key, ()):
                found[text].append(number)
    shingles = {text: _shingles(text) for text, numbers in found.items() if not numbers}
    owners: dict[int, list[str]] = {}
    for text, own in shingles.items():
        for shingle in own:
            owners.setdefault(shingle, []).append(text)
    covered: dict[str, set[int]] = {text: set() for text in shingles}
    for number, passage in enumerate(passages if owners else ()):
        own = _shingles(passage.text.text[passage.body_start :])
        for text, count in Counter(text for shingle in own for text in owners.get(shingle, ())).items():
            if count >= _SHARED_SHINGLES * min(len(own), len(shingles[text])):
                found[text].append(number)
                covered[text] |= own & shingles[text]
    # A sentence that two documents share does not make one stand for the other.
    return found | {text: [] for text in shingles if len(covered[text]) < _SHARED_SHINGLES * len(shingles[text])}


def collection_of_corpus(
    rows: Sequence[tuple[dict[str, Any], Pair]], passages: Sequence[Passage], found: dict[str, list[int]]
) -> Collection:
    """Return a collection that ranks the whole corpus for each query that has a positive in it."""
    judged: dict[Text, dict[int, float]] = {}
    for _, pair in rows:
        judged.setdefault(pair.query, {}).update({number: 1 for text in pair.positives for number in found[text.text]})
    kept = {query: grades for query, grades in judged.items() if grades}
    if num_absent := len(judged) - len(kept):
        logger.info("Queries whose passage is not in the corpus, and that are not ranked: %s.", f"{num_absent:,}")
    texts = [passage.text for passage in passages]
    number_of = {query: number for number, query in enumerate(kept)}
    located = [
        JudgedRow(where, number_of[pair.query], own)
        for where, pair in rows
        if (own := {number for text in pair.positives for number in found[text.text]})
    ]
    return Collection(
        list(kept), list(kept.values()), texts, [text.text for text in texts], rows=located, corpus=passages
    )


def _shingles(text: str) -> set[int]:
    words = split_words(text)
    return {hash((*words[start : start + _WORDS_PER_SHINGLE],)) for start in range(len(words) - _WORDS_PER_SHINGLE + 1)}


@dataclass(frozen=True)
class EvalSet:
    """Each BEIR folder is one collection, and all other pairs are one. `exam` is set by --corpus and grounded rows."""

    collections: list[Collection]
    conversations: list[LocatedExample]
    exam: Exam | None = None

    @property
    def questions(self) -> list[list[str]]:
        """The query or the prompt of each row, or both if it gives both a pair and a conversation."""
        located = [(row.location, row.example.question) for row in self.conversations]
        located += [(row.location, each.queries[row.query].text) for each in self.collections for row in each.rows]
        by_row: dict[tuple[str, int], list[str]] = {}
        for where, question in located:
            by_row.setdefault((where["file"], where["row"]), []).append(question)
        return list(by_row.values())


def read_eval_set(config: EvalConfig) -> EvalSet:
    options, has_corpus = read_options(config.reading), bool(config.search.corpus)
    sources = [source for entry in config.eval_data for source in locate_sources(entry, options, "held_out")]
    sources = number_python_sources(sources)
    folders = [source for source in sources if is_beir_source(source)]
    if folders and has_corpus:
        raise InputError(f"{folders[0].name} has a corpus of its own.\nLeave --corpus out.")
    rows = read_sources([source for source in sources if source not in folders], config.mode, config.reading)
    collections = [collection_of_beir(folder) for folder in folders if config.mode != "generative"]
    pairs, exam = [(row.location, row.example) for row in rows if isinstance(row.example, Pair)], None
    conversations = [row for row in rows if not isinstance(row.example, Pair)]
    if has_corpus:
        collections, exam = _put_to_corpus(pairs, conversations, config)
    elif pairs:
        collections.append(collection_of_pairs(pairs))
    if not collections and not conversations:
        raise InputError("--eval_data has no row left to score.\nGive other rows, or leave --mode out.")
    if config.match and not conversations:
        raise InputError("--match needs conversations, and --eval_data has none.\nAdd some, or leave it out.")
    if config.truncate_dim and not collections:
        raise InputError("--truncate_dim needs retrieval pairs, and --eval_data has none.\nAdd some, or leave it out.")
    return EvalSet(collections, conversations, exam)


def _put_to_corpus(
    pairs: list[tuple[dict[str, Any], Pair]], conversations: list[LocatedExample], config: EvalConfig
) -> tuple[list[Collection], Exam | None]:
    """Return the pairs as a collection over --corpus, and the grounded rows as questions to it."""
    name, asked = config.search.corpus or "", [row.grounded for row in conversations if row.grounded]
    if not pairs and not asked:
        raise InputError("--corpus needs pairs or grounded rows, and --eval_data has none.\nAdd some, or leave it out.")
    everything, are_documents = read_corpus(name, config.search.texts(config.reading))
    passages = list(SearchCorpus(str(name), everything))
    contexts = [text.text for _, pair in pairs for text in pair.positives] + [
        text for each in asked for text in each.contexts
    ]
    found = find_in_corpus(contexts, passages)
    if found and not any(found.values()):
        raise InputError(
            f"{name} has none of the passages of --eval_data.\nGive the corpus that the rows were made from."
        )
    collection = collection_of_corpus(pairs, passages, found)
    questions = [
        Question(
            each.question, each.answers, frozenset(passages[n].text.text for text in each.contexts for n in found[text])
        )
        for each in asked
    ]
    exam = Exam(questions, SearchCorpus(str(name), passages), choose_retrieval(config.retrieval, are_documents))
    return [collection] if collection.queries else [], exam if questions else None
