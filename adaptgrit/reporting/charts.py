"""The geometry of a line chart. The page's template draws it as SVG."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

# The plotting area, within a view of 360 by 200.
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 344, 10, 176
_MOST_POINTS = 300

# Values by step.
Series = Mapping[int, float]


@dataclass(frozen=True)
class Line:
    label: str
    points: list[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    """A tick is its position and its label."""

    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def line_chart(title: str, series: Mapping[str, Series], last_step: int, from_zero: bool = False) -> Chart | None:
    thinned = {label: _thinned(values) for label, values in series.items() if values}
    if not thinned:
        return None
    values = np.concatenate([points[:, 1] for points in thinned.values()])
    levels = _round_levels(0 if from_zero else values.min(), values.max())

    def x_of(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / max(1, last_step), 1)

    def y_of(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (value - levels[0]) / (levels[-1] - levels[0]), 1)

    steps = [step for step in _round_levels(0, last_step) if step == int(step) and step <= last_step]
    return Chart(
        title,
        [Line(label, [(x_of(x), y_of(y)) for x, y in points.tolist()]) for label, points in thinned.items()],
        [(x_of(step), f"{step:,.0f}") for step in steps],
        [(y_of(level), _label(level, max(map(abs, levels)))) for level in levels],
    )


def _label(level: float, largest: float) -> str:
    """Short enough for the margin, and in one notation along the axis."""
    rounded = f"{level:.5g}"
    if not level or 0.01 <= largest < 1e5:
        return rounded
    return np.format_float_scientific(float(rounded), trim="-", exp_digits=1)


def _thinned(series: Series) -> np.ndarray:
    """[num_points, 2]. In a long run, each point is the mean of its neighbours."""
    points = np.array(sorted(series.items()), float)
    return np.array([group.mean(0) for group in np.array_split(points, min(len(points), _MOST_POINTS))])


def _round_levels(low: float, high: float) -> list[float]:
    if high - low <= 1e-4 * abs(high):
        low, high = (0.9 * low, 1.1 * high) if high > 0 else (low, low + 1)
    rough = (high - low) / 5
    magnitude = 10.0 ** math.floor(math.log10(rough))
    gap = next(factor * magnitude for factor in (1, 2, 5, 10, 20) if factor * magnitude >= rough)
    return [number * gap for number in range(math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9) + 1)]
