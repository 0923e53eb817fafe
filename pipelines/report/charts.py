"""Lay out line charts for the report's inline SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

WIDTH, HEIGHT = 440, 240
LEFT, RIGHT, TOP, BOTTOM = 46, 426, 12, 204

Point = tuple[float, float]


@dataclass(frozen=True)
class Chart:
    """Coordinates are in the SVG's own units. A tick is a coordinate and its label."""

    title: str
    x_label: str
    lines: dict[str, list[Point]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def _ticks(low: float, high: float, whole: bool = False) -> list[float]:
    """About five round numbers that span the range."""
    span = high - low or 1
    unit = 10.0 ** math.floor(math.log10(span / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if span / (unit * factor) <= 6)
    if whole:
        step = max(step, 1)
    first = math.floor(low / step)
    return [step * n for n in range(first, max(math.ceil(high / step), first + 1) + 1)]


def line_chart(
    title: str, x_label: str, series: Mapping[str, Sequence[Point]], percent: bool = False
) -> Chart | None:
    points = [point for line in series.values() for point in line]
    if not points:
        return None
    xs = _ticks(min(x for x, _ in points), max(x for x, _ in points), whole=True)
    ys = _ticks(0, max(y for _, y in points))

    def across(x: float) -> float:
        return round(LEFT + (x - xs[0]) / (xs[-1] - xs[0]) * (RIGHT - LEFT), 1)

    def up(y: float) -> float:
        return round(BOTTOM - y / ys[-1] * (BOTTOM - TOP), 1)

    return Chart(
        title,
        x_label,
        {name: [(across(x), up(y)) for x, y in line] for name, line in series.items() if line},
        [(across(x), f"{x:,.0f}") for x in xs],
        [(up(y), f"{y * 100:g}%" if percent else f"{y:g}") for y in ys],
    )
