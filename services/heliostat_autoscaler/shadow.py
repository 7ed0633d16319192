"""The comparison with Ray's autoscaler, as the messages that the RPCs return."""

from heliostat.api.autoscaler.v1 import shadow_pb2
from heliostat.errors import RefusedError, UnavailableError
from heliostat.model.standing import Mode
from heliostat.shadow.values import Finding
from heliostat.wire.reason import write_reason
from heliostat.wire.times import duration, timestamp
from heliostat_autoscaler.rounds import Rounds


def shadow_report(rounds: Rounds) -> shadow_pb2.ShadowReport:
    if rounds.view is None:
        raise UnavailableError(f"the mode is not known yet: {rounds.problem}")
    if rounds.view.standing.mode is not Mode.SHADOW:
        raise RefusedError("it is not in shadow mode; start it with --mode shadow")
    comparison = rounds.comparison
    settled = sorted(comparison.differences, key=lambda each: -each.time_s)
    differences = [_difference(each) for each in settled]
    if unsettled := comparison.open_difference():
        differences.insert(0, _difference(unsettled, is_open=True))
    return shadow_pb2.ShadowReport(
        totals=shadow_totals(rounds), differences=differences, problem=rounds.problem or ""
    )


def shadow_totals(rounds: Rounds) -> shadow_pb2.ShadowTotals:
    totals, last = rounds.comparison.totals, rounds.comparison.last
    return shadow_pb2.ShadowTotals(
        start_time=timestamp(rounds.start_time_s),
        observed=duration(totals.observed_s),
        agreements=totals.agreements,
        differences=totals.differences,
        mean_launch_lead=duration(totals.launch_lead_s.value),
        mean_removal_lead=duration(totals.removal_lead_s.value),
        ray_cost=totals.their_cost,
        heliostat_cost=totals.our_cost,
        prices_estimated=last is not None and bool(last.prices.estimated),
    )


def _difference(finding: Finding, *, is_open: bool = False) -> shadow_pb2.Difference:
    return shadow_pb2.Difference(
        time=timestamp(finding.time_s),
        reason=write_reason(finding.reason) if finding.reason else None,
        heliostat_hosts=finding.ours,
        ray_hosts=finding.theirs,
        price_per_hour=round(finding.price_per_hour, 6),
        lead=duration(finding.lead_s),
        instance_id=finding.instance_id,
        open=is_open,
    )
