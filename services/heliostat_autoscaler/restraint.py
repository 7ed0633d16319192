"""A plan's reasons, in the light of the mode that it was made in."""

from dataclasses import replace

from heliostat.model.plan import Plan
from heliostat.model.reason import Code
from heliostat.model.write_status import NEVER_DRAINS, Mode


def explained(plan: Plan, mode: Mode) -> Plan:
    """The planner knows scale-up-only mode only as a drain budget of zero."""
    if mode is not Mode.SCALE_UP_ONLY:
        return plan
    kept = (
        each._replace(reason=NEVER_DRAINS) if each.reason.code == Code.DRAIN_BUDGET else each
        for each in plan.kept
    )
    totals = (
        each._replace(code=NEVER_DRAINS.code) if each.code == Code.DRAIN_BUDGET else each
        for each in plan.kept_totals
    )
    return replace(plan, kept=tuple(kept), kept_totals=tuple(totals))
