"""Evaluates answers end to end: each question is put to a corpus as `ask` would, and the reply is scored."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from adaptgrit.config.commands import EvalConfig, SamplingConfig
from adaptgrit.dataset.answer_prompt import NO_ANSWER, cited_numbers, is_abstention
from adaptgrit.evaluation.replies import generate_answers
from adaptgrit.inference.engine import Engine
from adaptgrit.inference.opening import OpenModel
from adaptgrit.objectives.evaluator import Score
from adaptgrit.rag import asking
from adaptgrit.rag.index import SearchCorpus
from adaptgrit.rag.search import SearchSettings
from adaptgrit.scoring.scorers import score_answer


@dataclass(frozen=True)
class Question:
    """`evidence` has the texts of the corpus's passages that answer it. Without any, the right reply abstains."""

    text: str
    answers: tuple[str, ...]
    evidence: frozenset[str]


@dataclass(frozen=True)
class CorpusQuestions:
    """Questions, and the corpus that they are put to as `ask` would."""

    questions: list[Question]
    corpus: SearchCorpus
    are_documents: bool

    def settings_for(self, opened: OpenModel, config: EvalConfig) -> SearchSettings:
        """Return how the model will search. Raise `InputError` if its context is too small for a question's sources."""
        sampling = SamplingConfig(config.max_new_tokens)
        for question in self.questions:
            asking.tokens_per_source(opened, question.text, sampling, config.sources.num_sources, len(self.corpus))
        return SearchSettings.of(config.sources, opened, self.corpus, self.are_documents)

    def evaluate(
        self, engine: Engine, settings: SearchSettings, max_new_tokens: int
    ) -> tuple[dict[str, Score], list[str]]:
        """Return the scores, and the reply to each question."""
        retriever = asking.Retriever(engine, self.corpus, settings)
        asked = [asking.Question(question.text) for question in self.questions]
        prepared = retriever.prepare_all(asked, SamplingConfig(max_new_tokens), settings)
        prompts = [prompt for found, prompt in prepared if not found.abstains]
        generated = iter(generate_answers(engine, prompts, max_new_tokens))
        replies = [NO_ANSWER if found.abstains else next(generated) for found, _ in prepared]
        shown = [[source.passage.text.text for source in found.sources] for found, _ in prepared]
        return score_answers(self.questions, replies, shown), replies


def score_answers(
    questions: Sequence[Question], replies: Sequence[str], sources: Sequence[Sequence[str]]
) -> dict[str, Score]:
    """Return each metric over the questions that it applies to. An abstention on an answerable question scores 0."""
    values: dict[str, list[float]] = {}
    for question, reply, shown in zip(questions, replies, sources, strict=True):
        abstains = is_abstention(reply)
        scores = {"right_abstention": float(abstains)}
        if question.evidence:
            cited = {shown[number - 1] if 0 < number <= len(shown) else "" for number in cited_numbers(reply)}
            scores = {
                **score_answer(reply, question.answers),
                "right_citation": float(bool(cited) and cited <= question.evidence),
                "wrong_abstention": float(abstains),
            }
        for name, value in scores.items():
            values.setdefault(name, []).append(value)
    return {name: Score.mean_of(np.array(each)) for name, each in values.items()}
