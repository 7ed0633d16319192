"""One change to a fleet, built up move by move and checked against the table of states."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from heliostat.lifecycle.states import FIRST, MOVES
from heliostat.model.fleet import SERVING, Backoff, Fleet, Instance, InstanceState
from heliostat.model.reason import Reason

FIRST_BACKOFF_S = 5.0
MAX_BACKOFF_S = 300.0


class Move(NamedTuple):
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
class Step:
    fleet: Fleet
    moves: tuple[Move, ...]


class Draft:
    """A working copy of a fleet. The original is never changed, so a draft can be thrown away."""

    def __init__(self, fleet: Fleet, now_s: float) -> None:
        self.instances = dict(fleet.instances)
        self.backoffs = dict(fleet.backoffs)
        self.now_s = now_s
        self._moves: list[Move] = []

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
        moved = replace(instance, state=state, reason=reason, state_time_s=self.now_s, **changes)
        return self._record(instance, moved)

    def update(self, instance: Instance, **changes: Any) -> Instance:
        """Change fields other than the state."""
        if all(getattr(instance, name) == value for name, value in changes.items()):
            return instance
        return self._record(instance, replace(instance, **changes))

    def back_off(self, failed: Instance, message: str) -> None:
        """Note a failed launch. Hosts that were asked for before the last failure share it."""
        last = self.backoffs.get(failed.node_type)
        if last is not None and failed.create_time_s <= last.fail_time_s:
            self.backoffs[failed.node_type] = replace(last, hosts=last.hosts + 1, message=message)
            return
        attempts = last.attempts + 1 if last else 1
        wait_s = min(FIRST_BACKOFF_S * 2 ** min(attempts - 1, 16), MAX_BACKOFF_S)
        self.backoffs[failed.node_type] = Backoff(
            node_type=failed.node_type,
            attempts=attempts,
            hosts=1,
            message=message,
            request_time_s=failed.create_time_s,
            fail_time_s=self.now_s,
            retry_time_s=self.now_s + wait_s,
        )

    def finish(self) -> Step:
        return Step(Fleet(self.instances, self.backoffs), tuple(self._moves))

    def _record(self, before: Instance | None, after: Instance) -> Instance:
        if before is not None and before.id != after.id:
            del self.instances[before.id]
        if after.state is InstanceState.GONE:
            del self.instances[after.id]
        else:
            self.instances[after.id] = after
        self._moves.append(Move(before, after))
        return after
