"""The ledger's figures as metrics, and those that the alert rules need."""

from collections import Counter
from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from heliostat.cost.accounts import Account, Activity, Amount
from heliostat_autoscaler.latest_round import LatestRound
from heliostat_autoscaler.reporting.cost_meter import CostReporter
from heliostat_autoscaler.reporting.metrics import SESSION

_ACCOUNT = ["NodeType", "state", "cause", "estimated", SESSION]
# After a back-off, this long without another failure means that the type works or is not wanted.
_RETRY_SHOWS_S = 600.0


class CostMetrics(Collector):
    def __init__(
        self, rounds: LatestRound, cost_reporter: CostReporter, clock: Callable[[], float]
    ) -> None:
        self._rounds = rounds
        self._cost_reporter = cost_reporter
        self._clock = clock

    def collect(self) -> Iterator[Metric]:
        reading = self._rounds.reading
        session = reading.state.cluster_session_name if reading else ""
        yield from self._costs(session)
        yield from self._conditions(session)

    def _costs(self, session: str) -> Iterator[Metric]:
        view, meter = self._rounds.view, self._cost_reporter.meter
        # A counter that first appears above 0 would lose that much in every `increase`.
        totals = {
            Account(name, activity, node_type.price_per_hour is None): Amount()
            for name, node_type in (view.spec.node_types if view else {}).items()
            for activity in Activity
        } | dict(meter.totals)
        seconds = CounterMetricFamily("heliostat_node_seconds", "Time paid for.", labels=_ACCOUNT)
        money = CounterMetricFamily("heliostat_cost", "Money spent.", labels=_ACCOUNT)
        rate = GaugeMetricFamily("heliostat_cost_per_hour", "What it costs now.", labels=_ACCOUNT)
        current = self._cost_reporter.each_second or {}
        for account in totals.keys() | current.keys():
            name, activity, estimated = account
            labels = [name, activity.state, activity.cause, str(estimated).lower(), session]
            seconds.add_metric(labels, totals.get(account, Amount()).host_seconds)
            money.add_metric(labels, totals.get(account, Amount()).money)
            rate.add_metric(labels, current.get(account, Amount()).money * 3600)
        unmetered = CounterMetricFamily(
            "heliostat_unmetered_seconds", "Time of which no cost is known.", labels=[SESSION]
        )
        unmetered.add_metric([session], meter.unmetered_s)
        yield from (seconds, money, rate, unmetered)

    def _conditions(self, session: str) -> Iterator[Metric]:
        view, decision = self._rounds.view, self._rounds.decision
        waiting: Counter[tuple[str, str]] = Counter()
        for each in decision.plan.unmet if decision else ():
            waiting[each.kind.name.lower(), each.reason.code] += each.copies
        unmet = GaugeMetricFamily(
            "heliostat_unmet_demand", "Demand with no place.", labels=["kind", "code", SESSION]
        )
        for (kind, code), copies in waiting.items():
            unmet.add_metric([kind, str(code), session], copies)
        failures = GaugeMetricFamily(
            "heliostat_launch_failures_in_a_row",
            "0 once the type has not failed for a while.",
            labels=["NodeType", SESSION],
        )
        for name in view.spec.node_types if view else ():
            backoff = view.fleet.backoffs.get(name) if view else None
            is_recent = backoff and self._clock() < backoff.retry_time_s + _RETRY_SHOWS_S
            failures.add_metric([name, session], backoff.attempts if backoff and is_recent else 0)
        planned = GaugeMetricFamily(
            "heliostat_planned_hosts", "Hosts that the latest plan launches.", labels=[SESSION]
        )
        launches = decision.plan.launches if decision else ()
        planned.add_metric([session], sum(each.hosts for each in launches))
        yield from (unmet, failures, planned)
