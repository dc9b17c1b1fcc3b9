"""`adaptgrit eval`: several models, one at a time, on the same rows and under the same limits."""

import dataclasses
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from adaptgrit.config.commands import EvalConfig
from adaptgrit.config.flags import LoadedModel, with_values
from adaptgrit.dataset.answer_prompt import NO_ANSWER
from adaptgrit.dataset.reading import LocatedExample
from adaptgrit.dataset.tokenization.default_system import default_system_of
from adaptgrit.dataset.tokens import Tokens
from adaptgrit.evaluation.eval_set import EvalSet, read_eval_set
from adaptgrit.evaluation.ranking import (
    CollectionRanker,
    Ranked,
    rank_by_encoder,
    rank_by_keywords,
    rerank_depth,
    rows_to_calibrate_on,
    store_calibration,
)
from adaptgrit.evaluation.replies import encode_replies, generate_answers
from adaptgrit.inference.engine import Engine
from adaptgrit.inference.external import ModelKind, retriever_kind
from adaptgrit.inference.opening import OpenModel, open_model
from adaptgrit.objectives.evaluator import (
    Collection,
    Score,
    Window,
    compare_scores,
    evaluate_loss,
    interval,
)
from adaptgrit.rag.embedding import write_jsonl
from adaptgrit.rag.search import SearchSettings
from adaptgrit.retrieval.calibration import Calibration
from adaptgrit.retrieval.metrics import rank_of_row, scores_by_source
from adaptgrit.retrieval.search import Ranking, fuse
from adaptgrit.scoring.replies import Question, encode_questions, score_replies
from adaptgrit.scoring.scorers import Scorer, load_scorer, scores_of
from adaptgrit.system.host_memory import release_memory
from adaptgrit.utils.errors import InputError
from adaptgrit.utils.ownership import claiming_file

logger = logging.getLogger(__name__)

Scores = dict[str, Score]
# A model's name, the size of its vectors, and its scores.
_Row = tuple[str, int | None, Scores]
# For each collection, its ranking at each size of the vectors.
_Rankings = list[dict[int | None, Ranked]]


@dataclass(frozen=True)
class _Candidate:
    """A model to compare, with the conversations as its own tokenizer and chat template encode them."""

    opened: OpenModel
    replies: list[list[Tokens]]
    questions: list[Question]
    # The resolved --rerank, how it answers from --corpus, and the indices of the queries for --calibrate.
    rerank: int
    search: SearchSettings | None
    calibration_rows: list[int]


@dataclass(frozen=True)
class _Replies:
    """A model's scores on the conversations, and what --output says of each beside its location."""

    scores: Scores = dataclasses.field(default_factory=dict)
    rows: list[dict[str, Any]] = dataclasses.field(default_factory=list)


@dataclass
class _Results:
    """The scores of the models so far, alone and fused with BM25, whose rankings are `keywords`."""

    data: EvalSet
    keywords: list[Ranking]
    rows: list[_Row] = dataclasses.field(default_factory=list)
    hybrid_rows: list[_Row] = dataclasses.field(default_factory=list)
    reranked_rows: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    by_source: dict[str, dict[str, dict[str, float]]] = dataclasses.field(default_factory=dict)

    def add(
        self, name: str, dim: int | None, ranked: list[Ranked], replies: _Replies, rerank: int = 0
    ) -> list[dict[str, Any]]:
        """Score a model's ranking of each collection at the vector size `dim`, and return its lines for --output."""
        collections, rankings = self.data.collections, [each.by_vectors for each in ranked]
        tops = [each.passages for each in rankings]
        scores = _retrieval_scores(tops, collections)
        self.rows.append((name, dim, scores | replies.scores))
        by_row = [*chain(*map(_retrieval_rows, collections, tops))]
        if collections and rankings[0] is not self.keywords[0]:
            self.hybrid_rows.append((name, dim, _retrieval_scores([*map(fuse, rankings, self.keywords)], collections)))
        if collections and rerank:
            alone, hybrid = zip(*(each.reranked for each in ranked if each.reranked), strict=True)
            for with_bm25, own, before in ((False, alone, scores), (True, hybrid, self.hybrid_rows[-1][2])):
                key = "reranked_with_bm25" if with_bm25 else "reranked"
                row = _describe((name, dim, _retrieval_scores(own, collections)), before, self.bm25)
                self.reranked_rows.append(row | {"rerank": rerank, "with_bm25": with_bm25})
                for line, found in zip(by_row, chain(*map(_retrieval_rows, collections, own)), strict=True):
                    line[key] = {each: found[each] for each in ("rank", "beaten_by", *scores)}
        by_row += replies.rows
        for source, own_scores in scores_by_source(by_row).items():
            self.by_source.setdefault(source, {})[f"{name} at {dim}" if dim else name] = own_scores
        label = {"model": name, "truncate_dim": dim} if dim else {"model": name}
        return [label | row for row in by_row]

    def add_bm25(self) -> list[dict[str, Any]]:
        return self.add("BM25", None, [*map(Ranked, self.keywords)], _Replies())

    @cached_property
    def bm25(self) -> Scores:
        return _retrieval_scores([each.passages for each in self.keywords], self.data.collections)


def compare_models(config: EvalConfig) -> dict[str, Any]:
    """Return what `adaptgrit eval --json` prints, and write --output."""
    if not config.output:
        return _compare(config)[0]
    with claiming_file(Path(config.output).expanduser(), "--output", config.overwrite) as writing:
        summary, lines = _compare(config)
        write_jsonl(writing, lines)
    return summary


def _compare(config: EvalConfig) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Evaluate the models. Return the summary, and a line of results for each model and row of the data."""
    scorer = load_scorer(config.match) if config.match else None
    data = read_eval_set(config)
    collections, retrieves = data.collections, bool(data.collections or data.asked)
    # Every model is opened before any is loaded, so that a problem with the last shows at once.
    kinds = [_check_kind(model, config, bool(collections)) for model in config.model]
    opened = {
        index: open_model(model, config.load, embeds=retrieves)
        for index, model in enumerate(config.model)
        if kinds[index] == "decoder"
    }
    if data.conversations:
        opened = _with_trained_system(opened)
    config = _with_equal_limits(config, [*opened.values()], retrieves)
    candidates = {
        index: _prepare(_with_limits_of(config, each), config, data, scorer) for index, each in opened.items()
    }
    # A loaded model may share its name with the folder that has replaced it.
    given = [str(model) for model in config.model]
    names = [f"{name} ({index + 1})" if name in given[:index] else name for index, name in enumerate(given)]
    trained_on = {names[index]: _count_trained_rows(names[index], each, data) for index, each in opened.items()}

    results = _Results(data, [rank_by_keywords(collection) for collection in collections])
    lines, calibration = [], None
    for index, (name, kind) in enumerate(zip(names, kinds, strict=True)):
        logger.info("Evaluating %s.", name)
        if kind == "bm25":
            lines += results.add_bm25()
            continue
        replies, rerank = _Replies(), 0
        if kind == "encoder":
            if data.conversations:
                logger.info("%s runs in sentence-transformers, so it is evaluated on retrieval alone.", name)
            rankings = rank_by_encoder(given[index], collections, config)
        else:
            rerank = candidates[index].rerank
            rankings, replies, calibration = _run_decoder(candidates[index], data, results.keywords, config, scorer)
        for dim in dict.fromkeys(config.truncate_dim or [None]):
            lines += results.add(name, dim, [by_dim[dim] for by_dim in rankings], replies, rerank)
            # The scores of the replies go with the first size.
            replies = _Replies()
        release_memory()
    if collections and "bm25" not in kinds:
        # It was not asked for, so it has no lines in --output.
        results.add_bm25()
    summary = _summarise(results) | {"trained_on": trained_on}
    return summary | ({"calibration": calibration.summary()} if calibration else {}), lines


def _check_kind(name: str | LoadedModel, config: EvalConfig, has_pairs: bool) -> ModelKind:
    """Return what kind of model this is. One that only retrieves is refused if there is nothing to retrieve."""
    # A decoder with modules that only sentence-transformers runs can still answer.
    flags = config.load if has_pairs else dataclasses.replace(config.load, pooling_method="mean")
    kind = retriever_kind(name, flags)
    if kind != "decoder" and not has_pairs:
        raise InputError(f"{name} only retrieves, and --eval_data has no retrieval pairs.\nAdd some, or leave it out.")
    if kind != "decoder" and config.calibrate:
        raise InputError(f"{name} cannot be calibrated.\nGive a run or a merged folder.")
    return kind


def _with_trained_system(models: dict[int, OpenModel]) -> dict[int, OpenModel]:
    """Give stock models the message of `train --system`, since they would otherwise not know the task."""
    messages = (default_system_of(each.encoder.template) for each in models.values() if each.is_trained)
    system = next(filter(None, messages), None)
    if not system or all(each.is_trained for each in models.values()):
        return models
    logger.info("The untrained models also get the first trained model's --system message.")
    return {
        index: each if each.is_trained else dataclasses.replace(each, default_system=system)
        for index, each in models.items()
    }


def _with_equal_limits(config: EvalConfig, models: Sequence[OpenModel], retrieves: bool) -> EvalConfig:
    """Return the flags with one value of each length limit, where these models would otherwise differ in it.

    That is the longest that any of them was trained with, within the shortest context.
    """
    context = min((each.base.max_positions or 2**62 for each in models), default=2**62)
    trained = [each for each in models if each.is_trained] or models
    limits = {"generative_max_len": min(config.generative_max_len, context)}
    for name in ("query_max_len", "passage_max_len") if retrieves else ():
        if len({getattr(each.spec.embedding, name) for each in models}) > 1:
            limits[name] = min(context, max(getattr(each.spec.embedding, name) for each in trained))
            logger.info("The models differ in --%s, so all are evaluated at %s.", name, limits[name])
    return with_values(config, **limits)


def _with_limits_of(config: EvalConfig, opened: OpenModel) -> OpenModel:
    limits = {name: getattr(config.load, name) for name in ("query_max_len", "passage_max_len")}
    within: dict[str, Any] = {
        name: min(limit, opened.base.max_positions or limit) for name, limit in limits.items() if limit
    }
    embedding = dataclasses.replace(opened.spec.embedding, **within)
    return dataclasses.replace(opened, spec=dataclasses.replace(opened.spec, embedding=embedding))


def _prepare(opened: OpenModel, config: EvalConfig, data: EvalSet, scorer: Scorer | None) -> _Candidate:
    opened.base.check_vector_sizes(config.truncate_dim, "--truncate_dim")
    return _Candidate(
        opened,
        encode_replies(data.conversations, opened, config.generative_max_len, config.reading.skip_bad_rows),
        encode_questions(data.conversations, opened.encoder, opened.base.max_positions, scorer) if scorer else [],
        rerank_depth(opened, data.collections, config),
        data.asked.settings_for(opened, config) if data.asked else None,
        rows_to_calibrate_on(str(config.model[0]), opened, data) if config.calibrate else [],
    )


def _count_trained_rows(name: str, opened: OpenModel, data: EvalSet) -> int | None:
    """Return how many rows have a query or prompt that the model or an ancestor trained on. None if unknown."""
    known = opened.known_rows
    if opened.is_trained and not (known and known.is_complete):
        logger.warning(
            "There is no record here of the rows that %s or an ancestor trained on, so any of these may be among them.",
            name,
        )
    count = sum(map(known.has_trained_on, data.questions)) if known else None
    return count if known and (count or known.is_complete) else None


def _run_decoder(
    candidate: _Candidate, data: EvalSet, keywords: list[Ranking], config: EvalConfig, scorer: Scorer | None
) -> tuple[_Rankings, _Replies, Calibration | None]:
    """Load a model, and return its rankings, the results of its replies, and any new calibration."""
    engine, scores, rows = Engine(candidate.opened), {}, []
    if candidate.replies:
        window = Window([tokens for sequences in candidate.replies for tokens in sequences], "Evaluating replies")
        scores["loss_gen"] = evaluate_loss(engine, [window]).grouped([*map(len, candidate.replies)])
        rows = list(_loss_rows(data.conversations, scores["loss_gen"]))
    if scorer:
        replies = generate_answers(engine, [question.ids for question in candidate.questions], config.max_new_tokens)
        scored = score_replies(candidate.questions, replies, scorer)
        scores |= scores_of(scored)
        rows = [row | found for row, found in zip(rows, scored, strict=True)]

    rankings, calibration = [], None
    for collection, by_keywords in zip(data.collections, keywords, strict=True):
        ranker = CollectionRanker(engine, collection)
        rankings.append(ranker.rank(config.truncate_dim, candidate.rerank, by_keywords))
        if candidate.calibration_rows:
            calibration = ranker.calibrate(
                rankings[0][None].by_vectors, candidate.calibration_rows, data.is_model_written
            )
    if calibration:
        store_calibration(calibration, candidate.opened)
    if data.asked and candidate.search:
        of_answers, replies = data.asked.evaluate(engine, candidate.search, config.max_new_tokens)
        scores |= of_answers
        grounded = [row for row, conversation in zip(rows, data.conversations, strict=True) if conversation.grounded]
        for row, question, reply in zip(grounded, data.asked.questions, replies, strict=True):
            reference = question.answers[0] if question.evidence else NO_ANSWER
            row |= (
                {"reply_from_corpus": reply}
                if scorer
                else {"prompt": question.text, "reply": reply, "reference": reference}
            )
    return rankings, _Replies(scores, rows), calibration


def _retrieval_scores(tops: Sequence[np.ndarray], collections: list[Collection]) -> Scores:
    """Pool the queries of all the collections. `tops` has the indices of their best passages."""
    parts = [each.score_top(top) for top, each in zip(tops, collections, strict=True)]
    return {name: Score.concatenate([part[name] for part in parts]) for name in (parts[0] if parts else ())}


def _retrieval_rows(collection: Collection, top: np.ndarray) -> Iterator[dict[str, Any]]:
    """`top` has the indices of each query's best passages."""
    scores = collection.score_top(top)
    for row in collection.rows:
        relevant = {number for number, grade in collection.judged[row.query].items() if grade > 0}
        rank, rival = rank_of_row(top[row.query].tolist(), row.positives, relevant)
        yield {
            **row.location,
            "query": collection.queries[row.query].text,
            "rank": rank,
            "beaten_by": None if rival is None else collection.passages[rival].text,
            **{name: float(score.sums[row.query]) for name, score in scores.items()},
        }


def _loss_rows(conversations: Sequence[LocatedExample], loss: Score) -> Iterator[dict[str, Any]]:
    """A conversation that has no reply within the length limit has the loss None."""
    for row, total, num_tokens in zip(conversations, loss.sums.tolist(), map(int, loss.weights), strict=True):
        yield row.location | {"loss": total / num_tokens if num_tokens else None, "tokens": num_tokens}


def _summarise(results: _Results) -> dict[str, Any]:
    data, rows = results.data, results.rows
    # Each metric is compared with the first row that has it, since BM25 and encoders write no replies.
    first: Scores = {}
    for _, _, scores in rows:
        for metric, score in scores.items():
            first.setdefault(metric, score)
    questions = data.asked.questions if data.asked else []
    return _values(first) | {
        "num_rows": len(data.questions),
        "num_queries": sum(len(collection.queries) for collection in data.collections),
        "num_passages": sum(len(collection.passages) for collection in data.collections),
        "num_conversations": len(data.conversations),
        "num_answerable": sum(bool(question.evidence) for question in questions),
        "num_unanswerable": sum(not question.evidence for question in questions),
        "rows": [_describe(row, first) for row in rows],
        # The first hybrid shows what BM25 adds to the first model, and the later ones what another model adds to it.
        "hybrid_rows": [
            _describe(row, results.hybrid_rows[0][2] if number else first, results.bm25)
            for number, row in enumerate(results.hybrid_rows)
        ],
        # Each is compared with the same search before reranking.
        "reranked_rows": results.reranked_rows,
        "by_source": results.by_source,
    }


def _values(scores: Scores) -> dict[str, float]:
    values = {name: score.value for name, score in scores.items()}
    return values | ({"perplexity": math.exp(min(values["loss_gen"], 700))} if "loss_gen" in values else {})


def _describe(row: _Row, first: Scores, bm25: Scores | None = None) -> dict[str, Any]:
    model, dim, scores = row
    intervals = {name: interval(score.resampled) for name, score in scores.items()}
    described = {"model": model, "truncate_dim": dim} | _values(scores) | {"intervals": intervals}
    return described | compare_scores(scores, first) | ({"over_bm25": compare_scores(scores, bm25)} if bm25 else {})
