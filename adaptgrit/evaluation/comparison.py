"""`adaptgrit eval`: several models, one at a time, on the same rows."""

import dataclasses
import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from adaptgrit.backends.allocator import release_memory
from adaptgrit.config.inference import EvalConfig, Role
from adaptgrit.dataset.examples import Text
from adaptgrit.dataset.tokenization.tokens import Tokens
from adaptgrit.errors import InputError
from adaptgrit.evaluation.answers import Reference
from adaptgrit.evaluation.collections import Collection
from adaptgrit.evaluation.eval_set import EvalSet, read_eval_set
from adaptgrit.evaluation.replies import encode_questions, encode_replies, score_matches
from adaptgrit.inference.engine import Engine
from adaptgrit.inference.external import ModelKind, SentenceEncoder, retriever_kind
from adaptgrit.inference.index import cached_vectors
from adaptgrit.inference.opening import OpenModel, open_model
from adaptgrit.objectives.evaluator import Window, evaluate_loss, rank_by_vectors
from adaptgrit.objectives.scores import Score, interval
from adaptgrit.progress import Track
from adaptgrit.retrieval.bm25 import rank_by_bm25
from adaptgrit.retrieval.fusion import FUSION_DEPTH, fuse
from adaptgrit.retrieval.search import Ranking

logger = logging.getLogger(__name__)

Scores = dict[str, Score]
# A model's name, the size of its vectors, and its scores.
_Row = tuple[str, int | None, Scores]
# By the size of the vectors, a ranking for each collection.
_Rankings = dict[int | None, list[Ranking]]


@dataclass(frozen=True)
class _Candidate:
    """A model to compare, with the conversations as its own tokenizer and chat template encode them."""

    opened: OpenModel
    replies: list[list[Tokens]]
    questions: list[tuple[list[int], Reference]]
    source_limits: list[int]


def compare_models(config: EvalConfig, track: Track) -> dict[str, Any]:
    """Return what `adaptgrit eval --json` prints."""
    data = read_eval_set(config, track)
    collections = data.collections
    # Every model is opened before any is loaded, so that a problem with the last shows at once.
    kinds = [_check_kind(name, config, bool(collections)) for name in config.model]
    candidates = {
        name: _open_candidate(name, config, data)
        for name, kind in zip(config.model, kinds, strict=True)
        if kind == "decoder"
    }
    keywords = [_rank_by_keywords(collection) for collection in collections]
    bm25 = _retrieval_scores([ranking.passages for ranking in keywords], collections)
    rows: list[_Row] = []
    hybrid_rows: list[_Row] = []
    for name, kind in zip(config.model, kinds, strict=True):
        logger.info("Scoring %s.", name)
        if kind == "bm25":
            rows.append(("BM25", None, dict(bm25)))
            continue
        replies: Scores = {}
        if kind == "encoder":
            if data.conversations:
                logger.info("%s runs in sentence-transformers, so it is scored on retrieval alone.", name)
            by_dim = _rank_by_encoder(name, collections, config, track)
        else:
            by_dim, replies = _run_decoder(candidates[name], data, config, track)
        for dim, rankings in by_dim.items():
            # The scores of the replies go with the first size.
            rows.append((name, dim, _retrieval_scores([each.passages for each in rankings], collections) | replies))
            replies = {}
            if collections:
                hybrid_rows.append((name, dim, _retrieval_scores([*map(fuse, rankings, keywords)], collections)))
        release_memory()
    if collections and "bm25" not in kinds:
        rows.append(("BM25", None, bm25))
    # Each metric is compared with the first row that has it, since BM25 and encoders write no replies.
    first = {metric: next(each[metric] for *_, each in rows if metric in each) for *_, own in rows for metric in own}
    questions = data.exam.questions if data.exam else []
    return _values(first) | {
        "num_queries": sum(len(collection.queries) for collection in collections),
        "num_passages": sum(len(collection.passages) for collection in collections),
        "num_conversations": len(data.conversations),
        "num_answerable": sum(bool(question.evidence) for question in questions),
        "num_unanswerable": sum(not question.evidence for question in questions),
        "rows": [_describe(row, first) for row in rows],
        "hybrid_rows": [_describe(row, first) for row in hybrid_rows],
    }


def _check_kind(name: str, config: EvalConfig, has_pairs: bool) -> ModelKind:
    """Return what kind of model this is. One that only retrieves is refused if there is nothing to retrieve."""
    # A decoder with modules that only sentence-transformers runs can still answer.
    flags = config.load if has_pairs else dataclasses.replace(config.load, pooling_method="mean")
    if (kind := retriever_kind(name, flags)) != "decoder" and not has_pairs:
        raise InputError(f"{name} only retrieves, and --eval_data has no retrieval pairs.\nAdd some, or leave it out.")
    return kind


def _open_candidate(name: str, config: EvalConfig, data: EvalSet) -> _Candidate:
    opened = open_model(name, config.load, embeds=bool(data.collections or data.exam))
    opened.base.check_vector_sizes(config.truncate_dim, "--truncate_dim")
    return _Candidate(
        opened,
        encode_replies(data.conversations, opened, config.generative_max_len, config.reading.skip_bad_rows),
        encode_questions(data.conversations, opened, config.match) if config.match else [],
        data.exam.source_limits(opened, config) if data.exam else [],
    )


def _run_decoder(candidate: _Candidate, data: EvalSet, config: EvalConfig, track: Track) -> tuple[_Rankings, Scores]:
    """Load a model, and return its rankings and the scores of its replies."""
    engine, replies = Engine(candidate.opened, track), {}
    if candidate.replies:
        window = Window([tokens for sequences in candidate.replies for tokens in sequences], "Scoring replies")
        replies["loss_gen"] = evaluate_loss(engine, [window]).grouped([*map(len, candidate.replies)])
    if config.match:
        replies["exact_match"] = score_matches(engine, candidate.questions, config.match, config.max_new_tokens, track)

    def embed(texts: list[Text], role: Role) -> Iterator[torch.Tensor]:
        tracked = track(texts, f"Embedding {'queries' if role == 'query' else 'passages'}", len(texts))
        is_indexed = role == "document" and config.search.corpus
        return cached_vectors(engine, tracked) if is_indexed else engine.embed(tracked, role)

    rankings = _rank_by_vectors(embed, data.collections, config, engine.device)
    if data.exam:
        replies |= data.exam.score(engine, candidate.source_limits, config, track)
    return rankings, replies


def _rank_by_encoder(name: str, collections: list[Collection], config: EvalConfig, track: Track) -> _Rankings:
    encoder = SentenceEncoder.load(name, config.load)
    if max(config.truncate_dim, default=0) > (width := encoder.model.get_embedding_dimension()):
        raise InputError(f"the vectors of {name} have {width} values.\nGive --truncate_dim sizes from 1 to {width}.")
    return _rank_by_vectors(partial(encoder.embed, track=track), collections, config, encoder.device)


def _rank_by_vectors(
    embed: Callable[[list[Text], Role], Iterator[torch.Tensor]],
    collections: list[Collection],
    config: EvalConfig,
    device: torch.device,
) -> _Rankings:
    dims: list[int | None] = [*config.truncate_dim] or [None]
    rankings = [{dim: collection.new_ranking(FUSION_DEPTH) for dim in dims} for collection in collections]
    for each, by_dim in zip(collections, rankings, strict=True):
        rank_by_vectors(embed(each.queries, "query"), embed(each.passages, "document"), by_dim, device)
    return {dim: [by_dim[dim] for by_dim in rankings] for dim in dims}


def _rank_by_keywords(collection: Collection) -> Ranking:
    ranking = collection.new_ranking(FUSION_DEPTH)
    rank_by_bm25(ranking, *([text.text for text in texts] for texts in (collection.queries, collection.passages)))
    return ranking


def _retrieval_scores(tops: list[np.ndarray], collections: list[Collection]) -> Scores:
    """Pool the queries of all the collections. `tops` has the indices of their best passages."""
    parts = [each.score_top(top) for top, each in zip(tops, collections, strict=True)]
    return {name: Score.concatenate([part[name] for part in parts]) for name in (parts[0] if parts else ())}


def _values(scores: Scores) -> dict[str, float]:
    values = {name: score.value for name, score in scores.items()}
    return values | ({"perplexity": math.exp(min(values["loss_gen"], 700))} if "loss_gen" in values else {})


def _describe(row: _Row, first: Scores) -> dict[str, Any]:
    model, dim, scores = row
    shared = [name for name in scores if scores[name] is not first[name]]
    return (
        {"model": model, "truncate_dim": dim}
        | _values(scores)
        | {
            "intervals": {name: interval(score.resampled) for name, score in scores.items()},
            "differences": {name: scores[name].value - first[name].value for name in shared},
            "difference_intervals": {name: interval(scores[name].resampled - first[name].resampled) for name in shared},
        }
    )
