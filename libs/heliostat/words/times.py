"""Moments and lengths of time, as flags and URLs give them."""

import contextlib
import math
import re
import time
from datetime import UTC, datetime

from heliostat.config.parsing.durations import seconds_of
from heliostat.errors import InvalidInputError


def read_length(text: str, flag: str) -> float:
    try:
        return seconds_of(text)
    except ValueError as error:
        raise InvalidInputError(f"{flag} {error}, not {text!r}") from None


def seconds_given(text: str, flag: str, if_zero: str = "") -> float:
    if length_s := read_length(text, flag):
        return length_s
    raise InvalidInputError(f"{flag} must be above zero{if_zero}")


def read_time(text: str | None, flag: str, now_s: float) -> float | None:
    if text is None:
        return None
    text = text.strip()
    with contextlib.suppress(ValueError):
        return max(now_s - seconds_of(text, most_s=math.inf), 0)
    try:
        moment = datetime.fromisoformat(text)
        time_s = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    except (ValueError, OverflowError):
        time_s = -1
    if time_s < 0:
        raise InvalidInputError(
            f"{flag} is {text!r}; give a time ago such as 90m or 7d, or a time since 1970 such as "
            "2026-11-01 or 2026-11-01T08:00+01:00"
        )
    return time_s


def read_range(since: str | None, at: str | None) -> tuple[float | None, float | None]:
    now_s = time.time()
    start_s, end_s = _moment(since, "--since", now_s), _moment(at, "--at", now_s)
    if start_s is not None and start_s > (now_s if end_s is None else end_s):
        raise InvalidInputError(f"--since must be before {'now' if end_s is None else '--at'}")
    # Times are shown to the second, and one that is copied must include its event.
    return start_s, None if end_s is None or end_s > now_s else end_s + 1


def _moment(text: str | None, flag: str, now_s: float) -> float | None:
    """A time of day, as the views print it, is the last time that the clock showed it."""
    if found := re.fullmatch(r"([01]?\d|2[0-3]):([0-5]\d)(?::([0-5]\d))?", text or ""):
        hours, minutes, seconds = map(int, found.groups("0"))
        return round(now_s - (now_s - hours * 3600 - minutes * 60 - seconds) % 86_400)
    return read_time(text, flag, now_s)
