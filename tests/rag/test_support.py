"""Which citations count as supported."""

import pytest

from adaptgrit.rag.support import supported_citations

PASSAGES = [
    "The lamp stays on for 16 hours a day. It is made in Leeds.",
    "The pump runs for 5 minutes an hour. Never run it dry.",
    "灯每天亮十六个小时。它在利兹制造。",
    "A dose is 5 milligrams.",
]


@pytest.mark.parametrize(
    ("question", "reply", "expected"),
    [
        ("How long is the lamp on?", "16 hours [1]", {1}),
        ("How long is the lamp on?", "[1] 16 hours", {1}),
        ("How long is the lamp on?", "The lamp stays on for 16 hours. [1][2]", {1}),
        ("How long is the lamp on?", "16 hours [1, 2]", {1}),
        ("How long is the lamp on?", "16 hours", set()),
        ("How long is the lamp on?", "18 hours [1]", set()),
        ("How long is the lamp on?", "16 hours [2]", set()),
        ("How long is the lamp on?", "16 hours [7]", set()),
        ("How long is the lamp on?", "[1]", set()),
        ("How long is the lamp on?", "5 minutes [2]", set()),
        ("How long is the lamp on?", "Leeds [1]", set()),
        ("How long is the lamp on?", "16 hours [1], or 20 in winter [1]", set()),
        ("How long is the lamp on?", "The passages do not answer the question. [1]", set()),
        ("Can the pump run dry?", "Run it dry [2]", set()),
        ("When are lamp and pump on?", "The lamp for 16 hours [1]. The pump for 5 minutes [2].", {1, 2}),
        ("Where is the lamp made?", "The lamp that stays on for 16 hours a day is made in York [1]", set()),
        ("How much is a dose?", "5 milligram [4]", {4}),
        ("How much is a dose?", "5 milliliters [4]", set()),
        ("灯每天亮多久", "十六个小时【3】", {3}),
        ("灯每天亮多久", "十八个小时【3】", set()),
    ],
)
def test_a_citation_is_supported_only_if_its_passage_states_the_answer(question, reply, expected):
    assert supported_citations(question, reply, PASSAGES) == expected
