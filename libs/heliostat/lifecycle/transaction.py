"""One change to a fleet, built up move by move and checked against the table of states."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from heliostat.lifecycle.states import FIRST, MOVES
from heliostat.model.fleet import (
    REMOVAL_WINDOW_S,
    SERVING,
    Backoff,
    Drain,
    Fleet,
    Instance,
    InstanceState,
)
from heliostat.model.reason import Code, Reason

FIRST_BACKOFF_S = 5.0
MAX_BACKOFF_S = 300.0
MAX_CAPACITY_DOUBLINGS = 3
# A node that has lived this long shows that its type works.
TRIAL_S = 60.0


class Transition(NamedTuple):
    before: Instance | None
    after: Instance
    """Its id differs from the one before when a machine has appeared for a launch."""

    @property
    def changes_state(self) -> bool:
        return self.before is None or self.before.state is not self.after.state

    @property
    def adds_capacity(self) -> bool:
        was_serving = self.before is not None and self.before.state in SERVING
        return self.after.state in SERVING and not was_serving


@dataclass(frozen=True, slots=True)
class FleetUpdate:
    fleet: Fleet
    moves: tuple[Transition, ...]

    @property
    def changed_ids(self) -> list[str]:
        return list({each.id: None for move in self.moves for each in move if each is not None})

    def then(self, later: "FleetUpdate") -> "FleetUpdate":
        return FleetUpdate(later.fleet, self.moves + later.moves)


class Transaction:
    """A working copy of a fleet. The original is never changed, so the copy can be thrown away."""

    def __init__(self, fleet: Fleet, now_s: float, watched: Iterable[str] = ()) -> None:
        self.instances = fleet.instances.copy()
        self._active = dict.fromkeys([*self.instances.unsettled, *watched])
        self.backoffs = dict(fleet.backoffs)
        self.shortfalls = dict(fleet.shortfalls)
        self.learnt = dict(fleet.learnt)
        self.removal_times_s = [t for t in fleet.removal_times_s if now_s < t + REMOVAL_WINDOW_S]
        self.now_s = now_s
        self._moves: list[Transition] = []

    def active(self) -> list[Instance]:
        """The instances that are unsettled or watched, or that this transaction has changed."""
        return [self.instances[each] for each in self._active if each in self.instances]

    def add(self, instance: Instance) -> Instance:
        if instance.state not in FIRST:
            raise ValueError(f"{instance.id} cannot begin as {instance.state.name}")
        return self._record(None, instance)

    def move(
        self, instance: Instance, state: InstanceState, reason: Reason, **changes: Any
    ) -> Instance:
        if state not in MOVES[instance.state]:
            raise ValueError(f"{instance.id} cannot go from {instance.state.name} to {state.name}")
        changes = {"keep_until_s": None} | changes
        if state is InstanceState.RUNNING:
            changes["drain"] = Drain.IDLE
        moved = replace(instance, state=state, reason=reason, state_time_s=self.now_s, **changes)
        return self._record(instance, moved)

    def update(self, instance: Instance, **changes: Any) -> Instance:
        """Change fields other than the state."""
        if list(map(instance.__getattribute__, changes)) == list(changes.values()):
            return instance
        return self._record(instance, replace(instance, **changes))

    def ended(self, instance: Instance, reason: Reason) -> Reason:
        """Note an end that nobody asked for, and return the reason to record for it."""
        if not self._is_on_trial(instance):
            return reason
        has_joined = instance.join_time_s is not None
        when = "within a minute of joining" if has_joined else "before it had joined Ray"
        message = f"the instance ended {when}: {reason.message}"
        self.back_off(instance, message)
        return reason if has_joined else Reason(Code.LAUNCH_FAILED, message)

    def _is_on_trial(self, instance: Instance) -> bool:
        """It is so new that its end would tell against its node type.

        One that we did not launch counts only while its type is failing: it is then the
        provider's own replacement for one that failed.
        """
        if instance.is_head or not (instance.decision_id or instance.node_type in self.backoffs):
            return False
        if instance.state is InstanceState.RUNNING and instance.join_time_s is not None:
            return self.now_s < instance.join_time_s + TRIAL_S
        return instance.state is InstanceState.STARTING

    def is_backing_off(self, node_type: str) -> bool:
        backoff = self.backoffs.get(node_type)
        return backoff is not None and self.now_s < backoff.retry_time_s

    def back_off(
        self, failed: Instance, message: str, capacity_retry_s: float = 0, *, doubles: bool = True
    ) -> None:
        """Note a failed launch. Hosts that were asked for before the last failure share it.

        With `capacity_retry_s` it only waited too long. Trying again costs another such wait, so
        the back-off `doubles` unless that wait is short.
        """
        last = self.backoffs.get(failed.node_type)
        is_shared = last is not None and failed.create_time_s <= last.fail_time_s
        if last is not None and is_shared and self.is_backing_off(failed.node_type):
            self.backoffs[failed.node_type] = replace(last, hosts=last.hosts + 1, message=message)
            return
        attempts = last.attempts + 1 if last else 1
        wait_s = min(FIRST_BACKOFF_S * 2 ** min(attempts - 1, 16), MAX_BACKOFF_S)
        if capacity_retry_s:
            wait_s = capacity_retry_s * 2 ** min(attempts - 1, MAX_CAPACITY_DOUBLINGS * doubles)
        self.backoffs[failed.node_type] = Backoff(
            node_type=failed.node_type,
            attempts=attempts,
            hosts=1,
            message=message,
            request_time_s=failed.create_time_s,
            fail_time_s=self.now_s,
            retry_time_s=self.now_s + wait_s,
            last_resort=bool(capacity_retry_s),
        )

    @property
    def moves(self) -> tuple[Transition, ...]:
        return tuple(self._moves)

    def fleet(self) -> Fleet:
        removals = tuple(self.removal_times_s)
        return Fleet(self.instances, self.backoffs, self.shortfalls, removals, self.learnt)

    def finish(self) -> FleetUpdate:
        return FleetUpdate(self.fleet(), self.moves)

    def _record(self, before: Instance | None, after: Instance) -> Instance:
        if before is not None and before.id != after.id:
            self.instances.put(before.id, None)
        self.instances.put(after.id, None if after.state is InstanceState.GONE else after)
        self._active[after.id] = None
        self._moves.append(Transition(before, after))
        return after
