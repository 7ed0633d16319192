"""Foresees load that repeats by the hour or the day.

It goes by *rises*: moments at which the work needed more nodes than it had for a while. A rise is
expected if it came at about the same time in each of the last two periods. So one period without it
ends the forecast.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

PERIODS_S = {"hour": 3600.0, "day": 86_400.0}
MAX_RISES = 2000
# Rises agree by chance too. So over the last few periods, most of the nodes that were needed anew,
# and more than one, must have been repeats.
PERIODS_CHECKED = 3
REPEATED_SHARE = 0.6


class Rise(NamedTuple):
    time_s: float
    low: int
    high: int


class Forecast(NamedTuple):
    nodes: int = 0
    period: str = ""
    due_s: float = math.inf
    """When it may next change, if no more rises come."""


def with_rise(rises: Sequence[Rise], rise: Rise) -> tuple[Rise, ...]:
    first = bisect_left(rises, (rise.time_s - (PERIODS_CHECKED + 0.1) * max(PERIODS_S.values()),))
    return (*rises[first:], rise)[-MAX_RISES:]


def forecast(rises: Sequence[Rise], lead_s: float, now_s: float) -> Forecast:
    """How many nodes to have, or to have on their way, if a node takes `lead_s` to join."""
    best, due_s = Forecast(), math.inf
    for period, period_s in PERIODS_S.items() if rises else ():
        if rises[0].time_s > now_s - period_s or lead_s > period_s / 4:
            due_s = min(due_s, max(rises[0].time_s + period_s, now_s + period_s / 4))
            continue
        slack_s = max(lead_s / 2, period_s / 240)
        from_s, to_s = now_s - period_s - slack_s, now_s - period_s + lead_s
        for index, ahead_s in ((_at(rises, from_s), -slack_s), (_at(rises, to_s), lead_s)):
            if index < len(rises):
                due_s = min(due_s, max(rises[index].time_s + period_s - ahead_s, now_s) + 0.1)
        coming = rises[_at(rises, from_s) : _at(rises, to_s)]
        nodes = max((_repeated(rises, each, period_s, slack_s) for each in coming), default=0)
        if nodes > best.nodes and _is_regular(rises, now_s, period_s, slack_s):
            best = Forecast(nodes, period)
    return best._replace(due_s=due_s)


def _at(rises: Sequence[Rise], time_s: float) -> int:
    return bisect_left(rises, (time_s,))


def _repeated(rises: Sequence[Rise], rise: Rise, period_s: float, slack_s: float) -> int:
    """The level to which both this rise and one a period before it went, or 0."""
    then_s = rise.time_s - period_s
    earlier = rises[_at(rises, then_s - 2 * slack_s) : _at(rises, then_s + 2 * slack_s)]
    level = min(max((each.high for each in earlier), default=0), rise.high)
    return level if level > rise.low else 0


def _is_regular(rises: Sequence[Rise], now_s: float, period_s: float, slack_s: float) -> bool:
    # Rises in the first period on record had nothing to repeat.
    from_s = max(now_s - PERIODS_CHECKED * period_s, rises[0].time_s + period_s - 2 * slack_s)
    last = rises[_at(rises, from_s) : _at(rises, now_s - slack_s)]
    repeated = sum(max(_repeated(rises, x, period_s, slack_s) - x.low, 0) for x in last)
    return repeated > max(REPEATED_SHARE * sum(each.high - each.low for each in last), 1)
