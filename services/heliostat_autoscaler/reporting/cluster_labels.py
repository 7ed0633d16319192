"""Names the cluster in Heliostat's own metrics. Ray's `autoscaler_*` keep Ray's labels.

The labels are not called `cluster` and `namespace`, because many Prometheus set-ups attach those
themselves. No metric has a label for the job, since every job would add series.
"""

from collections.abc import Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from heliostat.observability.metric_labels import CLUSTER, NAMESPACE
from heliostat_autoscaler.latest_round import LatestRound


class WithClusterLabels(Collector):
    def __init__(self, rounds: LatestRound, *collectors: Collector) -> None:
        self._rounds = rounds
        self._collectors = collectors

    def collect(self) -> Iterator[Metric]:
        view = self._rounds.view
        names = {CLUSTER: view.spec.name, NAMESPACE: view.spec.namespace} if view else {}
        for collector in self._collectors:
            for family in collector.collect():
                if family.name.startswith("heliostat_"):
                    for sample in family.samples:
                        sample.labels.update(names)
                yield family
