"""A VM cluster's file, and all four services on it, with nodes that only send heartbeats."""

import asyncio
import contextlib
import itertools
import time

import yaml
from google.protobuf.json_format import MessageToJson

from heliostat.api.instances.v1 import instances_pb2, instances_pb2_grpc
from heliostat.api.state.v1 import state_pb2, state_pb2_grpc
from heliostat.feeds.snapshot import SnapshotFeed
from heliostat.model.provider import GroupChange
from heliostat.rpc.auth import Security
from heliostat.wire.times import duration
from heliostat_cli import queries
from heliostat_instances.providers.factory import make_provider, make_source
from heliostat_server.assembly import assemble
from heliostat_server.settings import Settings
from tests.providers.contract import Harness, change, observe_until
from tests.support.waiting import eventually


def write_config(cloud, folder, policy=None, provider=None, **node_types):
    """Each type is laid over the cloud's own entry for it. No machine is ever contacted."""
    names = ("head", *node_types)
    section = cloud.section | {"disable_node_updaters": True} | (provider or {})
    document = {
        "cluster_name": cloud.name,
        "max_workers": 300,
        "upscaling_speed": 100,
        "head_node_type": "head",
        "provider": section | {"heliostat": {"load_lag_s": 0} | (policy or {})},
        "auth": {"ssh_user": "ray"},
        "available_node_types": {n: cloud.entry(n) | node_types.get(n, {}) for n in names},
    }
    path = folder / "cluster.yaml"
    path.write_text(yaml.safe_dump(document))
    return path


def connect(config, state):
    source = make_source(config, None, None)
    return make_provider(source, None, config.parent, SnapshotFeed(state, time.time))


async def ask(provider, **counts):
    groups = {name: GroupChange(count) for name, count in counts.items()}
    assert await change(provider, Harness.spec, **groups) == {}


async def polls(provider, cloud, count=3):
    """The observation after some more listings."""
    enough = cloud.listings + count
    return await observe_until(provider, lambda _: cloud.listings >= enough, "more listings")


class Nodes:
    """One for each boot of each machine that `cloud.running()` lists, as `id: (type, ip)`."""

    def __init__(self, cloud):
        self.busy, self.drained, self.live = set(), [], {}
        self.boot = self.leave = self.are_named = True
        self._cloud, self._waiting = cloud, []
        self._serials, self._booted, self._idle_since = itertools.count(), set(), {}

    def want(self, count, **resources):
        self._waiting = [state_pb2.BundleCount(resources=resources, count=count)] if count else []

    async def run(self, peer):
        while True:
            await self.beat(peer)
            await asyncio.sleep(0.05)

    async def beat(self, peer):
        running = self._cloud.running()
        self._booted &= running.keys()
        for machine in [each for each in self.live if each not in running]:
            await self._send(peer, self.live.pop(machine), stopped=True)
        for machine, (kind, ip) in running.items():
            if machine not in self._booted and (self.boot or kind == "head"):
                self._booted.add(machine)
                self.live[machine] = state_pb2.HeartbeatRequest(
                    node_id=f"node-{next(self._serials)}",
                    ip=ip,
                    is_head=kind == "head",
                    total_resources={"CPU": self._cloud.cpus[kind]},
                    **({"instance_id": machine, "node_type": kind} if self.are_named else {}),
                )
        for machine, node in list(self.live.items()):
            if (await self._send(peer, node, **self._load(machine, node))).HasField("drain"):
                self.drained.append(machine)
                if self.leave:
                    await self._send(peer, self.live.pop(machine), stopped=True)

    def _load(self, machine, node):
        if node.is_head:
            return {"infeasible_bundles": self._waiting}
        if machine in self.busy:
            self._idle_since.pop(node.node_id, None)
            return {}
        since = self._idle_since.setdefault(node.node_id, time.monotonic() - 0.001)
        idle = duration(time.monotonic() - since)
        return {"available_resources": node.total_resources, "idle_duration": idle}

    async def _send(self, peer, node, **fields):
        beat = state_pb2.HeartbeatRequest(**fields)
        beat.MergeFrom(node)
        return await peer.call(state_pb2_grpc.StateServiceStub(peer.channel).Heartbeat, beat)


class Site:
    def __init__(self, cloud, folder):
        self.cloud, self.folder, self.nodes = cloud, folder, Nodes(cloud)
        self._running = contextlib.AsyncExitStack()

    def configure(self, **settings):
        return write_config(self.cloud, self.folder, **settings)

    async def start(self, **settings):
        settings = Settings("127.0.0.1:0", config=self.configure(**settings), state_dir=self.folder)
        host, services = await self._running.enter_async_context(assemble(settings, Security()))
        stop = asyncio.Event()
        serving = asyncio.create_task(host.serve(services, stop))

        async def end():
            stop.set()
            await serving

        self._running.push_async_callback(end)
        await self.join(host.own_peer())

    async def join(self, peer):
        self.peer = peer
        await peer.channel.channel_ready()
        await self.nodes.beat(peer)
        beating = asyncio.create_task(self.nodes.run(peer))

        async def end():
            beating.cancel()
            await asyncio.wait([beating])

        self._running.push_async_callback(end)
        await eventually(self._is_synced, "the first plan")

    async def stop(self):
        await self._running.aclose()

    async def _is_synced(self):
        return bool((await queries.status(self.peer)).provider_type)

    async def _fleet(self):
        get = instances_pb2_grpc.InstancesServiceStub(self.peer.channel).GetFleet
        return (await self.peer.call(get, instances_pb2.GetFleetRequest())).fleet

    async def is_backing_off(self, node_type):
        return any(each.node_type == node_type for each in (await self._fleet()).backoffs)

    async def workers(self, state):
        fleet = await self._fleet()
        wanted = instances_pb2.InstanceState.Value(f"INSTANCE_STATE_{state}")
        return {i.id: i.node_type for i in fleet.instances if i.state == wanted and not i.is_head}

    async def has(self, state="RUNNING", **counts):
        """Until the cloud's workers are just these, and all in that state. Returns their ids."""
        wanted = sorted(name for name, count in counts.items() for _ in range(count))

        async def probe():
            found = await self.workers(state)
            at_cloud = {key for key, (kind, _) in self.cloud.running().items() if kind != "head"}
            return sorted(found.values()) == wanted and found.keys() == at_cloud and [at_cloud]

        return (await eventually(probe, f"the {state} workers {counts}"))[0]

    async def status_says(self, words):
        async def probe():
            return words in MessageToJson(await queries.status(self.peer))

        await eventually(probe, f"the status to say {words!r}")

    async def polls(self, count=10):
        enough = self.cloud.listings + count
        await eventually(lambda: self.cloud.listings >= enough, "more listings")
