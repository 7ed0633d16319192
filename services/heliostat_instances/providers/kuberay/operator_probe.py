"""Finds out whether the operator accepts a spec that its newest version would reject.

The operator's only answer is `status.observedGeneration`, and it writes no status when nothing else
would change. So a group's `minReplicas` is raised by one for a while, in a group that already has
more replicas than that. No pod comes or goes, but `status.minWorkerReplicas` changes.
"""

from collections.abc import Mapping

from heliostat_instances.providers.kuberay.raycluster import LiveCluster

# An edit usually changes the status anyway, so the operator first gets time to show that.
PROBE_AFTER_S = 5.0
PROBE_FOR_S = 30.0
PROBE_EVERY_S = 600.0


def raised_minimum(
    cluster: LiveCluster, replicas: Mapping[str, int], in_doubt_for_s: float
) -> dict[str, int]:
    """By group: the `minReplicas` to write now, given the `replicas` that are being written."""
    if PROBE_AFTER_S <= in_doubt_for_s % PROBE_EVERY_S < PROBE_AFTER_S + PROBE_FOR_S:
        for name, group in cluster.groups.items():
            if group.clamped(replicas[name]) > group.least:
                return {name: group.least + 1}
    return {}
