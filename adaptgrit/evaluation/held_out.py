"""Scores on held-out rows. Every query is ranked against all distinct passages of those rows."""

import itertools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

import numpy as np
import torch

from adaptgrit.dataset.corpus import Corpus
from adaptgrit.dataset.packing import PackedBatch, pack
from adaptgrit.dataset.tokens import Tokens
from adaptgrit.model.grit import GritModel, Task
from adaptgrit.model.recomputation import PassFit
from adaptgrit.progress import Track, untracked

CUTOFF = 10
_QUERIES_PER_CHUNK = 256


@torch.no_grad()
def evaluate(
    model: GritModel,
    corpus: Corpus,
    fit: dict[Task, PassFit],
    running: Callable[[Task], AbstractContextManager[None]],
    track: Track = untracked,
) -> dict[str, float]:
    """Scores the objectives that have a fit, which are those that the run trains."""
    scores: dict[str, float] = {}
    for task, passes in fit.items():
        with running(task):
            if task == "embed" and corpus.count("pairs"):
                scores |= _score_retrieval(model, corpus, passes.tokens, track)
            elif task == "score" and corpus.count("conversations"):
                scores["loss_gen"] = _score_replies(model, corpus, passes.tokens, track)
    return scores


def ranking_scores(hits: np.ndarray, num_relevant: np.ndarray) -> dict[str, float]:
    """`hits` [num_queries, up to CUTOFF] says which of each query's top passages are relevant."""
    discounts = 1 / np.log2(np.arange(CUTOFF) + 2)
    ideal = np.cumsum(discounts)[np.minimum(num_relevant, CUTOFF) - 1]
    return {
        f"ndcg@{CUTOFF}": float(np.mean(hits @ discounts[: hits.shape[1]] / ideal)),
        f"recall@{CUTOFF}": float(np.mean(hits.sum(1) / num_relevant)),
        f"mrr@{CUTOFF}": float(np.mean(hits.any(1) / (hits.argmax(1) + 1))),
    }


def _score_retrieval(model: GritModel, corpus: Corpus, budget: int, track: Track) -> dict[str, float]:
    queries: dict[int, Tokens] = {}
    passages: dict[int, Tokens] = {}
    for part in corpus.parts:
        for query, *others in map(part.store.read_example, part.pairs):
            queries[query.key] = query
            passages |= {passage.key: passage for passage in others}
    vectors = _embed(model, [*queries.values(), *passages.values()], budget, track)
    chunks = vectors[: len(queries)].split(_QUERIES_PER_CHUNK)
    depth = min(CUTOFF, len(passages))
    top = torch.cat([(chunk @ vectors[len(queries) :].T).topk(depth).indices for chunk in chunks]).tolist()
    keys, relevant = list(passages), [set(corpus.known_positives(key)) for key in queries]
    hits = [[keys[index] in matches for index in indices] for indices, matches in zip(top, relevant, strict=True)]
    return ranking_scores(np.array(hits), np.array([len(matches) for matches in relevant]))


def _embed(model: GritModel, texts: list[Tokens], budget: int, track: Track) -> torch.Tensor:
    groups = model.split(texts, budget)
    vectors = [model(batch, "embed").cpu() for batch in _batches(model, texts, groups, "Scoring retrieval", track)]
    return torch.cat(vectors)[np.argsort(list(itertools.chain(*groups)))]


def _score_replies(model: GritModel, corpus: Corpus, budget: int, track: Track) -> float:
    sequences = [
        tokens for part in corpus.parts for entry in part.conversations for tokens in part.store.read_example(entry)
    ]
    batches = _batches(model, sequences, model.split(sequences, budget), "Scoring replies", track)
    return sum(model(batch, "score").item() for batch in batches) / sum(int(tokens.mask.sum()) for tokens in sequences)


def _batches(
    model: GritModel, sequences: list[Tokens], groups: list[list[int]], description: str, track: Track
) -> Iterable[PackedBatch]:
    return (
        pack([sequences[index] for index in group], model.device) for group in track(groups, description, len(groups))
    )
