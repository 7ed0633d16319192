"""The labels that name a cluster, in its own metrics and in a hub's.

They are not `cluster`, `namespace` or `ray_io_cluster`, because Prometheus set-ups attach those to
every series of a target. Prometheus would then rename ours, and on a hub `namespace` would be the
hub's own.
"""

CLUSTER = "ray_cluster"
NAMESPACE = "ray_cluster_namespace"
