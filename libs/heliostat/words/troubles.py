"""What waits or has failed in a cluster, with each cause once."""

import math
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from heliostat.api.autoscaler.v1 import autoscaler_pb2, plan_pb2
from heliostat.api.instances.v1 import instances_pb2
from heliostat.model.demand_words import demand_in_words
from heliostat.model.reason import counted, duration, type_named
from heliostat.wire.plan import read_kind
from heliostat.wire.pod_states import held_up_state
from heliostat.wire.timeline import is_left_waiting
from heliostat.wire.times import seconds
from heliostat.words.causes import causes_of, shortened, without
from heliostat.words.holds import hold_of, not_launched, why_unmet
from heliostat.words.notices import next_try, notes, notices
from heliostat.words.remark import Remark

MAX_NAMED = 2


class PendingWork(NamedTuple):
    remark: Remark
    since_s: float | None


class Troubles(NamedTuple):
    pending: list[PendingWork]
    held_up: list[Remark]
    idle_pools: list[Remark]
    warnings: list[Remark]


def troubles_of(
    status: autoscaler_pb2.Status, *, is_whole: bool = False, now_s: float | None = None
) -> Troubles:
    """`now_s` is when the status was made, if that was not just now."""
    now_s = time.time() if now_s is None else now_s
    details = [each.detail for each in status.waiting]
    causes = [*details, *causes_of(status.backoffs)]

    def listed(things: Sequence[str], noun: str) -> str:
        named = things if is_whole or len(things) <= MAX_NAMED + 1 else things[:MAX_NAMED]
        more = len(things) - len(named)
        return ", ".join(named) + (f" and {counted(more, f'more {noun}')}" if more else "")

    # A problem is on the first line, and may be a warning as well.
    warnings = [x for x in dict.fromkeys(status.warnings) if x not in status.problem]
    warnings = [_pointing_up(causes, without([status.problem], each)) for each in warnings]
    is_held = status.standing.HasField("hold")
    backoffs = _Backoffs(status.backoffs, details, is_held)
    demand = list(_demand(status, causes, backoffs, listed))
    remarks = [
        *notices(backoffs.untold, warnings, backoffs.said, is_held=is_held),
        *notes(status.plan, causes),
    ]
    held_up = [
        _held_up(alike, listed, is_whole, now_s, is_held) for alike in _by_cause(status.waiting)
    ]
    return Troubles(demand, held_up, [_idle_pool(each) for each in status.idle_pools], remarks)


_Lister = Callable[[Sequence[str], str], str]
_Hosts = list[autoscaler_pb2.WaitingHosts]


class _Backoffs:
    """Tells each back-off once: in the first line of work that it holds up, if there is one."""

    def __init__(
        self, backoffs: Iterable[instances_pb2.Backoff], said: Iterable[str], is_held: bool
    ) -> None:
        self._is_held = is_held
        self.untold = list(backoffs)
        self.said = list(said)
        """The causes that some line gives."""

    def tell(self, why: str, reasons: Sequence[str]) -> str:
        """`why` is `reasons` without their causes. It gets those of the back-offs that it names."""
        for each in list(self.untold):
            name = re.escape(type_named(each.node_type))
            if any(re.search(f"{name}[^:;]*: {re.escape(each.message)}", x) for x in reasons):
                end = [*re.finditer(f"{name}[^:;]*", why)][-1].end()
                cause = without(self.said, f": {each.message}")
                why = f"{why[:end]}{next_try(each, self._is_held)}{cause}{why[end:]}"
                self.untold.remove(each)
                self.said.append(each.message)
        return why


def _pointing_up(causes: Sequence[str], warning: str) -> str:
    shorter = without(causes, warning)
    return warning if shorter == warning else f"{shorter} (the cause is above)"


def _by_cause(waiting: Sequence[autoscaler_pb2.WaitingHosts]) -> list[_Hosts]:
    alike: defaultdict[tuple[str, str], _Hosts] = defaultdict(list)
    for each in sorted(waiting, key=lambda each: -each.hosts):
        alike[held_up_state(each.hindrance, each.detail)].append(each)
    return sorted(alike.values(), key=lambda hosts: -sum(each.hosts for each in hosts))


def _held_up(alike: _Hosts, listed: _Lister, is_whole: bool, now_s: float, is_held: bool) -> Remark:
    state, cause = held_up_state(alike[0].hindrance, alike[0].detail)
    waited = duration(max(round(now_s - min(seconds(each.since_time) for each in alike)), 0))
    left_s = [wait_s for each in alike if (wait_s := seconds(each.stall_time) - now_s) > 0]
    # It comes before the cause, whose end may be cut.
    outlook = (
        f" (other types that fit are tried in {duration(math.ceil(min(left_s)))})"
        if left_s and not is_held
        else ""
    )
    hosts = listed([f"{each.hosts:,} x {each.node_type}" for each in alike], "type")
    cause = cause if is_whole else shortened(cause)
    return Remark(f"{hosts} {state} for {waited}", "warning", outlook + (cause and f": {cause}"))


def _idle_pool(pool: autoscaler_pb2.IdlePool) -> Remark:
    estimated = "an estimated " if pool.estimated else ""
    cost = f"{estimated}{pool.cost_per_hour:,.2f} an hour"
    has = f"{type_named(pool.node_type)} has {counted(pool.idle_nodes, 'idle node')}, at {cost}"
    saving = f"{pool.saving_per_hour:,.2f} an hour"
    removing = f"Removing {counted(pool.removable_nodes, 'node')} would save {saving}"
    return Remark("Idle: ", "warning", f"{has}. {removing}. {pool.advice}")


def _demand(
    status: autoscaler_pb2.Status, causes: Sequence[str], backoffs: _Backoffs, listed: _Lister
) -> Iterator[PendingWork]:
    unmet: defaultdict[tuple[int, str], list[plan_pb2.Unmet]] = defaultdict(list)
    for each in status.plan.unmet:
        unmet[each.kind, each.description].append(each)
    shapes: defaultdict[str, list[tuple[str, int]]] = defaultdict(list)
    reasons: defaultdict[str, list[str]] = defaultdict(list)
    since: defaultdict[str, list[float]] = defaultdict(list)
    hold = hold_of(status)
    for entry in status.demand:
        stuck = unmet.get((entry.kind, entry.description), [])
        said = [why_unmet(each, status.plan, hold) for each in stuck]
        why = "; ".join(dict.fromkeys(without(causes, each.message) for each in said))
        count = sum(each.count for each in stuck)
        # The rest has no node on its way either, if the hold comes first.
        is_part = 0 < count < entry.count and not (hold and said[0].code == hold.code)
        work = demand_in_words(read_kind(entry.kind), entry.count, entry.description)
        shapes[why].append((f"{count:,} of {work}", count) if is_part else (work, entry.count))
        reasons[why] += (each.reason.message for each in stuck)
        if entry.HasField("since_time"):
            since[why].append(seconds(entry.since_time))
    is_left = is_left_waiting(status)
    # What is stuck matters most, so it is the last to be cut.
    for why in sorted(shapes, key=lambda why: not why):
        work = listed([words for words, _ in shapes[why]], "shape")
        verb = "waits" if sum(count for _, count in shapes[why]) == 1 else "wait"
        cause = backoffs.tell(why, reasons[why]) if why else _why_none_is_stuck(status)
        remark = Remark(f"{work} {verb}: ", "warning" if why or is_left else "info", cause)
        yield PendingWork(remark, min(since[why], default=None))


def _why_none_is_stuck(status: autoscaler_pb2.Status) -> str:
    if status.plan.launches and (hold := hold_of(status)):
        return not_launched(hold).message
    if status.healthy:
        return "there is room on nodes that are running or on their way"
    return "the cause is not known while Heliostat is unhealthy"
