"""Reads what `adaptgrit eval` scores models on: collections to rank, conversations, and questions for a corpus."""

from dataclasses import dataclass
from typing import Any

from adaptgrit.config.inference import EvalConfig
from adaptgrit.dataset.documents.opening import read_corpus
from adaptgrit.dataset.examples import Pair
from adaptgrit.dataset.reading import LocatedExample, read_options, read_sources
from adaptgrit.dataset.sources.locate import locate_sources
from adaptgrit.dataset.sources.source import number_python_sources
from adaptgrit.errors import InputError
from adaptgrit.evaluation.collections import Collection, collection_of_beir, collection_of_pairs, is_beir_source
from adaptgrit.evaluation.corpus import collection_of_corpus, find_in_corpus
from adaptgrit.evaluation.end_to_end import Exam, Question
from adaptgrit.inference.asking import choose_retrieval
from adaptgrit.inference.index import SearchCorpus
from adaptgrit.progress import Track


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


def read_eval_set(config: EvalConfig, track: Track) -> EvalSet:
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
        collections, exam = _put_to_corpus(pairs, conversations, config, track)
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
    pairs: list[tuple[dict[str, Any], Pair]], conversations: list[LocatedExample], config: EvalConfig, track: Track
) -> tuple[list[Collection], Exam | None]:
    """Return the pairs as a collection over --corpus, and the grounded rows as questions to it."""
    name, asked = config.search.corpus or "", [row.grounded for row in conversations if row.grounded]
    if not pairs and not asked:
        raise InputError("--corpus needs pairs or grounded rows, and --eval_data has none.\nAdd some, or leave it out.")
    everything, are_documents = read_corpus(name, config.search.texts(config.reading), track)
    passages = list(SearchCorpus(name, everything))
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
    exam = Exam(questions, SearchCorpus(name, passages), choose_retrieval(config.retrieval, are_documents))
    return [collection] if collection.queries else [], exam if questions else None
