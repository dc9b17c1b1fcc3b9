"""Verdicts on a model that amplifies rounding. The first case is SmolLM2-135M, as 4-bit PiSSA trained in bf16."""

import pytest

from adaptgrit.export.verdict import Evidence, judge


@pytest.mark.parametrize(
    ("deviation", "change", "noise", "verdict"),
    [
        (0.066, 0.24, 0.036, "cannot tell"),
        (0.066, 0.9, 0.036, "verified"),
        (0.066, 0.9, 0.005, "wrong"),
        (0.15, 0.9, 0.036, "wrong"),
        (0.2, 0.9, 0.1, "wrong"),
    ],
)
def test_only_measured_noise_excuses_a_distance_past_the_tolerance(deviation, change, noise, verdict):
    assert judge([Evidence(deviation, change, noise, 0.0, 0.06)]) == verdict
