"""Prometheus metrics: Ray's `autoscaler_*` under their own names, and the loop's own."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from heliostat.api.instances.v1 import instances_pb2
from heliostat.feeds.fleet import FleetReading
from heliostat.model.changes import changed_keys
from heliostat.model.fleet import InstanceState
from heliostat.model.resources import UNIT
from heliostat.model.write_status import Mode
from heliostat_autoscaler.latest_round import LatestRound
from heliostat_autoscaler.reporting.counts import hosts_by_type, usage

SESSION = "SessionName"
# Ray's buckets, so that queries which name one keep working.
UPDATE_BUCKETS_S = (0.01, 0.1, 1, 10, 100, 1000)
WORKER_BUCKETS_S = (
    5,
    10,
    20,
    30,
    45,
    60,
    90,
    *(60 * m for m in (2, 3, 4, 5, 6, 8, 10, 12, 15, 20, 25, 30)),
)
ROUND_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)

# These count the work of Ray's SSH node updater. Heliostat has none, so as with Ray's own v2
# autoscaler they exist and stay at 0.
_UPDATER_METRICS = (
    "failed_updates_total",
    "successful_updates_total",
    "failed_recoveries_total",
    "successful_recoveries_total",
    "updating_nodes",
    "recovering_nodes",
)


class _Spread:
    """A histogram whose `SessionName` label can change, as it does when a cluster is replaced."""

    def __init__(self, name: str, meaning: str, bounds: Sequence[float]) -> None:
        self._name, self._meaning, self._bounds = name, meaning, bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def family(self, session: str) -> Metric:
        family = HistogramMetricFamily(self._name, self._meaning, labels=[SESSION])
        edges = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        family.add_metric(
            [session], list(zip(edges, accumulate(self._counts), strict=True)), self._sum
        )
        return family


class Metrics(Collector):
    """Gauges are worked out at each scrape from the latest round, so none can be left behind."""

    def __init__(self, rounds: LatestRound, clock: Callable[[], float]) -> None:
        self._rounds = rounds
        self._clock = clock
        self._update = _Spread("autoscaler_update_time_seconds", "Round time.", UPDATE_BUCKETS_S)
        self._round = _Spread("heliostat_round_seconds", "Round time.", ROUND_BUCKETS_S)
        self._create = _Spread(
            "autoscaler_worker_create_node_time_seconds",
            "From a launch until the provider has a machine.",
            WORKER_BUCKETS_S,
        )
        self._join = _Spread(
            "autoscaler_worker_update_time_seconds",
            "From a machine until its node joins.",
            WORKER_BUCKETS_S,
        )
        self._view: FleetReading | None = None

    def round_ended(self, seconds: float) -> None:
        self._update.observe(seconds)
        self._round.observe(seconds)
        before, self._view = self._view, self._rounds.view
        if before is None or self._view is None or self._view is before:
            return
        instances = self._view.fleet.instances
        for instance in filter(
            None, map(instances.get, changed_keys(before.fleet.instances, instances))
        ):
            known = before.fleet.instances.get(instance.id)
            if instance.allocate_time_s is None or not instance.decision_id:
                continue
            if known is None:
                self._create.observe(max(instance.allocate_time_s - instance.create_time_s, 0))
            if instance.join_time_s is not None and (known is None or known.join_time_s is None):
                self._join.observe(max(instance.join_time_s - instance.allocate_time_s, 0))

    def collect(self) -> Iterator[Metric]:
        reading = self._rounds.reading
        session = reading.state.cluster_session_name if reading else ""
        for spread in (self._update, self._round, self._create, self._join):
            yield spread.family(session)
        for name, meaning, label, values in self._labelled():
            gauge = GaugeMetricFamily(name, meaning, labels=[label, SESSION])
            for key, value in values.items():
                gauge.add_metric([key, session], value)
            yield gauge
        for name, meaning, value in self._plain():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(name, meaning, labels=[SESSION])
            family.add_metric([session], value)
            yield family

    def _labelled(self) -> Iterator[tuple[str, str, str, Mapping[str, float]]]:
        view, reading = self._rounds.view, self._rounds.reading
        snapshot = reading.snapshot if reading else None
        node_types = view.spec.node_types if view else {}
        hosts = hosts_by_type(self._rounds.cluster) if self._rounds.cluster else Counter()
        names = sorted(node_types.keys() | {name for name, _ in hosts})
        for metric, meaning, standings in (
            ("active_nodes", "Live nodes, the head included.", ("busy", "idle")),
            ("pending_nodes", "Hosts on their way.", ("starting",)),
            ("recently_failed_nodes", "Hosts that are being removed.", ("leaving",)),
        ):
            counts = {name: sum(hosts[name, each] for each in standings) for name in names}
            yield f"autoscaler_{metric}", meaning, "NodeType", counts
        pending = {resource: 0.0 for each in node_types.values() for resource in each.resources}
        nodes = snapshot.nodes if snapshot else ()
        live = pending | {name: units / UNIT for name, _, units in usage(nodes)}
        for name, node_type in node_types.items():
            for resource, units in node_type.resources.items():
                pending[resource] += hosts[name, "starting"] * units / UNIT
        yield "autoscaler_cluster_resources", "Total over the live nodes.", "resource", live
        yield (
            "autoscaler_pending_resources",
            "Total over the hosts on their way.",
            "resource",
            pending,
        )
        modes = {each.name.lower().replace("_", "-"): each for each in Mode} if view else {}
        current = {name: bool(view and view.standing.mode is each) for name, each in modes.items()}
        yield "heliostat_mode", "1 for the mode in force.", "mode", current

    def _plain(self) -> Iterator[tuple[str, str, float]]:
        rounds, view = self._rounds, self._rounds.view
        totals = view.message.totals if view else instances_pb2.Totals()
        running = view.fleet.instances.workers({InstanceState.RUNNING}).total() if view else 0
        for name, meaning, value in (
            ("started_nodes_total", "Machines made for a launch.", totals.started),
            ("stopped_nodes_total", "Machines that have gone.", totals.stopped),
            ("failed_create_nodes_total", "Hosts whose launch failed.", totals.failed_launches),
            ("node_launch_exceptions_total", "Failed provider calls.", totals.provider_errors),
            ("drain_node_exceptions_total", "Drains with no answer.", totals.drain_errors),
            ("config_validation_exceptions_total", "Failed reloads.", totals.config_errors),
            ("reset_exceptions_total", "Failed reloads.", totals.config_errors),
            ("update_loop_exceptions_total", "Failed rounds.", rounds.failed),
            ("running_workers_nodes", "Workers whose node is alive.", running),
            *((name, "Always 0: there is no node updater.", 0) for name in _UPDATER_METRICS),
        ):
            yield f"autoscaler_{name}", meaning, value
        # A suspended RayCluster has no GCS, so no round can succeed, and that is no fault.
        if not (view and rounds.is_cluster_stopped(self._clock()) and not view.message.problem):
            meaning = "Time since a round last succeeded."
            yield "heliostat_seconds_since_good_round", meaning, rounds.since_good_s(self._clock())
        if view is not None:
            yield "heliostat_paused", "1 during a pause.", view.standing.pause is not None
            is_excluded = view.standing.exclusion is not None
            yield "heliostat_excluded", "1 while it is not the one writer.", is_excluded
        if view is not None and view.standing.mode is Mode.SHADOW:
            yield from self._shadow()

    def _shadow(self) -> Iterator[tuple[str, str, float]]:
        totals, here = self._rounds.comparison.totals, self._rounds.compared_here
        is_up = self._rounds.nothing_scales is None
        for name, meaning, value in (
            ("other_autoscaler_up", "0 while no autoscaler scales the cluster.", is_up),
            ("agreements_total", "Decisions in which both do the same.", here.agreements),
            ("differences_total", "Decisions in which they differ.", here.differences),
            ("ray_cost_total", "What the live workers have cost.", here.their_cost),
            ("own_cost_total", "An estimate of what ours would have cost.", here.our_cost),
            ("launch_lead_seconds", "Mean lead over Ray.", totals.launch_lead_s.value),
            ("removal_lead_seconds", "Mean lead over Ray.", totals.removal_lead_s.value),
        ):
            if value is not None:
                yield f"heliostat_shadow_{name}", meaning, value
