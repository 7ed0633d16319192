"""All four services, on machines that are the test's sshd and whose nodes are heartbeats."""

import asyncio
import contextlib
import itertools

import yaml
from google.protobuf.json_format import MessageToJson
from ray.autoscaler.node_provider import NodeProvider

from heliostat.api.instances.v1 import instances_pb2, instances_pb2_grpc
from heliostat.api.state.v1 import state_pb2, state_pb2_grpc
from heliostat.errors import UnavailableError
from heliostat.rpc.auth import Security
from heliostat_cli import queries
from heliostat_server.assembly import assemble
from heliostat_server.settings import Settings
from heliostat_server.state_folder.follower import FolderFollower
from tests.support.waiting import eventually
from tests.vm.sshd import HOSTS, NO_COMMANDS

STATUS = "ray-node-status"
JOIN = "touch ~/nodes/$RAY_CLOUD_INSTANCE_ID"
"""A machine has a live node while this file exists."""


def note(words):
    return f'echo "{words}" >> ~/trace'


def held(name):
    """A command that runs until the test calls `release`."""
    return f"{note(name)}; until [ -e ~/{name}.go ]; do sleep 0.05; done"


class Plugin(NodeProvider):
    site = None

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._site = Plugin.site

    def non_terminated_nodes(self, tag_filters):
        self._site.listings += 1
        return [each for each in list(self._site.tags) if each not in self._site.released]

    def is_terminated(self, node_id):
        return node_id in self._site.released

    def node_tags(self, node_id):
        return dict(self._site.tags[node_id])

    def set_node_tags(self, node_id, tags):
        self._site.tags[node_id].update(tags)

    def internal_ip(self, node_id):
        return HOSTS[list(self._site.tags).index(node_id)]

    def create_node(self, node_config, tags, count):
        for _ in range(count):
            self._site.add(tags)

    def terminate_node(self, node_id):
        self._site.released.append(node_id)


class Site:
    """Its machines are named m1, m2 and so on."""

    def __init__(self, sshd, folder):
        self.sshd, self.folder, self.nodes = sshd, folder, sshd.home / "nodes"
        self.tags = {"head": {"ray-node-type": "head", "ray-user-node-type": "head"}}
        self.released, self.listings, self.waiting = [], 0, []
        self._serials = itertools.count(1)
        self._running = contextlib.AsyncExitStack()
        self.nodes.mkdir()

    def add(self, tags):
        ours = {"ray-node-type": "worker", "ray-user-node-type": "small"}
        self.tags[f"m{next(self._serials)}"] = ours | tags

    def configure(self, node_types=None, **settings):
        policy = {"load_lag_s": 0, "node_grace_s": 0.2, "unneeded_launch_grace_s": 0}
        small = {"resources": {"CPU": 2}, "node_config": {}, "max_workers": 1}
        document = NO_COMMANDS | {
            "cluster_name": "set-up",
            "provider": {
                "type": "external",
                "module": f"{__name__}.Plugin",
                "heliostat": policy | settings.pop("policy", {}),
            },
            "auth": self.sshd.auth,
            "max_workers": 5,
            "head_node_type": "head",
            "available_node_types": {
                "head": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
                **{name: small | own for name, own in (node_types or {"small": {}}).items()},
            },
            "setup_commands": [note("set up")],
            "worker_start_ray_commands": [note("start"), JOIN],
        }
        (self.folder / "cluster.yaml").write_text(yaml.safe_dump(document | settings))

    async def start(self):
        settings = Settings(
            "127.0.0.1:0", config=self.folder / "cluster.yaml", state_dir=self.folder
        )
        follower = FolderFollower(settings)
        assembly = assemble(settings, Security(), follower=follower)
        host, services = await self._running.enter_async_context(assembly)
        self.set_up_logs = follower.folder / "set-ups"
        self.peer, stop = host.own_peer(), asyncio.Event()
        serving = asyncio.create_task(host.serve(services, stop))
        await self.peer.channel.channel_ready()
        beating = asyncio.create_task(self._beat())

        async def end():
            beating.cancel()
            stop.set()
            await asyncio.wait([beating, serving])

        self._running.push_async_callback(end)
        await eventually(self._has_read_the_provider, "the first listing")

    async def stop(self):
        await self._running.aclose()

    def want(self, **resources):
        self.waiting = [state_pb2.BundleCount(resources=resources, count=1)] if resources else []

    def release(self, name):
        (self.sshd.home / f"{name}.go").touch()

    @property
    def trace(self):
        return self.sshd.lines("trace")

    async def traces(self, *lines):
        await eventually(lambda: self.trace == [*lines], f"the trace {lines}")

    async def fleet(self):
        get = instances_pb2_grpc.InstancesServiceStub(self.peer.channel).GetFleet
        return (await self.peer.call_idempotent(get, instances_pb2.GetFleetRequest())).fleet

    async def runs(self, machine_id="m1"):
        async def probe():
            states = {each.id: each.state for each in (await self.fleet()).instances}
            return states.get(machine_id) == instances_pb2.INSTANCE_STATE_RUNNING

        await eventually(probe, f"{machine_id} to have a node")

    async def is_tagged(self, status, machine_id="m1"):
        await eventually(
            lambda: self.tags.get(machine_id, {}).get(STATUS) == status, f"the tag {status}"
        )

    async def status(self):
        return MessageToJson(await queries.status(self.peer))

    async def why(self, subject=""):
        return MessageToJson(await queries.explain(self.peer, subject))

    async def shows(self, answer, words):
        """`answer` is `status`, `why` or `fleet`."""

        async def probe():
            return words in str(await answer())

        await eventually(probe, f"{answer.__name__} to say {words!r}")

    async def polls(self, count=10):
        enough = self.listings + count
        await eventually(lambda: self.listings >= enough, "more listings")

    async def _has_read_the_provider(self):
        with contextlib.suppress(UnavailableError):
            return await self.fleet()

    async def _beat(self):
        stub = state_pb2_grpc.StateServiceStub(self.peer.channel)
        while True:
            live = [each.name for each in self.nodes.iterdir()]
            beats = [{"instance_id": each, "total_resources": {"CPU": 2}} for each in live]
            waiting = [] if live else self.waiting
            beats.append({"instance_id": "head", "is_head": True, "infeasible_bundles": waiting})
            for beat in beats:
                request = state_pb2.HeartbeatRequest(node_id=beat["instance_id"], **beat)
                await self.peer.call(stub.Heartbeat, request)
            await asyncio.sleep(0.05)
