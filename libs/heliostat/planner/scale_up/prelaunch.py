"""Launches and keeps nodes for load that is expected within a boot time."""

from collections.abc import Iterator
from typing import NamedTuple

from heliostat.model.reason import Code, Reason, nodes_of
from heliostat.planner.disruption.warm_pool import warm_pool
from heliostat.planner.history.history import forecast_for
from heliostat.planner.scale_up.allocation import Allocation


class _Expected(NamedTuple):
    """Beside the nodes that are in use."""

    kept: int
    launched: int
    reason: Reason


def prelaunch(allocation: Allocation) -> None:
    inputs, removals = allocation.inputs, allocation.removals
    # A timeout that the config states is a limit on idle nodes, so none is launched to idle.
    for name in (each for each in inputs.memory.history.types if warm_pool(inputs, each)):
        spare = allocation.unclaimed_empty(name)
        expected = list(_expected(allocation, name, removals.count.serving[name] - len(spare)))
        for kept, _, reason in sorted(expected):
            removals.claims |= {each.id: reason for each in spare[: max(kept, 0)]}
        if expected:
            _, launched, reason = max(expected, key=lambda each: each.launched)
            doubtful = _claimed_by_lagging_work(allocation, name)
            allocation.launch_up_to(name, launched - len(spare) - doubtful, reason)


def _claimed_by_lagging_work(allocation: Allocation, name: str) -> int:
    """Work that has just started is listed as pending for a moment, and may claim an idle node."""
    capacity, lagging = allocation.inputs.capacity, allocation.inputs.memory.lag.free
    claimed = sum(x.node_type == name and x.id in allocation.work for x in capacity.idle)
    nodes = capacity.view.snapshot.nodes.by_id
    started = (capacity.get(nodes[key].instance_id) for key in lagging if claimed and key in nodes)
    return min(claimed, sum(x is not None and x.node_type == name for x in started))


def _expected(allocation: Allocation, name: str, in_use: int) -> Iterator[_Expected]:
    inputs, history = allocation.inputs, allocation.inputs.memory.history
    known = history.of(name)
    # Nodes that small work has settled on are no room for the type's own work.
    oversized = round(history.utilization(name).oversized)
    nodes, period, due_s = forecast_for(known, inputs.now_s)
    allocation.removals.wake_at(due_s)
    if nodes:
        message = (
            f"work needed {nodes_of(nodes, name)} at about this time in each of the "
            f"last two {period}s"
        )
        missing = nodes + oversized - in_use
        yield _Expected(missing, missing, Reason(Code.FORECAST, message))
    # Short tasks wait for each other, and not for a boot.
    if known.gaps.needed and history.run_s(name) >= known.boot_s:
        step_s = inputs.now_s - inputs.now_s % known.boot_s
        headroom = known.headroom(known.wait_worth(inputs.spec.trade_off), step_s)
        if headroom.nodes or known.gaps.since_s > step_s - known.boot_s:
            allocation.removals.wake_at(step_s + known.boot_s * 1.001)
        if headroom.nodes:
            message = (
                f"demand keeps growing: {headroom.growing:.0%} of the time lately, it rose by at "
                f"least {nodes_of(headroom.nodes, name)} in the time that a node takes to boot"
            )
            # Small work would settle on every node that made up for one, so only one is.
            beyond = headroom.nodes + min(oversized, 1) - in_use
            # The need is the last round's, and may have ended since.
            launched = min(known.gaps.needed + beyond, headroom.nodes) if in_use else 0
            # A short dip in the need is no reason to cancel a launch.
            kept = known.gaps.most_since(inputs.now_s - known.boot_s) + beyond
            yield _Expected(kept, launched, Reason(Code.HEADROOM, message))
