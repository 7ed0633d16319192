"""Reads the spec of a new cluster on Vertex AI, or the changes to one that exists."""

import re

from heliostat.config.parsing.document import Document, shown
from heliostat_instances.providers.vertex.spec.rules import check_network, check_new_cluster
from heliostat_instances.providers.vertex.spec.schema import VertexChanges, VertexSpec

__all__ = ["RESOURCE_NAME", "VertexChanges", "VertexSpec", "read_changes", "read_spec"]

RESOURCE_NAME = re.compile(r"projects/([^/]+)/locations/([^/]+)/persistentResources/([^/]+)")


def read_spec(document: Document) -> VertexSpec:
    spec = document.validate(VertexSpec)
    check_new_cluster(spec, document)
    return spec


def read_changes(document: Document) -> VertexChanges:
    """Most of it can be checked only against the cluster."""
    changes = document.validate(VertexChanges)
    if full := changes.cluster_resource_name:
        if not (found := RESOURCE_NAME.fullmatch(full)):
            raise document.error(
                "must be projects/PROJECT/locations/REGION/persistentResources/NAME, "
                f"not {shown(full)}",
                "cluster_resource_name",
            )
        if changes.cluster_name not in ("", found[3]):
            raise document.error(f"cluster_resource_name names {shown(found[3])}", "cluster_name")
    for index, workers in enumerate(changes.worker_node_types):
        if workers.node_count < 0:
            cause = f"must not be negative, and is {workers.node_count}"
            raise document.error(cause, "worker_node_types", index, "node_count")
    check_network(changes, document)
    return changes
