"""Late interaction, word coverage and the conformal threshold, against calculations by hand."""

import math

import numpy as np
import pytest
import torch

from adaptgrit.retrieval.calibration import (
    Calibration,
    CorpusMean,
    JudgedQuestion,
    fit_calibration,
    word_coverage,
)
from adaptgrit.retrieval.content_words import stems_by_sentence
from adaptgrit.retrieval.late_interaction import late_interaction, quantise_states, rerank
from adaptgrit.retrieval.search import Ranking
from adaptgrit.utils.errors import InputError
from adaptgrit.utils.results import questions_needed


def fitted(own_scores, other=0.1, own_first=True):
    """Each question has two candidates, and no word in common with either."""
    order = slice(None, None, 1 if own_first else -1)
    questions = [
        JudgedQuestion("why", {0: 1}, np.array([0, 1])[order], np.array([score, other])[order]) for score in own_scores
    ]
    return fit_calibration(questions, lambda index: "text", CorpusMean(2), {"attention": "bbcc"})


def mean_of(vectors):
    mean = CorpusMean()
    assert len(list(mean.adding(torch.nn.functional.normalize(vectors, dim=1).split(7)))) > 1
    return mean


def test_late_interaction_is_the_mean_of_each_query_tokens_best_cosine():
    passage = quantise_states(torch.tensor([[5.0, 0, 0], [0, 0.1, 0.1]]))
    queries = [
        quantise_states(torch.tensor(rows)) for rows in ([[2.0, 0, 0], [0, 9, 0]], [[-1.0, 0, 0]], [[0.0, 0, 0]])
    ]
    assert late_interaction(queries, passage) == pytest.approx([(1 + 0.5**0.5) / 2, 0, 0])


def test_only_scored_passages_move_and_sure_keywords_outvote_a_close_call():
    rankings, scores = [np.array([3, 1, 2, 0])], [np.array([0.5, 0.7, 0.69])]
    assert rerank(rankings, scores)[0].tolist() == [1, 2, 3, 0]
    keywords = Ranking(1, 4, 2)
    keywords.add_scores(torch.tensor([[0.5, 0, 9, 0]]), 0, 0)
    assert rerank(rankings, scores, keywords)[0].tolist() == [2, 1, 3, 0]


def test_a_word_counts_by_its_rarity_among_the_candidates_and_twice_in_the_best_sentence():
    passages = [*map(stems_by_sentence, ["Water is cold. Pumps leak.", "a water lamp", "the water tank"])]
    common, rare = math.log(4 / 3), math.log(4)
    expected = np.array([common / 2 + rare, common, common]) / (common + 2 * rare)
    assert word_coverage("What is the water pump E42?", passages) == pytest.approx(expected)
    assert word_coverage("Why?", passages).tolist() == [0, 0, 0]


@pytest.mark.parametrize(("rate", "count"), [(0.05, 39), (0.1, 19), (0.05, 99)])
def test_new_questions_are_refused_at_the_stated_rate(rate, count):
    generator, refused = np.random.RandomState(0), []
    for _ in range(60):
        calibration = fitted(generator.uniform(0.2, 1, count))
        refused += [calibration.confidence(score, np.zeros(1)) <= rate for score in generator.uniform(0.2, 1, (100, 1))]
    assert np.mean(refused) == pytest.approx(rate, rel=0.25)
    assert calibration.right_abstention(rate) == 1
    assert calibration.has_questions_for(rate)
    assert not fitted([0.5] * (questions_needed(rate, False) - 1)).has_questions_for(rate)


def test_reranking_is_favoured_only_beyond_the_noise():
    helped = fitted([0.9] * 4, own_first=False)
    assert (helped.rerank_gain, helped.favours_reranking) == (pytest.approx(1 - 1 / math.log2(3)), True)
    assert fitted([0.0] * 4).favours_reranking is False
    assert fitted([0.9] * 4).favours_reranking is None
    assert {fitted([0.0] + [0.9] * count).favours_reranking for count in range(20, 40)} == {None}


def test_coverage_gets_no_weight_where_it_misleads():
    questions = [JudgedQuestion("pump", {0: 1}, np.arange(2), np.array([0.55, 0.5])) for _ in range(3)]
    questions += [JudgedQuestion("tank", {0: 1}, np.arange(2), np.array([0.55, 0.5])) for _ in range(3)]
    assert fit_calibration(questions, ["lamp", "pump"].__getitem__, CorpusMean(2), {}).coverage_weight == 0


def test_growth_another_subject_and_other_settings_are_noticed(tmp_path):
    noise = torch.randn(600, 32, generator=torch.Generator().manual_seed(0))
    subject, other = 6 * torch.eye(32)[:2]
    calibration = Calibration([0.5], [0.1], 0.5, 0, 0, mean_of(noise[:10] + subject), {"attention": "bbcc"})
    (tmp_path / "stored.json").write_text(calibration.dumps())
    reasons = Calibration.read(tmp_path / "stored.json").reasons_to_refit
    assert reasons(mean_of(noise[10:200] + subject), {"attention": "bbcc"}) == []
    assert reasons(mean_of(noise[10:19] + other), {"attention": "bbcc"}) == []
    assert reasons(mean_of(noise[10:200] + other), {"attention": "bbcc"}) == ["the corpus is on another subject"]
    assert reasons(mean_of(noise + subject), {"attention": "cccc"}) == [
        "the attention has changed",
        "the corpus has 600 passages and not 10",
    ]


def test_the_mean_of_a_few_passages_is_not_stored():
    calibration = Calibration([0.5], [0.1], 0.5, 0, 0, mean_of(torch.ones(9, 4)), {})
    assert '"mean_vector": null' in calibration.dumps()


@pytest.mark.parametrize("content", ["", "[]", '{"answerable": 1}'])
def test_a_damaged_file_is_named(content, tmp_path):
    (tmp_path / "stored.json").write_text(content)
    with pytest.raises(InputError, match=r"stored\.json is damaged"):
        Calibration.read(tmp_path / "stored.json")
