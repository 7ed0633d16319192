"""Charts as SVG elements. Built as a tree, so that no name can become markup."""

import math
from collections.abc import Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement

HEIGHT = 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 26, 10, 26
# Keeps marks away from the edges.
_MARGIN = 1.05
_TIME_STEPS_S = (1, 5, 15, 30, 60, 300, 600, 1800, 3600, 7200, 14_400, 43_200, 86_400, 604_800)

Curve = tuple[str, str, Sequence[float]]
"""A name, a CSS class, and a value for each equal step of time."""


class Mark(NamedTuple):
    name: str
    style: str
    x: float
    y: float
    is_ring: bool


def add(parent: Element, tag: str, text: str | None = None, **attributes: object) -> Element:
    """In the name of an attribute, `_` stands for `-` and is dropped at the end."""
    named = {key.rstrip("_").replace("_", "-"): str(value) for key, value in attributes.items()}
    child = SubElement(parent, tag, named)
    child.text = text
    return child


class _Chart:
    """A vertical axis from 0, with its grid. Charts with the same `most` have the same scale."""

    def __init__(self, parent: Element, label: str, most: float, width: int) -> None:
        box = f"0 0 {width} {HEIGHT}"
        self._svg = svg = add(parent, "svg", viewBox=box, role="img", aria_label=label)
        self._width = width
        ticks = _ticks(most)
        self._top = max(ticks)
        for value, text in ticks.items():
            y = self._y(value)
            add(svg, "line", x1=_LEFT, x2=width - _RIGHT, y1=y, y2=y, class_="grid")
            add(svg, "text", text, x=_LEFT - 6, y=y + 4, text_anchor="end")

    def _tick(self, part: float, text: str) -> None:
        add(self._svg, "text", text, x=self._x(part), y=HEIGHT - 8, text_anchor="middle")

    def _x(self, part: float) -> float:
        return round(_LEFT + part * (self._width - _LEFT - _RIGHT), 1)

    def _y(self, value: float) -> float:
        return round(HEIGHT - _BOTTOM - value / self._top * (HEIGHT - _TOP - _BOTTOM), 1)


class ScatterChart(_Chart):
    def __init__(self, parent: Element, label: str, marks: Sequence[Mark], width: int) -> None:
        """The horizontal axis is in seconds."""
        super().__init__(parent, label, _MARGIN * max(mark.y for mark in marks), width)
        ticks = _ticks(_MARGIN * max(mark.x for mark in marks))
        for value, text in ticks.items():
            self._tick(value / max(ticks), f"{text} s")
        # Rings last and larger, so that a dot in the same place does not hide one.
        for name, style, value_x, value_y, is_ring in sorted(marks, key=lambda mark: mark.is_ring):
            x, y = self._x(value_x / max(ticks)), self._y(value_y)
            circle = add(self._svg, "circle", cx=x, cy=y, r=7 if is_ring else 5, class_=style)
            add(circle, "title", name)


class TimeChart(_Chart):
    def __init__(
        self, parent: Element, label: str, duration_s: float, most: float, width: int
    ) -> None:
        super().__init__(parent, label, most, width)
        step_s = next((s for s in _TIME_STEPS_S if duration_s / s <= width / 70), 4 * 604_800)
        unit_s, unit = next(
            u for u in ((86_400, "d"), (3600, "h"), (60, "min"), (1, "s")) if step_s >= u[0]
        )
        for time_s in range(0, int(duration_s) + 1, step_s):
            self._tick(time_s / duration_s, f"{time_s // unit_s} {unit}")

    def lines(self, curves: Sequence[Curve]) -> None:
        for name, style, values in curves:
            points = " ".join(self._points(values))
            add(add(self._svg, "polyline", points=points, class_=style), "title", name)

    def stack(self, curves: Sequence[Curve]) -> None:
        below = [0.0] * len(curves[0][2])
        for name, style, values in curves:
            above = [base + value for base, value in zip(below, values, strict=True)]
            points = " ".join([*self._points(above), *reversed(self._points(below))])
            add(add(self._svg, "polygon", points=points, class_=style), "title", name)
            below = above

    def _points(self, values: Sequence[float]) -> list[str]:
        count = len(values)
        return [f"{self._x((i + 0.5) / count)},{self._y(value)}" for i, value in enumerate(values)]


def bar(parent: Element, label: str, parts: Sequence[tuple[str, float]], most: float) -> None:
    """`parts` are pairs of a CSS class and an amount, laid end to end."""
    svg = add(parent, "svg", viewBox="0 0 100 1", preserveAspectRatio="none", class_="bar")
    add(svg, "title", label)
    x = 0.0
    for style, amount in parts:
        width = 100 * amount / (most or 1)
        add(svg, "rect", x=round(x, 3), width=round(width, 3), height=1, class_=style)
        x += width


def _ticks(most: float) -> dict[float, str]:
    """Round values from 0 to at least `most`, with their texts."""
    step = _round_step((most or 1) / 4)
    values = (step * tick for tick in range(math.ceil((most or 1) / step - 1e-9) + 1))
    return {value: f"{value:,.0f}" if step >= 1 else f"{value:.3g}" for value in values}


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
