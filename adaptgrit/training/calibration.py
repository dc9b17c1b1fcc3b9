"""Calibrates a run's reranking and abstention on its held-out pairs."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from adaptgrit.dataset.corpus import distinct, is_among
from adaptgrit.dataset.loading import Data
from adaptgrit.dataset.spans import is_single_question
from adaptgrit.objectives.contrastive import held_out_search
from adaptgrit.objectives.evaluator import TEXTS_WITH_STATES, HeldOutSequences, NearestPassages
from adaptgrit.objectives.runner import ValidationRunner
from adaptgrit.retrieval.calibration import Calibration, JudgedQuestion, choose_questions, fit_calibration
from adaptgrit.retrieval.late_interaction import RERANK_DEPTH, score_candidates


def calibrate_run(
    data: Data, settings: dict[str, Any], runner: ValidationRunner, nearest: NearestPassages
) -> Calibration | None:
    """Score the held-out queries' nearest passages by late interaction, and fit a calibration. All ranks call it.

    Queries that this run or an ancestor trained on are left out, since they would raise the threshold.
    """
    held_out, encoder, search = data.held_out, data.encoder, held_out_search(data.held_out)
    text_keys = np.concatenate([part.pairs["question"] for part in held_out.parts])
    trained = distinct(HeldOutSequences.of(held_out, "queries").keys[is_among(text_keys, data.known_rows.trained)])

    def query_at(row: int) -> str:
        return held_out.decode(search.queries.read(row), "query")

    def passage_at(index: int) -> str:
        return held_out.decode(search.passages.read(index), "passage")

    is_trained = is_among(search.queries.keys, trained)

    def is_usable(row: int) -> bool:
        return not is_trained[row] and is_single_question(query_at(row), map(passage_at, search.grades_of(row)))

    rows = choose_questions(len(search.queries), is_usable)
    # Ranks must run the same passages, so all take the candidates of rank 0.
    candidates = [np.array(each) for each in runner.world.gather(nearest.indices[rows, :RERANK_DEPTH].tolist())[0]]

    def states_of(texts: HeldOutSequences, indices: list[int]) -> Iterator[torch.Tensor]:
        for first in range(0, len(indices), TEXTS_WITH_STATES):
            sequences = [texts.read(index) for index in indices[first : first + TEXTS_WITH_STATES]]
            for tokens, states in zip(sequences, runner.token_states(sequences), strict=True):
                yield states[encoder.text_mask(tokens)]

    scores = score_candidates([*states_of(search.queries, rows)], candidates, partial(states_of, search.passages))
    questions = [
        JudgedQuestion(query_at(row), search.grades_of(row), passages, late_scores)
        for row, passages, late_scores in zip(rows, candidates, scores, strict=True)
    ]
    is_model_written = any(part.store.summary.is_model_written and len(part.pairs) for part in held_out.parts)
    return fit_calibration(questions, passage_at, nearest.corpus, settings, is_model_written)
