"""The kinds of value that a workload file holds."""

import math
import re
from datetime import UTC, date, datetime
from typing import Annotated

from pydantic import BeforeValidator, PlainValidator

from heliostat.config.fields import Amount
from heliostat.config.kuberay.quantity import parse_quantity
from heliostat.model.demand import LabelRule
from heliostat_sim.chance import Span
from heliostat_sim.workloads.workload import MAX_DURATION_S, MAX_JOBS

_UNITS_S = {"ms": 0.001, "s": 1, "min": 60, "m": 60, "h": 3600, "d": 86_400}
_PART = re.compile(r"\s*([0-9]{1,12}(?:\.[0-9]{1,12})?)\s*(ms|s|min|m|h|d)\s*")
_LIST = re.compile(r"in\((.*)\)")


def seconds_of(value: object) -> float:
    """A unit is required, because YAML reads `8:00` as the number 480."""
    if value in (0, "0") and value is not False:
        return 0.0
    if not isinstance(value, str) or not value or _PART.sub("", value[:100]) or value[100:]:
        raise ValueError("must be a time with a unit such as 90s or 5m or 1h30m")
    seconds = sum(float(number) * _UNITS_S[unit] for number, unit in _PART.findall(value))
    if seconds > MAX_DURATION_S:
        raise ValueError(f"must be at most {MAX_DURATION_S / 86_400:.0f}d")
    return seconds


def _span(value: object) -> Span:
    if not isinstance(value, dict):
        return Span(seconds_of(value))
    if value.keys() != {"median", "p95"}:
        raise ValueError("must have exactly the keys median and p95")
    median_s, p95_s = seconds_of(value["median"]), seconds_of(value["p95"])
    if not 0 < median_s <= p95_s <= 1000 * median_s:
        raise ValueError("must have a median above 0 and a p95 of 1 to 1000 times that")
    return Span(median_s, p95_s)


def _count_range(value: object) -> tuple[int, int]:
    ends = [str(each) for each in value[:3]] if isinstance(value, list) else [str(value)] * 2
    if len(ends) != 2 or not all(re.fullmatch("[0-9]{1,18}", each) for each in ends):
        raise ValueError("must be a whole number or a list of the least and the most")
    least, most = map(int, ends)
    if not least <= most <= MAX_JOBS:
        raise ValueError(f"must be at most {MAX_JOBS} with the least first")
    return least, most


def _quantity(value: object) -> object:
    if isinstance(value, str):
        if (amount := parse_quantity(value.strip())) is None:
            raise ValueError("must be a number or a quantity such as 16Gi")
        return float(amount) if abs(amount) < 10**30 else math.inf
    return value


def _moment(value: object) -> float:
    try:
        moment = datetime.fromisoformat(str(value)) if isinstance(value, str | date) else None
    except ValueError:
        moment = None
    if moment is None or not 1971 <= moment.year <= 2200:
        raise ValueError("must be a date and time such as 2026-01-05T08:00:00+01:00")
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def label_rule(key: str, text: str) -> LabelRule:
    """Ray's syntax: `a`, `!a`, `in(a,b)` or `!in(a,b)`."""
    wanted = text.removeprefix("!")
    listed = _LIST.fullmatch(wanted)
    values = {each.strip() for each in listed[1].split(",")} if listed else {wanted}
    return LabelRule(key, tuple(sorted(values)), text.startswith("!"))


Time = Annotated[float, PlainValidator(seconds_of)]
TimeSpan = Annotated[Span, PlainValidator(_span)]
CountRange = Annotated[tuple[int, int], PlainValidator(_count_range)]
Quantity = Annotated[Amount, BeforeValidator(_quantity)]
Moment = Annotated[float, PlainValidator(_moment)]
