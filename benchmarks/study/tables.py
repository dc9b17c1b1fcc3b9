"""Turns finished trials into Markdown tables, with bootstrap intervals over seeds and examples together."""

from collections.abc import Sequence

import numpy as np

from adaptgrit.objectives.evaluator import Score, interval
from benchmarks.study.questions import Row
from benchmarks.study.trials import Study

_TITLES = {"ndcg@10": "nDCG@10", "loss_gen": "Reply loss"}


def format_table(study: Study, rows: Sequence[Row]) -> str:
    """Return a table of the rows whose trials are all finished. A change in loss is given as a share."""
    results = {row.name: [*map(study.result, row.trials)] for row in rows}
    scores = {
        name: {
            metric: [Score(*map(np.array, each["scores"][metric])) for each in by_seed if each]
            for metric in by_seed[0]["scores"]
        }
        for name, by_seed in results.items()
        if by_seed[0] and all(by_seed)
    }
    metrics = [metric for metric in _TITLES if any(metric in found for found in scores.values())]
    lines = [["Run", *(title for metric in metrics for title in (_TITLES[metric], "Difference"))]]
    lines.append(["---"] * len(lines[0]))
    for row in (row for row in rows if row.name in scores):
        cells = [row.name]
        for metric in metrics:
            own, other = scores[row.name].get(metric), scores.get(row.against or "", {}).get(metric)
            cells += [f"{_mean(own):.3f}" if own else "", format_change(metric, own, other) if own and other else ""]
        lines.append(cells)
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def format_change(metric: str, own: list[Score], other: list[Score]) -> str:
    change, resampled = _mean(own) - _mean(other), _resample(own) - _resample(other)
    if metric == "loss_gen":
        return "{:+.1%} ({:+.1%} to {:+.1%})".format(
            *(value / _mean(other) for value in (change, *interval(resampled)))
        )
    return "{:+.3f} ({:+.3f} to {:+.3f})".format(change, *interval(resampled))


def _mean(by_seed: list[Score]) -> float:
    return float(np.mean([score.value for score in by_seed]))


def _resample(by_seed: list[Score]) -> np.ndarray:
    """Resample the seeds and the examples. Rows of as many seeds and examples draw the same, so differences pair up."""
    by_example = np.stack([score.resampled for score in by_seed])
    seeds = np.random.RandomState(1).randint(len(by_seed), size=by_example.shape)
    return np.take_along_axis(by_example, seeds, axis=0).mean(0)
