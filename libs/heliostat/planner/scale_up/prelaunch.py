"""Launches and keeps nodes for load that is expected within a boot time."""

from collections.abc import Iterator
from typing import NamedTuple

from heliostat.model.reason import Code, Reason, counted
from heliostat.planner.disruption.warm_pool import warm_pool
from heliostat.planner.history.history import forecast_for
from heliostat.planner.scale_up.allocation import Allocation


class _Expected(NamedTuple):
    nodes: int
    reason: Reason
    headroom: int | None = None

    def beyond(self, in_use: int) -> int:
        """Headroom is added to the need that the last round found, which may have ended since."""
        missing = self.nodes - in_use
        return missing if self.headroom is None else min(missing, self.headroom * (in_use > 0))


def prelaunch(allocation: Allocation) -> None:
    inputs, removals = allocation.inputs, allocation.removals
    history = inputs.memory.history
    # A timeout that the config states is a limit on idle nodes, so none is launched to idle.
    for name in (each for each in history.types if warm_pool(inputs, each)):
        if not (expected := list(_expected(allocation, name))):
            continue
        spare = allocation.unclaimed_empty(name)
        others = removals.count.serving[name] - len(spare)
        missing, reason = max((each.beyond(others), each.reason) for each in expected)
        if missing > 0:
            removals.claims |= {each.id: reason for each in spare[:missing]}
            doubtful = _claimed_by_lagging_work(allocation, name)
            allocation.launch_up_to(name, missing - len(spare) - doubtful, reason)


def _claimed_by_lagging_work(allocation: Allocation, name: str) -> int:
    """Work that has just started is listed as pending for a moment, and may claim an idle node."""
    capacity, lagging = allocation.inputs.capacity, allocation.inputs.memory.lag.free
    claimed = sum(x.node_type == name and x.id in allocation.work for x in capacity.idle)
    nodes = capacity.view.snapshot.nodes.by_id
    started = (capacity.get(nodes[key].instance_id) for key in lagging if claimed and key in nodes)
    return min(claimed, sum(x is not None and x.node_type == name for x in started))


def _expected(allocation: Allocation, name: str) -> Iterator[_Expected]:
    inputs, history = allocation.inputs, allocation.inputs.memory.history
    known = history.of(name)
    nodes, period, due_s = forecast_for(known, inputs.now_s)
    allocation.removals.wake_at(due_s)
    if nodes:
        message = (
            f"work needed {counted(nodes, 'node')} of {name} at about this time in each of the "
            f"last two {period}s"
        )
        # Nodes that small work has settled on are no room for it.
        nodes += round(history.utilization(name).misused)
        yield _Expected(nodes, Reason(Code.FORECAST, message))
    # Short tasks wait for each other, and not for a boot.
    if known.gaps.needed and history.run_s(name) >= known.boot_s:
        step_s = inputs.now_s - inputs.now_s % known.boot_s
        headroom = known.headroom(known.wait_worth(inputs.spec.policy.trade_off), step_s)
        if headroom.nodes or known.gaps.since_s > step_s - known.boot_s:
            allocation.removals.wake_at(step_s + known.boot_s * 1.001)
        if headroom.nodes:
            message = (
                f"for {headroom.growing:.0%} of the recent time, the work needed at least "
                f"{counted(headroom.nodes, 'node')} of {name} more than a boot time before"
            )
            reason = Reason(Code.HEADROOM, message)
            yield _Expected(known.gaps.needed + headroom.nodes, reason, headroom.nodes)
