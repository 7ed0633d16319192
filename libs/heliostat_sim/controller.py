"""Heliostat as a `Controller`: the real planner and lifecycle, driven as the services do."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from heliostat.errors import HeliostatError, NotFoundError, RefusedError, StaleError
from heliostat.lifecycle.admit import Order, admit
from heliostat.lifecycle.drains import drain_answered, drain_begins, drains_due
from heliostat.lifecycle.provider_diff import change_needed
from heliostat.lifecycle.reconcile import observe
from heliostat.lifecycle.rollback import resume
from heliostat.lifecycle.transaction import FleetUpdate, Transition
from heliostat.model.fleet import Drain, Fleet, InstanceState
from heliostat.model.plan import Plan
from heliostat.model.provider import GroupChange, Observation
from heliostat.model.snapshot import Snapshot
from heliostat.planner.memory import Memory, plan_round
from heliostat.planner.supply.load_lag import LoadLag
from heliostat_sim.engine import Simulation

# The services' own intervals.
REACTION_S = 0.1
BUSY_INTERVAL_S = 1.0
QUIET_INTERVAL_S = 5.0

_SETTLED = (InstanceState.RUNNING, InstanceState.LOST)


class AppliedPlan(NamedTuple):
    time_s: float
    plan: Plan
    """What of it was admitted, without its `kept` and `placements`."""


class HeliostatController:
    """To restart it, give the simulation a new one: with `fleet` if the journal is to survive."""

    def __init__(self, fleet: Fleet | None = None) -> None:
        self.reaction_s = REACTION_S
        self.quiet_interval_s = QUIET_INTERVAL_S
        """The longest time between two plans. A longer one relies on `Plan.due_s` alone."""
        self.fleet = fleet or Fleet()
        self.plan: Plan | None = None
        """The latest."""
        self.decisions: list[AppliedPlan] = []
        """The plans that launched or removed something."""
        self.moves: list[tuple[float, Transition]] = []
        """Every change of an instance's state, with its time."""
        self.errors: list[tuple[float, str]] = []
        """Plans that were refused, and calls that failed."""
        self.rounds = 0
        self._memory = Memory()
        self._synced = False
        self._refusals: Mapping[str, str] = {}
        self._last_sent: tuple[Mapping[str, GroupChange], float] = ({}, 0.0)
        self._passed_on: tuple[object, ...] = ()
        self._planned_on: tuple[object, ...] = ()
        self._pass_due_s = self._round_due_s = 0.0

    def turn(self, simulation: Simulation) -> float:
        now_s, snapshot = simulation.now_s, simulation.ray.snapshot()
        try:
            # As in the services, the load of nodes is no news to the reconciler.
            news = simulation.ray.roll_version, simulation.provider.version, simulation.spec
            if now_s >= self._pass_due_s or self._passed_on != (*news, self.fleet):
                observation = self._observe(simulation, snapshot)
                self._passed_on = *news, self.fleet
                # A plan is made once the provider has shown what became of a change.
                if self._send(simulation, observation, snapshot):
                    self._pass_due_s = now_s
                    return now_s + self.reaction_s
        except HeliostatError as error:
            self.errors.append((now_s, str(error)))
            self._pass_due_s = now_s
            return now_s + BUSY_INTERVAL_S
        fleet = self.fleet
        inputs = simulation.ray.version, simulation.spec, fleet
        if now_s >= self._round_due_s or inputs != self._planned_on:
            self._planned_on, self._round_due_s = inputs, now_s + self.quiet_interval_s
            if not snapshot.stale and (due_s := self._round(simulation, snapshot).due_s):
                self._round_due_s = min(self._round_due_s, due_s)
        self._drain(simulation)
        if self.fleet is not fleet:
            return now_s + self.reaction_s
        return min(self._pass_due_s, self._round_due_s)

    def _observe(self, simulation: Simulation, snapshot: Snapshot) -> Observation:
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
        return observation

    def _send(self, simulation: Simulation, observation: Observation, snapshot: Snapshot) -> bool:
        """Returns whether the provider was sent a change."""
        spec, now_s = simulation.spec, simulation.now_s
        change = change_needed(self.fleet, spec, observation, snapshot, now_s)
        settled = not change and all(i.state in _SETTLED for i in self.fleet.instances.values())
        self._pass_due_s = now_s + (QUIET_INTERVAL_S if settled else BUSY_INTERVAL_S)
        groups, sent_s = self._last_sent
        if change is None:
            self._last_sent = {}, now_s
        if change is None or (change.groups == groups and now_s - sent_s < BUSY_INTERVAL_S):
            return False
        self._last_sent = change.groups, now_s
        try:
            self._refusals = simulation.provider.apply(change, spec)
        except StaleError:
            self._last_sent = {}, now_s
        return True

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
        self.decisions.append(AppliedPlan(now_s, replace(plan, kept=(), placements=())))

    def _drain(self, simulation: Simulation) -> None:
        now_s = simulation.now_s
        for hosts in () if simulation.spec.shrinks_blindly else drains_due(self.fleet):
            for host in hosts:
                # A refusal by one host keeps the others of its replica.
                if self.fleet.instances[host.id].state is not InstanceState.DRAIN_REQUESTED:
                    continue
                self._commit(
                    drain_begins(self.fleet, host.id, simulation.spec.policy, now_s), now_s
                )
                try:
                    refusal = simulation.ray.drain(host.id, preemption=host.drain is not Drain.IDLE)
                except HeliostatError as error:
                    refusal = f"the drain was not confirmed: {error}"
                self._commit(drain_answered(self.fleet, host.id, refusal, now_s), now_s)

    def _commit(self, step: FleetUpdate, now_s: float) -> None:
        if step.moves or step.fleet != self.fleet:
            self.fleet = step.fleet
            self.moves += [(now_s, move) for move in step.moves if move.changes_state]


class PacedController(HeliostatController):
    """Looks, plans and acts once an interval. That is quicker to simulate, and reacts later."""

    def __init__(self, interval_s: float) -> None:
        super().__init__()
        self.reaction_s = math.inf
        self._interval_s = interval_s
        self._has_glanced = True

    def turn(self, simulation: Simulation) -> float:
        now_s, snapshot = simulation.now_s, simulation.ray.snapshot()
        lag_s = min(simulation.spec.policy.load_lag_s, self._interval_s)
        if not self._has_glanced:
            # Otherwise all the room that was taken in a whole interval would count as free.
            lag = LoadLag({node.id: node.available for node in snapshot.nodes})
            self._memory, self._has_glanced = replace(self._memory, lag=lag), True
            return now_s + lag_s
        # Ray goes on listing 1,000 dead nodes, of which only those that we know of matter.
        known = self.fleet.instances.keys() | simulation.provider.machines.keys()
        nodes = [node for node in snapshot.nodes if node.total or node.instance_id in known]
        snapshot = replace(snapshot, nodes=tuple(nodes))
        try:
            observation = self._observe(simulation, snapshot)
            if not snapshot.stale:
                self._round(simulation, snapshot)
            self._send(simulation, observation, snapshot)
        except HeliostatError as error:
            self.errors.append((now_s, str(error)))
        self._drain(simulation)
        self._has_glanced = lag_s == self._interval_s
        return now_s + self._interval_s - (0.0 if self._has_glanced else lag_s)
