"""Finds a question's sources by vectors, keywords or both, reranks them, and judges whether they answer it."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
import torch

from adaptgrit.config.commands import SourcesConfig
from adaptgrit.dataset.examples import Text
from adaptgrit.dataset.reading import Passage
from adaptgrit.inference.engine import Engine
from adaptgrit.inference.opening import OpenModel
from adaptgrit.model.grit import truncate_vectors
from adaptgrit.rag.index import SearchCorpus, cached_vectors
from adaptgrit.rag.token_states import TokenStates
from adaptgrit.retrieval.calibration import word_coverage
from adaptgrit.retrieval.content_words import stems_by_sentence
from adaptgrit.retrieval.late_interaction import RERANK_DEPTH, rerank, score_candidates
from adaptgrit.retrieval.search import FUSION_DEPTH, Ranking, fuse
from adaptgrit.utils.errors import InputError
from adaptgrit.utils.results import CALIBRATE_COMMAND, DEFAULT_WRONG_ABSTENTION, questions_needed

logger = logging.getLogger(__name__)

# Shorter passages, such as the names of classes, have too few words to match a query's one by one, so keywords and
# late interaction only blur what their vectors find.
_FEWEST_CHARACTERS_TO_MATCH = 150


@dataclass(frozen=True)
class Hit:
    """A passage that was found for a question, and the cosine of their vectors."""

    passage: Passage
    cosine: float
    # None unless the search reranks or may abstain.
    late_interaction: float | None = None
    # How many of its characters a prompt has room for, if not all.
    length: int | None = None

    @property
    def text(self) -> str:
        return self.passage.text.text[: self.length]


@dataclass(frozen=True)
class SearchSettings:
    """The flags of `SourcesConfig`, with each "auto" resolved for one model and corpus."""

    # "dense", "bm25" or "hybrid".
    retrieval: str
    num_sources: int
    wrong_abstention: float
    # --rerank as it was given, and what auto means unless the search is by keywords alone.
    given_rerank: int | None
    auto_rerank: int

    @property
    def rerank(self) -> int:
        if self.given_rerank is not None:
            return self.given_rerank
        return 0 if self.retrieval == "bm25" else self.auto_rerank

    @property
    def needs_states(self) -> bool:
        return bool(self.rerank or self.wrong_abstention)

    @classmethod
    def of(cls, flags: SourcesConfig, opened: OpenModel, corpus: SearchCorpus, are_documents: bool) -> Self:
        """Resolve the flags, and refuse a rate of wrong abstentions that the model's calibration cannot keep."""
        retrieval: str = flags.retrieval
        if retrieval == "auto":
            retrieval = "hybrid" if are_documents or corpus.mean_characters >= _FEWEST_CHARACTERS_TO_MATCH else "dense"
        rate = _wrong_abstention(flags.wrong_abstention, opened)
        return cls(retrieval, flags.num_sources, rate, flags.rerank, default_rerank(opened, corpus.mean_characters))


def default_rerank(opened: OpenModel, mean_characters: float) -> int:
    """Return --rerank auto: what the model's held-out questions show or, failing that, what suits such passages."""
    helps = opened.calibration.favours_reranking if opened.calibration else None
    if helps is None:
        helps = opened.has_learned_to_embed and mean_characters >= _FEWEST_CHARACTERS_TO_MATCH
    return RERANK_DEPTH if helps else 0


def _wrong_abstention(given: float | None, opened: OpenModel) -> float:
    rate, calibration = DEFAULT_WRONG_ABSTENTION if given is None else given, opened.calibration
    if not rate or (calibration and calibration.has_questions_for(rate)):
        return rate
    count = f"{len(calibration.answerable):,}" if calibration else "none"
    needed = questions_needed(rate, bool(calibration and calibration.is_model_written))
    model = "the trained model" if opened.is_trained else opened.base.files.name
    cause = f"a calibration on {needed:,} held-out questions, and {model} has {count}"
    remedy = f"Fit one with `{CALIBRATE_COMMAND}`" if opened.is_trained else "Train it with held-out rows"
    if given:
        raise InputError(f"--wrong_abstention {rate:g} takes {cause}.\n{remedy}.")
    logger.info("No question is refused for a low score. That takes %s. %s.", cause, remedy)
    return 0.0


@dataclass(frozen=True)
class Found:
    """What a search found for one question."""

    # The best first.
    sources: list[Hit]
    is_reranked: bool = False
    # None unless the search may abstain and the question stands alone. See `Calibration.confidence`.
    confidence: float | None = None
    is_doubtful: bool = False

    @property
    def abstains(self) -> bool:
        return self.is_doubtful or not self.sources


def search(
    engine: Engine,
    corpus: SearchCorpus,
    questions: Sequence[Text],
    settings: SearchSettings,
    vectors: Iterable[torch.Tensor],
) -> list[Found]:
    """Return each question's sources. Whatever ranks them, each comes with its cosine.

    `vectors` are the corpus's, in chunks. A search by keywords alone does not read them.
    """
    calibration = engine.opened.calibration if settings.wrong_abstention else None
    num_scored = max(settings.rerank, RERANK_DEPTH if calibration else 0)
    embedded = list(engine.embed_with_states(questions, "query"))
    first = _rank(corpus, questions, torch.stack([vector for vector, _ in embedded]), settings, vectors)
    passages = corpus.select(
        {int(index) for row in first.best for index in row[: max(settings.num_sources, num_scored)]}
    )

    def read_states(indices: list[int]) -> Iterator[torch.Tensor]:
        return TokenStates(engine).read([passages[index] for index in indices])

    best, candidates = first.best, [row[:num_scored] for row in first.best]
    late = score_candidates([states for _, states in embedded], candidates, read_states)
    if settings.rerank:
        best = rerank(best, [row[: settings.rerank] for row in late], first.fused_keywords)

    stems, found = cache(lambda index: stems_by_sentence(passages[index].text.text)), []
    for row, question in enumerate(questions):
        sources = {index: passages[index] for index in best[row][: settings.num_sources].tolist()}
        cosines = _cosines(engine, first.queries[row], sources, first.cosines[row])
        late_scores = dict(zip(candidates[row].tolist(), late[row].tolist(), strict=True))
        hits = [Hit(passage, cosines[index], late_scores.get(index)) for index, passage in sources.items()]
        confidence = None
        # The earlier turns of a conversation would dilute or inflate its score.
        if calibration and hits and not question.turns:
            coverage = word_coverage(question.text, [*map(stems, candidates[row][:RERANK_DEPTH])])
            confidence = calibration.confidence(late[row][:RERANK_DEPTH], coverage)
        is_doubtful = confidence is not None and confidence <= settings.wrong_abstention
        found.append(Found(hits, bool(settings.rerank), confidence, is_doubtful))
    return found


@dataclass(frozen=True)
class _FirstStage:
    """Each question's passages before reranking, best first, and the cosines that ranking them has computed."""

    best: list[np.ndarray]
    cosines: list[dict[int, float]]
    # The questions' vectors, at the size of the corpus's.
    queries: torch.Tensor
    # BM25's ranking, in a hybrid search.
    fused_keywords: Ranking | None = None


def _rank(
    corpus: SearchCorpus,
    questions: Sequence[Text],
    queries: torch.Tensor,
    settings: SearchSettings,
    vectors: Iterable[torch.Tensor],
) -> _FirstStage:
    depth = max(settings.num_sources, FUSION_DEPTH)
    dense, keywords = (Ranking(len(questions), len(corpus), depth) for _ in range(2))
    if settings.retrieval != "dense":
        corpus.keywords.fill(keywords, (question.keywords for question in questions))
    if settings.retrieval == "bm25":
        # A passage that shares no word with the question has not been found.
        best = [row[scores > 0] for row, scores in zip(keywords.passages, keywords.scores, strict=True)]
        return _FirstStage(best, [{} for _ in questions], queries)
    for chunk in vectors:
        queries = truncate_vectors(queries, chunk.shape[1])
        dense.add_passages(queries, chunk)
    nearest = dense.passages
    cosines = [dict(zip(*row, strict=True)) for row in zip(nearest.tolist(), dense.scores.tolist(), strict=True)]
    if settings.retrieval == "dense":
        return _FirstStage(list(nearest), cosines, queries)
    return _FirstStage(list(fuse(dense, keywords)), cosines, queries, keywords)


def _cosines(
    engine: Engine, query: torch.Tensor, sources: dict[int, Passage], known: dict[int, float]
) -> dict[int, float]:
    """Return the `known` cosines, and those of the sources that only keywords have found."""
    others = [index for index in sources if index not in known]
    if not others:
        return known
    vectors = torch.cat([*cached_vectors(engine, (sources[index] for index in others), is_whole=False)])
    return known | dict(zip(others, (truncate_vectors(vectors, len(query)) @ query).tolist(), strict=True))
