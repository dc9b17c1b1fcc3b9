"""`adaptgrit eval`: several models, one at a time, on the same rows."""

import logging
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from adaptgrit.backends.allocator import release_memory
from adaptgrit.config.inference import EvalConfig
from adaptgrit.dataset.examples import Pair
from adaptgrit.dataset.reading import Placed, read_options, read_sources
from adaptgrit.dataset.sources.locate import locate_sources
from adaptgrit.dataset.tokenization.tokens import Tokens
from adaptgrit.errors import InputError
from adaptgrit.evaluation.collections import Collection, collection_of_beir, collection_of_pairs, is_beir_source
from adaptgrit.evaluation.replies import encode_questions, encode_replies, score_loss, score_matches
from adaptgrit.inference.engine import Engine
from adaptgrit.inference.opening import OpenModel, open_model
from adaptgrit.model.pooling import truncate_vectors
from adaptgrit.objectives.scores import Score, interval
from adaptgrit.progress import Track
from adaptgrit.retrieval.bm25 import rank_by_bm25
from adaptgrit.retrieval.metrics import ranking_scores
from adaptgrit.retrieval.search import Ranking

logger = logging.getLogger(__name__)

Scores = dict[str, Score]


@dataclass(frozen=True)
class _Entrant:
    name: str
    opened: OpenModel
    replies: list[list[Tokens]]
    questions: list[tuple[list[int], str]]


def compare_models(config: EvalConfig, track: Track) -> dict[str, Any]:
    collections, conversations = _read(config)
    # Every model is opened before any is loaded, so that a fault in the last shows at once.
    entrants = [_enter(name, config, conversations, embeds=bool(collections)) for name in config.model]
    rows: list[tuple[str, int | None, Scores]] = []
    for entrant in entrants:
        logger.info("Scoring %s.", entrant.name)
        rows += [(entrant.name, dim, scores) for dim, scores in _score(entrant, collections, config, track).items()]
        release_memory()
    if collections:
        rankings = [collection.new_ranking() for collection in collections]
        for ranking, each in zip(rankings, collections, strict=True):
            rank_by_bm25(ranking, *([text.text for text in texts] for texts in (each.queries, each.passages)))
        rows.append(("BM25", None, _retrieval_scores(rankings, collections)))
    first = rows[0][2]
    return _values(first) | {
        "num_queries": sum(len(collection.queries) for collection in collections),
        "num_passages": sum(len(collection.passages) for collection in collections),
        "num_conversations": len(conversations),
        "rows": [{"model": name, "truncate_dim": dim} | _describe(scores, first) for name, dim, scores in rows],
    }


def _read(config: EvalConfig) -> tuple[list[Collection], list[Placed]]:
    """Each BEIR folder is a collection of its own, and all other pairs make one."""
    options = read_options(config.reading)
    sources = [source for entry in config.eval_data for source in locate_sources(entry, options, held_out=True)]
    folders = [source for source in sources if is_beir_source(source)]
    rows = read_sources([source for source in sources if source not in folders], config.mode, config.reading)
    collections = [collection_of_beir(folder) for folder in folders if config.mode != "generative"]
    if pairs := [row.example for row in rows if isinstance(row.example, Pair)]:
        collections.append(collection_of_pairs(pairs))
    conversations = [row for row in rows if not isinstance(row.example, Pair)]
    if not collections and not conversations:
        raise InputError("--eval_data has no row left to score.\nGive other rows, or leave --mode out.")
    if config.match and not conversations:
        raise InputError("--match needs conversations, and --eval_data has none.\nAdd some, or leave it out.")
    if config.truncate_dim and not collections:
        raise InputError("--truncate_dim needs retrieval pairs, and --eval_data has none.\nAdd some, or leave it out.")
    return collections, conversations


def _enter(name: str, config: EvalConfig, conversations: list[Placed], embeds: bool) -> _Entrant:
    opened = open_model(name, config.load, embeds)
    opened.base.check_vector_sizes(config.truncate_dim, "--truncate_dim")
    replies = encode_replies(conversations, opened, config.generative_max_len, config.reading.skip_bad_rows)
    return _Entrant(
        name, opened, replies, encode_questions(conversations, opened, config.match) if config.match else []
    )


def _score(
    entrant: _Entrant, collections: list[Collection], config: EvalConfig, track: Track
) -> dict[int | None, Scores]:
    """By the size of the vectors. The first also has the replies' scores."""
    engine, replies = Engine(entrant.opened, track), {}
    if entrant.replies:
        replies["loss_gen"] = score_loss(engine, entrant.replies, track)
    if config.match:
        replies["exact_match"] = score_matches(engine, entrant.questions, config.match, config.max_new_tokens, track)
    dims: list[int | None] = [*config.truncate_dim] or [None]
    rankings = {dim: [collection.new_ranking() for collection in collections] for dim in dims}
    for number, collection in enumerate(collections):
        whole = engine.embed_all(track(collection.queries, "Embedding queries", len(collection.queries)), "query")
        queries = {dim: truncate_vectors(whole, dim).to(engine.device) for dim in rankings}
        for chunk in engine.embed(
            track(collection.passages, "Embedding passages", len(collection.passages)), "document"
        ):
            for dim in rankings:
                rankings[dim][number].add_passages(queries[dim], truncate_vectors(chunk, dim))
    return {
        dim: _retrieval_scores(found, collections) | (replies if dim == dims[0] else {})
        for dim, found in rankings.items()
    }


def _retrieval_scores(rankings: list[Ranking], collections: list[Collection]) -> Scores:
    parts = [ranking_scores(ranking.passages, each.judged) for ranking, each in zip(rankings, collections, strict=True)]
    return {name: Score.mean_of(np.concatenate([part[name] for part in parts])) for name in (parts[0] if parts else ())}


def _values(scores: Scores) -> dict[str, float]:
    values = {name: score.value for name, score in scores.items()}
    return values | ({"perplexity": math.exp(min(values["loss_gen"], 700))} if "loss_gen" in values else {})


def _describe(scores: Scores, first: Scores) -> dict[str, Any]:
    shared = [] if scores is first else [name for name in scores if name in first]
    return _values(scores) | {
        "intervals": {name: interval(score.resampled) for name, score in scores.items()},
        "differences": {name: scores[name].value - first[name].value for name in shared},
        "difference_intervals": {name: interval(scores[name].resampled - first[name].resampled) for name in shared},
    }
