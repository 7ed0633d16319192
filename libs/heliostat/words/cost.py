"""What every form of the cost report says about its rows, its units and what it does not know."""

import time
from collections.abc import Iterator

from google.protobuf.timestamp_pb2 import Timestamp

from heliostat.api.telemetry.v1 import cost_pb2
from heliostat.wire.hub_words import ClusterLabels
from heliostat.wire.times import seconds

# The autoscaler sends its figures every 10 s.
_UP_TO_DATE_S = 30
# Less would be shown as 0.00.
LEAST_SHOWN = 0.005
IDLE_CAUSES = {
    "minimum": "min_workers",
    "spare": "spare capacity",
    "timeout": "the idle timeout",
    "gang": "waiting for a placement group's other nodes",
    "objects": "holding objects",
    "requested": "request_resources",
    "replica": "other hosts of the replica in use",
    "leaving": "being removed",
    "unused": "unused room on busy nodes",
    "other": "other causes",
}


def cost_heading(answer: cost_pb2.GetCostResponse) -> str:
    return f"Cost ({answer.currency or 'your currency'})"


def notes(answer: cost_pb2.GetCostResponse) -> Iterator[str]:
    if shared := sum(each.shared_cost for each in answer.groups):
        yield (f"{shared:,.2f} that no work held is included in the rows.")
    if answer.sampled_cost >= LEAST_SHOWN:
        yield (f"{_part(answer.sampled_cost, answer)} is for tasks, and is split by sampling.")
    if answer.unattributed_cost >= LEAST_SHOWN:
        part = _part(answer.unattributed_cost, answer)
        yield (f"{part} was held by work whose job Heliostat did not see.")
    if any(each.estimated for each in answer.entries):
        yield (
            f"* {answer.estimated_cost:,.2f} is from estimated prices; set `prices` in the policy."
        )
    if answer.prorated_cost >= LEAST_SHOWN:
        yield (
            f"{answer.prorated_cost:,.2f} is prorated, since the range begins or ends within one "
            "of the ledger's minutes, hours or days."
        )


def _part(money: float, answer: cost_pb2.GetCostResponse) -> str:
    share = money / answer.cost
    return f"{money:,.2f} ({f'{share:.0%}' if share >= 0.005 else 'under 1%'})"


def is_shown(group: cost_pb2.CostGroup) -> bool:
    return group.kind != cost_pb2.GROUP_KIND_UNATTRIBUTED or group.cost >= LEAST_SHOWN


def group_name(group: cost_pb2.CostGroup, by: str, label: ClusterLabels) -> str:
    """Quotes tell a job that is called `(idle)` or `Total` from the row of that name."""
    name = label(group.cluster) if by == "cluster" and group.HasField("cluster") else group.name
    is_like_ours = name.startswith("(") or name == "Total"
    is_named = group.kind == cost_pb2.GROUP_KIND_NAMED
    return f'"{name}"' if is_named and is_like_ours else name


def has_stopped(answer: cost_pb2.GetCostResponse) -> bool:
    """Then a range that ends now must show the time since as a gap, and not end with the record."""
    return seconds(answer.range.end_time) < time.time() - _UP_TO_DATE_S


def length_s(stretch: cost_pb2.TimeRange) -> float:
    return seconds(stretch.end_time) - seconds(stretch.start_time)


def ends(stretch: cost_pb2.TimeRange) -> tuple[str, str]:
    return _iso(stretch.start_time), _iso(stretch.end_time)


def _iso(moment: Timestamp) -> str:
    return Timestamp(seconds=moment.seconds).ToJsonString()
