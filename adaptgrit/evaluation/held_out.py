"""Scores on held-out rows. Every query is ranked against all distinct passages of those rows."""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
import torch

from adaptgrit.dataset.corpus import Corpus
from adaptgrit.dataset.keys import is_among
from adaptgrit.dataset.tokens import Tokens
from adaptgrit.distributed.world import World
from adaptgrit.evaluation.retrieval import CUTOFF, ranking_scores
from adaptgrit.inference.search import Ranking
from adaptgrit.model.grit import GritModel, Task
from adaptgrit.model.passes import Passes
from adaptgrit.model.recomputation import PassFit
from adaptgrit.progress import Track, untracked

_DESCRIPTIONS = {"embed": "Scoring retrieval", "score": "Scoring replies"}


@dataclass(frozen=True)
class Retrieved:
    """A query, its nearest passage, and the rank of its first positive if that is within the cutoff."""

    query: Tokens
    nearest: Tokens
    rank: int | None


# The vectors of all the sequences, or their summed loss, each rank having run its share.
RunAll = Callable[[Task, list[Tokens]], torch.Tensor]


@torch.no_grad()
def evaluate(
    model: GritModel,
    world: World,
    corpus: Corpus,
    fit: dict[Task, PassFit],
    running: Callable[[Task], AbstractContextManager[None]],
    track: Track = untracked,
) -> tuple[dict[str, float], list[Retrieved]]:
    """Scores the objectives that have a fit, which are those that the run trains."""

    def run_all(task: Task, sequences: list[Tokens]) -> torch.Tensor:
        passes = Passes(model, world, task, sequences)
        (groups,) = passes.in_step(passes.own_groups(fit[task].tokens))
        with running(task):
            outputs = [passes.run(group).cpu() for group in track(groups, _DESCRIPTIONS[task], len(groups))]
        return (
            passes.join(torch.cat(outputs), groups)
            if task == "embed"
            else world.sum_(torch.stack(outputs).double().sum())
        )

    scores: dict[str, float] = {}
    retrieved: list[Retrieved] = []
    if "embed" in fit and corpus.count("pairs"):
        scores, retrieved = _score_retrieval(run_all, corpus)
    if "score" in fit and corpus.count("conversations"):
        scores["loss_gen"] = _score_replies(run_all, corpus)
    return scores, retrieved


def _score_retrieval(run_all: RunAll, corpus: Corpus) -> tuple[dict[str, float], list[Retrieved]]:
    queries: dict[int, Tokens] = {}
    passages: dict[int, Tokens] = {}
    for part in corpus.parts:
        for query, *others in map(part.store.read_example, part.pairs):
            queries[query.key] = query
            barred = is_among(np.array([passage.key for passage in others], np.uint64), corpus.barred)
            passages |= {passage.key: passage for passage in itertools.compress(others, ~barred)}
    texts = list(passages.values())
    query_vectors, vectors = run_all("embed", [*queries.values(), *texts]).split([len(queries), len(texts)])
    ranking = Ranking(len(queries), len(texts), CUTOFF)
    ranking.add_passages(query_vectors, vectors)
    numbers, top = {key: number for number, key in enumerate(passages)}, ranking.passages
    judged = [{numbers[key]: 1 for key in corpus.known_positives(query)} for query in queries]
    found = [
        Retrieved(query, texts[best[0]], next((rank for rank, n in enumerate(best, 1) if n in grades), None))
        for query, best, grades in zip(queries.values(), top.tolist(), judged, strict=True)
    ]
    return {name: float(values.mean()) for name, values in ranking_scores(top, judged).items()}, found


def _score_replies(run_all: RunAll, corpus: Corpus) -> float:
    sequences = [
        tokens for part in corpus.parts for entry in part.conversations for tokens in part.store.read_example(entry)
    ]
    return run_all("score", sequences).item() / sum(int(tokens.mask.sum()) for tokens in sequences)
