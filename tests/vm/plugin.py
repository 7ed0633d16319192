"""An `external` plugin whose cloud is a test's own object, and misbehaves on request."""

import contextlib
import itertools
import threading

from ray.autoscaler.batching_node_provider import BatchingNodeProvider
from ray.autoscaler.node_provider import NodeProvider

CLOUDS = {}


class FakeCloud:
    name = "fake"
    section = {"type": "external", "module": f"{__name__}.Plugin"}  # noqa: RUF012
    cpus = {"head": 0, "small": 1, "large": 2}  # noqa: RUF012

    def __init__(self):
        self.machines, self.stopped, self.ips = {}, {}, {}
        self.launches, self.deletions, self.retags, self.listings = [], [], [], 0
        self.hidden, self.unreadable, self.undeletable = set(), set(), set()
        self.lists_late = self.reuses = self.makes_nothing = self.locks = False
        self.refusal = self.lost_answer = None
        self.held = set()
        """Calls wait while this has their node type, or `list` or `delete`."""
        self.changed = threading.Condition()
        self._serials = itertools.count(1)
        self.add("head")

    def entry(self, name):
        return {"resources": {"CPU": self.cpus[name]}, "node_config": {"image": "old"}}

    def add(self, kind, tags=None):
        with self.changed:
            serial = next(self._serials)
            key, role = f"vm-{serial}", "head" if kind == "head" else "worker"
            self.ips[key] = f"127.1.{serial // 250}.{serial % 250}"
            if self.lists_late:
                self.hidden.add(key)
            self.machines[key] = tags or {"ray-node-type": role, "ray-user-node-type": kind}
        return key

    def running(self):
        machines = self.machines.copy()
        return {key: (tags["ray-user-node-type"], self.ips[key]) for key, tags in machines.items()}

    def release(self):
        with self.changed:
            self.held.clear()
            self.changed.notify_all()

    def pass_gate(self, name):
        with self.changed:
            self.changed.wait_for(lambda: name not in self.held)


class Plugin(NodeProvider):
    def __init__(self, provider_config, cluster_name):
        super().__init__(provider_config, cluster_name)
        self._cloud = CLOUDS[cluster_name]
        self._lock = threading.Lock() if self._cloud.locks else contextlib.nullcontext()

    def non_terminated_nodes(self, tag_filters):
        self._cloud.listings += 1
        with self._lock:
            self._cloud.pass_gate("list")
        return [key for key in self._cloud.machines.copy() if key not in self._cloud.hidden]

    def node_tags(self, node_id):
        if node_id in self._cloud.unreadable:
            raise RuntimeError("try again later")
        return self._cloud.machines[node_id]

    def internal_ip(self, node_id):
        return self._cloud.ips[node_id]

    def set_node_tags(self, node_id, tags):
        self._cloud.retags.append(node_id)

    def create_node(self, node_config, tags, count):
        cloud, kind = self._cloud, tags["ray-user-node-type"]
        cloud.launches.append((kind, count))
        with self._lock:
            cloud.pass_gate(kind)
        if cloud.refusal:
            raise cloud.refusal
        if cloud.makes_nothing:
            return None
        made = list(cloud.stopped)[:count]
        for key in made:
            # As on GCP, it keeps the tags of its first launch.
            cloud.machines[key] = cloud.stopped.pop(key)
        made += [cloud.add(kind, dict(tags)) for _ in range(count - len(made))]
        if cloud.lost_answer:
            raise cloud.lost_answer
        return dict.fromkeys(made)

    def terminate_nodes(self, node_ids):
        cloud = self._cloud
        cloud.deletions.append(sorted(node_ids))
        cloud.pass_gate("delete")
        if cloud.undeletable.intersection(node_ids):
            raise RuntimeError("deletion protection is on")
        for key in node_ids:
            tags = cloud.machines.pop(key)
            if cloud.reuses:
                cloud.stopped[key] = tags


class Batching(BatchingNodeProvider):
    pass
