"""ADAPTGRIT_TEST_GPU chooses the card: 1 for a real one, t4 or l4 for a simulated one.

The marker `smoke`, or `smoke("t4")` for one card, adds a test to the selection of `make test`, which should stay under
a minute. A real card takes the L4's selection from sm80, and otherwise the T4's. `real_gpu` and `simulated_gpu` skip a
test on the other kind of card.
"""

import os
import sys

import pytest
import torch

from benchmarks.gpu.managed_memory import forbid_oversubscription
from tests.support import simulated_cuda

CARD = os.environ.get("ADAPTGRIT_TEST_GPU", "")
IS_SIMULATED = CARD in simulated_cuda.CARDS

if IS_SIMULATED:
    simulated_cuda.install(CARD)
elif CARD == "1":
    forbid_oversubscription()
elif CARD:
    raise pytest.UsageError(f"ADAPTGRIT_TEST_GPU is {CARD!r}. Give 1, or one of {', '.join(simulated_cuda.CARDS)}.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Before `-m smoke` selects, take that marker from the tests that name only another card."""
    for item in items:
        cards = getattr(item.get_closest_marker("smoke"), "args", ())
        if cards and nearest_simulated_card() not in cards:
            item.own_markers = [marker for marker in item.own_markers if marker.name != "smoke"]


def nearest_simulated_card():
    """A real card takes the smoke tests of the simulated card that has its dtype and its attention kernel."""
    if torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0):
        return "l4"
    return "t4"


def pytest_runtest_setup(item):
    if not torch.cuda.is_available():
        pytest.skip("there is no CUDA device; ADAPTGRIT_TEST_GPU=t4 or l4 simulates one")
    if IS_SIMULATED and (marker := item.get_closest_marker("real_gpu")):
        pytest.skip(f"needs a real card: {marker.kwargs.get('reason', 'the simulation cannot show this')}")
    if not IS_SIMULATED and item.get_closest_marker("simulated_gpu"):
        pytest.skip("needs a simulated card")


@pytest.fixture
def is_simulated():
    return IS_SIMULATED


@pytest.fixture
def half():
    """The 16-bit dtype that a run on this card takes by default."""
    return "bf16" if torch.cuda.get_device_capability() >= (8, 0) else "fp16"


@pytest.fixture
def require_dtype(half):
    """A function that skips the test if the card has no arithmetic in a dtype."""

    def require(dtype):
        if dtype == "bf16" != half:
            pytest.skip("the card has no bf16")

    return require


@pytest.fixture
def adaptgrit_command():
    """The words that start adaptgrit in a new process, on the same card. Run them from the repository's root."""
    return [sys.executable, "-m", *(["tests.support.simulated_cuda", CARD] if IS_SIMULATED else ["adaptgrit"])]
