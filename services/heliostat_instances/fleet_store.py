"""The service's current spec and fleet, and the one place where either changes.

Every method is synchronous, so on the event loop each change is atomic.
"""

import sqlite3
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import structlog

from heliostat.api.instances.v1 import instances_pb2
from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.config.diagnostics import Config
from heliostat.feeds.events import EventSink
from heliostat.lifecycle.transaction import FleetUpdate, Transition
from heliostat.model.fleet import Fleet, InstanceState
from heliostat.model.learnt import with_learnt
from heliostat.model.policy_settings import hub_rate_warnings, with_hub_defaults
from heliostat.model.price_doubts import unpriced_differences
from heliostat.model.reason import Code, Reason
from heliostat.model.resize import ResizeState
from heliostat.model.spec import HubDefaults
from heliostat.model.write_status import Mode
from heliostat.notify import Version
from heliostat.observability.conditions import Conditions
from heliostat.wire.fleet import (
    write_backoff,
    write_instance,
    write_resize_state,
    write_shortfall,
    write_state,
)
from heliostat.wire.reason import write_reason
from heliostat.wire.spec import write_spec
from heliostat.wire.times import timestamp
from heliostat.wire.write_status import write_standing
from heliostat_instances.journal import REMEMBERED_PLANS, Journal
from heliostat_instances.write_guard import WriteGuard

log = structlog.get_logger()

PROVIDER_READ = "provider_read"
_IMPAIRMENT = "impairment"
REMEMBERED_LOSSES = 10

_LOSSES = (Code.NODE_DEAD, Code.DELETED_BY_OTHERS)
_WORRYING = (*_LOSSES, Code.LAUNCH_FAILED, Code.NODE_MISSING)


def _lessons(fleet: Fleet) -> object:
    return fleet.backoffs, fleet.shortfalls, fleet.learnt


class FleetStore:
    def __init__(
        self,
        config: Config,
        journal: Journal,
        events: EventSink,
        clock: Callable[[], float],
        mode: Mode = Mode.ACTIVE,
    ) -> None:
        self.write_guard = WriteGuard(
            mode,
            journal,
            events,
            clock,
            self._standing_changed,
            can_write=not config.spec.read_only,
        )
        self.stated_spec = config.spec
        """Without what was learnt from nodes. A provider tells a new node no more than this."""
        self._hub_defaults: HubDefaults | None = None
        self.spec = config.spec
        """As it is in force."""
        self.fleet = journal.load()
        self.applied_plans = journal.load_plans()
        self._ray_cluster_id = journal.load_ray_cluster_id()
        self.synced = False
        """The provider has been read at least once."""
        self.being_asked: set[tuple[str, str]] = set()
        """The replicas whose drain has been sent to Ray, and is not yet answered for all hosts."""
        self.resizes: dict[str, ResizeState] = {}
        """By instance id: those that are to grow in place, are growing, or cannot."""
        self.resizes_version = Version()
        self.version = Version()
        self.standing_version = Version()
        self.spec_version = Version()
        self.instances_version = Version()
        self._totals = instances_pb2.Totals()
        self._losses: deque[instances_pb2.Instance] = deque(maxlen=REMEMBERED_LOSSES)
        self._journal = journal
        self._events = events
        self._conditions = Conditions()
        self._impairments = Conditions()
        self._encoded: dict[str, bytes] = {}
        """The instances as messages, for readers that ask for all of them again and again."""
        self._file_warnings: tuple[str, ...] = ()
        self._config_warnings: tuple[str, ...] = ()
        self._provider_warnings: tuple[str, ...] = ()
        self._idle_termination: Reason | None = None
        self._is_cluster_stopped = False
        self.set_config(config)

    @property
    def read_problem(self) -> str | None:
        """Why the provider cannot be read, if it cannot."""
        return self._conditions.about(PROVIDER_READ)

    def problems(self) -> list[str]:
        """What is wrong at present, without the remarks on the config."""
        return [
            *self._impairments.messages(),
            *self._conditions.messages(),
            *self._provider_warnings,
        ]

    def set_config(self, config: Config) -> bool:
        """Returns whether the spec has changed."""
        old = self.stated_spec
        self.stated_spec = self.write_guard.in_force(config.spec)
        self._file_warnings = config.warnings
        self.write_guard.can_write = not config.spec.read_only
        self._update_spec()
        self.version.advance()
        return self.stated_spec != old

    def set_hub_defaults(self, defaults: HubDefaults | None) -> bool:
        """Returns whether they have changed."""
        if defaults == self._hub_defaults:
            return False
        self._hub_defaults = defaults
        self._update_spec()
        self.version.advance()
        return True

    def _update_spec(self) -> None:
        spec = with_learnt(self.stated_spec, self.fleet.learnt)
        spec = with_hub_defaults(spec, self._hub_defaults)
        if spec != self.spec or spec.settings != self.spec.settings:
            self.spec = spec
            self.spec_version.advance()
        doubts = (text for _, text in unpriced_differences(spec))
        warnings = (*self._file_warnings, *hub_rate_warnings(spec), *doubts)
        for warning in warnings:
            if warning not in self._config_warnings:
                log.warning("config_warning", detail=warning)
        self._config_warnings = warnings

    def set_provider_warnings(self, warnings: tuple[str, ...]) -> None:
        if warnings != self._provider_warnings:
            for warning in set(warnings) - set(self._provider_warnings):
                log.warning("provider_warning", detail=warning)
            self._provider_warnings = warnings
            self.version.advance()

    def set_impairment(self, impairment: str) -> None:
        if self._impairments.report(_IMPAIRMENT, impairment or None):
            self.version.advance()

    def set_cluster_stopped(self, is_stopped: bool) -> None:
        if is_stopped != self._is_cluster_stopped:
            self._is_cluster_stopped = is_stopped
            self.version.advance()

    def set_idle_termination(self, outlook: Reason | None) -> bool:
        """Returns whether that is news."""
        is_news, self._idle_termination = outlook != self._idle_termination, outlook
        if is_news:
            self.version.advance()
        return is_news

    def set_resizes(self, changes: Mapping[str, ResizeState | None]) -> None:
        """None forgets an instance."""
        if any(self.resizes.get(key) != each for key, each in changes.items()):
            self.resizes = {k: x for k, x in {**self.resizes, **changes}.items() if x is not None}
            self.resizes_version.advance()
            self.version.advance()

    def mark_synced(self) -> None:
        self.synced = True
        self.version.advance()

    def report(self, subject: str, problem: str | None, counter: str | None = None) -> None:
        """Show `problem` among the warnings until None is reported, and count it in the totals."""
        changed = self._conditions.report(subject, problem)
        if problem is not None and counter is not None:
            self.count(counter)
        elif changed:
            self.version.advance()

    def count(self, counter: str) -> None:
        """Add one to the field of `Totals` with this name."""
        setattr(self._totals, counter, getattr(self._totals, counter) + 1)
        self.version.advance()

    def set_ray_cluster(self, cluster_id: str) -> None:
        """Forget the back-offs and the measured node sizes of any other Ray cluster."""
        if cluster_id != self._ray_cluster_id:
            was_another, self._ray_cluster_id = bool(self._ray_cluster_id), cluster_id
            self._journal.set_ray_cluster_id(cluster_id)
            if was_another:
                self.commit(FleetUpdate(replace(self.fleet, backoffs={}, shortfalls={}), ()))

    def commit(self, step: FleetUpdate, plans: Mapping[str, bytes] | None = None) -> None:
        """Make `step` current. It must have been worked out from the current fleet."""
        is_news = step.moves or plans or _lessons(step.fleet) != _lessons(self.fleet)
        if not (is_news or self._journal.is_behind):
            return
        try:
            self._journal.write(step, plans or {})
            self.report("journal", None)
        except sqlite3.Error as error:
            self.report("journal", f"the journal cannot be written; scaling goes on: {error}")
        if not is_news:
            return
        has_learnt = step.fleet.learnt != self.fleet.learnt
        self.fleet, changed = step.fleet, step.changed_ids
        if has_learnt:
            self._update_spec()
        self.version.advance(changed)
        for instance_id in changed:
            self._encoded.pop(instance_id, None)
        self.applied_plans.update(plans or {})
        if len(self.applied_plans) > REMEMBERED_PLANS:
            del self.applied_plans[next(iter(self.applied_plans))]
        if plans or any(move.adds_capacity for move in step.moves):
            self.instances_version.advance()
        for move in step.moves:
            if move.changes_state:
                self._announce(move)

    def message(self, instance_ids: Iterable[str] | None = None) -> instances_pb2.Fleet:
        """With those of these instances that exist, or else with all."""
        # First, since it can change the versions.
        standing = write_standing(self.write_guard.standing())
        message = instances_pb2.Fleet(
            version=str(self.version),
            spec_version=str(self.spec_version),
            instances_version=str(self.instances_version),
            spec=write_spec(self.spec),
            backoffs=map(write_backoff, self.fleet.backoffs.values()),
            warnings=[
                *self._conditions.messages(),
                *self._provider_warnings,
                *self._config_warnings,
            ],
            totals=self._totals,
            problem=self.read_problem or "",
            recent_losses=self._losses,
            shortfalls=map(write_shortfall, self.fleet.shortfalls.values()),
            removal_times=filter(None, map(timestamp, self.fleet.removal_times_s)),
            standing=standing,
            cluster_stopped=self._is_cluster_stopped,
            resizes=[write_resize_state(key, each) for key, each in self.resizes.items()],
            impairment=self._impairments.about(_IMPAIRMENT) or "",
            idle_termination=write_reason(self._idle_termination)
            if self._idle_termination
            else None,
        )
        instances, encoded = self.fleet.instances, self._encoded
        for key in (
            instances if instance_ids is None else filter(instances.__contains__, instance_ids)
        ):
            if key not in encoded:
                encoded[key] = write_instance(instances[key]).SerializeToString()
            message.instances.add().MergeFromString(encoded[key])
        return message

    def _standing_changed(self) -> None:
        self.standing_version.advance()
        self.instances_version.advance()
        self.version.advance()

    def _announce(self, move: Transition) -> None:
        before, after = move
        was_failing = before is not None and before.reason.code == Code.LAUNCH_FAILED
        self._totals.failed_launches += after.reason.code == Code.LAUNCH_FAILED and not was_failing
        self._totals.started += before is not None and after.has_machine > before.has_machine
        self._totals.stopped += after.state is InstanceState.GONE and after.has_machine
        is_news = before is None or before.reason != after.reason
        # What another autoscaler removes is no loss.
        hold = self.write_guard.standing().hold
        is_news &= hold is None or hold.code not in (Code.SHADOW_MODE, Code.OTHER_WRITER)
        if is_news and after.reason.code in _LOSSES and after.join_time_s is not None:
            self._losses.append(write_instance(after))
        (log.warning if is_news and after.reason.code in _WORRYING else log.info)(
            "instance_state",
            instance_id=after.id,
            node_type=after.node_type,
            state=after.state.name,
            code=str(after.reason.code),
            detail=after.reason.message,
            decision_id=after.decision_id,
        )
        self._events.emit(
            telemetry_pb2.EVENT_KIND_INSTANCE,
            after.reason,
            after.state_time_s,
            decision_id=after.decision_id,
            node_type=after.node_type,
            instance_id=after.id,
            from_state=write_state(before.state) if before else None,
            to_state=write_state(after.state),
            traceparent=after.traceparent,
        )
