"""Scores answers end to end: each question is put to a corpus as `ask` would, and its reply compared with the row's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from adaptgrit.config.commands import EvalConfig, SamplingConfig
from adaptgrit.dataset.answer_prompt import NO_ANSWER, cited_numbers, is_abstention, without_citations
from adaptgrit.dataset.examples import Text
from adaptgrit.evaluation.answers import answer_tokens, token_f1
from adaptgrit.evaluation.replies import generate_answers
from adaptgrit.inference.engine import Engine
from adaptgrit.inference.opening import OpenModel
from adaptgrit.objectives.evaluator import Score
from adaptgrit.rag.asking import Question as Asked
from adaptgrit.rag.asking import answer_prompt_tokens, fit_sources, tokens_per_source
from adaptgrit.rag.index import SearchCorpus, search


@dataclass(frozen=True)
class Question:
    """`evidence` has the texts of the corpus's passages that answer it. Without any, the right reply abstains."""

    text: str
    answers: tuple[str, ...]
    evidence: frozenset[str]


@dataclass(frozen=True)
class Exam:
    """Questions, the corpus that they are put to, and how it is searched."""

    questions: list[Question]
    corpus: SearchCorpus
    retrieval: str

    def source_limits(self, opened: OpenModel, config: EvalConfig) -> list[int]:
        """Return the tokens that each question leaves for a source. Raise `InputError` if the context is too small."""
        count, sampling = min(config.num_sources, len(self.corpus)), SamplingConfig(config.max_new_tokens)
        return [tokens_per_source(opened, each.text, sampling, count, config.num_sources) for each in self.questions]

    def score(self, engine: Engine, limits: list[int], config: EvalConfig) -> dict[str, Score]:
        texts, sampling = [Text(each.text) for each in self.questions], SamplingConfig(config.max_new_tokens)
        found = search(engine, self.corpus, texts, self.retrieval, min(config.num_sources, len(self.corpus)))
        prompts = {
            number: answer_prompt_tokens(
                engine.opened, Asked(text.text), fit_sources(engine.opened, sources, limit), sampling
            )
            for number, (text, sources, limit) in enumerate(zip(texts, found, limits, strict=True))
            if sources
        }
        replies = dict(zip(prompts, generate_answers(engine, [*prompts.values()], config.max_new_tokens), strict=True))
        shown = [[source.passage.text.text for source in sources] for sources in found]
        return score_answers(self.questions, [replies.get(number, NO_ANSWER) for number in range(len(texts))], shown)


def score_answers(
    questions: Sequence[Question], replies: Sequence[str], sources: Sequence[Sequence[str]]
) -> dict[str, Score]:
    """Return each metric over the questions that it applies to. An abstention on an answerable question scores 0."""
    values: dict[str, list[float]] = {}
    for question, reply, shown in zip(questions, replies, sources, strict=True):
        abstains = is_abstention(reply)
        scores = {"right_abstention": float(abstains)}
        if question.evidence:
            said = [] if abstains else answer_tokens(without_citations(reply))
            accepted = [answer_tokens(without_citations(answer)) for answer in question.answers]
            cited = {shown[number - 1] if 0 < number <= len(shown) else "" for number in cited_numbers(reply)}
            scores = {
                "answer_em": float(not abstains and said in accepted),
                "answer_f1": 0.0 if abstains else max(token_f1(said, words) for words in accepted),
                "right_citation": float(bool(cited) and cited <= question.evidence),
                "wrong_abstention": float(abstains),
            }
        for name, value in scores.items():
            values.setdefault(name, []).append(value)
    return {name: Score.mean_of(np.array(each)) for name, each in values.items()}
