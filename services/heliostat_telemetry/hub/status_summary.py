"""A cluster's status in brief, and whether work in it is waiting in vain."""

from heliostat.api.autoscaler.v1 import plan_pb2
from heliostat.api.autoscaler.v1.autoscaler_pb2 import Status
from heliostat.api.hub.v1.hub_pb2 import HubCluster
from heliostat.api.instances.v1.instances_pb2 import MODE_SCALE_UP_ONLY
from heliostat.model.reason import Code
from heliostat.model.write_status import NEVER_DRAINS
from heliostat.wire.timeline import WORK_KINDS, point_of
from heliostat.wire.times import seconds
from heliostat.words.holds import hold_of, why_unmet

MAX_SENTENCE_CHARS = 500
# A cluster makes its status up to 20 s before it reports, from a round of up to 30 s before that.
_CURRENT_S = 60.0
# The user has chosen to have no more nodes.
_CAPPED = (
    Code.TYPE_MAXIMUM,
    Code.CLUSTER_MAXIMUM,
    Code.SPENDING_CAP,
    Code.NODES_FULL,
    Code.READ_ONLY,
)
# More nodes follow as others join.
_PACED = (Code.UPSCALING_SPEED, Code.LAUNCH_STAGED)


def summarize(status: Status) -> HubCluster:
    """Only the fields that the status alone decides."""
    hold = status.standing.hold.message
    if not hold and status.standing.mode == MODE_SCALE_UP_ONLY:
        hold = NEVER_DRAINS.message
    point = point_of(status)
    return HubCluster(
        nodes=sum(each.busy + each.idle for each in status.node_types),
        starting_nodes=sum(each.starting for each in status.node_types),
        pending=point.pending,
        unmet=point.unmet,
        cost=status.cost if status.HasField("cost") else None,
        hold=shortened(hold),
    )


def has_current_counts(status: Status, sent_s: float) -> bool:
    """A cluster that cannot be read goes on reporting the counts of its last good round."""
    if not status.HasField("last_good_round_time"):
        return status.healthy and status.HasField("cost")
    return status.HasField("cost") and sent_s - seconds(status.last_good_round_time) <= _CURRENT_S


def why_work_waits(status: Status, sent_s: float) -> str:
    """Empty unless some work makes no progress, or hosts are past their deadline.

    `sent_s` is by the same clock as the status, which need not agree with the hub's.
    """
    is_growing = bool(status.plan.launches) or any(
        x.starting > x.pending for x in status.node_types
    )
    for unmet in status.plan.unmet:
        if unmet.kind in WORK_KINDS and unmet.count and not _is_moving(unmet, is_growing):
            cause = (
                why_unmet(unmet, status.plan, hold_of(status)).message or "no node is on its way"
            )
            return shortened(f"{unmet.count:,} x {unmet.description} cannot start: {cause}")
    for each in status.waiting:
        if each.HasField("stall_time") and seconds(each.stall_time) <= sent_s:
            hosts = "1 host" if each.hosts == 1 else f"{each.hosts:,} hosts"
            cause = f": {each.detail}" if each.detail else ""
            return shortened(f'{hosts} of node type "{each.node_type}" did not start{cause}')
    # While a failed launch is tried again, its work has a node on its way and is not unmet.
    summary, starting = summarize(status), {x.name for x in status.node_types if x.starting}
    for failed in status.backoffs if summary.pending > summary.unmet else ():
        if failed.node_type in starting:
            return shortened(f'launches of node type "{failed.node_type}" fail: {failed.message}')
    return ""


def _is_moving(unmet: plan_pb2.Unmet, is_growing: bool) -> bool:
    """The count cannot tell, since Ray caps the backlog that it reports."""
    if unmet.reason.code in _CAPPED:
        return unmet.fits_live_nodes
    if unmet.reason.code in _PACED:
        return is_growing
    return unmet.reason.code == Code.SHORT_BACKLOG


def shortened(text: str) -> str:
    return text if len(text) <= MAX_SENTENCE_CHARS else f"{text[: MAX_SENTENCE_CHARS - 3]}..."
