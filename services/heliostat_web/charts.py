"""What a chart shows. `static/charts.js` draws it with plotly.js."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

# As many as `site.css` has, from `c0` on.
COLOURS = 8


@dataclass(frozen=True, slots=True)
class Series:
    name: str
    colour: str
    """The name of a colour in `site.css`, such as `busy` or `c3`."""
    y: Sequence[float | None]
    """None leaves a gap."""
    x: Sequence[float] | None = None
    """If they are not the chart's."""
    is_dashed: bool = False


@dataclass(frozen=True, slots=True)
class Marker:
    """Something that happened at one time."""

    x: float
    text: str
    is_up: bool
    url: str


@dataclass(frozen=True, slots=True)
class Chart:
    title: str
    unit: str
    kind: Literal["areas", "bars", "lines", "dots"]
    """Areas and bars are stacked. Each value of an area or a line holds until the next."""
    series: Sequence[Series]
    x: Sequence[float] = ()
    x_unit: str = ""
    """Empty if `x` is in seconds since 1970, which are shown in the reader's own time."""
    x_range: tuple[float, float] | None = None
    y_max: float | None = None
    """For charts that must share a scale."""
    is_count: bool = False
    step_s: int = 0
    """The width of bars, each of which begins at its `x`."""
    is_by_utc_day: bool = False
    """Then the axis is in UTC too, so that each bar stands over its date."""
    markers: Sequence[Marker] = ()
    can_zoom: bool = False
    """A drag opens the same page with other `since` and `until`."""
