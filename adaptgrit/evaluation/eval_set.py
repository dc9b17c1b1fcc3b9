"""Reads the data of `adaptgrit eval`: collections to rank, conversations, and questions for a corpus."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from adaptgrit.config.commands import EvalConfig
from adaptgrit.config.flags import InMemory
from adaptgrit.dataset.examples import Pair, Text
from adaptgrit.dataset.readers.beir import BeirSource
from adaptgrit.dataset.readers.locate import locate_sources
from adaptgrit.dataset.readers.source import SlicedSource, Source, number_python_sources
from adaptgrit.dataset.reading import LocatedExample, Passage, Passages, read_options, read_sources
from adaptgrit.evaluation.end_to_end import CorpusQuestions, Question
from adaptgrit.objectives.evaluator import Collection, JudgedRow
from adaptgrit.rag.documents.library import read_corpus
from adaptgrit.rag.index import SearchCorpus
from adaptgrit.retrieval.bm25 import split_words
from adaptgrit.retrieval.metrics import Grades
from adaptgrit.scoring.answers import answer_tokens
from adaptgrit.utils.errors import InputError

logger = logging.getLogger(__name__)

# A pair with its file, line and row.
LocatedPair = tuple[dict[str, Any], Pair]

# A shingle is a run of this many words. Two texts that share this part of their shingles are one passage.
_WORDS_PER_SHINGLE = 5
_SHARED_SHINGLES = 0.6


@dataclass(frozen=True)
class EvalSet:
    """Each BEIR folder is one collection, and all other pairs are one. `asked` has the grounded rows, with --corpus."""

    collections: list[Collection]
    conversations: list[LocatedExample]
    asked: CorpusQuestions | None
    is_model_written: bool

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
    """Read --eval_data and any --corpus, and refuse flags that the rows give nothing to do."""
    options, corpus = read_options(config.reading), config.search.corpus
    sources = [source for entry in config.eval_data for source in locate_sources(entry, options, "held_out")]
    sources = number_python_sources(sources)
    folders = [source for source in sources if isinstance(_unsliced(source), BeirSource)]
    if folders and corpus:
        raise InputError(f"{folders[0].name} has a corpus of its own.\nLeave --corpus out.")
    rows = read_sources([source for source in sources if source not in folders], config.mode, config.reading)
    collections = [collection_of_beir(folder) for folder in folders if config.mode != "generative"]
    pairs = [(row.location, row.example) for row in rows if isinstance(row.example, Pair)]
    conversations = [row for row in rows if not isinstance(row.example, Pair)]
    asked = None
    if corpus:
        collections, asked = _put_to_corpus(corpus, pairs, conversations, config)
    elif pairs:
        collections.append(collection_of_pairs(pairs))
    if not collections and not conversations:
        raise InputError("--eval_data has no row left to evaluate.\nGive other rows, or leave --mode out.")
    if config.match and not conversations:
        raise InputError("--match needs conversations, and --eval_data has none.\nAdd some, or leave it out.")
    for flag, is_given in (("truncate_dim", config.truncate_dim), ("rerank", config.sources.rerank and not asked)):
        if is_given and not collections:
            raise InputError(f"--{flag} needs retrieval pairs, and --eval_data has none.\nAdd some, or leave it out.")
    if config.calibrate and len(collections) != 1:
        raise InputError(
            "--calibrate needs questions about one corpus.\nGive retrieval pairs, grounded rows or one BEIR folder."
        )
    return EvalSet(collections, conversations, asked, any(row.is_model_written for row in rows))


def collection_of_pairs(rows: Sequence[LocatedPair]) -> Collection:
    """Return a collection that ranks each distinct query against all the pairs' positives and negatives."""
    passages = list(dict.fromkeys(text for _, pair in rows for text in pair.positives + pair.negatives))
    index_of = {text: index for index, text in enumerate(passages)}
    return _collection_over(passages, rows, lambda text: [index_of[text]])


def _collection_over(
    passages: list[Text], rows: Sequence[LocatedPair], indices_of: Callable[[Text], list[int]]
) -> Collection:
    """Return a collection that ranks the passages for each query that has a positive among them.

    A passage's text serves as its id, so that tie-breaking does not depend on the order of the rows.
    """
    positives = [{index for text in pair.positives for index in indices_of(text)} for _, pair in rows]
    judged: dict[Text, dict[int, float]] = {}
    for (_, pair), own in zip(rows, positives, strict=True):
        judged.setdefault(pair.query, {}).update(dict.fromkeys(own, 1))
    queries = [query for query, grades in judged.items() if grades]
    if num_absent := len(judged) - len(queries):
        logger.info("Queries whose passage is not in the corpus, and that are not ranked: %s.", f"{num_absent:,}")
    index_of = {query: index for index, query in enumerate(queries)}
    located = [
        JudgedRow(where, index_of[pair.query], own) for (where, pair), own in zip(rows, positives, strict=True) if own
    ]
    grades: list[Grades] = [judged[query] for query in queries]
    return Collection(queries, grades, passages, [text.text for text in passages], rows=located)


def collection_of_beir(given: Source) -> Collection:
    """Return a collection that ranks a BEIR data set's judged queries, or a slice of them, against its corpus."""
    source = _unsliced(given)
    assert isinstance(source, BeirSource)
    judgements = source.read_judgements()
    if isinstance(given, SlicedSource):
        judgements = dict(list(judgements.items())[given.span(len(judgements))])
    queries, lines = {}, {}
    for number, (raw, row) in enumerate(zip(source.queries.rows(), Passages([source.queries], "query"), strict=True)):
        queries[row.name] = row.text
        lines[row.name] = {"line": raw.line(number), "row": number + 1, "id": row.name}
    passages = {row.name: row.text for row in Passages([source.corpus], "document")}
    if not judgements or not passages:
        lacking = "passages" if judgements else "judgements"
        raise InputError(f"{source.name} has no {lacking}.\nGive a folder with data.")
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


def _unsliced(source: Source) -> Source:
    return source.parts[0] if isinstance(source, SlicedSource) else source


def _put_to_corpus(
    name: str | InMemory, pairs: list[LocatedPair], conversations: list[LocatedExample], config: EvalConfig
) -> tuple[list[Collection], CorpusQuestions | None]:
    """Return the pairs as a collection over --corpus, and the grounded rows as questions to it."""
    grounded = [row.grounded for row in conversations if row.grounded]
    if not pairs and not grounded:
        raise InputError("--corpus needs pairs or grounded rows, and --eval_data has none.\nAdd some, or leave it out.")
    everything, are_documents = read_corpus(name, config.search.texts(config.reading))
    passages = list(SearchCorpus(str(name), everything))
    wanted = [text.text for _, pair in pairs for text in pair.positives]
    wanted += [text for row in grounded for text in row.contexts]
    found = find_in_corpus(wanted, passages)
    if found and not any(found.values()):
        raise InputError(
            f"{name} has none of the passages of --eval_data.\nGive the corpus that the rows were made from."
        )
    collection = _collection_over([passage.text for passage in passages], pairs, lambda text: found[text.text])
    collections = [replace(collection, corpus=passages)] if collection.queries else []
    questions = []
    for row in grounded:
        evidence = frozenset(passages[index].text.text for text in row.contexts for index in found[text])
        questions.append(Question(row.question, row.answers, evidence))
    asked = CorpusQuestions(questions, SearchCorpus(str(name), passages), are_documents)
    return collections, asked if questions else None


def find_in_corpus(texts: Sequence[str], passages: Sequence[Passage]) -> dict[str, list[int]]:
    """Return for each text the indices of the passages that stand for it.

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


def _shingles(text: str) -> set[int]:
    words = split_words(text)
    return {hash((*words[start : start + _WORDS_PER_SHINGLE],)) for start in range(len(words) - _WORDS_PER_SHINGLE + 1)}
