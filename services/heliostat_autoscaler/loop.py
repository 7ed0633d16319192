"""The control loop: read, plan, apply, publish; then wait for a change or a deadline."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Callable
from dataclasses import replace

import structlog

from heliostat.api.instances.v1 import instances_pb2
from heliostat.api.state.v1 import state_pb2
from heliostat.errors import (
    HeliostatError,
    StaleError,
    UnavailableError,
)
from heliostat.feeds.fleet import FleetFeed, FleetReading
from heliostat.feeds.snapshot import SnapshotFeed
from heliostat.model.cluster_view import ClusterView
from heliostat.model.fleet import Drain
from heliostat.model.plan import Plan
from heliostat.model.reason import Code, Reason
from heliostat.model.snapshot import Snapshot
from heliostat.model.write_status import Mode
from heliostat.notify import Alarm
from heliostat.observability import tracing
from heliostat.observability.conditions import Conditions
from heliostat.planner.history.history import History
from heliostat.planner.memory import Memory
from heliostat.planner.plan import QUIET_ROUND_S, plan_round
from heliostat.shadow.compare import compare
from heliostat.shadow.values import Round
from heliostat.wire.plan import write_launch, write_removal, write_resize
from heliostat_autoscaler.actor_cache import ActorCache
from heliostat_autoscaler.latest_round import Decision, LatestRound
from heliostat_autoscaler.reporting.events import EventReporter
from heliostat_autoscaler.reporting.metrics import Metrics
from heliostat_autoscaler.reporting.ray_status import RayStatusReporter
from heliostat_autoscaler.reporting.timeline import TimelineReporter
from heliostat_autoscaler.stored_comparison import StoredComparison
from heliostat_autoscaler.stored_history import StoredHistory

log = structlog.get_logger()

RETRY_S = 1.0
# Changes that follow each other closely share a round, and planning leaves the CPU to others.
MIN_PAUSE_S = 0.01
# Longer than all the deadlines of one round together.
HUNG_AFTER_S = 180.0

_NO_NODES = Snapshot("", 0.0)
_NO_DATA = Reason(Code.NO_DATA, "no node has sent a heartbeat yet")


class Loop:
    def __init__(
        self,
        rounds: LatestRound,
        snapshots: SnapshotFeed,
        fleets: FleetFeed,
        ray_status: RayStatusReporter,
        event_reporter: EventReporter,
        metrics: Metrics,
        timeline: TimelineReporter,
        leads: Callable[[], bool],
        clock: Callable[[], float],
    ) -> None:
        self._rounds = rounds
        self._snapshots = snapshots
        self._fleets = fleets
        self._ray_status = ray_status
        self._event_reporter = event_reporter
        self._metrics = metrics
        self._timeline = timeline
        self._leads = leads
        self._clock = clock
        self._alarm = Alarm()
        self._memory = Memory()
        self.stored_history = StoredHistory(fleets)
        self.stored_comparison = StoredComparison(rounds, fleets, leads)
        self._was_held = False
        self._actors = ActorCache(snapshots.actor_list, self.wake)
        self._conditions = Conditions()
        self._turned_at = time.monotonic()

    def wake(self) -> None:
        self._alarm.ring()

    def _wake_soon(self) -> None:
        view = self._rounds.view
        self._alarm.ring_unhurried(len(view.fleet.instances) if view else 0)

    def is_turning(self) -> bool:
        return time.monotonic() - self._turned_at < HUNG_AFTER_S

    async def run(self) -> None:
        async with contextlib.aclosing(self._actors), asyncio.TaskGroup() as group:
            group.create_task(self._snapshots.watch(self.wake))
            group.create_task(self._fleets.watch(self._wake_soon))
            group.create_task(
                self.stored_history.keep(lambda: self._memory.history.types, self._leads)
            )
            group.create_task(self.stored_comparison.keep())
            while True:
                wait_s = await self._guarded_round()
                await asyncio.sleep(MIN_PAUSE_S)
                await self._alarm.wait(wait_s)

    async def _guarded_round(self) -> float:
        """Run a round, whatever happens in it, and return the longest wait before the next."""
        rounds, began = self._rounds, time.monotonic()
        try:
            due_s = await self._round()
        except Exception as error:
            known = isinstance(error, HeliostatError)
            rounds.problem = str(error) if known else f"the round failed: {error!r}"
            rounds.failed += 1
            if self._conditions.report("round", rounds.problem) and not known:
                log.exception("round_failed")
            return RETRY_S
        finally:
            rounds.count += 1
            self._turned_at = time.monotonic()
            self._metrics.round_ended(time.monotonic() - began)
        rounds.problem, rounds.last_good_s = None, self._clock()
        self._conditions.report("round", None)
        return QUIET_ROUND_S if due_s is None else min(due_s - self._clock(), QUIET_ROUND_S)

    async def _round(self) -> float | None:
        """Returns when the next round is due even if nothing changes."""
        rounds, began_s = self._rounds, self._clock()
        # The fleet first: a snapshot older than the fleet could lack a node that has joined.
        rounds.view = view = await self._fleets.fetch()
        rounds.view_time_s = self._clock()
        if stored := await self.stored_history.take_once():
            self._memory = replace(self._memory, history=History(stored))
        if view.standing.mode is Mode.SHADOW:
            await self.stored_comparison.catch_up()
        reading = await self._snapshots.fetch()
        listed = await self._actors.add_to(
            reading.snapshot or _NO_NODES,
            view.fleet,
            is_wanted=bool(rounds.decision and rounds.decision.plan.needs_actor_list),
            may_drain=view.standing.hold is None and view.standing.is_writer and self._leads(),
        )
        cluster = await asyncio.to_thread(
            ClusterView, view.spec, view.fleet, listed, rounds.cluster
        )
        snapshot = reading.snapshot and cluster.snapshot
        rounds.cluster, rounds.reading = cluster, replace(reading, snapshot=snapshot)
        rounds.note_pending(began_s)
        if view.message.problem:
            raise UnavailableError(f"scaling has stopped: {view.message.problem}")
        if snapshot is None and reading.header.source == state_pb2.SOURCE_HEARTBEATS:
            rounds.decision = Decision(Plan(_NO_DATA), began_s, 0.0)
            return None
        if snapshot is None or snapshot.stale:
            raise UnavailableError(
                f"no fresh snapshot, so scaling has stopped: {reading.header.problem}"
            )
        hold = view.standing.hold
        if self._was_held and hold is None:
            # Its deadlines ran while nothing could be done about them.
            self._memory, self._was_held = (
                Memory(lag=self._memory.lag, history=self._memory.history),
                False,
            )
        self._was_held |= hold is not None and hold.code != Code.UNCONFIRMED
        decision = await asyncio.to_thread(self._plan, cluster, view.standing.mode)
        rounds.decision = decision
        self._timeline.planned(decision)
        rounds.note_pending(began_s)
        if decision.plan.needs_newer_actor_list:
            self._actors.renew()
        if hold is not None and hold.code == Code.UNCONFIRMED:
            raise UnavailableError(f"scaling has stopped: {hold.message}")
        if view.standing.mode is Mode.SHADOW and self.stored_comparison.is_ours:
            await self._compare(
                Round(view.spec, view.fleet, snapshot, decision.plan, decision.time_s)
            )
        if not self._leads() or not view.standing.is_writer:
            return decision.plan.due_s
        plan = decision.plan
        if hold is None and (plan.launches or plan.resizes or plan.removals or plan.group_sizes):
            try:
                rounds.decision = await self._apply(decision, view, snapshot, began_s)
            except StaleError as error:
                log.debug("plan_stale", detail=str(error))
                return self._clock()
        self._event_reporter.unmet(decision, hold)
        await self._ray_status.publish(view, reading, decision.plan)
        return decision.plan.due_s

    def _plan(self, cluster: ClusterView, mode: Mode) -> Decision:
        now_s, began = self._clock(), time.thread_time()
        plan, self._memory = plan_round(self._memory, cluster, now_s, mode)
        return Decision(
            plan,
            now_s,
            time.thread_time() - began,
            cluster.snapshot.demand,
            history=self._memory.history,
            moves=self._memory.consolidation.moves,
        )

    async def _compare(self, now: Round) -> None:
        rounds, before = self._rounds, self._rounds.comparison
        rounds.comparison, differences = await asyncio.to_thread(compare, before, now)
        after = rounds.comparison.totals
        rounds.compared_here = rounds.compared_here.with_gain(before.totals, after)
        if differences or after.agreements > before.totals.agreements:
            self.stored_comparison.store_soon()
        for each in differences:
            self._event_reporter.differs(each)

    async def _apply(
        self, decision: Decision, view: FleetReading, snapshot: Snapshot, began_s: float
    ) -> Decision:
        decision, plan = replace(decision, id=uuid.uuid4().hex), decision.plan
        if any(each.drain is Drain.CLOSE for each in plan.removals):
            self._actors.expire()
        request = instances_pb2.ApplyPlanRequest(
            request_id=decision.id,
            spec_version=view.message.spec_version,
            instances_version=view.message.instances_version,
            cluster_id=snapshot.cluster_id,
            launches=map(write_launch, plan.launches),
            removals=map(write_removal, plan.removals),
            resizes=map(write_resize, plan.resizes),
            group_sizes=[
                instances_pb2.GroupSizes(node_type=name, hosts=sizes)
                for name, sizes in plan.group_sizes.items()
            ],
            allow_partial=True,
        )
        attributes = {"decision.id": decision.id, "decision.summary": plan.summary.message}
        with tracing.started("decision", began_s, attributes):
            tracing.record("plan", decision.time_s, self._clock())
            answer = await self._fleets.apply(request)
            skipped = set(answer.skipped_instance_ids)
            removals = tuple(each for each in plan.removals if each.instance_id not in skipped)
            launches = () if answer.launches_skipped else plan.launches
            resizes = tuple(each for each in plan.resizes if each.instance_id not in skipped)
            plan = replace(plan, launches=launches, removals=removals, resizes=resizes)
            decision = replace(decision, plan=plan)
            self._event_reporter.applied(decision)
        return decision
