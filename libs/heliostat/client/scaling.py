"""A client of the four services. Import it from `heliostat.client`.

    with Client("127.0.0.1:7460") as heliostat:
        print(heliostat.status().plan.summary.message)
        for fleet in heliostat.watch_fleet():
            print(len(fleet.instances))

Calls return the API's messages, and raise the classes of `heliostat.errors`.
"""

import math
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from datetime import datetime
from typing import Literal, Self

from heliostat.api.autoscaler.v1 import autoscaler_pb2, listings_pb2, plan_pb2, savings_pb2
from heliostat.api.autoscaler.v1.autoscaler_pb2_grpc import AutoscalerServiceStub
from heliostat.api.instances.v1 import instances_pb2
from heliostat.api.instances.v1.instances_pb2_grpc import InstancesServiceStub
from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.state.v1 import state_pb2
from heliostat.api.state.v1.state_pb2_grpc import StateServiceStub
from heliostat.api.telemetry.v1 import cost_pb2, telemetry_pb2
from heliostat.client import telemetry
from heliostat.client.arguments import DEFAULT_TIMEOUT_S, check_timeout, sendable_arguments
from heliostat.client.blocking import Blocking, blocking, blocking_iterator
from heliostat.client.connection import OUTAGE_S, ServiceConnection
from heliostat.client.environment import TlsFiles, security_of, target_of
from heliostat.errors import HeliostatError, InvalidInputError
from heliostat.rpc.caller import own_name
from heliostat.rpc.paging import MAX_PAGE_SIZE
from heliostat.wire.times import duration


class AsyncClient:
    """By default the address is in HELIOSTAT_ADDRESS, else that of `heliostat run`.

    Where the services run apart, `address` is the autoscaler's, and the others must be named if
    their calls are used. The token and the TLS files default to the variables that the command
    line reads, and `tls=False` turns TLS off. `timeout_s` is the deadline of each attempt at a
    call; one that finds the server unavailable is made three times.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        state_address: str | None = None,
        instances_address: str | None = None,
        telemetry_address: str | None = None,
        token: str | None = None,
        tls: TlsFiles | Literal[False] | None = None,
        timeout_s: float = DEFAULT_TIMEOUT_S,
    ) -> None:
        check_timeout(timeout_s)
        target, security = target_of(address), security_of(token, tls)

        def link(name: str, own: str | None) -> ServiceConnection:
            where = target if own is None else target_of(own)
            return ServiceConnection(f"the {name} service", where, security, timeout_s)

        self._autoscaler = link("autoscaler", None)
        self._state = link("state", state_address)
        self._instances = link("instances", instances_address)
        self._telemetry = link("telemetry", telemetry_address)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """It also ends every watch."""
        for link in (self._autoscaler, self._state, self._instances, self._telemetry):
            await link.close()

    async def status(self) -> autoscaler_pb2.Status:
        """An unhealthy loop is an answer and not an error: see `healthy` and `problem`."""
        method = AutoscalerServiceStub(self._autoscaler.channel).GetStatus
        return (await self._autoscaler.call(method, autoscaler_pb2.GetStatusRequest())).status

    async def explain(self, subject: str = "") -> autoscaler_pb2.ExplainResponse:
        """As `heliostat why`: a node, a node type, a job, an actor, a Serve app or the cluster."""
        with sendable_arguments():
            request = autoscaler_pb2.ExplainRequest(subject=subject)
        method = AutoscalerServiceStub(self._autoscaler.channel).Explain
        return await self._autoscaler.call(method, request)

    async def plan(self) -> plan_pb2.Plan:
        """The latest. Before the first, it raises `NotFoundError`."""
        method = AutoscalerServiceStub(self._autoscaler.channel).GetPlan
        return (await self._autoscaler.call(method, autoscaler_pb2.GetPlanRequest())).plan

    async def what_if(
        self,
        *,
        extra_requests: Iterable[
            tuple[int, Mapping[str, float]] | ray_pb.ResourceRequestByCount
        ] = (),
        extra_gangs: Iterable[ray_pb.GangResourceRequest] = (),
        config: str = "",
        policy: str = "",
        state: ray_pb.ClusterResourceState | None = None,
    ) -> autoscaler_pb2.WhatIfResponse:
        """The plan with more demand, such as `[(4, {"GPU": 1})]`, or with other files' text."""
        with sendable_arguments():
            request = autoscaler_pb2.WhatIfRequest(
                extra_requests=[
                    _counted(*each) if isinstance(each, tuple) else each for each in extra_requests
                ],
                extra_gangs=extra_gangs,
                config=config,
                policy=policy,
                state=state,
            )
        method = AutoscalerServiceStub(self._autoscaler.channel).WhatIf
        return await self._autoscaler.call(method, request)

    async def pause(
        self, duration_s: float | None = None, *, reason: str = ""
    ) -> autoscaler_pb2.PauseResponse:
        """Stop all launches and removals, by default until `resume`."""
        if duration_s is not None and not 0 < duration_s < math.inf:
            raise InvalidInputError(f"duration_s is {duration_s}; it must be above zero, or None")
        with sendable_arguments():
            request = autoscaler_pb2.PauseRequest(
                duration=duration(duration_s), reason=reason, requested_by=own_name()
            )
        method = AutoscalerServiceStub(self._autoscaler.channel).Pause
        return await self._autoscaler.call(method, request)

    async def resume(self) -> autoscaler_pb2.ResumeResponse:
        """End the pause, if there is one."""
        method = AutoscalerServiceStub(self._autoscaler.channel).Resume
        return await self._autoscaler.call(method, autoscaler_pb2.ResumeRequest())

    async def instances(self, node_type: str = "") -> list[instances_pb2.Instance]:
        """All pages, in order of id."""
        with sendable_arguments():
            request = instances_pb2.ListInstancesRequest(
                page_size=MAX_PAGE_SIZE, node_type=node_type
            )
        method = InstancesServiceStub(self._instances.channel).ListInstances
        instances: list[instances_pb2.Instance] = []
        while True:
            page = await self._instances.call(method, request)
            instances += page.instances
            if not page.next_page_token:
                return instances
            request.page_token = page.next_page_token

    async def events(
        self,
        *,
        kind: telemetry_pb2.EventKind.ValueType = telemetry_pb2.EVENT_KIND_UNSPECIFIED,
        decision_id: str = "",
        node_type: str = "",
        instance_id: str = "",
        start: datetime | None = None,
        end: datetime | None = None,
        limit: int | None = None,
    ) -> list[telemetry_pb2.Event]:
        """Those that match every filter, newest first: all pages, or the first `limit`."""
        return await telemetry.events(
            self._telemetry,
            start,
            end,
            limit,
            kind=kind,
            decision_id=decision_id,
            node_type=node_type,
            instance_id=instance_id,
        )

    async def cost(
        self,
        *,
        start: datetime | None = None,
        end: datetime | None = None,
        node_type: str = "",
        by: str = "",
        share_idle: bool = False,
    ) -> cost_pb2.GetCostResponse:
        """By default over the whole record. `by` takes the values of `heliostat cost --by`."""
        return await telemetry.cost(
            self._telemetry, start, end, by, node_type=node_type, share_idle=share_idle
        )

    async def savings(self) -> savings_pb2.ListSavingsResponse:
        """As `heliostat savings`: what to change to lower the bill, largest first."""
        method = AutoscalerServiceStub(self._autoscaler.channel).ListSavings
        return await self._autoscaler.call(method, savings_pb2.ListSavingsRequest())

    async def jobs(self, query: str = "") -> listings_pb2.ListJobsResponse:
        """Those that run or wait, with their costs. `query` is a part of a name or a team."""
        method = AutoscalerServiceStub(self._autoscaler.channel).ListJobs
        return await self._autoscaler.call(method, listings_pb2.ListJobsRequest(query=query))

    async def heartbeat(self, report: state_pb2.HeartbeatRequest) -> state_pb2.HeartbeatResponse:
        """Describe one node to a state service that has no GCS."""
        return await self._state.call(StateServiceStub(self._state.channel).Heartbeat, report)

    def watch_fleet(
        self,
        *,
        outage_s: float = OUTAGE_S,
        on_break: Callable[[HeliostatError], object] | None = None,
    ) -> AsyncGenerator[instances_pb2.Fleet, None]:
        """The spec and all instances, now and after each change. A slow reader may miss some.

        It outlasts a restart of the server, and calls `on_break` once for each outage. One longer
        than `outage_s`, which may be `math.inf`, is raised, as is any other error.
        """
        return self._instances.watch(
            lambda channel: InstancesServiceStub(channel).WatchFleet,
            instances_pb2.WatchFleetRequest(),
            lambda response: response.fleet,
            outage_s,
            on_break,
        )

    def watch_snapshots(
        self,
        *,
        outage_s: float = OUTAGE_S,
        on_break: Callable[[HeliostatError], object] | None = None,
    ) -> AsyncGenerator[state_pb2.Snapshot, None]:
        """Ray's nodes and demand, in the manner of `watch_fleet`. Check each one's `freshness`."""
        return self._state.watch(
            lambda channel: StateServiceStub(channel).WatchSnapshot,
            state_pb2.WatchSnapshotRequest(),
            lambda response: response.snapshot,
            outage_s,
            on_break,
        )


class Client(Blocking[AsyncClient]):
    """`AsyncClient` with methods that block. Threads may share one."""

    def __init__(
        self,
        address: str | None = None,
        *,
        state_address: str | None = None,
        instances_address: str | None = None,
        telemetry_address: str | None = None,
        token: str | None = None,
        tls: TlsFiles | Literal[False] | None = None,
        timeout_s: float = DEFAULT_TIMEOUT_S,
    ) -> None:
        client = AsyncClient(
            address,
            state_address=state_address,
            instances_address=instances_address,
            telemetry_address=telemetry_address,
            token=token,
            tls=tls,
            timeout_s=timeout_s,
        )
        super().__init__(client, client.close)

    status = blocking(AsyncClient.status)
    explain = blocking(AsyncClient.explain)
    plan = blocking(AsyncClient.plan)
    what_if = blocking(AsyncClient.what_if)
    pause = blocking(AsyncClient.pause)
    resume = blocking(AsyncClient.resume)
    instances = blocking(AsyncClient.instances)
    events = blocking(AsyncClient.events)
    cost = blocking(AsyncClient.cost)
    savings = blocking(AsyncClient.savings)
    jobs = blocking(AsyncClient.jobs)
    heartbeat = blocking(AsyncClient.heartbeat)
    watch_fleet = blocking_iterator(AsyncClient.watch_fleet)
    watch_snapshots = blocking_iterator(AsyncClient.watch_snapshots)


def _counted(count: int, resources: Mapping[str, float]) -> ray_pb.ResourceRequestByCount:
    request = ray_pb.ResourceRequest(resources_bundle=resources)
    return ray_pb.ResourceRequestByCount(request=request, count=count)
