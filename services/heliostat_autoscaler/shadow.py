"""Shadow mode: whether another autoscaler scales, and the comparison with it as messages."""

import asyncio
import contextlib

from heliostat.api.autoscaler.v1 import shadow_pb2
from heliostat.api.state.v1 import state_pb2, state_pb2_grpc
from heliostat.errors import HeliostatError, RefusedError, UnavailableError
from heliostat.model.prices import prices_of
from heliostat.model.write_status import Mode
from heliostat.observability.conditions import Conditions
from heliostat.rpc.channel import Peer
from heliostat.shadow.values import ShadowFinding
from heliostat.wire.reason import write_reason
from heliostat.wire.times import duration, timestamp
from heliostat_autoscaler.latest_round import LatestRound

POLL_S = 1.0


async def watch_other_autoscaler(rounds: LatestRound, state: Peer) -> None:
    """Keep `rounds.nothing_scales` up to date, until cancelled."""
    ask, conditions = state_pb2_grpc.StateServiceStub(state.channel).GetRayLaunches, Conditions()
    while True:
        if rounds.view is None or rounds.view.standing.mode is not Mode.SHADOW:
            rounds.nothing_scales = None
        else:
            # The loop reports a state service or a GCS that is down.
            with contextlib.suppress(HeliostatError):
                answer = await state.call(ask, state_pb2.GetRayLaunchesRequest())
                rounds.nothing_scales = _nothing_scales(answer.autoscaler_absence)
        conditions.report("shadow", rounds.nothing_scales)
        await asyncio.sleep(POLL_S)


def _nothing_scales(absence: str) -> str | None:
    if not absence:
        return None
    return (
        f"nothing is scaling this cluster: Heliostat is in shadow mode, and {absence}. "
        "Start Ray's autoscaler, or run Heliostat in active mode"
    )


def shadow_report(rounds: LatestRound) -> shadow_pb2.ShadowReport:
    if rounds.view is None:
        raise UnavailableError(f"the mode is not known yet: {rounds.problem}")
    if rounds.view.standing.mode is not Mode.SHADOW:
        raise RefusedError("it is not in shadow mode; start it with --mode shadow")
    comparison = rounds.comparison
    settled = sorted(comparison.differences, key=lambda each: -each.time_s)
    differences = [_difference(each) for each in settled]
    if unsettled := comparison.open_difference():
        differences.insert(0, _difference(unsettled, is_open=True))
    problem = rounds.problem or rounds.nothing_scales or ""
    return shadow_pb2.ShadowReport(
        totals=shadow_totals(rounds), differences=differences, problem=problem
    )


def shadow_totals(rounds: LatestRound) -> shadow_pb2.ShadowTotals:
    totals, view = rounds.comparison.totals, rounds.view
    return shadow_pb2.ShadowTotals(
        start_time=timestamp(rounds.comparison.start_time_s or rounds.start_time_s),
        observed=duration(totals.observed_s),
        agreements=totals.agreements,
        differences=totals.differences,
        mean_launch_lead=duration(totals.launch_lead_s.value),
        mean_removal_lead=duration(totals.removal_lead_s.value),
        ray_cost=totals.their_cost,
        heliostat_cost=totals.our_cost,
        prices_estimated=view is not None and bool(prices_of(view.spec).estimated),
    )


def _difference(finding: ShadowFinding, *, is_open: bool = False) -> shadow_pb2.Difference:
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
