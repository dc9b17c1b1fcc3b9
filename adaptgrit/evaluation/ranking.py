"""Ranks the collections of `adaptgrit eval` with one model: by its vectors, and again by late interaction."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from adaptgrit.config.commands import EvalConfig
from adaptgrit.config.run_format import CALIBRATION_FILE
from adaptgrit.dataset.reading import Passage
from adaptgrit.dataset.spans import is_single_question
from adaptgrit.evaluation.eval_set import EvalSet
from adaptgrit.inference.engine import Engine
from adaptgrit.inference.external import SentenceEncoder
from adaptgrit.inference.opening import OpenModel
from adaptgrit.objectives.evaluator import Collection, rank_by_vectors
from adaptgrit.rag.index import SearchCorpus, cached_vectors
from adaptgrit.rag.search import default_rerank
from adaptgrit.rag.token_states import TokenStates
from adaptgrit.retrieval.bm25 import rank_by_bm25
from adaptgrit.retrieval.calibration import (
    Calibration,
    CorpusMean,
    JudgedQuestion,
    choose_questions,
    fit_calibration,
)
from adaptgrit.retrieval.late_interaction import RERANK_DEPTH, rerank, score_candidates
from adaptgrit.retrieval.search import FUSION_DEPTH, Ranking, fuse
from adaptgrit.utils.errors import InputError
from adaptgrit.utils.files import check_creatable
from adaptgrit.utils.ownership import replace_in_folder
from adaptgrit.utils.progress import track
from adaptgrit.utils.results import DEFAULT_WRONG_ABSTENTION, questions_needed

logger = logging.getLogger(__name__)

# The token states of this many queries are held at a time.
_QUERIES_PER_BLOCK = 2048


@dataclass(frozen=True)
class Ranked:
    """One model's rankings of one collection, at one size of its vectors."""

    by_vectors: Ranking
    # The indices of each query's best passages after reranking, alone and with keywords.
    reranked: tuple[np.ndarray, np.ndarray] | None = None


def rank_by_keywords(collection: Collection) -> Ranking:
    ranking = collection.new_ranking(FUSION_DEPTH)
    rank_by_bm25(ranking, [each.keywords for each in collection.queries], [each.text for each in collection.passages])
    return ranking


def rank_by_encoder(name: str, collections: list[Collection], config: EvalConfig) -> list[dict[int | None, Ranked]]:
    """Return each collection's rankings by a sentence-transformers model, for each size of its vectors."""
    encoder = SentenceEncoder.load(name, config.load)
    width, own_limit = encoder.model.get_embedding_dimension(), encoder.model.max_seq_length
    if max(config.truncate_dim, default=0) > width:
        raise InputError(f"the vectors of {name} have {width} values.\nGive --truncate_dim sizes from 1 to {width}.")
    limit = max(config.load.query_max_len or 0, config.load.passage_max_len or 0)
    if own_limit and own_limit < limit:
        logger.info("%s reads at most %s tokens of a text, which is less than the others do.", name, own_limit)
    found = []
    for each in collections:
        by_dim = _new_rankings(each, config.truncate_dim)
        queries, passages = encoder.embed(each.queries, "query"), encoder.embed(each.passages, "document")
        rank_by_vectors(queries, passages, by_dim, encoder.device)
        found.append({dim: Ranked(ranking) for dim, ranking in by_dim.items()})
    return found


def _new_rankings(collection: Collection, dims: Sequence[int]) -> dict[int | None, Ranking]:
    sizes: list[int | None] = [*dims] or [None]
    return {dim: collection.new_ranking(FUSION_DEPTH) for dim in sizes}


def rerank_depth(opened: OpenModel, collections: Sequence[Collection], config: EvalConfig) -> int:
    """Resolve --rerank for one model. A calibration measures reranking, so its results show it too."""
    lengths = [len(passage.text) for collection in collections for passage in collection.passages]
    if config.sources.rerank is not None:
        return config.sources.rerank
    return RERANK_DEPTH if config.calibrate else default_rerank(opened, sum(lengths) / max(1, len(lengths)))


class CollectionRanker:
    """Ranks one collection with a loaded model."""

    def __init__(self, engine: Engine, collection: Collection) -> None:
        self._engine, self._collection = engine, collection
        self._passages = collection.corpus or [Passage("", text) for text in collection.passages]
        self._states, self._mean = TokenStates(engine), CorpusMean()
        # Every query's token states, where `rank` had room to keep them.
        self._query_states: Sequence[torch.Tensor] = ()

    def rank(self, dims: Sequence[int], depth: int, keywords: Ranking) -> dict[int | None, Ranked]:
        """Rank by the vectors at each size in `dims` or else whole, and rerank each query's best `depth` passages."""
        engine, by_dim = self._engine, _new_rankings(self._collection, dims)
        queries = self._query_vectors(bool(depth))
        rank_by_vectors(queries, self._mean.adding(self._passage_vectors(bool(depth))), by_dim, engine.device)
        if not depth:
            return {dim: Ranked(ranking) for dim, ranking in by_dim.items()}
        return {dim: self._rerank(ranking, keywords, depth) for dim, ranking in by_dim.items()}

    def calibrate(self, ranking: Ranking, rows: list[int], is_model_written: bool) -> Calibration | None:
        """Fit a calibration on the queries at these indices, after `rank` has given the ranking."""
        collection, nearest = self._collection, ranking.passages
        candidates = [nearest[row][nearest[row] != collection.own_passages.get(row, -1)][:RERANK_DEPTH] for row in rows]
        questions = [
            JudgedQuestion(collection.queries[row].text, collection.judged[row], passages, scores)
            for row, passages, scores in zip(rows, candidates, self._late_scores(rows, candidates), strict=True)
        ]
        texts, settings = [passage.text for passage in collection.passages], self._engine.opened.search_settings
        return fit_calibration(questions, texts.__getitem__, self._mean, settings, is_model_written)

    def _query_vectors(self, keeps_states: bool) -> Iterable[torch.Tensor]:
        queries = track(self._collection.queries, "Embedding queries")
        if not keeps_states or len(self._collection.queries) > _QUERIES_PER_BLOCK:
            return self._engine.embed(queries, "query")
        vectors, self._query_states = zip(*self._engine.embed_with_states(queries, "query"), strict=True)
        return [torch.stack(vectors)]

    def _states_of_queries(self, rows: Sequence[int]) -> list[torch.Tensor]:
        if self._query_states:
            return [self._query_states[row] for row in rows]
        return list(self._engine.token_states([self._collection.queries[row] for row in rows], "query"))

    def _passage_vectors(self, keeps_states: bool) -> Iterator[torch.Tensor]:
        passages = track(self._passages, "Embedding passages")
        if self._collection.corpus:
            SearchCorpus("", self._passages).forget_stale_states(self._engine)
            return cached_vectors(self._engine, passages, keeps_states=keeps_states)
        if keeps_states:
            return self._states.embed(passages)
        return self._engine.embed((passage.text for passage in passages), "document")

    def _rerank(self, ranking: Ranking, keywords: Ranking, depth: int) -> Ranked:
        dense, hybrid = ranking.passages, fuse(ranking, keywords)
        # Both searches' candidates are scored together, so that no passage is encoded for each of them.
        candidates = np.concatenate([dense[:, :depth], hybrid[:, :depth]], axis=1)
        of_dense, of_hybrid = np.split(np.array(self._late_scores(range(len(dense)), list(candidates))), 2, axis=1)
        alone, with_keywords = rerank(list(dense), list(of_dense)), rerank(list(hybrid), list(of_hybrid), keywords)
        return Ranked(ranking, (np.array(alone), np.array(with_keywords)))

    def _late_scores(self, rows: Sequence[int], candidates: list[np.ndarray]) -> list[np.ndarray]:
        def read_states(indices: list[int]) -> Iterator[torch.Tensor]:
            return self._states.read([self._passages[index] for index in indices])

        scores = []
        for first in range(0, len(rows), _QUERIES_PER_BLOCK):
            block = slice(first, first + _QUERIES_PER_BLOCK)
            scores += score_candidates(self._states_of_queries(rows[block]), candidates[block], read_states)
        return scores


def rows_to_calibrate_on(name: str, opened: OpenModel, data: EvalSet) -> list[int]:
    """Return the indices of the queries for --calibrate. Refuse too few, and a model that cannot store the result."""
    folder, [collection] = _folder_of(opened), data.collections
    if not (opened.checkpoint or (opened.is_merge and Path(name).expanduser().is_dir())):
        raise InputError(
            f"--calibrate stores its result in the model's folder, and {name} is no run or merged folder here.\n"
            "Give one, or download a merged model with `hf download NAME --local-dir FOLDER`."
        )
    check_creatable(folder / CALIBRATION_FILE, "MODEL")

    def is_usable(row: int) -> bool:
        query, grades = collection.queries[row].text, collection.judged[row]
        own = [collection.passages[i].text for i, grade in grades.items() if grade > 0 and i < len(collection.passages)]
        is_trained = opened.known_rows and opened.known_rows.has_trained_on([query])
        return bool(own) and not is_trained and is_single_question(query, own)

    rows = choose_questions(len(collection.queries), is_usable)
    needed = questions_needed(DEFAULT_WRONG_ABSTENTION, data.is_model_written)
    if len(rows) < needed:
        raise InputError(
            f"--calibrate needs {needed} questions that the corpus answers, and --eval_data has {len(rows)}. Trained "
            "rows, conversations and spans of passages do not count.\nGive more, such as your users would ask."
        )
    return rows


def store_calibration(calibration: Calibration, opened: OpenModel) -> None:
    replace_in_folder(_folder_of(opened), CALIBRATION_FILE, calibration.dumps())
    logger.info("The calibration is in %s.", _folder_of(opened) / CALIBRATION_FILE)
    if opened.checkpoint:
        logger.info("A merge of this run gets it when it is merged again.")


def _folder_of(opened: OpenModel) -> Path:
    return opened.checkpoint_folder or opened.base.files.folder
