"""Heliostat as a `Controller`. It does the services' I/O on the model, and decides nothing itself.

Every decision is made by the functions that the services call: `reconcile`, `plan_round`,
`admit_what_is_allowed` and those of `lifecycle.drains`.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from heliostat.errors import HeliostatError, StaleError
from heliostat.lifecycle.admit import Order, admit_what_is_allowed
from heliostat.lifecycle.drains import drain_answered, drain_begins, drains_due
from heliostat.lifecycle.reconcile import (
    BUSY_INTERVAL_S,
    PassMemory,
    after_write,
    change_for,
    reconcile,
)
from heliostat.lifecycle.transaction import FleetUpdate, Transition
from heliostat.model.cluster_view import ClusterView
from heliostat.model.fleet import Drain, Fleet, InstanceState
from heliostat.model.learnt import with_learnt
from heliostat.model.plan import Plan, none_kept
from heliostat.model.provider import Change, Observation
from heliostat.model.snapshot import Snapshot
from heliostat.model.spec import ClusterSpec
from heliostat.planner.memory import Memory
from heliostat.planner.plan import QUIET_ROUND_S, plan_round
from heliostat.planner.supply.load_lag import LoadLag
from heliostat_sim.engine import Simulation

# The state service polls the GCS this often.
REACTION_S = 0.1
# Without quiet rounds, the provider is also read this many times less often while it has no news.
QUIET_PASS_FACTOR = 20


class AppliedPlan(NamedTuple):
    time_s: float
    plan: Plan
    """What of it was admitted, without its `kept` and `placements`."""


class HeliostatController:
    """To restart it, give the simulation a new one: with `fleet` if the journal is to survive."""

    def __init__(self, fleet: Fleet | None = None) -> None:
        self.reaction_s = REACTION_S
        self.quiet_interval_s = QUIET_ROUND_S
        """The longest time between two plans. A longer one relies on `Plan.due_s` alone."""
        self.fleet = fleet or Fleet()
        self.view: ClusterView | None = None
        self.plan: Plan | None = None
        """The latest, which was made on `view`."""
        self.memory = Memory()
        self.decisions: list[AppliedPlan] = []
        """The plans that launched or removed something."""
        self.moves: list[tuple[float, Transition]] = []
        """Every change of an instance's state, with its time."""
        self.errors: list[tuple[float, str]] = []
        """Plans that were refused, and calls that failed."""
        self.rounds = 0
        self._pass_memory = PassMemory()
        self._completed: tuple[ClusterSpec, object, ClusterSpec] | None = None
        self._passed_on: tuple[object, ...] = ()
        self._planned_on: tuple[object, ...] = ()
        self._pass_due_s = self._round_due_s = 0.0

    def turn(self, simulation: Simulation) -> float:
        now_s, snapshot = simulation.now_s, simulation.ray.snapshot()
        news = simulation.ray.roll_version, simulation.provider.version, simulation.spec
        if now_s >= self._pass_due_s or self._passed_on != (*news, self.fleet):
            if (observation := self._observe(simulation)) is None:
                self._pass_due_s = now_s
                return now_s + BUSY_INTERVAL_S
            change = self._reconcile(simulation, observation, snapshot)
            self._passed_on = *news, self.fleet
            # A plan is made once the provider has shown what became of a change.
            if change is not None:
                self._send(simulation, change)
                self._pass_due_s = now_s
                return now_s + self.reaction_s
        fleet = self.fleet
        inputs = simulation.ray.version, simulation.spec, fleet
        if now_s >= self._round_due_s or inputs != self._planned_on:
            self._planned_on, self._round_due_s = inputs, now_s + self.quiet_interval_s
            if not snapshot.stale and (due_s := self._round(simulation, snapshot)):
                self._round_due_s = min(self._round_due_s, due_s)
        self._drain(simulation)
        if self.fleet is not fleet:
            return now_s + self.reaction_s
        return min(self._pass_due_s, self._round_due_s)

    def _spec(self, simulation: Simulation) -> ClusterSpec:
        if self._completed is None or self._completed[:2] != (simulation.spec, self.fleet.learnt):
            learnt = self.fleet.learnt
            spec = with_learnt(simulation.spec, learnt)
            # Simulated nodes cannot grow in place, so work must not wait for them to.
            types = {name: replace(each, resize=None) for name, each in spec.node_types.items()}
            self._completed = simulation.spec, learnt, replace(spec, node_types=types)
        return self._completed[2]

    def _observe(self, simulation: Simulation) -> Observation | None:
        try:
            return simulation.provider.observe()
        except HeliostatError as error:
            self.errors.append((simulation.now_s, str(error)))
            return None

    def _reconcile(
        self, simulation: Simulation, observation: Observation, snapshot: Snapshot
    ) -> Change | None:
        spec = self._spec(simulation)
        facts = spec, simulation.provider.capabilities, observation, snapshot
        result = reconcile(self._pass_memory, self.fleet, *facts, simulation.now_s)
        wait_s = result.wait_s
        if self.quiet_interval_s == math.inf and result.is_in_sync and not result.update.moves:
            wait_s *= QUIET_PASS_FACTOR
        self._pass_memory, self._pass_due_s = result.memory, simulation.now_s + wait_s
        self._commit(result.update, simulation.now_s)
        return result.change

    def _send(self, simulation: Simulation, change: Change) -> None:
        outcome: Mapping[str, str] | Exception
        try:
            outcome = simulation.provider.apply(change, simulation.spec)
        except HeliostatError as error:
            outcome = error
            if not isinstance(error, StaleError):
                self.errors.append((simulation.now_s, str(error)))
        self._pass_memory = after_write(self._pass_memory, change, outcome, simulation.now_s)

    def _round(self, simulation: Simulation, snapshot: Snapshot) -> float | None:
        """Returns when the next round is due even if nothing changes."""
        spec, now_s = self._spec(simulation), simulation.now_s
        if self.plan is not None and self.plan.needs_actor_list:
            snapshot = replace(
                snapshot,
                nodes_with_actors=simulation.ray.nodes_with_actors(),
                serve_replicas=simulation.ray.serve_replicas(),
            )
        self.view = ClusterView(spec, self.fleet, snapshot, self.view)
        plan, self.memory = plan_round(self.memory, self.view, now_s)
        self.plan, self.rounds = plan, self.rounds + 1
        if plan.launches or plan.removals or plan.group_sizes:
            order = Order(
                f"decision-{now_s:.3f}",
                snapshot.cluster_id,
                plan.launches,
                plan.removals,
                group_sizes=plan.group_sizes,
            )
            facts = self.fleet, spec, simulation.provider.capabilities, snapshot
            try:
                update, done = admit_what_is_allowed(*facts, order, now_s)
            except HeliostatError as error:
                self.errors.append((now_s, str(error)))
                return now_s + BUSY_INTERVAL_S
            if done != order:
                self.errors.append(
                    (now_s, f"only a part of this plan was allowed: {plan.summary.message}")
                )
            self._commit(update, now_s)
            applied = replace(plan, launches=done.launches, removals=done.removals)
            self.decisions.append(
                AppliedPlan(
                    now_s,
                    replace(
                        applied,
                        kept=(),
                        kept_totals=(),
                        kept_in_brief=(),
                        kept_among=none_kept,
                        placements=(),
                    ),
                )
            )
        return plan.due_s

    def _drain(self, simulation: Simulation) -> None:
        now_s, policy = simulation.now_s, simulation.spec.policy
        for hosts in () if simulation.spec.traits.removes_by_count else drains_due(self.fleet):
            for host in hosts:
                # A refusal by one host keeps the others of its replica.
                if self.fleet.instances[host.id].state is not InstanceState.DRAIN_REQUESTED:
                    continue
                self._commit(drain_begins(self.fleet, host.id, policy, now_s), now_s)
                try:
                    refusal = simulation.ray.drain(host.id, preemption=host.drain is not Drain.IDLE)
                except HeliostatError as error:
                    refusal = f"the drain was not confirmed: {error}"
                self._commit(drain_answered(self.fleet, host.id, refusal, now_s), now_s)

    def _commit(self, update: FleetUpdate, now_s: float) -> None:
        if update.moves or update.fleet != self.fleet:
            self.fleet = update.fleet
            self.moves += [(now_s, move) for move in update.moves if move.changes_state]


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
            self.memory, self._has_glanced = replace(self.memory, lag=LoadLag(snapshot.nodes)), True
            return now_s + lag_s
        if (observation := self._observe(simulation)) is not None:
            change, fleet = self._reconcile(simulation, observation, snapshot), self.fleet
            if not snapshot.stale:
                self._round(simulation, snapshot)
            if self.fleet is not fleet:
                facts = simulation.spec, simulation.provider.capabilities, observation, snapshot
                change = change_for(self._pass_memory, self.fleet, *facts, now_s)
            if change is not None:
                self._send(simulation, change)
        self._drain(simulation)
        self._has_glanced = lag_s == self._interval_s
        return now_s + self._interval_s - (0.0 if self._has_glanced else lag_s)
