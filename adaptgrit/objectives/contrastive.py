"""The contrastive objective: each query must be nearer to its positive than to the batch's other passages."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from types import MappingProxyType
from typing import Any

import numpy as np
import torch

from adaptgrit.config.settings import TrainConfig
from adaptgrit.dataset.corpus import Corpus, distinct
from adaptgrit.dataset.samplers import PairSampler, RetrievalBatch, TeacherScores
from adaptgrit.dataset.tokens import Tokens
from adaptgrit.objectives.base import Evaluation, HeldOutSize, Objective, StepSize
from adaptgrit.objectives.contrastive_loss import contrastive_loss, distillation_loss, queries_per_tile
from adaptgrit.objectives.evaluator import (
    EvalRunner,
    HeldOutSequences,
    NearestPassages,
    Score,
    evenly_spaced,
    rank_by_vectors,
    score_ranking,
)
from adaptgrit.objectives.runner import TrainRunner
from adaptgrit.retrieval.calibration import CorpusMean
from adaptgrit.retrieval.metrics import CUTOFF, RANK_DEPTH, Grades, rank_of_row
from adaptgrit.retrieval.search import Ranking
from adaptgrit.system.distributed import World
from adaptgrit.system.meta_device import META, MemoryTrace

_NUM_RETRIEVALS_SHOWN = 4
# The weight of the spans in the loss. With more, the single vector did worse on real questions.
_SPANS_SHARE = 0.5
# For planning without data.
_TOKENS_PER_SPAN = 32
# Tiles of the similarity matrix are alike, and a batch of a million has a quarter of a million.
_MAX_TILES_TRACED = 64
# Masks are real arrays even in a trace, so the cost of more passages is scaled from that of this many.
_MAX_PASSAGES_TRACED = 2**24


@dataclass(frozen=True)
class Retrieved:
    """A held-out query, its nearest passage, and the rank of its first positive if that is within the cutoff."""

    query: Tokens
    nearest: Tokens
    rank: int | None


@dataclass(frozen=True)
class HeldOutSearch:
    """A corpus's distinct queries, and the distinct passages to rank for them. `order` sorts the passages' keys."""

    queries: HeldOutSequences
    passages: HeldOutSequences
    order: np.ndarray
    sorted_keys: np.ndarray

    def grades_of(self, row: int) -> Grades:
        found = self.queries.corpus.find_positives(self.queries.keys[row], self.sorted_keys)
        return dict.fromkeys(self.order[found].tolist(), 1)

    def results_by_row(self, top: np.ndarray, scores: Mapping[str, Score]) -> Iterator[dict[str, Any]]:
        """Yield each pair's result, from the indices of each query's best passages and each query's `scores`."""
        number_of = {key: number for number, key in enumerate(self.queries.keys.tolist())}
        relevant = cache(self.grades_of)
        for part in self.queries.corpus.parts:
            for entry in part.pairs:
                first = entry["first"]
                keys = part.store.sequences["key"][first : first + 1 + entry["num_positives"]]
                query, own = number_of[int(keys[0])], self.order[self.sorted_keys.searchsorted(keys[1:])]
                rank, rival = rank_of_row(top[query].tolist(), own.tolist(), relevant(query))
                yield {
                    **part.locate(entry),
                    "query": part.store.read(first),
                    "rank": rank,
                    "beaten_by": None if rival is None else self.passages.read(rival),
                    **{name: float(score.sums[query]) for name, score in scores.items()},
                }


def held_out_search(corpus: Corpus) -> HeldOutSearch:
    passages = HeldOutSequences.of(corpus, "passages").distinct(excluded=corpus.excluded_negatives)
    order = passages.keys.argsort()
    return HeldOutSearch(HeldOutSequences.of(corpus, "queries").distinct(), passages, order, passages.keys[order])


class Contrastive(Objective):
    name = "contrastive"
    seed_word = "embed"
    loss_name = "loss_emb"
    title = "Contrastive loss"
    task = "embed"
    sequence_kinds = ("queries", "passages")
    length_flags = ("query_max_len", "passage_max_len")
    metric_titles = MappingProxyType({"ndcg@10": "nDCG@10", "recall@10": "Recall@10", "mrr@10": "MRR@10"})
    charted_metrics = ("ndcg@10",)

    def __init__(self, config: TrainConfig) -> None:
        super().__init__(config)
        self._traced_bytes = cache(self._trace_loss)

    @property
    def is_enabled(self) -> bool:
        return self.config.objective.embeds

    def sampler(self, corpus: Corpus) -> PairSampler:
        return PairSampler(corpus, self.config)

    def backward(self, runner: TrainRunner, batch: RetrievalBatch) -> torch.Tensor:
        def loss_of(vectors: torch.Tensor) -> torch.Tensor:
            queries, spans, passages = vectors.split([len(batch.queries), len(batch.spans), len(batch.passages)])
            loss = self._loss(queries, passages, batch.positives, batch.masked, batch.teacher)
            if not batch.spans:
                return loss
            # A few long passages among short ones do not get the whole weight.
            share = _SPANS_SHARE * len(set(batch.span_positives)) / len(passages)
            return (1 - share) * loss + share * self._loss(spans, passages, batch.span_positives, [], None)

        return runner.backward_embedding_loss(batch.sequences, loss_of)

    def _loss(
        self,
        queries: torch.Tensor,
        passages: torch.Tensor,
        positives: list[int],
        masked: list[tuple[int, np.ndarray]],
        teacher: TeacherScores | None,
    ) -> torch.Tensor:
        """Return InfoNCE plus any distillation loss, which needs the same vectors and so no further forward pass."""
        options, dims = self.config.objective, self.config.objective.matryoshka_dims
        loss = contrastive_loss(queries, passages, positives, options.temperature, masked=masked, dims=dims)
        if teacher is None:
            return loss
        divergence = distillation_loss(
            queries, passages, teacher, options.temperature, options.teacher_temperature, dims
        )
        return loss + options.distill_weight * divergence

    def assumed_step_size(self) -> StepSize:
        batch = self.config.batch
        num_passages = batch.pairs_per_step * self.config.objective.train_group_size
        num_tokens = batch.pairs_per_step * batch.query_max_len + num_passages * batch.passage_max_len
        num_spans = num_passages * (self.config.objective.spans_per_passage or 0)
        num_tokens += num_spans * min(batch.query_max_len, _TOKENS_PER_SPAN)
        counts = batch.pairs_per_step + num_spans, num_passages
        return StepSize(max(batch.query_max_len, batch.passage_max_len), num_tokens, counts)

    def loss_bytes(self, load: StepSize, hidden_size: int) -> int:
        return self._traced_bytes(*load.counts, hidden_size)

    def held_out_size(self, corpus: Corpus) -> HeldOutSize | None:
        if not (load := super().held_out_size(corpus)):
            return None
        queries = distinct(np.concatenate([part.sequence_keys("queries") for part in corpus.parts]))
        return dataclasses.replace(load, num_queries=len(queries))

    def evaluate(self, runner: EvalRunner, corpus: Corpus) -> Evaluation:
        """Rank all distinct held-out passages for each distinct held-out query."""
        if not corpus.count("pairs"):
            return Evaluation()
        search = held_out_search(corpus)
        queries, passages, grades_of = search.queries, search.passages, search.grades_of
        ranking, mean = Ranking(len(queries), len(passages), RANK_DEPTH), CorpusMean()
        passage_vectors = mean.adding(map(runner.embed_window, passages.windows()))
        rank_by_vectors(map(runner.embed_window, queries.windows()), passage_vectors, {None: ranking})
        deep = ranking.passages
        top = deep[:, :CUTOFF]

        def example(row: int) -> Retrieved:
            grades = grades_of(row)
            rank = next((rank for rank, number in enumerate(top[row], 1) if number in grades), None)
            return Retrieved(queries.read(row), passages.read(top[row, 0]), rank)

        rows = range(len(queries))
        examples = [example(row) for row in evenly_spaced(rows, _NUM_RETRIEVALS_SHOWN)]
        scores = score_ranking(top, map(grades_of, rows))
        return Evaluation(scores, examples, partial(search.results_by_row, deep, scores), NearestPassages(deep, mean))

    @classmethod
    def checkpoint_score(cls, scores: Mapping[str, float], first_scores: Mapping[str, float]) -> float:
        return scores.get("ndcg@10", 0.0)

    def _trace_loss(self, num_queries: int, num_passages: int, hidden_size: int) -> int:
        """Return the peak of a step's vectors, their gradients and the loss, by running it on the meta device."""
        num_vectors, num_passages = num_queries + num_passages, min(num_passages, _MAX_PASSAGES_TRACED)
        num_traced = min(num_queries, _MAX_TILES_TRACED * queries_per_tile(num_passages))
        teacher, shape = None, (num_traced, self.config.objective.train_group_size)
        if self.config.objective.distill_weight:
            teacher = TeacherScores(np.zeros(shape, np.float32), np.zeros(shape, np.int64), np.arange(num_traced))
        with torch.enable_grad(), MemoryTrace() as trace:
            vectors = torch.empty(num_traced + num_passages, hidden_size, device=META, requires_grad=True)
            joined = World().join_rows(torch.cat([vectors]), torch.arange(len(vectors), device=META), len(vectors))
            queries, passages = joined.split([num_traced, num_passages])
            # Any tile may have a mask.
            masked = [(row, np.zeros(1, np.int32)) for row in range(0, num_traced, queries_per_tile(num_passages))]
            self._loss(queries, passages, [0] * num_traced, masked, teacher).backward()
        # Each vector that was left out takes no more than the mean of those that were traced.
        return trace.peak * num_vectors // len(vectors)
