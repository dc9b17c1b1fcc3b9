"""Calibrates a run's reranking and abstention on its held-out pairs."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from adaptgrit.dataset.corpus import distinct, is_among
from adaptgrit.dataset.loading import Data
from adaptgrit.objectives.contrastive import held_out_search
from adaptgrit.objectives.evaluator import TEXTS_WITH_STATES, HeldOutSequences, NearestPassages, evenly_spaced
from adaptgrit.objectives.runner import ValidationRunner
from adaptgrit.retrieval.calibration import MAX_CALIBRATION_QUESTIONS, Calibration, JudgedQuestion, fit_calibration
from adaptgrit.retrieval.late_interaction import RERANK_DEPTH, score_candidates


def calibrate_run(
    data: Data, settings: dict[str, Any], runner: ValidationRunner, nearest: NearestPassages
) -> Calibration | None:
    """Score the held-out queries' nearest passages by late interaction, and fit a calibration. All ranks call it.

    Queries that also occur in training are left out, since they would raise the threshold.
    """
    search, encoder = held_out_search(data.held_out), data.encoder
    trained = distinct(np.concatenate([part.sequence_keys("queries") for part in data.train.parts]))
    rows = evenly_spaced(np.flatnonzero(~is_among(search.queries.keys, trained)).tolist(), MAX_CALIBRATION_QUESTIONS)
    # Ranks must run the same passages, so all take the candidates of rank 0.
    candidates = [np.array(each) for each in runner.world.gather(nearest.indices[rows, :RERANK_DEPTH].tolist())[0]]

    def states_of(texts: HeldOutSequences, indices: list[int]) -> Iterator[torch.Tensor]:
        for first in range(0, len(indices), TEXTS_WITH_STATES):
            sequences = [texts.read(index) for index in indices[first : first + TEXTS_WITH_STATES]]
            for tokens, states in zip(sequences, runner.token_states(sequences), strict=True):
                yield states[encoder.text_mask(tokens)]

    scores = score_candidates([*states_of(search.queries, rows)], candidates, partial(states_of, search.passages))
    questions = [
        JudgedQuestion(encoder.decode_text(search.queries.read(row)), search.grades_of(row), passages, late_scores)
        for row, passages, late_scores in zip(rows, candidates, scores, strict=True)
    ]
    return fit_calibration(
        questions, lambda index: encoder.decode_text(search.passages.read(index)), nearest.corpus, settings
    )
