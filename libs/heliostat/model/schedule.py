"""Times of the week, on the wall clock of a named time zone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from zoneinfo import ZoneInfo

DAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
MINUTES_PER_DAY = 24 * 60


@dataclass(frozen=True, slots=True)
class Schedule:
    time_zone: str
    days: tuple[int, ...] = tuple(range(7))
    """Those on which a window opens. Monday is 0."""
    start_minute: int = 0
    end_minute: int = MINUTES_PER_DAY
    """If it is not after the start, the window runs into the next day."""

    def is_open(self, now_s: float) -> bool:
        return any(start_s <= now_s < end_s for start_s, end_s in self._windows(now_s))

    def next_change_s(self, now_s: float) -> float:
        edges = (edge_s for window in self._windows(now_s) for edge_s in window)
        return min((edge_s for edge_s in edges if edge_s > now_s), default=math.inf)

    def _windows(self, now_s: float) -> Iterator[tuple[float, float]]:
        """From yesterday's to that of a week from today."""
        zone = ZoneInfo(self.time_zone)
        today = datetime.combine(datetime.fromtimestamp(now_s, zone).date(), time(), zone)
        end_minute = self.end_minute + MINUTES_PER_DAY * (self.end_minute <= self.start_minute)
        for day in (today + timedelta(days=ahead) for ahead in range(-1, 8)):
            if day.weekday() in self.days:
                # Adding to a time in a zone moves its wall clock, whatever summer time does.
                start, end = (day + timedelta(minutes=m) for m in (self.start_minute, end_minute))
                yield start.timestamp(), end.timestamp()
