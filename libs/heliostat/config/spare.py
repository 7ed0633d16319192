"""One entry of the policy's `spare`."""

import functools
import re
import zoneinfo
from typing import Annotated

from pydantic import BeforeValidator, ConfigDict, Field

from heliostat.config.fields import Amounts, ConfigSection, Count, Labels, Name
from heliostat.config.parsing.document import Document, did_you_mean
from heliostat.model.demand import Bundle, LabelRule, Request
from heliostat.model.resources import to_fixed, to_shape
from heliostat.model.schedule import DAYS, MINUTES_PER_DAY, Schedule
from heliostat.model.spec import MAX_HOSTS_PER_PLAN, Spare

_DAY_NAMES = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_HOURS = re.compile(r"\s*(\d\d?):([0-5]\d)\s*-\s*(\d\d?):([0-5]\d)\s*", re.ASCII)


def _days(value: object) -> tuple[int, ...]:
    """From `mon-fri`, `sat,sun` or a list of such."""
    parts = value if isinstance(value, list) else [value]
    days: set[int] = set()
    for part in ",".join(map(str, parts)).lower().split(","):
        first, dash, last = (each.strip() for each in part.partition("-"))
        start, end = _day(first), _day(last if dash else first)
        days.update((start + ahead) % 7 for ahead in range((end - start) % 7 + 1))
    return tuple(sorted(days))


def _day(name: str) -> int:
    if name not in DAYS + _DAY_NAMES:
        raise ValueError("must be days such as mon-fri or [sat] (mon tue wed thu fri sat sun)")
    return DAYS.index(name[:3])


def _hours(value: object) -> tuple[int, int]:
    found = _HOURS.fullmatch(value) if isinstance(value, str) else None
    if found:
        start, end = (int(found[n]) * 60 + int(found[n + 1]) for n in (1, 3))
        if start < MINUTES_PER_DAY and end <= MINUTES_PER_DAY and start != end:
            return start, end
    raise ValueError("must be two different times such as 08:00-18:00")


@functools.cache
def _time_zones() -> set[str]:
    """Listing them opens hundreds of files."""
    return zoneinfo.available_timezones() - {"localtime"}


class SpareEntry(ConfigSection):
    model_config = ConfigDict(extra="forbid")

    resources: Amounts
    count: Annotated[Count, Field(le=100 * MAX_HOSTS_PER_PLAN)] = 1
    labels: Labels = Field(default_factory=dict)
    days: Annotated[tuple[int, ...] | None, BeforeValidator(_days)] = None
    hours: Annotated[tuple[int, int] | None, BeforeValidator(_hours)] = None
    time_zone: Name | None = None

    def spare(self, part: Document) -> Spare:
        shape = to_shape(to_fixed(self.resources, part.place("resources")))
        if not shape:
            raise part.error("must name an amount above 0", "resources")
        rules = tuple(LabelRule(key, (value,)) for key, value in sorted(self.labels.items()))
        return Spare(Request(Bundle(shape, (rules,)), self.count), self._schedule(part))

    def _schedule(self, part: Document) -> Schedule | None:
        if self.days is None and self.hours is None:
            return None
        if self.time_zone is None:
            raise part.error("days and hours need a time_zone, such as Europe/Berlin or UTC")
        if self.time_zone not in (known := _time_zones()):
            hint = did_you_mean(self.time_zone, known) or " (such as Europe/Berlin or UTC)"
            raise part.error(f"{self.time_zone!r} is no time zone{hint}", "time_zone")
        hours = self.hours or (0, MINUTES_PER_DAY)
        return Schedule(self.time_zone, self.days or tuple(range(7)), *hours)
