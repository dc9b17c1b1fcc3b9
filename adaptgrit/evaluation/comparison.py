"""`adaptgrit eval`: several models, one at a time, on the same rows."""

import dataclasses
import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from adaptgrit.backends.allocator import release_memory
from adaptgrit.config.inference import EvalConfig, Role
from adaptgrit.dataset.examples import Pair, Text
from adaptgrit.dataset.reading import LocatedExample, read_options, read_sources
from adaptgrit.dataset.sources.locate import locate_sources
from adaptgrit.dataset.tokenization.tokens import Tokens
from adaptgrit.errors import InputError
from adaptgrit.evaluation.answers import Reference
from adaptgrit.evaluation.collections import Collection, collection_of_beir, collection_of_pairs, is_beir_source
from adaptgrit.evaluation.replies import encode_questions, encode_replies, score_matches
from adaptgrit.inference.engine import Engine
from adaptgrit.inference.external import ModelKind, SentenceEncoder, retriever_kind
from adaptgrit.inference.opening import OpenModel, open_model
from adaptgrit.objectives.evaluator import Window, evaluate_loss, rank_by_vectors
from adaptgrit.objectives.scores import Score, interval
from adaptgrit.progress import Track
from adaptgrit.retrieval.bm25 import rank_by_bm25
from adaptgrit.retrieval.search import Ranking

logger = logging.getLogger(__name__)

Scores = dict[str, Score]


@dataclass(frozen=True)
class _Candidate:
    """A model to compare, with the conversations as its own tokenizer and chat template encode them."""

    opened: OpenModel
    replies: list[list[Tokens]]
    questions: list[tuple[list[int], Reference]]


def compare_models(config: EvalConfig, track: Track) -> dict[str, Any]:
    """Return what `adaptgrit eval --json` prints."""
    collections, conversations = _read(config)
    # Every model is opened before any is loaded, so that a problem with the last shows at once.
    kinds = [_check_kind(name, config, bool(collections)) for name in config.model]
    candidates = {
        name: _open_candidate(name, config, conversations, embeds=bool(collections))
        for name, kind in zip(config.model, kinds, strict=True)
        if kind == "decoder"
    }
    rows: list[tuple[str, int | None, Scores]] = []
    for name, kind in zip(config.model, kinds, strict=True):
        logger.info("Scoring %s.", name)
        if kind == "bm25":
            rows.append(("BM25", None, _score_bm25(collections)))
            continue
        if kind == "encoder":
            if conversations:
                logger.info("%s runs in sentence-transformers, so it is scored on retrieval alone.", name)
            by_dim = _score_encoder(name, collections, config, track)
        else:
            by_dim = _score(candidates[name], collections, config, track)
        rows += [(name, dim, scores) for dim, scores in by_dim.items()]
        release_memory()
    if collections and "bm25" not in kinds:
        rows.append(("BM25", None, _score_bm25(collections)))
    # Each metric is compared with the first row that has it, since BM25 and encoders write no replies.
    first = {metric: next(each[metric] for *_, each in rows if metric in each) for *_, own in rows for metric in own}
    return _values(first) | {
        "num_queries": sum(len(collection.queries) for collection in collections),
        "num_passages": sum(len(collection.passages) for collection in collections),
        "num_conversations": len(conversations),
        "rows": [{"model": name, "truncate_dim": dim} | _describe(scores, first) for name, dim, scores in rows],
    }


def _read(config: EvalConfig) -> tuple[list[Collection], list[LocatedExample]]:
    """Return the collections and the conversations. Each BEIR folder is one collection, and all other pairs one."""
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


def _check_kind(name: str, config: EvalConfig, has_pairs: bool) -> ModelKind:
    """Return what kind of model this is. One that only retrieves is refused if there is nothing to retrieve."""
    # A decoder with modules that only sentence-transformers runs can still answer.
    flags = config.load if has_pairs else dataclasses.replace(config.load, pooling_method="mean")
    if (kind := retriever_kind(name, flags)) != "decoder" and not has_pairs:
        raise InputError(f"{name} only retrieves, and --eval_data has no retrieval pairs.\nAdd some, or leave it out.")
    return kind


def _open_candidate(name: str, config: EvalConfig, conversations: list[LocatedExample], embeds: bool) -> _Candidate:
    opened = open_model(name, config.load, embeds)
    opened.base.check_vector_sizes(config.truncate_dim, "--truncate_dim")
    replies = encode_replies(conversations, opened, config.generative_max_len, config.reading.skip_bad_rows)
    return _Candidate(opened, replies, encode_questions(conversations, opened, config.match) if config.match else [])


def _score(
    candidate: _Candidate, collections: list[Collection], config: EvalConfig, track: Track
) -> dict[int | None, Scores]:
    """Load a model and return its scores for each embedding size. Those of the replies go with the first size."""
    engine, replies = Engine(candidate.opened, track), {}
    if candidate.replies:
        window = Window([tokens for sequences in candidate.replies for tokens in sequences], "Scoring replies")
        replies["loss_gen"] = evaluate_loss(engine, [window]).grouped([*map(len, candidate.replies)])
    if config.match:
        replies["exact_match"] = score_matches(engine, candidate.questions, config.match, config.max_new_tokens, track)

    def embed(texts: list[Text], role: Role) -> Iterator[torch.Tensor]:
        return engine.embed(track(texts, f"Embedding {'queries' if role == 'query' else 'passages'}", len(texts)), role)

    scores = _score_vectors(embed, collections, config, engine.device)
    next(iter(scores.values())).update(replies)
    return scores


def _score_encoder(
    name: str, collections: list[Collection], config: EvalConfig, track: Track
) -> dict[int | None, Scores]:
    encoder = SentenceEncoder.load(name, config.load)
    if max(config.truncate_dim, default=0) > (width := encoder.model.get_embedding_dimension()):
        raise InputError(f"the vectors of {name} have {width} values.\nGive --truncate_dim sizes from 1 to {width}.")
    return _score_vectors(partial(encoder.embed, track=track), collections, config, encoder.device)


def _score_vectors(
    embed: Callable[[list[Text], Role], Iterator[torch.Tensor]],
    collections: list[Collection],
    config: EvalConfig,
    device: torch.device,
) -> dict[int | None, Scores]:
    """Return the retrieval scores of an embedding function for each embedding size."""
    dims: list[int | None] = [*config.truncate_dim] or [None]
    rankings = [{dim: collection.new_ranking() for dim in dims} for collection in collections]
    for each, by_dim in zip(collections, rankings, strict=True):
        rank_by_vectors(embed(each.queries, "query"), embed(each.passages, "document"), by_dim, device)
    return {dim: _retrieval_scores([by_dim[dim] for by_dim in rankings], collections) for dim in dims}


def _score_bm25(collections: list[Collection]) -> Scores:
    rankings = [collection.new_ranking() for collection in collections]
    for ranking, each in zip(rankings, collections, strict=True):
        rank_by_bm25(ranking, *([text.text for text in texts] for texts in (each.queries, each.passages)))
    return _retrieval_scores(rankings, collections)


def _retrieval_scores(rankings: list[Ranking], collections: list[Collection]) -> Scores:
    """Pool the queries of all the collections."""
    parts = [each.score(ranking) for ranking, each in zip(rankings, collections, strict=True)]
    return {name: Score.concatenate([part[name] for part in parts]) for name in (parts[0] if parts else ())}


def _values(scores: Scores) -> dict[str, float]:
    values = {name: score.value for name, score in scores.items()}
    return values | ({"perplexity": math.exp(min(values["loss_gen"], 700))} if "loss_gen" in values else {})


def _describe(scores: Scores, first: Scores) -> dict[str, Any]:
    shared = [name for name in scores if scores[name] is not first[name]]
    return _values(scores) | {
        "intervals": {name: interval(score.resampled) for name, score in scores.items()},
        "differences": {name: scores[name].value - first[name].value for name in shared},
        "difference_intervals": {name: interval(scores[name].resampled - first[name].resampled) for name in shared},
    }
