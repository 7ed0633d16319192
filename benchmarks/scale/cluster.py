"""A full cluster with a long queue, whose load keeps changing."""

import json
import random
from collections import deque
from collections.abc import Mapping

from benchmarks.rig.gcs import SimulatedGcs
from benchmarks.scale.actors import Actors
from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb

PENDING_TASKS = 1_000_000
SHAPES = 20
CHANGING_SHARE = 0.05
"""Of the nodes, those on which tasks end and begin between two of Ray's load reports."""
DEAD_NODES_KEPT = 1000
CPUS = 16
FULL_TYPES = ("cpu-a", "cpu-b", "cpu-c", "cpu-d")
PROBES = tuple(f"probe-{number}" for number in range(8))
"""Node types that still have room, each with a resource of its name. They are asked for in turn,
since a node that has just joined is taken to have room for a few seconds, whatever it reports."""


def config_of(nodes: int) -> str:
    full = {
        "resources": {"CPU": CPUS, "memory": 16 * 2**30},
        "max_workers": nodes // len(FULL_TYPES),
    }
    document = {
        "cluster_name": "scale",
        "provider": {"type": "simulated"},
        "max_workers": 2 * nodes + 100,
        "head_node_type": "head",
        "available_node_types": {
            "head": {},
            **dict.fromkeys(FULL_TYPES, full),
            **{name: {"resources": {name: 1}, "idle_timeout_s": 1} for name in PROBES},
        },
    }
    return json.dumps(document)


class BusyGcs(SimulatedGcs):
    def __init__(self, nodes: int, seed: int, actors: int = 0) -> None:
        super().__init__()
        self.machines = {"head": "head"}
        self._random = random.Random(seed)
        self._serial = 0
        self.reads = 0
        self.one_change_per_read = False
        """In place of the load reports: each read of the state finds one node's load changed."""
        self._probes: dict[bytes, ray_pb.NodeState] = {}
        self._dead: deque[bytes] = deque()
        self.add_head("head", "head")
        self._full = []
        for number in range(nodes):
            kind = FULL_TYPES[number % len(FULL_TYPES)]
            self.machines[f"{kind}-{number}"] = kind
            self._full.append(self._worker(f"{kind}-{number}", kind, {"CPU": CPUS}))
            del self._full[-1].available_resources["CPU"]
        self.actors = Actors([each.node_id for each in self._full], actors, CPUS)
        for shape in range(SHAPES):
            queue = self._state.pending_resource_requests.add(count=PENDING_TASKS // SHAPES)
            bundle = queue.request.resources_bundle
            bundle["CPU"], bundle["memory"] = 1 + shape % 4, (1 + shape // 4) * 2**28
        self._asked = {name: self._state.pending_resource_requests.add() for name in PROBES}
        for name, queue in self._asked.items():
            queue.request.resources_bundle[name] = 1

    def report_load(self) -> None:
        """What Ray's pull of load, once a second, would change."""
        if self.one_change_per_read:
            return
        with self._lock:
            self._change_load(int(len(self._full) * CHANGING_SHARE))
            for queue in self._state.pending_resource_requests[:SHAPES]:
                queue.count = PENDING_TASKS // SHAPES + self._random.randrange(1000)
            for node in self._probes.values():
                node.idle_duration_ms += 1000 * (node.status == ray_pb.IDLE)
            while len(self._dead) > DEAD_NODES_KEPT:
                oldest, nodes = self._dead.popleft(), self._state.node_states
                later = range(len(self._full), len(nodes))
                del nodes[next(each for each in later if nodes[each].node_id == oldest)]

    def ask(self, probe: str, tasks: int) -> None:
        with self._lock:
            self._asked[probe].count += tasks

    def run_on(self, machines: Mapping[str, str]) -> None:
        """Each joins, and takes one of the tasks that were asked for."""
        with self._lock:
            for name, kind in machines.items():
                node = self._worker(name, kind, {kind: 1})
                del node.available_resources[kind]
                self._probes[node.node_id] = node
                self._asked[kind].count -= 1

    def free_oldest(self, keep: int) -> None:
        """Until they are drained, the nodes that are freed have no room for the next probe."""
        with self._lock:
            busy = [node for node in self._probes.values() if node.status == ray_pb.RUNNING]
            for node in busy[: max(len(busy) - keep, 0)]:
                node.status = ray_pb.IDLE
                del node.node_activity[:]

    def answer(self, method: str, request: bytes) -> bytes:
        if (listed := self.actors.answer(method, request)) is not None:
            return listed
        if method == "GetClusterStatus":
            with self._lock:
                self.reads += 1
                self._change_load(self.one_change_per_read)
        if method != "DrainNode":
            return super().answer(method, request)
        with self._lock:
            if node := self._probes.pop(ray_pb.DrainNodeRequest.FromString(request).node_id, None):
                node.status = ray_pb.DEAD
                for field in ("total_resources", "available_resources", "labels"):
                    node.ClearField(field)
                self._dead.append(node.node_id)
        return ray_pb.DrainNodeReply(is_accepted=True).SerializeToString()

    def _change_load(self, nodes: int) -> None:
        for node in self._random.sample(self._full, nodes):
            steps = node.available_resources["memory"] // 2**28 + self._random.randrange(30)
            node.available_resources["memory"] = (1 + steps % 31) * 2**28

    def _worker(self, name: str, kind: str, own: dict[str, float]) -> ray_pb.NodeState:
        self._serial += 1
        ip = f"127.{1 + self._serial // 2**16}.{self._serial // 256 % 256}.{self._serial % 256}"
        return self._add_node(name, kind, ip, own)
