"""What every form of the cost report says about its range, its units and what it does not know."""

from collections.abc import Iterator

from google.protobuf.timestamp_pb2 import Timestamp
from rich.console import RenderableType

from heliostat.api.telemetry.v1 import cost_pb2
from heliostat.model.reason import counted, duration
from heliostat.wire.times import seconds
from heliostat_cli.render.reports import line

MAX_GAPS_SHOWN = 5
# Less would be shown as 0.00.
LEAST_SHOWN = 0.005


def cost_heading(answer: cost_pb2.GetCostResponse) -> str:
    return f">Cost ({answer.currency or 'your currency'})"


def notes(answer: cost_pb2.GetCostResponse) -> Iterator[RenderableType]:
    if shared := sum(each.shared_cost for each in answer.groups):
        yield line(f"{shared:,.2f} that no work held is included in the rows.")
    if answer.sampled_cost >= LEAST_SHOWN:
        yield line(f"{_part(answer.sampled_cost, answer)} is for tasks, and is split by sampling.")
    if answer.unattributed_cost >= LEAST_SHOWN:
        part = _part(answer.unattributed_cost, answer)
        yield line(f"{part} was held by work whose job Heliostat did not see.")
    if any(each.estimated for each in answer.entries):
        yield line(
            f"* {answer.estimated_cost:,.2f} is from estimated prices; set `prices` in the policy."
        )
    if answer.prorated_cost >= LEAST_SHOWN:
        yield line(
            f"{answer.prorated_cost:,.2f} is prorated, since the range begins or ends within one "
            "of the ledger's minutes, hours or days."
        )
    if answer.gaps:
        missing = duration(seconds(answer.unrecorded))
        yield line(("Gap: ", "yellow"), f"nothing is counted for {missing} that is not on record:")
        longest = sorted(answer.gaps, key=length_s, reverse=True)
        yield from (line("  {} to {}".format(*ends(gap))) for gap in longest[:MAX_GAPS_SHOWN])
        if more := len(longest[MAX_GAPS_SHOWN:]):
            yield line(f"  and at least {counted(more, 'shorter gap')}")


def _part(money: float, answer: cost_pb2.GetCostResponse) -> str:
    share = money / answer.cost
    return f"{money:,.2f} ({f'{share:.0%}' if share >= 0.005 else 'under 1%'})"


def gap_rows(answer: cost_pb2.GetCostResponse) -> Iterator[tuple[str, str, str]]:
    """For a CSV file: the start and the end of each gap, or else a remark on those not listed.

    A gap is a row with no amounts, so that it cannot be summed as if it had cost nothing.
    """
    yield from ((*ends(gap), "") for gap in answer.gaps)
    if (rest_s := seconds(answer.unrecorded) - sum(map(length_s, answer.gaps))) >= 1:
        yield "", "", f"{duration(rest_s)} in shorter gaps"


def length_s(stretch: cost_pb2.TimeRange) -> float:
    return seconds(stretch.end_time) - seconds(stretch.start_time)


def ends(stretch: cost_pb2.TimeRange) -> tuple[str, str]:
    return _iso(stretch.start_time), _iso(stretch.end_time)


def _iso(moment: Timestamp) -> str:
    return Timestamp(seconds=moment.seconds).ToJsonString()
