"""A telemetry service that reports to a hub, with the test in the autoscaler's place."""

import asyncio
import contextlib
import time
from types import SimpleNamespace

import pytest

from heliostat.api.hub.v1 import hub_pb2, relay_pb2, relay_pb2_grpc
from heliostat.api.telemetry.v1 import cost_pb2, cost_pb2_grpc, telemetry_pb2, telemetry_pb2_grpc
from heliostat.cost.meter import in_steps
from heliostat.errors import NotFoundError
from heliostat.rpc.hub_connection import HubConnection
from heliostat.wire.cost import write_range
from heliostat.wire.times import timestamp
from heliostat_telemetry.event_store import Retention
from heliostat_telemetry.hub_sender.sender import HubSender
from heliostat_telemetry.service import open_service
from tests.hub import rig as hub_rig
from tests.support.hosting import hosted
from tests.support.ports import free_address

INTERVAL_S = 30


class Site:
    """What outlives the sender and the hub: their folders, and the hub's address."""

    def __init__(self, folder):
        self.folder = folder
        self.address = free_address()
        (token := folder / "token").write_text(hub_rig.TOKEN)
        self.connection = HubConnection(self.address, token, plaintext=True)
        self.models = []

    def hub(self, name="hub", **settings):
        return hub_rig.running_hub(self.folder / name, listen=self.address, **settings)

    @contextlib.asynccontextmanager
    async def sender(self, cluster=None, *, retention=None, known=("", "", ""), **options):
        """It ends as if it were killed, unless `terminate` is called on what it yields."""
        folder = SimpleNamespace(cluster=lambda: known, replaced_folders=list)
        sender = Sender(hub_rig.info() if cluster is None else cluster)

        async def models():
            return self.models

        with open_service(self.folder / "state", retention or Retention()) as telemetry:
            service = HubSender(
                self.connection,
                telemetry.files,
                folder,
                models,
                is_signalled=lambda: sender.is_signalled,
                **options,
            )
            sender.files = telemetry.files
            async with hosted(lambda _: [service, telemetry]) as sender.peer:
                pushing = asyncio.create_task(sender.keep_pushing())
                try:
                    yield sender
                finally:
                    pushing.cancel()
                    await asyncio.wait([pushing])


class Sender:
    def __init__(self, cluster):
        self.status, self.savings = hub_rig.status(), hub_rig.savings()
        self.is_signalled, self.is_pushing = False, bool(cluster.uid)
        self.peer = self.files = self.explanations = None
        self.is_stopped = False
        self.become(cluster)

    def become(self, cluster):
        self.cluster, self.since_s = cluster, time.time()

    def terminate(self):
        self.is_signalled = True

    async def keep_pushing(self):
        while True:
            if self.is_pushing:
                await self.push()
            await asyncio.sleep(20)

    async def push(self):
        """Returns how reporting goes."""
        request = relay_pb2.RecordStatusRequest(
            cluster=self.cluster,
            status=self.status,
            savings=self.savings,
            explanations=self.explanations,
            since_time=timestamp(self.since_s),
            cluster_stopped=self.is_stopped,
        )
        return (await self._call(relay_pb2_grpc.HubRelayServiceStub, "RecordStatus", request)).hub

    async def default_policy(self):
        request = relay_pb2.GetDefaultPolicyRequest()
        return await self._call(relay_pb2_grpc.HubRelayServiceStub, "GetDefaultPolicy", request)

    async def meter(self, start_s, end_s, job="train", per_second=1.0):
        periods = []
        for from_s, to_s in in_steps(start_s, end_s):
            work = {"node_type": "cpu", "activity": cost_pb2.ACTIVITY_BUSY}
            work |= {"cost": (to_s - from_s) * per_second, "node_hours": (to_s - from_s) / 3600}
            span = write_range(from_s, to_s)
            periods.append({"range": span, "entries": [work], "charges": [work | {"job": job}]})
        await self.record_cost(*periods)

    async def record_cost(self, *periods):
        for first in range(0, len(periods), 1000):
            request = cost_pb2.RecordCostRequest(periods=periods[first : first + 1000])
            await self._call(cost_pb2_grpc.CostServiceStub, "RecordCost", request)

    async def work(self, seconds, job="train", events=()):
        """Time passes, at a cost of 1 a second."""
        began_s = time.time()
        await self.record(*events)
        await asyncio.sleep(seconds)
        await self.meter(began_s, began_s + seconds, job)

    async def record(self, *events):
        """Each is an event or its id."""
        events = [x if isinstance(x, telemetry_pb2.Event) else hub_rig.event(x) for x in events]
        for first in range(0, len(events), 1000):
            request = telemetry_pb2.RecordEventsRequest(events=events[first : first + 1000])
            await self._call(telemetry_pb2_grpc.TelemetryServiceStub, "RecordEvents", request)

    async def _call(self, stub, method, request):
        return await self.peer.call(getattr(stub(self.peer.channel), method), request)


async def settle(intervals=2):
    await asyncio.sleep(intervals * INTERVAL_S)


async def condition(hub, cluster="train"):
    try:
        found = (await hub.cluster(cluster)).cluster
    except NotFoundError:
        return None
    return hub_pb2.ClusterCondition.Name(found.condition).removeprefix("CLUSTER_CONDITION_")


async def event_ids(hub, **fields):
    return sorted(each.id for each in await hub.events(**fields))


async def total(hub, **fields):
    return pytest.approx((await hub.cost(**fields)).cost, rel=1e-6, abs=1e-4)
