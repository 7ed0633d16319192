"""The kinds of value that a workload file holds."""

import math
import re
from datetime import UTC, date, datetime
from typing import Annotated

from pydantic import BeforeValidator, PlainValidator

from heliostat.config.fields import Amount
from heliostat.config.kuberay.quantity import parse_quantity
from heliostat.config.parsing.durations import seconds_of
from heliostat_sim.random_streams import Span
from heliostat_sim.workloads.workload import MAX_JOBS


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


Time = Annotated[float, PlainValidator(seconds_of)]
TimeSpan = Annotated[Span, PlainValidator(_span)]
CountRange = Annotated[tuple[int, int], PlainValidator(_count_range)]
Quantity = Annotated[Amount, BeforeValidator(_quantity)]
Moment = Annotated[float, PlainValidator(_moment)]
