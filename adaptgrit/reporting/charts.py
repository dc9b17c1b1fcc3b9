"""Computes the coordinates of line charts, which the report's template draws as SVG."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

# The plotting area, within an SVG viewBox of 360 by 200.
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 344, 10, 176
_MAX_POINTS = 300

# A metric's value at each step.
Series = Mapping[int, float]


@dataclass(frozen=True)
class Line:
    label: str
    points: list[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    """A line chart in SVG coordinates. Each tick is a (position, label) pair."""

    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def line_chart(title: str, series: Mapping[str, Series], last_step: int, from_zero: bool = False) -> Chart | None:
    """Return a chart with one line for each non-empty series, or None if all are empty."""
    downsampled = {label: _downsample(values) for label, values in series.items() if values}
    if not downsampled:
        return None
    values = np.concatenate([points[:, 1] for points in downsampled.values()])
    ticks = _tick_values(0 if from_zero else values.min(), values.max())

    def x_of(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / max(1, last_step), 1)

    def y_of(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (value - ticks[0]) / (ticks[-1] - ticks[0]), 1)

    steps = [step for step in _tick_values(0, last_step) if step == int(step) and step <= last_step]
    return Chart(
        title,
        [Line(label, [(x_of(x), y_of(y)) for x, y in points.tolist()]) for label, points in downsampled.items()],
        [(x_of(step), f"{step:,.0f}") for step in steps],
        [(y_of(tick), _format_tick(tick, max(map(abs, ticks)))) for tick in ticks],
    )


def _format_tick(tick: float, largest: float) -> str:
    """Format a y tick to fit the margin. `largest` picks the notation, so that the whole axis uses the same one."""
    rounded = f"{tick:.5g}"
    if not tick or 0.01 <= largest < 1e5:
        return rounded
    return np.format_float_scientific(float(rounded), trim="-", exp_digits=1)


def _downsample(series: Series) -> np.ndarray:
    """Return at most `_MAX_POINTS` (step, value) rows, averaging neighbouring points in a long run."""
    points = np.array(sorted(series.items()), float)
    return np.array([group.mean(0) for group in np.array_split(points, min(len(points), _MAX_POINTS))])


def _tick_values(low: float, high: float) -> list[float]:
    """Return evenly spaced round tick values that cover the range from `low` to `high`."""
    if high - low <= 1e-4 * abs(high):
        low, high = (0.9 * low, 1.1 * high) if high > 0 else (low, low + 1)
    rough = (high - low) / 5
    magnitude = 10.0 ** math.floor(math.log10(rough))
    gap = next(factor * magnitude for factor in (1, 2, 5, 10, 20) if factor * magnitude >= rough)
    return [number * gap for number in range(math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9) + 1)]
