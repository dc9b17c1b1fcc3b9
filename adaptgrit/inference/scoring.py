"""Scores queries against passages with any kind of model, for `mine` and its teacher."""

from collections.abc import Sequence

import numpy as np
import torch

from adaptgrit.config.inference import LoadConfig
from adaptgrit.dataset.examples import Text
from adaptgrit.inference.engine import Engine
from adaptgrit.inference.external import ModelKind, SentenceEncoder, score_with_cross_encoder
from adaptgrit.inference.opening import open_model
from adaptgrit.progress import Track
from adaptgrit.retrieval.bm25 import Bm25Search
from adaptgrit.retrieval.search import DenseSearch, Search


def build_search(
    name: str, kind: ModelKind, flags: LoadConfig, queries: Sequence[Text], passages: Sequence[Text], track: Track
) -> Search:
    """Index the texts with BM25, or embed them. The model is not kept."""
    if kind == "bm25":
        return Bm25Search([text.keywords for text in queries], [text.text for text in passages])
    if kind == "encoder":
        encoder = SentenceEncoder.load(name, flags)
        query_vectors = torch.cat([*encoder.embed(queries, "query", track)]).to(encoder.device)
        return DenseSearch(query_vectors, torch.cat([*encoder.embed(passages, "document", track)]))
    engine = Engine(open_model(name, flags), track)
    query_vectors = engine.embed_all(track(queries, "Embedding queries", len(queries)), "query").to(engine.device)
    return DenseSearch(
        query_vectors, engine.embed_all(track(passages, "Embedding passages", len(passages)), "document")
    )


def score_pairs(
    name: str, kind: ModelKind, flags: LoadConfig, pairs: Sequence[tuple[Text, Text]], track: Track
) -> np.ndarray:
    """Return a score for each (query, passage): a cross-encoder's logit, or an embedding model's cosine."""
    if kind == "cross-encoder":
        return score_with_cross_encoder(name, flags, pairs, track)
    queries, passages = ({text: n for n, text in enumerate(dict.fromkeys(side))} for side in zip(*pairs, strict=True))
    search = build_search(name, kind, flags, [*queries], [*passages], track)
    return np.concatenate([search.scores(queries[query], [passages[passage]]) for query, passage in pairs])
