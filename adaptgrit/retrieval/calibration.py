"""What held-out questions say about a model's search: whether to rerank, and below which score to abstain.

A question's match score is that of its best candidate: the late-interaction score plus a multiple of the word coverage.
Its confidence is the conformal p-value of that score among those of held-out questions that have an answer. Abstaining
at a confidence of at most p thus refuses no more than the share p of such questions, on average over calibrations.
"""

import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from adaptgrit.retrieval.content_words import asked_stems, stems_by_sentence
from adaptgrit.retrieval.late_interaction import rerank
from adaptgrit.retrieval.metrics import CUTOFF, Grades, ranking_scores
from adaptgrit.utils.errors import InputError, summarise
from adaptgrit.utils.results import DEFAULT_WRONG_ABSTENTION, MODEL_WRITTEN_MARGIN, questions_needed

# More questions would move the threshold by little.
MAX_CALIBRATION_QUESTIONS = 500
# The weights of word coverage that a fit chooses from. The first of those that do best is taken.
_COVERAGE_WEIGHTS = (1.0, 0.5, 0.25, 0.1, 0.0)
# A gain of this many standard errors is beyond chance, by a one-sided test at 5%.
_SIGNIFICANT = 1.645
# A corpus has outgrown a calibration if it has this many times its passages.
_MAX_GROWTH = 20
# Parts of one data set lay within 0.1 of each other, and medical abstracts 0.24 to 0.47 from Wikipedia.
_MAX_SUBJECT_SHIFT = 0.2
# The mean vector of fewer passages says little about a subject, and too much about each of them.
_FEWEST_PASSAGES_FOR_A_MEAN = 10


@dataclass
class CorpusMean:
    """The number of a corpus's passages, and the mean of their unit vectors, which stands for its subject."""

    num_passages: int = 0
    vector: np.ndarray | None = None

    def adding(self, chunks: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
        """Yield chunks of vectors as they are, and take each into the mean."""
        for chunk in chunks:
            earlier = 0 if self.vector is None else self.vector * self.num_passages
            self.num_passages += len(chunk)
            self.vector = (earlier + chunk.sum(0).cpu().numpy()) / self.num_passages
            yield chunk

    def shift_to(self, other: "CorpusMean") -> float:
        """Return the squared distance between the means, less what chance explains, over this corpus's variance.

        It is 0 if it cannot be told, as when one side's vectors are truncated.
        """
        counts = np.array([self.num_passages, other.num_passages])
        if self.vector is None or other.vector is None or self.vector.shape != other.vector.shape:
            return 0.0
        if counts.min() < _FEWEST_PASSAGES_FOR_A_MEAN:
            return 0.0
        variances = 1 - np.square([self.vector, other.vector]).sum(1)
        excess = np.square(self.vector - other.vector).sum() - (variances / (counts - 1)).sum()
        return float(excess / max(variances[0], 1e-6))


@dataclass(frozen=True)
class Calibration:
    """The result of `fit_calibration`, as a checkpoint and a merged folder store it."""

    # The sorted match scores of the held-out questions, with their own passages in the corpus and without.
    answerable: list[float]
    unanswerable: list[float]
    coverage_weight: float
    # What reranking added to their nDCG@10, and the standard error of that.
    rerank_gain: float
    rerank_error: float
    corpus: CorpusMean
    # The `search_settings` of the model that was calibrated.
    settings: dict[str, Any]
    is_model_written: bool = False

    @property
    def favours_reranking(self) -> bool | None:
        """Whether the held-out questions show that reranking helps, or None if its gain is within their noise."""
        return None if abs(self.rerank_gain) <= _SIGNIFICANT * self.rerank_error else self.rerank_gain > 0

    def has_questions_for(self, wrong_abstention: float) -> bool:
        return len(self.answerable) >= questions_needed(wrong_abstention, self.is_model_written)

    def confidence(self, late_scores: np.ndarray, coverage: np.ndarray) -> float:
        """Return the share of answerable questions that match no better than one with these candidates."""
        return float(self._confidences(np.max(late_scores + self.coverage_weight * coverage)))

    def right_abstention(self, wrong_abstention: float) -> float:
        """Return the share of the held-out questions that would be refused if their passages were missing."""
        return float(np.mean(self._confidences(self.unanswerable) <= wrong_abstention))

    def _confidences(self, scores: Any) -> np.ndarray:
        shares = (1 + np.searchsorted(self.answerable, scores, side="right")) / (1 + len(self.answerable))
        return np.minimum(1, MODEL_WRITTEN_MARGIN * shares) if self.is_model_written else shares

    def reasons_to_refit(self, corpus: CorpusMean, settings: Mapping[str, Any]) -> list[str]:
        """Return the ways in which a search differs from the one that was calibrated, as clauses."""
        reasons = [f"the {name} has changed" for name, value in self.settings.items() if settings.get(name) != value]
        if corpus.num_passages > _MAX_GROWTH * self.corpus.num_passages:
            reasons.append(f"the corpus has {corpus.num_passages:,} passages and not {self.corpus.num_passages:,}")
        if self.corpus.shift_to(corpus) > _MAX_SUBJECT_SHIFT:
            reasons.append("the corpus is on another subject")
        return reasons

    def summary(self) -> dict[str, Any]:
        """Return the figures that results show. Those of abstention are None if the questions are too few for it."""
        abstains = self.has_questions_for(DEFAULT_WRONG_ABSTENTION)
        return {
            "num_questions": len(self.answerable),
            "num_passages": self.corpus.num_passages,
            "model_written": self.is_model_written,
            "rerank_gain": self.rerank_gain,
            "rerank_error": self.rerank_error,
            "favours_reranking": self.favours_reranking,
            "wrong_abstention": DEFAULT_WRONG_ABSTENTION if abstains else None,
            "right_abstention": self.right_abstention(DEFAULT_WRONG_ABSTENTION) if abstains else None,
        }

    def dumps(self) -> str:
        mean = self.corpus.vector if self.corpus.num_passages >= _FEWEST_PASSAGES_FOR_A_MEAN else None
        content = {
            "answerable": self.answerable,
            "unanswerable": self.unanswerable,
            "coverage_weight": self.coverage_weight,
            "rerank_gain": self.rerank_gain,
            "rerank_error": self.rerank_error,
            "num_passages": self.corpus.num_passages,
            "mean_vector": None if mean is None else mean.astype(float).round(5).tolist(),
            "settings": self.settings,
            "model_written": self.is_model_written,
        }
        return json.dumps(content) + "\n"

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Return None if there is no such file."""
        if not path.is_file():
            return None
        try:
            content = json.loads(path.read_bytes())
            mean = content["mean_vector"] and np.array(content["mean_vector"], float)
            return cls(
                sorted(map(float, content["answerable"])),
                sorted(map(float, content["unanswerable"])),
                float(content["coverage_weight"]),
                float(content["rerank_gain"]),
                float(content["rerank_error"]),
                CorpusMean(int(content["num_passages"]), mean),
                dict(content["settings"]),
                bool(content["model_written"]),
            )
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{path} is damaged ({summarise(error)}).\nRemove it, and run `adaptgrit eval --calibrate`."
            ) from None


def word_coverage(question: str, passages: Sequence[list[set[str]]]) -> np.ndarray:
    """Return the share of a question's content words that each candidate has, given their `stems_by_sentence`.

    That is the mean of the share in the whole passage and the share in its best sentence. A word weighs the logarithm
    of how rare it is among the candidates, so one that all of them have counts for almost nothing.
    """
    words = sorted(asked_stems(question))
    if not words:
        return np.zeros(len(passages))
    by_sentence = [np.array([[word in stems for word in words] for stems in passage]) for passage in passages]
    by_passage = np.array([each.any(0) for each in by_sentence])
    weights = np.log((len(passages) + 1) / np.maximum(by_passage.sum(0), 1))
    in_best_sentence = np.array([(each @ weights).max() for each in by_sentence])
    return (by_passage @ weights + in_best_sentence) / (2 * weights.sum())


@dataclass(frozen=True)
class JudgedQuestion:
    """A held-out question, the indices of its nearest passages by cosine, and their late-interaction scores."""

    text: str
    grades: Grades
    candidates: np.ndarray
    late_scores: np.ndarray


def choose_questions(num_queries: int, is_usable: Callable[[int], bool]) -> list[int]:
    """Return the indices of the queries to calibrate on: all that are usable or, if those are too many, a sample."""
    shuffled = np.random.RandomState(0).permutation(num_queries).tolist()
    return sorted(itertools.islice(filter(is_usable, shuffled), MAX_CALIBRATION_QUESTIONS))


def fit_calibration(
    questions: Sequence[JudgedQuestion],
    text_of: Callable[[int], str],
    corpus: CorpusMean,
    settings: dict[str, Any],
    is_model_written: bool = False,
) -> Calibration | None:
    """Return the calibration, or None if there are fewer than two questions.

    Args:
        questions: Single questions that the model was not trained on, and that the corpus answers.
        text_of: Returns the text of the passage at an index.
        corpus: Describes all the passages that were searched.
        settings: The model's `search_settings`.
        is_model_written: Whether `synthesize` wrote the questions.
    """
    if len(questions) < 2:
        return None
    stems = cache(lambda index: stems_by_sentence(text_of(index)))
    weights = np.array(_COVERAGE_WEIGHTS)[:, None]

    def match_scores(question: JudgedQuestion, is_kept: np.ndarray) -> np.ndarray:
        """Return the question's match score under each weight, among some of its candidates."""
        if not is_kept.any():
            return np.full(len(weights), -1.0)
        coverage = word_coverage(question.text, [stems(index) for index in question.candidates[is_kept].tolist()])
        return (question.late_scores[is_kept] + weights * coverage).max(1)

    is_wrong = [np.array([each.grades.get(index, 0) <= 0 for index in each.candidates.tolist()]) for each in questions]
    answerable = np.array([match_scores(each, np.ones(len(each.candidates), bool)) for each in questions])
    unanswerable = np.array([*map(match_scores, questions, is_wrong)])
    # The area under the ROC curve.
    best = int((answerable[:, None] > unanswerable[None]).mean((0, 1)).argmax())
    gains = _rerank_gains(questions)
    return Calibration(
        answerable=sorted(answerable[:, best].round(5).tolist()),
        unanswerable=sorted(unanswerable[:, best].round(5).tolist()),
        coverage_weight=_COVERAGE_WEIGHTS[best],
        rerank_gain=float(gains.mean()),
        rerank_error=float(gains.std(ddof=1) / math.sqrt(len(gains))),
        corpus=corpus,
        settings=settings,
        is_model_written=is_model_written,
    )


def _rerank_gains(questions: Sequence[JudgedQuestion]) -> np.ndarray:
    """Return what reranking adds to each question's nDCG@10."""
    plain = [question.candidates for question in questions]
    reranked = rerank(plain, [question.late_scores for question in questions])

    def ndcg(rankings: Sequence[np.ndarray]) -> np.ndarray:
        top = np.array([np.pad(each, (0, CUTOFF), constant_values=-1)[:CUTOFF] for each in rankings])
        return ranking_scores(top, [question.grades for question in questions])["ndcg@10"]

    return ndcg(reranked) - ndcg(plain)
