"""The range of time that a page is about."""

import time
from collections.abc import Mapping
from typing import NamedTuple

from heliostat.errors import InvalidInputError
from heliostat.words.times import read_time


class TimeRange(NamedTuple):
    start_s: float
    end_s: float
    preset: str
    """Such as `7d`, if the range ends now."""

    @classmethod
    def of(cls, query: Mapping[str, str], usual: str, latest_s: float | None = None) -> "TimeRange":
        """`since` and `until` are as in `heliostat cost`. Times ago count back from `latest_s`."""
        now_s, since = latest_s or time.time(), query.get("since") or usual
        start_s = read_time(since, "`since`", now_s) or 0
        end_s = read_time(query.get("until") or None, "`until`", now_s)
        end_s = now_s if end_s is None else min(end_s, time.time())
        if start_s >= end_s:
            raise InvalidInputError("the range must begin before it ends, and before now")
        return cls(start_s, end_s, "" if query.get("until") else since)
