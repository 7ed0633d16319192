"""Never run: mypy checks it. Strict mode also reports an ignore that is not needed."""

from typing import assert_type

import heliostat.client
from heliostat.api.autoscaler.v1 import autoscaler_pb2, plan_pb2
from heliostat.api.clusters.v1.clusters_pb2 import Cluster
from heliostat.api.instances.v1.instances_pb2 import Fleet, Instance
from heliostat.api.state.v1 import state_pb2
from heliostat.api.telemetry.v1.telemetry_pb2 import EVENT_KIND_LAUNCH, Event
from heliostat.client import AsyncClient, Client, ClusterClient, HubClient, TlsFiles


def blocking() -> None:
    with Client("host:1", tls=TlsFiles("cert", "key", "ca")) as client:
        assert_type(client.status().healthy, bool)
        assert_type(client.explain("gpu"), autoscaler_pb2.ExplainResponse)
        assert_type(client.plan(), plan_pb2.Plan)
        assert_type(client.what_if(extra_requests=[(2, {"GPU": 1})]).plan, plan_pb2.Plan)
        assert_type(client.pause(60, reason="upgrade").standing.pause.reason, str)
        assert_type(client.resume().was_paused, bool)
        assert_type(client.instances(), list[Instance])
        assert_type(client.events(kind=EVENT_KIND_LAUNCH), list[Event])
        assert_type(client.cost().cost, float)
        assert_type(client.heartbeat(state_pb2.HeartbeatRequest()).node_id, bytes)
        assert_type(next(client.watch_fleet(on_break=print)), Fleet)
        assert_type(next(client.watch_snapshots()), state_pb2.Snapshot)
        client.pause("an hour")  # type: ignore[arg-type]
        client.watch_fleet(outage=1)  # type: ignore[call-arg]
    assert_type(ClusterClient(tls=False).list(), list[Cluster])
    assert_type(HubClient().clusters(namespace="vision").clusters[0].problem, str)
    heliostat.client.Clients()  # type: ignore[attr-defined]


async def awaiting() -> None:
    async with AsyncClient() as client:
        assert_type(await client.status(), autoscaler_pb2.Status)
        assert_type(await client.events(limit=5), list[Event])
        async for fleet in client.watch_fleet():
            assert_type(fleet, Fleet)
