"""Charts as SVG elements. Built as a tree, so that no name can become markup."""

import math
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement

HEIGHT = 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 26, 10, 26
_TIME_STEPS_S = (1, 5, 15, 30, 60, 300, 600, 1800, 3600, 7200, 14_400, 43_200, 86_400, 604_800)

Curve = tuple[str, str, Sequence[float]]
"""A name, a CSS class, and a value for each equal step of time."""


def add(parent: Element, tag: str, text: str | None = None, **attributes: object) -> Element:
    """In the name of an attribute, `_` stands for `-` and is dropped at the end."""
    named = {key.rstrip("_").replace("_", "-"): str(value) for key, value in attributes.items()}
    child = SubElement(parent, tag, named)
    child.text = text
    return child


class TimeChart:
    def __init__(
        self, parent: Element, label: str, duration_s: float, most: float, width: int
    ) -> None:
        """Charts with the same `most` have the same scale."""
        box = f"0 0 {width} {HEIGHT}"
        self._svg = svg = add(parent, "svg", viewBox=box, role="img", aria_label=label)
        self._width = width
        step = _round_step((most or 1) / 4)
        ticks = math.ceil((most or 1) / step - 1e-9)
        self._top = step * ticks
        for value in (step * tick for tick in range(ticks + 1)):
            y = self._y(value)
            add(svg, "line", x1=_LEFT, x2=width - _RIGHT, y1=y, y2=y, class_="grid")
            text = f"{value:,.0f}" if step >= 1 else f"{value:.3g}"
            add(svg, "text", text, x=_LEFT - 6, y=y + 4, text_anchor="end")
        step_s = next((s for s in _TIME_STEPS_S if duration_s / s <= width / 70), 4 * 604_800)
        unit_s, unit = next(
            u for u in ((86_400, "d"), (3600, "h"), (60, "min"), (1, "s")) if step_s >= u[0]
        )
        for time_s in range(0, int(duration_s) + 1, step_s):
            x = self._x(time_s / duration_s)
            add(svg, "text", f"{time_s // unit_s} {unit}", x=x, y=HEIGHT - 8, text_anchor="middle")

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

    def _x(self, part: float) -> float:
        return round(_LEFT + part * (self._width - _LEFT - _RIGHT), 1)

    def _y(self, value: float) -> float:
        return round(HEIGHT - _BOTTOM - value / self._top * (HEIGHT - _TOP - _BOTTOM), 1)


def bar(parent: Element, label: str, parts: Sequence[tuple[str, float]], most: float) -> None:
    """`parts` are pairs of a CSS class and an amount, laid end to end."""
    svg = add(parent, "svg", viewBox="0 0 100 1", preserveAspectRatio="none", class_="bar")
    add(svg, "title", label)
    x = 0.0
    for style, amount in parts:
        width = 100 * amount / (most or 1)
        add(svg, "rect", x=round(x, 3), width=round(width, 3), height=1, class_=style)
        x += width


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
