"""Launches and keeps nodes for load that is expected within a boot time."""

from collections.abc import Iterator

from heliostat.model.reason import Code, Reason, counted
from heliostat.planner.disruption.warm_pool import warm_pool
from heliostat.planner.history.history import forecast_for
from heliostat.planner.scale_up.allocation import Allocation


def prelaunch(allocation: Allocation) -> None:
    inputs, removals = allocation.inputs, allocation.removals
    history = inputs.memory.history
    # A timeout that the config states is a limit on idle nodes, so none is launched to idle.
    for name in (each for each in history.types if warm_pool(inputs, each)):
        nodes, reason = max(_expected(allocation, name), default=(0, None))
        if reason is None:
            continue
        spare = allocation.unclaimed_empty(name)
        others = removals.count.serving[name] - len(spare) - history.utilization(name).misused
        if (missing := round(nodes - others)) > 0:
            removals.claims |= {each.id: reason for each in spare[:missing]}
            allocation.launch_up_to(name, missing - len(spare), reason)


def _expected(allocation: Allocation, name: str) -> Iterator[tuple[int, Reason]]:
    inputs, history = allocation.inputs, allocation.inputs.memory.history
    known = history.of(name)
    nodes, period, due_s = forecast_for(known, inputs.now_s)
    allocation.removals.wake_at(due_s)
    if nodes:
        message = (
            f"work needed {counted(nodes, 'node')} of {name} at about this time in each of the "
            f"last two {period}s"
        )
        yield nodes, Reason(Code.FORECAST, message)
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
            yield known.gaps.needed + headroom.nodes, Reason(Code.HEADROOM, message)
