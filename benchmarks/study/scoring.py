"""Scores a model on held-out rows, and keeps the value of every example so that differences can be paired."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from adaptgrit.config.commands import LoadConfig
from adaptgrit.config.flags import from_keywords
from adaptgrit.dataset.examples import Conversation, Pair, Text
from adaptgrit.evaluation.eval_set import collection_of_pairs
from adaptgrit.inference.engine import Engine
from adaptgrit.inference.opening import open_model
from adaptgrit.objectives.evaluator import Collection, Window, evaluate_loss
from adaptgrit.retrieval.bm25 import rank_by_bm25
from adaptgrit.retrieval.metrics import ranking_scores
from benchmarks.study.tasks import Rows

# By metric, each example's sum and weight.
PerExample = dict[str, tuple[list[float], list[float]]]


def score_bm25(rows: Rows) -> PerExample:
    collection = _collection(rows)
    ranking = collection.new_ranking()
    rank_by_bm25(ranking, *_texts(collection))
    return _ndcg(ranking.passages, collection)


def score_encoder(encoder: Any, rows: Rows) -> PerExample:
    """Score a model that has sentence-transformers' `encode_query` and `encode_document`."""
    collection = _collection(rows)
    (queries, passages), ranking = _texts(collection), collection.new_ranking()
    options = {"convert_to_tensor": True, "normalize_embeddings": True, "batch_size": 8}
    ranking.add_passages(encoder.encode_query(queries, **options), encoder.encode_document(passages, **options))
    return _ndcg(ranking.passages, collection)


def load_encoder(name: str | Path) -> SentenceTransformer:
    """Load a folder or a Hub model in stock sentence-transformers, to compute in fp32."""
    return SentenceTransformer(str(name), model_kwargs={"dtype": torch.float32})


def score_replies(model: str | Path, rows: Rows) -> PerExample:
    if not (chats := [Conversation(tuple(row["messages"])) for row in rows if "messages" in row]):
        return {}
    opened = open_model(str(model), from_keywords(LoadConfig, dtype="fp32"), embeds=False)
    sequences = [opened.encoder.encode_supervised(chat, 2048) for chat in chats]
    window = Window([each.tokens for chat in sequences for each in chat])
    score = evaluate_loss(Engine(opened), [window]).grouped([*map(len, sequences)])
    return {"loss_gen": (score.sums.tolist(), score.weights.tolist())}


def _collection(rows: Rows) -> Collection:
    pairs = [Pair(Text(row["query"]), tuple(map(Text, row["pos"]))) for row in rows if "query" in row]
    return collection_of_pairs([({}, pair) for pair in pairs])


def _texts(collection: Collection) -> tuple[list[str], list[str]]:
    return [text.text for text in collection.queries], [text.text for text in collection.passages]


def _ndcg(top: np.ndarray, collection: Collection) -> PerExample:
    values = ranking_scores(top, collection.judged)["ndcg@10"].tolist()
    return {"ndcg@10": (values, [1.0] * len(values))}
