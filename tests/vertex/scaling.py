"""All four services, scaling a cluster of three pools on the stand-in."""

import asyncio
import contextlib

import yaml
from google.protobuf.json_format import MessageToJson

from heliostat.api.instances.v1 import instances_pb2, instances_pb2_grpc
from heliostat.errors import NotFoundError
from heliostat.model.write_status import Mode
from heliostat.rpc.auth import Security
from heliostat_cli import queries
from heliostat_server.assembly import assemble
from heliostat_server.settings import Settings
from tests.support.waiting import eventually
from tests.vertex.site import HEAD, NAME, Nodes, pool, write_config
from tests.vertex.standin import GET

T4, L4 = "worker-pool1", "worker-pool2"
SHAPES = {
    HEAD: {"CPU": 16},
    T4: {"CPU": 8, "GPU": 1, "accelerator_type:T4": 1},
    L4: {"CPU": 4, "GPU": 1, "accelerator_type:L4": 1},
}
LIMITS = {T4: {"min_workers": 1, "max_workers": 5}, L4: {"min_workers": 1, "max_workers": 5}}
OPT_IN = {"shrink_without_drain": True}
PRICES = {HEAD: 1, T4: 1, L4: 2}


def pools(head=1, t4=1, l4=1, **of_t4):
    return (
        pool(HEAD, "n1-standard-16", head),
        pool(T4, "n1-standard-8", t4, "NVIDIA_TESLA_T4", **of_t4),
        pool(L4, "g2-standard-4", l4, "NVIDIA_L4"),
    )


class Site:
    def __init__(self, vertex, folder):
        self.vertex, self._folder, self.nodes = vertex, folder, None
        self._running = contextlib.AsyncExitStack()

    def configure(self, node_types=LIMITS, **policy):
        path = self._folder / "policy.yaml"
        path.write_text(yaml.safe_dump({"prices": PRICES, "load_lag_s": 0} | policy))
        return write_config(self._folder / "cluster.yaml", node_types), path

    async def start(self, node_types=LIMITS, mode=Mode.ACTIVE, busy=(), syncs=True, **settings):
        config, policy = self.configure(node_types, **settings)
        settings = Settings(
            "127.0.0.1:0", config=config, policy=policy, state_dir=self._folder, mode=mode
        )
        host, services = await self._running.enter_async_context(assemble(settings, Security()))
        self.peer, stop = host.own_peer(), asyncio.Event()
        serving = asyncio.create_task(host.serve(services, stop))
        await self.peer.channel.channel_ready()
        self.nodes = Nodes(self.peer, self.vertex, SHAPES)
        self.nodes.busy.update(busy)
        await self.nodes.beat()
        beating = asyncio.create_task(self.nodes.run())

        async def end():
            beating.cancel()
            stop.set()
            await asyncio.wait([beating, serving])

        self._running.push_async_callback(end)
        if syncs:
            await eventually(self._is_synced, "the first plan")

    async def stop(self):
        await self._running.aclose()

    async def _is_synced(self):
        return bool((await self.status()).provider_type)

    async def status(self):
        return await queries.status(self.peer)

    async def fleet(self):
        get = instances_pb2_grpc.InstancesServiceStub(self.peer.channel).GetFleet
        return (await self.peer.call(get, instances_pb2.GetFleetRequest())).fleet

    async def says(self, words):
        async def probe():
            answers = [await self.status()]
            with contextlib.suppress(NotFoundError):
                answers.append(await queries.explain(self.peer, ""))
            return any(words in MessageToJson(each) for each in answers)

        await eventually(probe, f"Heliostat to say {words!r}")

    async def has(self, **counts):
        wanted = {HEAD: counts.get("head", 1), T4: counts.get("t4", 1), L4: counts.get("l4", 1)}

        async def probe():
            states = [each.state for each in (await self.fleet()).instances]
            running = [instances_pb2.INSTANCE_STATE_RUNNING] * sum(wanted.values())
            return self.vertex.counts(NAME) == wanted and states == running

        await eventually(probe, f"the counts {wanted}")

    async def polls(self, count=5):
        enough = len(self.vertex.sent(GET)) + count
        await eventually(lambda: len(self.vertex.sent(GET)) >= enough, "more readings")


def everything(*names):
    return [f"{name}-{serial}" for name in names for serial in range(30)]
