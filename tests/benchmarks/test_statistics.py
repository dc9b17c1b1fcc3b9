"""The benchmarks' splits and intervals."""

import numpy as np

from adaptgrit.objectives.evaluator import Score
from benchmarks.data import read_splits
from benchmarks.retention import _format_change
from tests.support import tiny


def test_validation_rows_are_not_trained_on(tmp_path):
    (tmp_path / "pairs").mkdir()
    tiny.write_jsonl(tmp_path / "pairs" / "train.jsonl", tiny.pair_rows(16))
    tiny.write_jsonl(tmp_path / "pairs" / "test.jsonl", tiny.pair_rows(6, seed=1))
    splits = read_splits(tmp_path, "pairs", every=14)
    assert splits["validation"]
    assert not [row for row in splits["validation"] if row in splits["train"]]


def test_differences_are_paired_by_example_and_by_seed():
    """Both vary widely, and the second run is 0.1 ahead on each, so a paired interval has no width."""
    first, second = ([Score.mean_of(gain + seed / 10 + np.arange(9) / 20) for seed in range(3)] for gain in (0, 0.1))
    assert _format_change("ndcg@10", second, first) == "+0.100 (+0.100 to +0.100)"
