"""Ray's provider of local nodes, with a note of each call. Ray's monitor loads this module."""

import json
import time
from pathlib import Path
from typing import Any

from ray._private import accelerators
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider
from ray.autoscaler.tags import STATUS_UP_TO_DATE, TAG_RAY_NODE_STATUS


class TimedProvider(FakeMultiNodeProvider):  # type: ignore[misc]
    def __init__(self, provider_config: dict[str, Any], cluster_name: str) -> None:
        super().__init__(provider_config, cluster_name)
        self._calls = Path(provider_config["calls_file"])
        self._nodes_join = provider_config["nodes_join"]
        self._workers = 0
        # A node that found a TPU would ask a metadata server about it.
        accelerators.get_all_accelerator_resource_names = set

    def create_node_with_resources_and_labels(
        self, node_config: object, tags: dict[str, str], count: int, *rest: object
    ) -> None:
        self._note(time.time(), count)
        if self._nodes_join:
            super().create_node_with_resources_and_labels(node_config, tags, count, *rest)
            return
        with self.lock:
            for _ in range(count):
                record = {"tags": tags | {TAG_RAY_NODE_STATUS: STATUS_UP_TO_DATE}}
                self._nodes[self._next_hex_node_id()] = record

    def terminate_node(self, node_id: str) -> None:
        self._note(time.time(), -1)
        super().terminate_node(node_id)

    def _note(self, time_s: float, change: int) -> None:
        with self.lock, self._calls.open("a") as calls:
            self._workers += change
            call = {"event": "call", "time_s": time_s, "workers": self._workers}
            print(json.dumps(call), file=calls)
