"""The part of `status` and `top` that says what waits or has failed, with each cause once."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from rich.text import Text

from heliostat.api.autoscaler.v1 import autoscaler_pb2, plan_pb2
from heliostat.model.reason import counted, duration
from heliostat.wire.times import seconds
from heliostat_cli.render.causes import causes_of, held_up_state, shortened, without
from heliostat_cli.render.plan import DEMAND_KINDS, notes, notices
from heliostat_cli.render.reports import line
from heliostat_cli.render.screen import ScreenSection

MAX_NAMED = 2


def trouble_sections(
    status: autoscaler_pb2.Status, *, is_whole: bool = False
) -> list[ScreenSection]:
    details = [each.detail for each in status.waiting]
    causes = [*details, *causes_of(status.backoffs)]

    def listed(things: Sequence[str], noun: str) -> str:
        named = things if is_whole or len(things) <= MAX_NAMED + 1 else things[:MAX_NAMED]
        more = len(things) - len(named)
        return ", ".join(named) + (f" and {counted(more, f'more {noun}')}" if more else "")

    # A problem is on the first line, and may be a warning as well.
    warnings = [x for x in dict.fromkeys(status.warnings) if x not in status.problem]
    remarks = [
        *notices(status.backoffs, [without([status.problem], x) for x in warnings], details),
        *notes(status.plan, causes),
    ]
    held_up = [_held_up(alike, listed, is_whole) for alike in _by_cause(status.waiting)]
    demand = list(_demand(status, causes, listed))
    return [
        ScreenSection(demand, "causes of pending work", line(("Pending work", "bold"))),
        ScreenSection(held_up, "hold-ups", line(("Nodes that are held up", "bold")), row_lines=4),
        ScreenSection([_idle_pool(each) for each in status.idle_pools], "idle pools", row_lines=5),
        # One may end in a command to run.
        ScreenSection(remarks, "warnings", row_lines=5),
    ]


_Lister = Callable[[Sequence[str], str], str]
_Hosts = list[autoscaler_pb2.WaitingHosts]


def _by_cause(waiting: Sequence[autoscaler_pb2.WaitingHosts]) -> list[_Hosts]:
    alike: defaultdict[tuple[str, str], _Hosts] = defaultdict(list)
    for each in sorted(waiting, key=lambda each: -each.hosts):
        alike[held_up_state(each.hindrance, each.detail)].append(each)
    return sorted(alike.values(), key=lambda hosts: -sum(each.hosts for each in hosts))


def _held_up(alike: _Hosts, listed: _Lister, is_whole: bool) -> Text:
    state, cause = held_up_state(alike[0].hindrance, alike[0].detail)
    now_s = time.time()
    waited = duration(max(round(now_s - min(seconds(each.since_time) for each in alike)), 0))
    left_s = [wait_s for each in alike if (wait_s := seconds(each.stall_time) - now_s) > 0]
    # It comes before the cause, whose end may be cut.
    outlook = (
        f" (other types that fit are tried in {duration(math.ceil(min(left_s)))})" if left_s else ""
    )
    hosts = listed([f"{each.hosts:,} x {each.node_type}" for each in alike], "type")
    cause = cause if is_whole else shortened(cause)
    return line((f"{hosts} {state} for {waited}", "yellow"), outlook, cause and f": {cause}")


def _idle_pool(pool: autoscaler_pb2.IdlePool) -> Text:
    estimated = "an estimated " if pool.estimated else ""
    cost = f"{estimated}{pool.cost_per_hour:,.2f} an hour"
    has = f"{pool.node_type} has {counted(pool.idle_nodes, 'idle node')}, at {cost}"
    saving = f"{pool.saving_per_hour:,.2f} an hour"
    removing = f"Removing {counted(pool.removable_nodes, 'node')} would save {saving}"
    return line(("Idle: ", "yellow"), f"{has}. {removing}. {pool.advice}")


def _demand(
    status: autoscaler_pb2.Status, causes: Sequence[str], listed: _Lister
) -> Iterator[Text]:
    unmet: defaultdict[tuple[int, str], list[plan_pb2.Unmet]] = defaultdict(list)
    for each in status.plan.unmet:
        unmet[each.kind, each.description].append(each)
    fits = "it fits on nodes that are running or on their way" if status.healthy else "unknown"
    if status.plan.launches and status.standing.HasField("hold"):
        fits = "it fits on nodes that are running, on their way, or would be launched"
    shapes: defaultdict[str, list[str]] = defaultdict(list)
    for entry in status.demand:
        stuck = unmet.get((entry.kind, entry.description), [])
        why = "; ".join(dict.fromkeys(without(causes, each.reason.message) for each in stuck))
        count = sum(each.count for each in stuck)
        some = f"{count:,} of " if 0 < count < entry.count else ""
        is_plain = entry.kind in (plan_pb2.DEMAND_KIND_REQUEST, plan_pb2.DEMAND_KIND_GANG)
        kind = "" if is_plain else f" ({DEMAND_KINDS.get(entry.kind, '')})"
        shapes[why or fits].append(f"{some}{entry.count:,} x {entry.description}{kind}")
    # What is stuck matters most, so it is the last to be cut.
    for why in sorted(shapes, key=lambda why: why == fits):
        yield line((f"{listed(shapes[why], 'shape')}: ", "cyan" if why == fits else "yellow"), why)
