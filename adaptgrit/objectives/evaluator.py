"""The one evaluator, for validation during training and for `adaptgrit eval`. It keeps a score for each example.

Sequences come a window at a time, which bounds the memory whatever their number.
"""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol, Self, TypeVar

import numpy as np
import torch

from adaptgrit.dataset.corpus import Corpus, SequenceKind, is_among
from adaptgrit.dataset.examples import Text
from adaptgrit.dataset.reading import Passage
from adaptgrit.dataset.tokens import Tokens
from adaptgrit.model.grit import truncate_vectors
from adaptgrit.retrieval.calibration import CorpusMean
from adaptgrit.retrieval.metrics import CUTOFF, Grades, ranking_scores
from adaptgrit.retrieval.search import Ranking
from adaptgrit.system.devices import CPU

_NUM_RESAMPLES = 1000
# This many queries are ranked against a window of passages at a time.
QUERIES_PER_TILE = 512
Item = TypeVar("Item")
SEQUENCES_PER_WINDOW = 2048
# Calibration holds the token states of this many texts at a time.
TEXTS_WITH_STATES = 32


@dataclass(frozen=True)
class Score:
    """A metric with its value for each example. An example's weight is 1 or, for a loss, its number of tokens."""

    sums: np.ndarray
    weights: np.ndarray

    @classmethod
    def mean_of(cls, values: np.ndarray) -> "Score":
        return cls(values, np.ones(len(values)))

    @classmethod
    def concatenate(cls, scores: Sequence["Score"]) -> "Score":
        return cls(np.concatenate([each.sums for each in scores]), np.concatenate([each.weights for each in scores]))

    def grouped(self, sizes: Sequence[int]) -> "Score":
        """Join consecutive examples into groups of these sizes, such as the sequences of each conversation."""
        groups = np.repeat(np.arange(len(sizes)), sizes)
        return Score(np.bincount(groups, self.sums, len(sizes)), np.bincount(groups, self.weights, len(sizes)))

    @property
    def value(self) -> float:
        return self.on(slice(None))

    def on(self, examples: np.ndarray | slice) -> float:
        """Return the metric on some of the examples, which may repeat."""
        return float(self.sums[examples].sum() / max(1, self.weights[examples].sum()))

    @cached_property
    def resampled(self) -> np.ndarray:
        """The metric on bootstrap resamples. Scores of as many examples draw the same ones, so differences pair up."""
        generator, count = np.random.RandomState(0), len(self.sums)
        draws = (generator.randint(count, size=count) for _ in range(_NUM_RESAMPLES))
        return np.array([self.on(draw) for draw in draws])


def interval(resampled: np.ndarray) -> list[float]:
    """Return the bounds of the central 95% of the resampled values."""
    return np.percentile(resampled, [2.5, 97.5]).tolist()


def compare_scores(scores: Mapping[str, Score], reference: Mapping[str, Score]) -> dict[str, Any]:
    """Return `scores` minus `reference`, with paired intervals, for each metric that both have on the same examples."""
    shared = [name for name in scores if reference.get(name, scores[name]) is not scores[name]]
    return {
        "differences": {name: scores[name].value - reference[name].value for name in shared},
        "difference_intervals": {name: interval(scores[name].resampled - reference[name].resampled) for name in shared},
    }


@dataclass(frozen=True)
class Window:
    """Sequences that are held and run together, and the label of their progress bar if they get one."""

    sequences: list[Tokens]
    description: str | None = None

    @property
    def bar_label(self) -> str | None:
        """The bar counts micro-batches, and says so, since a reader would take the count for one of rows."""
        return self.description and f"{self.description}, in batches"


class EvalRunner(Protocol):
    """Runs a model without gradients. Results are on the CPU, in the order of the sequences."""

    def embed_window(self, window: Window) -> torch.Tensor:
        """Return an fp32 unit vector for each sequence."""

    def window_losses(self, window: Window) -> torch.Tensor:
        """Return each sequence's cross-entropy, summed over its supervised tokens, in fp64."""


@dataclass(frozen=True)
class NearestPassages:
    """The indices of each held-out query's nearest passages, best first, and the corpus that they were found in."""

    indices: np.ndarray
    corpus: CorpusMean


def rank_by_vectors(
    queries: Iterable[torch.Tensor],
    passages: Iterable[torch.Tensor],
    rankings: Mapping[int | None, Ranking],
    device: torch.device = CPU,
) -> None:
    """Fill each ranking by cosine, with the vectors truncated to the size that is its key. None keeps them whole.

    Unit vectors come a window at a time. The queries' are held on `device`, and the passages' are dropped once ranked.
    """
    tiles = [tile.to(device) for window in queries for tile in window.split(QUERIES_PER_TILE)]
    tiles_by_dim = {dim: [truncate_vectors(tile, dim) for tile in tiles] for dim in rankings}
    first_passage = 0
    for window in passages:
        vectors = window.to(device)
        for dim, ranking in rankings.items():
            _rank_window(ranking, tiles_by_dim[dim], truncate_vectors(vectors, dim), first_passage)
        first_passage += len(vectors)
        del vectors, window


def score_ranking(top: np.ndarray, judgements: Iterable[Grades]) -> dict[str, Score]:
    """Return nDCG, recall and MRR for each query, from the indices of its best passages."""
    return {name: Score.mean_of(per_query) for name, per_query in ranking_scores(top, judgements).items()}


def evaluate_loss(runner: EvalRunner, windows: Iterable[Window]) -> Score:
    """Return the mean loss of the supervised tokens, with each sequence's sum and number of tokens."""
    sums, counts = [], []
    for window in windows:
        sums.append(runner.window_losses(window).numpy())
        counts.append(np.array([tokens.mask.sum() for tokens in window.sequences]))
    return Score(np.concatenate(sums), np.concatenate(counts))


def _rank_window(ranking: Ranking, query_tiles: list[torch.Tensor], passages: torch.Tensor, first_passage: int) -> None:
    first_query = 0
    for tile in query_tiles:
        ranking.add_scores(tile @ passages.T, first_query, first_passage)
        first_query += len(tile)


@dataclass(frozen=True)
class HeldOutSequences:
    """Some of a corpus's sequences, which stay in their stores until they are read."""

    corpus: Corpus
    kind: SequenceKind
    # For each sequence: its part, its number in that part's store, and its key, which is a hash of its tokens.
    parts: np.ndarray
    numbers: np.ndarray
    keys: np.ndarray

    @classmethod
    def of(cls, corpus: Corpus, kind: SequenceKind) -> Self:
        numbers = [part.sequence_numbers(kind) for part in corpus.parts]
        parts = np.repeat(np.arange(len(numbers)), [*map(len, numbers)])
        keys = np.concatenate([part.sequence_keys(kind) for part in corpus.parts])
        return cls(corpus, kind, parts, np.concatenate(numbers), keys)

    def distinct(self, excluded: np.ndarray | None = None) -> Self:
        """Keep the first of each set of equal sequences, in order, unless its key is in the sorted `excluded`."""
        kept = np.sort(np.unique(self.keys, return_index=True)[1])
        if excluded is not None:
            kept = kept[~is_among(self.keys[kept], excluded)]
        return replace(self, parts=self.parts[kept], numbers=self.numbers[kept], keys=self.keys[kept])

    def __len__(self) -> int:
        return len(self.keys)

    def read(self, index: int) -> Tokens:
        return self.corpus.parts[self.parts[index]].store.read(self.numbers[index])

    def windows(self) -> Iterator[Window]:
        firsts = range(0, len(self), SEQUENCES_PER_WINDOW)
        for number, first in enumerate(firsts, 1):
            description = f"Evaluating {self.kind}" + (f", part {number} of {len(firsts)}" if len(firsts) > 1 else "")
            yield Window([*map(self.read, range(len(self))[first : first + SEQUENCES_PER_WINDOW])], description)


def evenly_spaced(items: Sequence[Item], count: int) -> list[Item]:
    count = min(count, len(items))
    return [items[number * len(items) // count] for number in range(count)]


@dataclass(frozen=True)
class JudgedRow:
    """A row of the data: its file, line and number, the index of its query, and those of its own positives."""

    location: dict[str, Any]
    query: int
    positives: Container[int]


@dataclass(frozen=True)
class Collection:
    """Queries, the passages to rank for them, and relevance judgements (qrels).

    `judged` has one entry per query, and `ids` one per passage.
    """

    queries: list[Text]
    judged: list[Grades]
    passages: list[Text]
    ids: list[str]
    # By query, the passage that is the query itself, and so is no result.
    own_passages: dict[int, int] = field(default_factory=dict)
    rows: list[JudgedRow] = field(default_factory=list)
    # The same passages with their files, if they are those of --corpus.
    corpus: Sequence[Passage] = ()

    def new_ranking(self, depth: int = CUTOFF) -> Ranking:
        """Return an empty ranking for these queries. As in trec_eval, a tie goes to the id that sorts last."""
        order = sorted(range(len(self.ids)), key=self.ids.__getitem__)
        return Ranking(len(self.queries), len(self.passages), depth + bool(self.own_passages), np.argsort(order))

    def score(self, ranking: Ranking) -> dict[str, Score]:
        """Return nDCG, recall and MRR for each query, from a filled `new_ranking`."""
        return self.score_top(ranking.passages)

    def score_top(self, top: np.ndarray) -> dict[str, Score]:
        """Do what `score` does, from the indices of each query's best passages."""
        for query, own in self.own_passages.items():
            others = top[query][top[query] != own]
            # No passage has the index -1, so it is never relevant.
            top[query] = np.pad(others, (0, top.shape[1] - len(others)), constant_values=-1)
        return score_ranking(top[:, :CUTOFF], self.judged)
