"""Scores on held-out rows. Every query is ranked against all distinct passages of those rows."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import numpy as np
import torch

from adaptgrit.dataset.corpus import Corpus, SequenceKind
from adaptgrit.dataset.keys import is_among
from adaptgrit.dataset.tokenization.tokens import Tokens
from adaptgrit.distributed.world import World
from adaptgrit.model.checkpointing import MicrobatchPlan
from adaptgrit.model.grit import GritModel, Task
from adaptgrit.objectives.microbatches import Microbatches
from adaptgrit.objectives.workload import QUERIES_PER_TILE, SEQUENCES_PER_WINDOW
from adaptgrit.progress import Track, untracked
from adaptgrit.retrieval.metrics import CUTOFF, ranking_scores
from adaptgrit.retrieval.search import Ranking

Item = TypeVar("Item")

_NUM_RETRIEVALS_SHOWN = 4


@dataclass(frozen=True)
class Retrieved:
    """A query, its nearest passage, and the rank of its first positive if that is within the cutoff."""

    query: Tokens
    nearest: Tokens
    rank: int | None


@dataclass(frozen=True)
class _Sequences:
    """Some of a corpus's sequences, which stay in their stores until they are read."""

    corpus: Corpus
    kind: SequenceKind
    # For each sequence: its part, its number in that part's store, and its key.
    parts: np.ndarray
    numbers: np.ndarray
    keys: np.ndarray

    @classmethod
    def of(cls, corpus: Corpus, kind: SequenceKind) -> Self:
        numbers = [part.sequence_numbers(kind) for part in corpus.parts]
        parts = np.repeat(np.arange(len(numbers)), [*map(len, numbers)])
        keys = np.concatenate([part.sequence_keys(kind) for part in corpus.parts])
        return cls(corpus, kind, parts, np.concatenate(numbers), keys)

    def distinct(self, without: np.ndarray | None = None) -> Self:
        """The first of each set of equal sequences, in order, except those whose keys are in the sorted `without`."""
        kept = np.sort(np.unique(self.keys, return_index=True)[1])
        if without is not None:
            kept = kept[~is_among(self.keys[kept], without)]
        return replace(self, parts=self.parts[kept], numbers=self.numbers[kept], keys=self.keys[kept])

    def __len__(self) -> int:
        return len(self.keys)

    def read(self, index: int) -> Tokens:
        return self.corpus.parts[self.parts[index]].store.read(self.numbers[index])

    def windows(self) -> Iterator[tuple[int, list[Tokens], str]]:
        """Yield each window's first index, its sequences, and a description for the progress bar."""
        firsts = range(0, len(self), SEQUENCES_PER_WINDOW)
        for number, first in enumerate(firsts, 1):
            description = f"Scoring {self.kind}" + (f", part {number} of {len(firsts)}" if len(firsts) > 1 else "")
            yield first, [*map(self.read, range(len(self))[first : first + SEQUENCES_PER_WINDOW])], description


# The vectors of all the sequences, or their summed loss, each rank having run its share. The text labels the bar.
RunAll = Callable[[Task, list[Tokens], str], torch.Tensor]


@torch.no_grad()
def evaluate(
    model: GritModel,
    world: World,
    corpus: Corpus,
    fit: dict[Task, MicrobatchPlan],
    running: Callable[[Task], AbstractContextManager[None]],
    track: Track = untracked,
) -> tuple[dict[str, float], list[Retrieved]]:
    """Scores the objectives that have a fit, which are those that the run trains.

    Returns the scores and a few retrievals to show. Sequences run a window at a time, which bounds the memory.
    """

    def run_all(task: Task, sequences: list[Tokens], description: str) -> torch.Tensor:
        passes = Microbatches(model, world, task, sequences)
        (groups,) = passes.in_step(passes.own_groups(fit[task].tokens))
        with running(task):
            outputs = [passes.run(group).cpu() for group in track(groups, description, len(groups))]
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


def evenly_spaced(items: Sequence[Item], count: int) -> list[Item]:
    return list(items[:: max(1, len(items) // count)][:count])


def _score_retrieval(run_all: RunAll, corpus: Corpus) -> tuple[dict[str, float], list[Retrieved]]:
    queries = _Sequences.of(corpus, "queries").distinct()
    passages = _Sequences.of(corpus, "passages").distinct(without=corpus.barred)
    top = _rank(run_all, queries, passages)
    order = passages.keys.argsort()
    ordered = passages.keys[order]

    def grades_of(row: int) -> dict[int, int]:
        return dict.fromkeys(order[corpus.find_positives(queries.keys[row], ordered)].tolist(), 1)

    shown = []
    for row in evenly_spaced(range(len(queries)), _NUM_RETRIEVALS_SHOWN):
        grades = grades_of(row)
        rank = next((rank for rank, number in enumerate(top[row], 1) if number in grades), None)
        shown.append(Retrieved(queries.read(row), passages.read(top[row, 0]), rank))
    scores = ranking_scores(top, map(grades_of, range(len(queries))))
    return {name: float(values.mean()) for name, values in scores.items()}, shown


def _rank(run_all: RunAll, queries: _Sequences, passages: _Sequences) -> np.ndarray:
    """The numbers of each query's nearest passages. A window's passage vectors are dropped once they are ranked."""
    query_tiles = [
        (first + offset, tile)
        for first, window, description in queries.windows()
        for offset, tile in zip(
            itertools.count(0, QUERIES_PER_TILE), run_all("embed", window, description).split(QUERIES_PER_TILE)
        )
    ]
    ranking = Ranking(len(queries), len(passages), CUTOFF)
    for first_passage, window, description in passages.windows():
        vectors = run_all("embed", window, description)
        for first_query, tile in query_tiles:
            ranking.add_scores(tile @ vectors.T, first_query, first_passage)
        del vectors
    return ranking.passages


def _score_replies(run_all: RunAll, corpus: Corpus) -> float:
    loss, num_supervised = 0.0, 0
    for _, window, description in _Sequences.of(corpus, "conversations").windows():
        loss += run_all("score", window, description).item()
        num_supervised += sum(int(tokens.mask.sum()) for tokens in window)
    return loss / num_supervised
