"""Puts off buying for tasks that will have started before a new node could boot.

For example, 16 CPUs get through a thousand tasks of 0.3 s in 19 s, so nodes that take a minute to
boot would find nothing to do. Run times are only estimated, so the planner's patience is limited:
once the tasks have queued for a share of a boot time with no node on its way, it buys for them all.
While the queue is getting shorter, that share is a whole boot time.
"""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from heliostat.model.demand import Bundle, Demand, Request
from heliostat.model.plan import DemandKind, Plan
from heliostat.model.reason import Code, Reason, duration
from heliostat.planner.history.history import History
from heliostat.planner.supply.capacity import Capacity

# A run time is believed once about this many tasks have ended.
FEWEST_ENDS = 3.0
# A queue counts as getting shorter for this long after it was seen to.
MOVES_WITHIN_S = 3.0


class Queued(NamedTuple):
    """For how long one kind of task has lately queued with no node on its way for it."""

    seconds: float
    time_s: float
    rate: float
    """How `seconds` goes on. It is negative while nothing queues, but only slightly, so that a
    queue that keeps coming back is bought for too."""
    length: int
    shorter_s: float = -math.inf
    """When the queue was last seen to get shorter."""

    def at(self, now_s: float) -> float:
        return max(self.seconds + self.rate * (now_s - self.time_s), 0.0)


class PutOff(NamedTuple):
    demand: Demand = Demand()
    """The requests for which nothing is bought, each at its index in the whole demand."""
    reasons: Mapping[int, Reason] = {}
    due_s: float = math.inf

    def taken_from(self, demand: Demand) -> Demand:
        if not self.reasons:
            return demand
        pairs = zip(demand.requests, self.demand.requests, strict=True)
        requests = tuple(Request(x.bundle, x.copies - later.copies) for x, later in pairs)
        return Demand(requests, demand.gangs, demand.floor)


def put_off(
    capacity: Capacity, history: History, queued: Mapping[Bundle, Queued], now_s: float
) -> PutOff:
    trade_off, requests = capacity.spec.trade_off, capacity.view.snapshot.demand.requests
    run_s = {
        name: each.run_s
        for name, each in history.turnover.items()
        if each.run_s < history.of(name).boot_s
    }
    if not (run_s and requests):
        return PutOff()
    running = capacity.count().running
    sharing = Counter(name for each in requests for name in capacity.per_host(each.bundle))
    later, reasons, due_s = [], {}, math.inf
    for index, (bundle, copies) in enumerate(requests):
        fits = {
            name: fit
            for name, fit in capacity.per_host(bundle).items()
            if name in run_s and history.turnover[name].ended * fit >= FEWEST_ENDS
            if running[name] or bundle in history.of(name).bundles
        }
        boot_s = min((history.of(name).boot_s for name in fits), default=0.0)
        left_s = trade_off.backlog_patience * boot_s
        left_s -= queued[bundle].at(now_s) if bundle in queued else 0.0
        if left_s <= 0:
            later.append(Request(bundle, 0))
            continue
        slots = {name: running[name] * fit / sharing[name] for name, fit in fits.items()}
        per_s = sum(count / run_s[name] for name, count in slots.items())
        mean_s = sum(slots.values()) / per_s if per_s else max(run_s[name] for name in fits)
        # Room for n of Q tasks costs n boots, and they wait Q * Q * run time / 2n in all.
        share = min(
            math.sqrt(trade_off.wait_worth * mean_s / (2 * boot_s)),
            1.0,
        )
        bought = math.ceil(share * max(copies - per_s * boot_s, 0))
        later.append(Request(bundle, copies - bought))
        if bought < copies:
            about = duration(float(f"{mean_s:.1g}"))
            reasons[index] = Reason(
                Code.SHORT_BACKLOG,
                f"tasks like these run for about {about}, so waiting for the existing nodes is "
                f"cheaper than a new node, which takes {duration(boot_s)} to boot",
            )
            due_s = min(due_s, now_s + max(min(left_s, boot_s / 10), 0.1))
    return PutOff(Demand(tuple(later)), reasons, due_s)


def after_plan(
    queued: Mapping[Bundle, Queued], capacity: Capacity, history: History, plan: Plan, now_s: float
) -> Mapping[Bundle, Queued]:
    trade_off, snapshot = capacity.spec.trade_off, capacity.view.snapshot
    requests, waiting = snapshot.demand.requests, set[Bundle]()
    waiting |= {requests[x.position].bundle for x in plan.unmet if x.kind is DemandKind.REQUEST}
    awaited = {
        requests[index].bundle
        for each in plan.placements
        if each.instance_id not in snapshot.nodes.by_instance
        for index, _ in each.requests
    }
    most_s = trade_off.backlog_patience * max((x.boot_s for x in history.types.values()), default=0)
    current, lengths = {}, history.pending
    for bundle in waiting | queued.keys():
        last, length = queued.get(bundle, Queued(0.0, now_s, 1.0, 0)), lengths.get(bundle, 0)
        seconds, rate = min(last.at(now_s), most_s), -1 / trade_off.wait_worth
        shorter_s = now_s if length < last.length else last.shorter_s
        is_moving = now_s < shorter_s + MOVES_WITHIN_S
        # A launch stops the clock, unless nodes that have joined are not getting through the queue.
        is_in_hand = bundle in awaited and (
            is_moving or not any(history.utilization(x).in_use for x in capacity.per_host(bundle))
        )
        # Once patience has run out, the launches must stay needed for as long as the tasks queue.
        if (bundle in waiting and not is_in_hand) or (bundle in awaited and 0 < most_s <= seconds):
            rate = min(trade_off.backlog_patience, 1.0) if is_moving else 1.0
        if seconds or rate > 0:
            current[bundle] = Queued(seconds, now_s, rate, length, shorter_s)
    return current
