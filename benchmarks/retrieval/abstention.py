"""Right and wrong abstention on test questions, which no calibration has seen, and the check of citations."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import adaptgrit
from adaptgrit.config.commands import Retrieval, SourcesConfig
from adaptgrit.dataset.examples import Text
from adaptgrit.dataset.readers.source import combine_fingerprints
from adaptgrit.dataset.reading import Passage
from adaptgrit.objectives.evaluator import Score, interval
from adaptgrit.rag.asking import Retriever
from adaptgrit.rag.index import SearchCorpus
from adaptgrit.rag.search import SearchSettings
from adaptgrit.rag.support import supported_citations
from benchmarks.data import Rows, read_test_rows
from benchmarks.harness import read_rows
from benchmarks.retrieval.quality import passages_of, write_corpus

_RATES = (0.05, 0.1)
_SENTENCE_BREAK = re.compile(r"(?<=[.!?])\s+(?=[A-Z])")
_NUM_ABSTRACTS_CUT = 150


class Asker:
    """Searches as `ask` does, with the merge of one of the runs."""

    def __init__(self, folder: Path, name: str) -> None:
        self.engine, self._folder = adaptgrit.load(folder / name / "merged")._engine, folder
        self.reasons_to_refit: list[str] | None = None

    def retriever(self, texts: Sequence[str], **flags: Any) -> Retriever:
        path = write_corpus(self._folder / f"{combine_fingerprints(*texts)}.corpus.jsonl", list(texts))
        corpus = SearchCorpus(path.name, [Passage("", Text(text), path=path) for text in texts])
        return Retriever(
            self.engine, corpus, SearchSettings.of(SourcesConfig(**flags), self.engine.opened, corpus, False)
        )

    def confidences(self, rows: Rows, texts: Sequence[str], retrieval: Retrieval = "dense") -> np.ndarray:
        retriever = self.retriever(texts, retrieval=retrieval)
        found = retriever.search([Text(row["query"]) for row in rows], retriever.settings)
        self.reasons_to_refit = retriever.reasons_to_refit
        return np.array([each.confidence for each in found])

    def with_halves(self, rows: Rows, extra: Sequence[str] = (), retrieval: Retrieval = "dense") -> dict[str, Any]:
        """Remove every second passage, and then the others, so that each question is asked with and without its own."""
        passages, answerable, unanswerable = passages_of(rows), [], []
        for kept in (passages[::2], passages[1::2]):
            confidences = self.confidences(rows, [*kept, *extra], retrieval)
            has_answer = np.array([row["pos"][0] in kept for row in rows])
            answerable += list(confidences[has_answer])
            unanswerable += list(confidences[~has_answer])
        return {
            "passages": len(kept) + len(extra),
            "wrong": _refused(answerable),
            "right": _refused(unanswerable),
            "reasons_to_refit": self.reasons_to_refit,
        }


def measure_pubmedqa(data: Path, folder: Path) -> dict[str, Any]:
    asker, test = Asker(folder, "pubmedqa"), read_test_rows(data, "pubmedqa")
    results = _with_half_removed(asker, test)
    # An abstract's first two sentences give its subject, and none of its findings.
    passages = passages_of(test)
    cut = [" ".join(_SENTENCE_BREAK.split(text)[:2]) for text in passages[:_NUM_ABSTRACTS_CUT]]
    near_misses = asker.confidences(test[:_NUM_ABSTRACTS_CUT], cut + passages[_NUM_ABSTRACTS_CUT : len(passages) // 2])
    small = [asker.with_halves(test[first : first + 50]) for first in range(0, len(test), 50)]
    return results | {
        "near misses": _refused(near_misses),
        "25 passages": {
            kind: {rate: np.mean([each[kind][rate][0] for each in small]) for rate in _RATES}
            for kind in ("wrong", "right")
        },
        "grown": asker.with_halves(test, passages_of(read_rows(data / "pubmedqa" / "train.jsonl"))),
        "on XQuAD": asker.with_halves(read_test_rows(data, "xquad")),
    }


def measure_xquad(data: Path, folder: Path) -> dict[str, Any]:
    """A near miss lacks the sentences that quote its answer. Each round edits each passage for one of its questions."""
    asker, test = Asker(folder, "xquad"), read_test_rows(data, "xquad")
    by_passage, near_misses = _by_passage(data), []
    for number in range(3):
        rows = [own[number] for own in by_passage if len(own) > number]
        edited = [
            " ".join(each for each in _SENTENCE_BREAK.split(row["context"]) if row["answer"] not in each)
            for row in rows
        ]
        near_misses += list(asker.confidences([{"query": row["question"]} for row in rows], edited))
    return _with_half_removed(asker, test) | {
        "near misses": _refused(near_misses),
        "grown": asker.with_halves(test, passages_of(read_rows(data / "xquad" / "train.jsonl"))),
    }


def measure_citations(data: Path, _: Path) -> dict[str, Any]:
    """Return the share of citations that count as supported, for XQuAD's own answers and for wrong ones."""
    by_passage, found = _by_passage(data), dict[str, list[bool]]()
    for own, neighbours in zip(by_passage, np.roll(np.array(by_passage, object), 1), strict=True):
        for number, row in enumerate(own):
            other, neighbour = own[number - 1], neighbours[number % len(neighbours)]
            cases = {
                "its answer and its passage": (row["answer"], row["context"]),
                "its answer and the passage before": (row["answer"], neighbour["context"]),
                "an answer from the passage before": (neighbour["answer"], neighbour["context"]),
            }
            if other["answer"] != row["answer"]:
                cases["another question's answer from its passage"] = other["answer"], row["context"]
            for name, (answer, passage) in cases.items():
                is_supported = bool(supported_citations(row["question"], f"{answer} [1]", [passage]))
                found.setdefault(name, []).append(is_supported)
    return {name: round(float(np.mean(values)), 3) for name, values in found.items()}


def _by_passage(data: Path) -> list[Rows]:
    groups: dict[str, Rows] = {}
    for row in read_rows(data / "xquad" / "grounded_test.jsonl"):
        groups.setdefault(row["context"], []).append(row)
    return list(groups.values())


def _with_half_removed(asker: Asker, test: Rows) -> dict[str, Any]:
    calibration = asker.engine.opened.calibration
    return {
        "calibration": calibration.summary() | {"coverage_weight": calibration.coverage_weight},
        "dense": asker.with_halves(test),
        "hybrid": asker.with_halves(test, retrieval="hybrid"),
    }


def _refused(confidences: Any) -> dict[float, list[float]]:
    """Return the share that is refused at each stated rate, and the bounds of its interval."""
    scores = {rate: Score.mean_of(np.array(confidences) <= rate) for rate in _RATES}
    return {rate: np.round([score.value, *interval(score.resampled)], 3).tolist() for rate, score in scores.items()}
