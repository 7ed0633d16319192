"""Heliostat as a `Controller`: the real planner and lifecycle, driven as the services do."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from heliostat.errors import HeliostatError, NotFoundError, RefusedError, StaleError
from heliostat.lifecycle.admit import Order, admit
from heliostat.lifecycle.drains import drain_answered, drains_due
from heliostat.lifecycle.observe import observe, resume
from heliostat.lifecycle.step import Move, Step
from heliostat.lifecycle.targets import change_needed
from heliostat.model.fleet import Drain, Fleet, InstanceState
from heliostat.model.plan import Plan
from heliostat.model.provider import GroupChange
from heliostat.model.snapshot import Snapshot
from heliostat.planner.rounds import Memory, plan_round
from heliostat_sim.engine import Simulation

# The services' own intervals.
REACTION_S = 0.1
BUSY_INTERVAL_S = 1.0
QUIET_INTERVAL_S = 5.0

_SETTLED = (InstanceState.RUNNING, InstanceState.LOST)


class Decision(NamedTuple):
    time_s: float
    plan: Plan
    """What of it was admitted, without its `kept` and `placements`."""


class HeliostatController:
    """To restart it, give the simulation a new one: with `fleet` if the journal is to survive."""

    def __init__(self, fleet: Fleet | None = None) -> None:
        self.reaction_s = REACTION_S
        self.fleet = fleet or Fleet()
        self.plan: Plan | None = None
        """The latest."""
        self.decisions: list[Decision] = []
        """The plans that launched or removed something."""
        self.moves: list[tuple[float, Move]] = []
        """Every change of an instance's state, with its time."""
        self.errors: list[tuple[float, str]] = []
        """Plans that were refused, and calls that failed."""
        self.rounds = 0
        self._memory = Memory()
        self._synced = False
        self._refusals: Mapping[str, str] = {}
        self._last_sent: tuple[Mapping[str, GroupChange], float] = ({}, 0.0)

    def turn(self, simulation: Simulation) -> float:
        now_s, snapshot = simulation.now_s, simulation.ray.snapshot()
        try:
            settled = self._reconcile(simulation, snapshot)
        except HeliostatError as error:
            self.errors.append((now_s, str(error)))
            return now_s + BUSY_INTERVAL_S
        due_s = now_s + (QUIET_INTERVAL_S if settled else BUSY_INTERVAL_S)
        # A plan is made once the provider has shown what became of a change.
        if self._last_sent[0] and self._last_sent[1] == now_s:
            return now_s + self.reaction_s
        fleet = self.fleet
        if not snapshot.stale:
            plan = self._round(simulation, snapshot)
            due_s = min(due_s, plan.due_s or due_s)
        self._drain(simulation)
        return due_s if self.fleet is fleet else now_s + self.reaction_s

    def _reconcile(self, simulation: Simulation, snapshot: Snapshot) -> bool:
        """Returns whether nothing is left to do or to wait for."""
        spec, provider, now_s = simulation.spec, simulation.provider, simulation.now_s
        observation = provider.observe()
        refusals, self._refusals = self._refusals, {}
        step = observe(
            self.fleet, spec, provider.capabilities, observation, snapshot, refusals, now_s
        )
        self._commit(step, now_s)
        if not self._synced:
            self._commit(resume(self.fleet, now_s), now_s)
            self._synced = True
        change = change_needed(self.fleet, spec, observation, snapshot, now_s)
        if change is None:
            self._last_sent = {}, now_s
            return all(each.state in _SETTLED for each in self.fleet.instances.values())
        groups, sent_s = self._last_sent
        if change.groups != groups or now_s - sent_s >= BUSY_INTERVAL_S:
            self._last_sent = change.groups, now_s
            try:
                self._refusals = provider.apply(change, spec)
            except StaleError:
                self._last_sent = {}, now_s
        return False

    def _round(self, simulation: Simulation, snapshot: Snapshot) -> Plan:
        spec, now_s = simulation.spec, simulation.now_s
        plan, self._memory = plan_round(self._memory, spec, self.fleet, snapshot, now_s)
        self.plan, self.rounds = plan, self.rounds + 1
        try:
            try:
                self._admit(simulation, snapshot, plan)
            except (RefusedError, NotFoundError) as error:
                if not (plan.launches and plan.removals):
                    raise
                self.errors.append((now_s, str(error)))
                self._admit(simulation, snapshot, replace(plan, removals=()))
        except HeliostatError as error:
            self.errors.append((now_s, str(error)))
            return replace(plan, due_s=now_s + BUSY_INTERVAL_S)
        return plan

    def _admit(self, simulation: Simulation, snapshot: Snapshot, plan: Plan) -> None:
        if not (plan.launches or plan.removals):
            return
        now_s, capabilities = simulation.now_s, simulation.provider.capabilities
        removals = tuple((each.instance_id, each.reason) for each in plan.removals)
        order = Order(f"decision-{now_s:.3f}", snapshot.cluster_id, plan.launches, removals)
        step = admit(self.fleet, simulation.spec, capabilities, snapshot, order, now_s)
        self._commit(step, now_s)
        self.decisions.append(Decision(now_s, replace(plan, kept=(), placements=())))

    def _drain(self, simulation: Simulation) -> None:
        now_s = simulation.now_s
        for hosts in drains_due(self.fleet):
            for host in hosts:
                # A refusal by one host keeps the others of its replica.
                if self.fleet.instances[host.id].state is not InstanceState.DRAIN_REQUESTED:
                    continue
                try:
                    refusal = simulation.ray.drain(host.id, preemption=host.drain is not Drain.IDLE)
                except HeliostatError as error:
                    refusal = f"the drain was not confirmed: {error}"
                self._commit(drain_answered(self.fleet, host.id, refusal, now_s), now_s)

    def _commit(self, step: Step, now_s: float) -> None:
        if step.moves or step.fleet != self.fleet:
            self.fleet = step.fleet
            self.moves += [(now_s, move) for move in step.moves if move.changes_state]
