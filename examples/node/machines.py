"""A plugin for Ray's `external` provider whose machines are only records in memory.

Nothing runs on them. A client plays their nodes, by sending heartbeats with their ids.
"""

import itertools
from typing import Any

from ray.autoscaler.node_provider import NodeProvider


class Machines(NodeProvider):
    def __init__(self, provider_config: dict[str, Any], cluster_name: str) -> None:
        super().__init__(provider_config, cluster_name)
        self._tags = {"head": {"ray-node-type": "head", "ray-user-node-type": "head"}}
        self._serials = itertools.count(1)

    def non_terminated_nodes(self, tag_filters: dict[str, str]) -> list[str]:
        machines = self._tags.copy()
        return [name for name, tags in machines.items() if tag_filters.items() <= tags.items()]

    def node_tags(self, node_id: str) -> dict[str, str]:
        return self._tags[node_id]

    def set_node_tags(self, node_id: str, tags: dict[str, str]) -> None:
        self._tags[node_id] |= tags

    def internal_ip(self, node_id: str) -> str:
        return ""

    def create_node(
        self, node_config: dict[str, Any], tags: dict[str, str], count: int
    ) -> dict[str, Any]:
        made = {f"machine-{next(self._serials)}": dict(tags) for _ in range(count)}
        self._tags.update(made)
        return made

    def terminate_node(self, node_id: str) -> None:
        self._tags.pop(node_id, None)
