"""All four services on one real gRPC server, with heartbeats for Ray and a provider in memory."""

import asyncio
import contextlib
import time

import yaml

from heliostat.api.autoscaler.v1 import autoscaler_pb2, autoscaler_pb2_grpc
from heliostat.api.instances.v1 import instances_pb2, instances_pb2_grpc
from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.ray.v1.autoscaler_service_pb2_grpc import AutoscalerStateServiceStub
from heliostat.api.state.v1 import state_pb2, state_pb2_grpc
from heliostat.api.telemetry.v1 import telemetry_pb2, telemetry_pb2_grpc, timeline_pb2
from heliostat.errors import UnavailableError
from heliostat.model.write_status import Mode
from heliostat_autoscaler.service import AutoscalerService
from heliostat_instances import service as instances_service
from heliostat_instances.config_sources import ConfigFiles
from heliostat_state.service import StateService
from heliostat_telemetry import service as telemetry_service
from heliostat_telemetry.event_store import Retention
from tests.support.fake_provider import FakeCloud, FakeProvider
from tests.support.hosting import hosted
from tests.support.waiting import eventually

RESOURCES = {"head": {}, "cpu": {"CPU": 4}, "gpu": {"CPU": 4, "GPU": 1}}


class Stack:
    """What outlives the services: the config, the state folder, the cloud and the clock."""

    def __init__(self, folder):
        self.folder = folder
        self.cloud = FakeCloud()
        self.provider = FakeProvider
        """None for the one that the config names."""
        self.skew_s = 0.0
        self.config = {
            "max_workers": 10,
            "idle_timeout_minutes": 1,
            "head_node_type": "head",
            "provider": {"type": "fake", "heliostat": {"prices": {"cpu": 1, "gpu": 5}}},
            "available_node_types": {name: {"resources": r} for name, r in RESOURCES.items()},
        }
        self.write_config()

    def write_config(self, text=None):
        (self.folder / "cluster.yaml").write_text(text or yaml.safe_dump(self.config))

    def source(self):
        return ConfigFiles(self.folder / "cluster.yaml")

    def clock(self):
        return time.time() + self.skew_s

    async def jump_clock(self, seconds):
        """For virtual time. The services first see all that happened before the jump."""
        await asyncio.sleep(1)
        self.skew_s += seconds

    @contextlib.asynccontextmanager
    async def running(
        self,
        *,
        autoscaler=True,
        telemetry=True,
        gcs_address=None,
        mode=Mode.ACTIVE,
        mirror=None,
        metrics_address=None,
    ):
        with contextlib.ExitStack() as files:

            def services(peer):
                state_dir = self.folder / "state"
                if telemetry:
                    yield files.enter_context(
                        telemetry_service.open_service(state_dir, Retention())
                    )
                yield StateService(mirror, heartbeat_timeout_s=600)
                yield files.enter_context(
                    instances_service.open_service(
                        self.source(),
                        state_dir,
                        peer,
                        peer,
                        gcs_address=gcs_address,
                        mode=mode,
                        provider=self.provider and self.provider(self.cloud),
                        clock=self.clock,
                    )
                )
                if autoscaler:
                    yield AutoscalerService(
                        peer, peer, peer, metrics_address=metrics_address, clock=self.clock
                    )

            async with hosted(lambda peer: list(services(peer))) as self.peer:
                self.instances = instances_pb2_grpc.InstancesServiceStub(self.peer.channel)
                self.autoscaler = autoscaler_pb2_grpc.AutoscalerServiceStub(self.peer.channel)
                yield self

    async def beat(self, name, *, idle_s=0, waiting=(), **fields):
        """`name` begins with its node type. `waiting` is pairs of a count and resources."""
        kind = name.partition("-")[0]
        request = state_pb2.HeartbeatRequest(
            node_id=name,
            instance_id=name,
            node_type=kind,
            is_head=kind == "head",
            total_resources=RESOURCES[kind],
            idle_duration={"seconds": idle_s},
            waiting_bundles=[{"count": count, "resources": each} for count, each in waiting],
            **{"available_resources": RESOURCES[kind] if idle_s else {}} | fields,
        )
        stub = state_pb2_grpc.StateServiceStub(self.peer.channel)
        return await self.peer.call(stub.Heartbeat, request)

    async def cluster_id(self):
        method = state_pb2_grpc.StateServiceStub(self.peer.channel).GetSnapshot
        return (await self.peer.call(method, state_pb2.GetSnapshotRequest())).snapshot.cluster_id

    async def fleet(self):
        async def fetch():
            with contextlib.suppress(UnavailableError):
                return await self.peer.call(
                    self.instances.GetFleet, instances_pb2.GetFleetRequest()
                )

        return (await eventually(fetch, "the fleet")).fleet

    async def until_states(self, **expected):
        """Wait until the fleet has exactly this many instances in each state."""

        async def probe():
            names = [
                instances_pb2.InstanceState.Name(i.state) for i in (await self.fleet()).instances
            ]
            wanted = [f"INSTANCE_STATE_{state}" for state, n in expected.items() for _ in range(n)]
            return sorted(names) == sorted(wanted)

        await eventually(probe, f"instances {expected}")

    async def pause_instances(self):
        await self.peer.call(self.instances.Pause, instances_pb2.PauseRequest())

    async def resume_instances(self):
        await self.peer.call(self.instances.Resume, instances_pb2.ResumeRequest())

    async def status(self):
        request = autoscaler_pb2.GetStatusRequest()
        return (await self.peer.call(self.autoscaler.GetStatus, request)).status

    async def explain(self, subject):
        request = autoscaler_pb2.ExplainRequest(subject=subject)
        return await self.peer.call(self.autoscaler.Explain, request)

    async def until(self, fetch, holds, what):
        async def probe():
            answer = await fetch()
            return [answer] if holds(answer) else None

        return (await eventually(probe, what))[0]

    async def published(self):
        method = AutoscalerStateServiceStub(self.peer.channel).GetClusterStatus
        return (await self.peer.call(method, ray_pb.GetClusterStatusRequest())).autoscaling_state

    async def timeline(self, **fields):
        method = telemetry_pb2_grpc.TelemetryServiceStub(self.peer.channel).GetTimeline
        return await self.peer.call(method, timeline_pb2.GetTimelineRequest(**fields))

    async def events(self, **filters):
        """Oldest first."""
        method = telemetry_pb2_grpc.TelemetryServiceStub(self.peer.channel).ListEvents
        request = telemetry_pb2.ListEventsRequest(page_size=1000, **filters)
        return list(reversed((await self.peer.call(method, request)).events))


async def plan(stack, request_id, cpu=0, remove=(), **fields):
    fleet = await stack.fleet()
    return instances_pb2.ApplyPlanRequest(
        request_id=request_id,
        spec_version=fleet.spec_version,
        instances_version=fleet.instances_version,
        launches=[{"node_type": "cpu", "hosts": cpu}] if cpu else [],
        removals=[{"instance_id": name} for name in remove],
        **fields,
    )


async def apply(stack, request):
    return await stack.peer.call(stack.instances.ApplyPlan, request)
