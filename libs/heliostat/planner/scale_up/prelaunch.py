"""Launches and keeps nodes for load that is forecast to come within a boot time."""

from heliostat.model.reason import Code, Reason, counted
from heliostat.planner.history.history import forecast_for
from heliostat.planner.scale_up.allocation import Allocation


def prelaunch(allocation: Allocation) -> None:
    inputs, removals = allocation.inputs, allocation.removals
    history = inputs.memory.history
    # Where the provider picks which node goes, a wrong guess could not be taken back.
    for name, known in () if inputs.spec.traits.removes_by_count else history.types.items():
        nodes, period, due_s = forecast_for(known, inputs.now_s)
        removals.wake_at(due_s)
        if not nodes:
            continue
        reason = Reason(
            Code.FORECAST,
            f"work needed {counted(nodes, 'node')} of {name} at about this time in each of the "
            f"last two {period}s",
        )
        spare = allocation.unclaimed_empty(name)
        others = removals.count.serving[name] - len(spare) - history.utilization(name).misused
        if (missing := round(nodes - others)) > 0:
            removals.claims |= {each.id: reason for each in spare[:missing]}
            allocation.launch_up_to(name, missing - len(spare), reason)
