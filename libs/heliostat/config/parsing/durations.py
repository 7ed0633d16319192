"""A length of time as people write it, in a flag or a workload file."""

import re

MAX_DURATION_S = 92 * 86_400.0
_UNITS_S = {"ms": 0.001, "s": 1, "min": 60, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_PART = re.compile(rf"\s*([0-9]{{1,12}}(?:\.[0-9]{{1,12}})?)\s*({'|'.join(_UNITS_S)})\s*")


def seconds_of(value: object, *, most_s: float = MAX_DURATION_S) -> float:
    """A unit is required, because YAML reads `8:00` as the number 480."""
    if value in (0, "0") and value is not False:
        return 0.0
    if not isinstance(value, str) or not value or _PART.sub("", value[:100]) or value[100:]:
        raise ValueError("must be a time with a unit such as 90s or 5m or 1h30m")
    seconds = sum(float(number) * _UNITS_S[unit] for number, unit in _PART.findall(value))
    if seconds > most_s:
        raise ValueError(f"must be at most {most_s / 86_400:.0f}d")
    return seconds
