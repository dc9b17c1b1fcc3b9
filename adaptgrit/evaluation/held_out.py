"""Scores on held-out rows. Every query is ranked against all distinct passages of those rows."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np
import torch

from adaptgrit.dataset.corpus import Corpus
from adaptgrit.dataset.tokens import Tokens
from adaptgrit.distributed.world import World
from adaptgrit.model.grit import GritModel, Task
from adaptgrit.model.passes import Passes
from adaptgrit.model.recomputation import PassFit
from adaptgrit.progress import Track, untracked

CUTOFF = 10
_DESCRIPTIONS = {"embed": "Scoring retrieval", "score": "Scoring replies"}
_QUERIES_PER_CHUNK = 256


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
) -> dict[str, float]:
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
    if "embed" in fit and corpus.count("pairs"):
        scores |= _score_retrieval(run_all, corpus)
    if "score" in fit and corpus.count("conversations"):
        scores["loss_gen"] = _score_replies(run_all, corpus)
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


def _score_retrieval(run_all: RunAll, corpus: Corpus) -> dict[str, float]:
    queries: dict[int, Tokens] = {}
    passages: dict[int, Tokens] = {}
    for part in corpus.parts:
        for query, *others in map(part.store.read_example, part.pairs):
            queries[query.key] = query
            passages |= {passage.key: passage for passage in others}
    vectors = run_all("embed", [*queries.values(), *passages.values()])
    chunks = vectors[: len(queries)].split(_QUERIES_PER_CHUNK)
    depth = min(CUTOFF, len(passages))
    top = torch.cat([(chunk @ vectors[len(queries) :].T).topk(depth).indices for chunk in chunks]).tolist()
    keys, relevant = list(passages), [set(corpus.known_positives(key)) for key in queries]
    hits = [[keys[index] in matches for index in indices] for indices, matches in zip(top, relevant, strict=True)]
    return ranking_scores(np.array(hits), np.array([len(matches) for matches in relevant]))


def _score_replies(run_all: RunAll, corpus: Corpus) -> float:
    sequences = [
        tokens for part in corpus.parts for entry in part.conversations for tokens in part.store.read_example(entry)
    ]
    return run_all("score", sequences).item() / sum(int(tokens.mask.sum()) for tokens in sequences)
