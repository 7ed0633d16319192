"""A cluster on the stand-in, whose nodes send heartbeats and name neither pool nor instance."""

import asyncio
import itertools

import yaml

from heliostat.api.state.v1 import state_pb2, state_pb2_grpc
from heliostat.wire.times import duration
from tests.vertex.standin import LOCATION, PROJECT

NAME, HEAD = "demo", "head-node"
PROVIDER = {"type": "vertex", "project": PROJECT, "location": LOCATION}


def pool(name, machine, count, accelerator=None, **fields):
    spec = {"machine_type": machine}
    if accelerator:
        spec |= {"accelerator_type": accelerator, "accelerator_count": 1}
    return {"id": name, "machine_spec": spec, "replica_count": count, **fields}


def resource(*pools, **fields):
    ray = {"resource_runtime_spec": {"ray_spec": {"resource_pool_images": {HEAD: "image"}}}}
    return {"name": NAME, "resource_pools": list(pools), **ray, **fields}


def write_config(path, node_types, **settings):
    document = {
        "cluster_name": NAME,
        "provider": PROVIDER,
        "max_workers": 20,
        "idle_timeout_minutes": 0.01,
        "head_node_type": HEAD,
        "available_node_types": {HEAD: {}, **node_types},
    }
    path.write_text(yaml.safe_dump(document | settings))
    return path


class Nodes:
    """Follows the counts that take effect. Like Vertex AI, it does not ask which node is to go."""

    def __init__(self, peer, vertex, shapes):
        self.by_pool = {name: [] for name in shapes}
        self.busy = set()
        self.waiting = []
        self.drained = set()
        self._peer, self._shapes, self._serials = peer, shapes, itertools.count()
        self._stub = state_pb2_grpc.StateServiceStub(peer.channel)
        self._counts = vertex.counts(NAME)
        self._idle_since = {}
        vertex.on_counts = lambda _, counts: setattr(self, "_counts", counts)

    async def run(self):
        while True:
            await self.beat()
            await asyncio.sleep(0.05)

    async def beat(self):
        # As of one moment, or busy new nodes could be shown beside the demand that they took.
        counts = self._counts
        await self._send("head", {}, is_head=True, infeasible_bundles=self.waiting)
        for name, nodes in self.by_pool.items():
            count = counts.get(name, 0) - (name == HEAD)
            while len(nodes) > count:
                await self._send(nodes.pop(), self._shapes[name], stopped=True)
            nodes += [f"{name}-{next(self._serials)}" for _ in range(count - len(nodes))]
            for node in nodes:
                await self._send(node, self._shapes[name])

    def want(self, count, **resources):
        self.waiting = [state_pb2.BundleCount(resources=resources, count=count)] if count else []

    async def _send(self, node, total, **fields):
        now_s = asyncio.get_running_loop().time()
        if is_busy := node in self.busy:
            self._idle_since.pop(node, None)
        idle_s = 0 if is_busy else now_s - self._idle_since.setdefault(node, now_s - 0.001)
        beat = state_pb2.HeartbeatRequest(
            node_id=node,
            ip="10.0.0.5",
            total_resources=total,
            available_resources={} if is_busy else total,
            idle_duration=duration(idle_s),
            **fields,
        )
        if (await self._peer.call(self._stub.Heartbeat, beat)).HasField("drain"):
            self.drained.add(node)
