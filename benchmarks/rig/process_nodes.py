"""The `process` provider's nodes, for Ray's autoscaler. Ray's monitor loads this module.

Ray's own provider of local nodes starts them one at a time, with a worker process for every CPU
that they declare. With this one, both autoscalers get nodes that start and end in the same way.
"""

import os
import threading
from pathlib import Path
from typing import Any

from ray.autoscaler import tags as ray_tags
from ray.autoscaler.node_provider import NodeProvider

from benchmarks.rig.contenders import HEAD_ID, HEAD_TYPE
from heliostat.config.loading import parse_config
from heliostat.errors import UnavailableError
from heliostat.model.provider import Change, GroupChange
from heliostat.rpc.address import Address
from heliostat_instances.providers.process.local_nodes import LocalNodes

_HEAD_TAGS = {
    ray_tags.TAG_RAY_NODE_KIND: ray_tags.NODE_KIND_HEAD,
    ray_tags.TAG_RAY_USER_NODE_TYPE: HEAD_TYPE,
}


class ProcessNodes(NodeProvider):  # type: ignore[misc]
    """Like a cloud, it lists an instance from its launch until it is terminated."""

    def __init__(self, provider_config: dict[str, Any], cluster_name: str) -> None:
        super().__init__(provider_config, cluster_name)
        gcs = Address.parse(provider_config["gcs_address"]).canonical()
        folder = Path(provider_config["nodes_folder"])
        self._nodes = LocalNodes(cluster_name, gcs, folder, os.environ)
        self._spec = parse_config(provider_config["heliostat_config"], "the rig's config").spec
        self._tags = {HEAD_ID: _HEAD_TAGS}
        """Of every instance that there has been."""
        self._terminated: set[str] = set()
        self._changing = threading.Lock()

    def non_terminated_nodes(self, tag_filters: dict[str, str]) -> list[str]:
        return [
            node_id
            for node_id, tags in list(self._tags.items())
            if self.is_running(node_id) and tag_filters.items() <= tags.items()
        ]

    def is_running(self, node_id: str) -> bool:
        return node_id not in self._terminated

    def node_tags(self, node_id: str) -> dict[str, str]:
        return self._tags[node_id]

    def create_node_with_resources_and_labels(
        self, node_config: object, tags: dict[str, str], count: int, *rest: object
    ) -> None:
        with self._changing:
            self._apply(tags[ray_tags.TAG_RAY_USER_NODE_TYPE], count)
            for instance in self._nodes.observe()[0].instances:
                self._tags.setdefault(instance.id, tags)

    def terminate_node(self, node_id: str) -> None:
        with self._changing:
            if self.is_running(node_id):
                self._apply(self._tags[node_id][ray_tags.TAG_RAY_USER_NODE_TYPE], -1, (node_id,))
                self._terminated.add(node_id)

    def _apply(self, node_type: str, more: int, remove: tuple[str, ...] = ()) -> None:
        before, _ = self._nodes.observe()
        group = GroupChange(before.targets.get(node_type, 0) + more, remove)
        change = Change(before.revision, {node_type: group})
        if refusals := self._nodes.apply(change, self._spec, lambda: True):
            raise UnavailableError(refusals[node_type])
