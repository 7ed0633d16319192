"""Why work waits while Heliostat may not act.

A plan says what would be done. Its reasons count the nodes that it would launch, so a node type
can be "at its maximum" with no node at all. What keeps those nodes from coming is said first.
"""

from heliostat.api.autoscaler.v1 import autoscaler_pb2, plan_pb2
from heliostat.model.plan import Plan, Unmet
from heliostat.model.reason import Code, Reason
from heliostat.wire.reason import read_reason

# In brief, since every view gives the hold itself in full.
_CAUSES: dict[str, str] = {
    Code.PAUSED: "scaling is paused",
    Code.OTHER_WRITER: "Heliostat leaves the cluster to another autoscaler",
    # The mode holds nothing up.
    Code.SHADOW_MODE: "it is up to Ray's autoscaler to launch nodes",
}


def hold_of(status: autoscaler_pb2.Status) -> Reason | None:
    return read_reason(status.standing.hold) if status.standing.HasField("hold") else None


def not_launched(hold: Reason) -> Reason:
    """For work that the plan has nodes for."""
    return Reason(hold.code, f"{_cause(hold)}; if Heliostat acted, it would launch nodes")


def why_unmet(
    unmet: Unmet | plan_pb2.Unmet, plan: Plan | plan_pb2.Plan, hold: Reason | None
) -> Reason:
    """It has the code of the hold if that comes first."""
    code, message = unmet.reason.code, unmet.reason.message
    depends_on_acting = plan.launches or plan.resizes or code == Code.BACKING_OFF
    if hold is None or unmet.infeasible or not depends_on_acting:
        return Reason(code, message)
    message = message.replace(" is at its maximum ", " would be at its maximum ")
    return Reason(
        hold.code, f"{_cause(hold)}; if Heliostat acted, some would still wait: {message}"
    )


def _cause(hold: Reason) -> str:
    return _CAUSES.get(hold.code, "Heliostat is not acting")
