"""Verdicts follow from the rounding that is measured on the model, and from no fixed limit."""

import pytest

from adaptgrit.export.verification import Evidence, judge


@pytest.mark.parametrize(
    ("deviation", "change", "noise", "verdict"),
    [
        (0.066, 0.24, 0.072, "cannot tell"),
        (0.066, 0.9, 0.072, "verified"),
        (0.066, 0.9, 0.01, "wrong"),
        (0.1, 0.9, 0.072, "cannot tell"),
        (0.15, 0.9, 0.072, "wrong"),
        (0.2, 0.9, 0.25, "verified"),
        (0.3, 0.9, 0.25, "wrong"),
        (0.002, 0.9, 0.0, "wrong"),
    ],
)
def test_only_measured_noise_excuses_a_distance(deviation, change, noise, verdict):
    assert judge([Evidence(deviation, change, noise, 0.0)]) == verdict


def test_weights_that_round_badly_do_not_excuse_any_distance():
    assert judge([Evidence(deviation=0.9, change=1.0, noise=0.02, rounded_share=0.9)]) == "wrong"
