"""Wires the parts of the autoscaler service together, and answers its RPCs."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

import grpc

from heliostat.api.autoscaler.v1 import (
    autoscaler_pb2,
    autoscaler_pb2_grpc,
    listings_pb2,
    savings_pb2,
)
from heliostat.api.instances.v1 import instances_pb2
from heliostat.errors import UnavailableError
from heliostat.explain.list_queries import matching_jobs
from heliostat.feeds.events import EventSink
from heliostat.feeds.fleet import FleetFeed
from heliostat.feeds.gcs_access import GcsAccess
from heliostat.feeds.snapshot import SnapshotFeed
from heliostat.observability.conditions import Conditions
from heliostat.observability.metrics_server import serving
from heliostat.rpc.address import Address
from heliostat.rpc.caller import describe_caller
from heliostat.rpc.channel import Peer
from heliostat_autoscaler.explain import explain, job_list
from heliostat_autoscaler.explain.named_work import is_of_large_work
from heliostat_autoscaler.latest_round import LatestRound
from heliostat_autoscaler.leader_election import LeaderElection
from heliostat_autoscaler.loop import Loop
from heliostat_autoscaler.reporting.cluster_labels import WithClusterLabels
from heliostat_autoscaler.reporting.cost_meter import CostReporter
from heliostat_autoscaler.reporting.cost_metrics import CostMetrics
from heliostat_autoscaler.reporting.driver_log import DriverLines
from heliostat_autoscaler.reporting.events import EventReporter
from heliostat_autoscaler.reporting.metrics import Metrics
from heliostat_autoscaler.reporting.metrics_guard import RayMetricsGuard
from heliostat_autoscaler.reporting.node_list import list_nodes
from heliostat_autoscaler.reporting.ray_status import RayStatusReporter
from heliostat_autoscaler.reporting.status import status_message
from heliostat_autoscaler.reporting.timeline import TimelineReporter
from heliostat_autoscaler.savings import SavingsFinder
from heliostat_autoscaler.shadow import shadow_report, watch_other_autoscaler
from heliostat_autoscaler.shared_answer import SharedAnswer, SharedAnswers
from heliostat_autoscaler.what_if import what_if

METRICS_RETRY_S = 5.0


class AutoscalerService(autoscaler_pb2_grpc.AutoscalerServiceServicer):
    def __init__(
        self,
        state: Peer,
        instances: Peer,
        telemetry: Peer,
        *,
        metrics_address: Address | None = None,
        metrics_tokens: Callable[[], Sequence[str | None]] = tuple,
        lease: tuple[str, str] | None = None,
        may_have_hub: bool = False,
        clock: Callable[[], float] = time.time,
    ) -> None:
        """With `may_have_hub`, it offers its status to the telemetry service."""
        self._clock = clock
        self._rounds = LatestRound(clock())
        self._conditions = Conditions()
        self._state, self._telemetry = state, telemetry
        # However many callers ask, the loop shares the processor with one of them at most.
        self._one_what_if = asyncio.Lock()
        self._one_reader = asyncio.Lock()
        self._events = EventSink(telemetry)
        self._metrics = Metrics(self._rounds, clock)
        self._cost_reporter = CostReporter(self._rounds, state, telemetry, clock)
        self._timeline = TimelineReporter(self._rounds, self._cost_reporter, telemetry, clock)
        self._savings = SavingsFinder(self._rounds, state, telemetry, clock)
        self._jobs = SharedAnswer(lambda: job_list.all_jobs(self._rounds, state))
        self._explanations = SharedAnswers(is_of_large_work)
        self._metrics_address = metrics_address
        self._metrics_guard = RayMetricsGuard(GcsAccess(state), metrics_tokens)
        self._ray_status = RayStatusReporter(
            state, str(metrics_address) if metrics_address else None
        )
        self._fleets = FleetFeed(instances)
        self._drivers = DriverLines(self._rounds, state, lambda: self._leadership.leads, clock)
        self._loop = Loop(
            self._rounds,
            SnapshotFeed(state, clock),
            self._fleets,
            self._ray_status,
            EventReporter(self._events, self._drivers),
            self._metrics,
            self._timeline,
            lambda: self._leadership.leads,
            clock,
        )
        self._leadership: LeaderElection = LeaderElection(lease, self._loop.wake)
        self._hub = None
        if may_have_hub:
            from heliostat_autoscaler.reporting.hub_explanations import HubExplanations
            from heliostat_autoscaler.reporting.hub_status import HubStatusReporter

            explanations = HubExplanations(
                self._rounds,
                state,
                telemetry,
                jobs=self.ListJobs,
                nodes=self.ListNodes,
                use=lambda: self._savings.use,
                clock=clock,
            )
            self._hub = HubStatusReporter(
                self._rounds,
                state,
                telemetry,
                status=self._status,
                savings=self._savings.find,
                explanations=explanations.find,
                leads=lambda: self._leadership.leads,
                clock=clock,
            )

    def register(self, server: grpc.aio.Server) -> Sequence[str]:
        autoscaler_pb2_grpc.add_AutoscalerServiceServicer_to_server(self, server)
        return [autoscaler_pb2.DESCRIPTOR.services_by_name["AutoscalerService"].full_name]

    def is_healthy(self) -> bool:
        return not (self._rounds.is_stalled(self._clock()) or self._why_nothing_scales())

    def _why_nothing_scales(self) -> str | None:
        """A cause that does not make rounds fail."""
        return self._leadership.problem or self._rounds.nothing_scales

    def is_alive(self) -> bool:
        return self._loop.is_turning()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._events.run())
            group.create_task(self._loop.run())
            group.create_task(self._cost_reporter.run())
            group.create_task(self._timeline.run())
            group.create_task(self._drivers.run())
            group.create_task(self._savings.run())
            group.create_task(watch_other_autoscaler(self._rounds, self._state))
            group.create_task(self._leadership.run())
            if self._hub is not None:
                group.create_task(self._hub.run())
            if self._metrics_address is not None:
                group.create_task(self._serve_metrics(self._metrics_address))

    async def _serve_metrics(self, address: Address) -> None:
        """A port that is taken does not stop scaling. It is tried again until it is free."""
        costs = CostMetrics(self._rounds, self._cost_reporter, self._clock)
        metrics = WithClusterLabels(self._rounds, self._metrics, costs)
        # As in Ray, any address but loopback means all interfaces.
        if not address.is_loopback:
            address = address._replace(host="::" if ":" in address.host else "0.0.0.0")
        while True:
            try:
                async with serving(address, self._metrics_guard, metrics):
                    self._conditions.report("metrics", None)
                    await asyncio.Event().wait()
            except OSError as error:
                cause = os.strerror(error.errno or 0)
                message = f"metrics are not served on port {address.port}: {cause}"
                self._conditions.report("metrics", message)
                await asyncio.sleep(METRICS_RETRY_S)

    async def GetStatus(
        self, request: autoscaler_pb2.GetStatusRequest, context: object
    ) -> autoscaler_pb2.GetStatusResponse:
        async with self._one_reader:
            # The loop goes on meanwhile, so the thread gets a copy of the round.
            status = await asyncio.to_thread(
                status_message, replace(self._rounds), self._warnings(), self._clock()
            )
        self._add_role(status)
        if self._hub is not None and self._hub.reporting is not None:
            status.hub.CopyFrom(self._hub.reporting)
        return autoscaler_pb2.GetStatusResponse(status=status)

    def _status(self) -> autoscaler_pb2.Status:
        return self._add_role(status_message(self._rounds, self._warnings(), self._clock()))

    def _warnings(self) -> list[str]:
        conditions = (
            self._conditions,
            self._ray_status.conditions,
            self._events.conditions,
            self._cost_reporter.conditions,
            self._loop.stored_history.conditions,
            self._loop.stored_comparison.conditions,
        )
        warnings = [message for each in conditions for message in each.messages()]
        return self._leadership.warnings() + warnings

    def _add_role(self, status: autoscaler_pb2.Status) -> autoscaler_pb2.Status:
        status.standby = not self._leadership.leads
        if status.healthy and (problem := self._why_nothing_scales()):
            status.healthy, status.problem = False, problem
        return status

    async def GetPlan(
        self, request: autoscaler_pb2.GetPlanRequest, context: object
    ) -> autoscaler_pb2.GetPlanResponse:
        return autoscaler_pb2.GetPlanResponse(plan=self._rounds.latest().message())

    async def Explain(
        self, request: autoscaler_pb2.ExplainRequest, context: object
    ) -> autoscaler_pb2.ExplainResponse:
        def make() -> Awaitable[autoscaler_pb2.ExplainResponse]:
            use, now_s = self._savings.use, self._clock()
            return explain(request, self._rounds, use, self._state, self._telemetry, now_s)

        return await self._explanations.get(request.subject, make)

    async def ListNodes(
        self, request: listings_pb2.ListNodesRequest, context: object
    ) -> listings_pb2.ListNodesResponse:
        async with self._one_reader:
            cluster, decision = self._rounds.cluster, self._rounds.decision
            if cluster is None or decision is None:
                raise UnavailableError(f"the nodes cannot be listed yet: {self._rounds.problem}")
            page = await asyncio.to_thread(
                list_nodes, request, cluster, decision.plan, self._clock()
            )
        page.warnings.extend(self._out_of_date())
        return page

    async def ListJobs(
        self, request: listings_pb2.ListJobsRequest, context: object
    ) -> listings_pb2.ListJobsResponse:
        answer = matching_jobs(await self._jobs.get(), request.query)
        if not answer.unavailable:
            answer.warnings.extend(self._out_of_date())
        return answer

    def _out_of_date(self) -> list[str]:
        problem = self._rounds.problem
        return [f"the list may be out of date: {problem}"] if problem else []

    async def WhatIf(
        self, request: autoscaler_pb2.WhatIfRequest, context: object
    ) -> autoscaler_pb2.WhatIfResponse:
        async with self._one_what_if:
            view, reading, decision = self._rounds.view, self._rounds.reading, self._rounds.decision
            work = asyncio.get_running_loop().run_in_executor(
                None,
                what_if,
                request,
                view,
                reading,
                decision.history if decision else None,
                self._clock(),
            )
            try:
                return await asyncio.shield(work)
            finally:
                # A caller who gives up does not stop the thread, so the lock is kept to its end.
                await asyncio.wait([work])

    async def Pause(
        self, request: autoscaler_pb2.PauseRequest, context: "grpc.aio.ServicerContext[Any, Any]"
    ) -> autoscaler_pb2.PauseResponse:
        duration = request.duration if request.HasField("duration") else None
        passed_on = instances_pb2.PauseRequest(
            duration=duration,
            reason=request.reason,
            requested_by=describe_caller(request.requested_by, context),
        )
        return autoscaler_pb2.PauseResponse(standing=(await self._fleets.pause(passed_on)).standing)

    async def Resume(
        self, request: autoscaler_pb2.ResumeRequest, context: object
    ) -> autoscaler_pb2.ResumeResponse:
        answer = await self._fleets.resume()
        return autoscaler_pb2.ResumeResponse(standing=answer.standing, was_paused=answer.was_paused)

    async def GetShadowReport(
        self, request: autoscaler_pb2.GetShadowReportRequest, context: object
    ) -> autoscaler_pb2.GetShadowReportResponse:
        return autoscaler_pb2.GetShadowReportResponse(report=shadow_report(self._rounds))

    async def ListSavings(
        self, request: savings_pb2.ListSavingsRequest, context: object
    ) -> savings_pb2.ListSavingsResponse:
        return await self._savings.find()
