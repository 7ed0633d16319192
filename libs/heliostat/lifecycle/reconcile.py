"""One reconcile pass: sync the records with the provider and Ray, and say what to change.

The instances service and the simulator both run `reconcile`, send the change that it returns to
the provider, and pass the outcome to `after_write`.
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from heliostat.errors import RefusedError, StaleError, UnauthenticatedError
from heliostat.lifecycle.count_only_removal import call_off, sync_provider_choice
from heliostat.lifecycle.eviction import sync_evictions
from heliostat.lifecycle.provider_diff import change_during_a_pause, change_needed
from heliostat.lifecycle.rollback import resume, withdraw
from heliostat.lifecycle.sync_launches import match_launches
from heliostat.lifecycle.sync_provider import sync_provider
from heliostat.lifecycle.sync_ray import sync_ray
from heliostat.lifecycle.transaction import MAX_BACKOFF_S, FleetUpdate, Transaction
from heliostat.lifecycle.work_queue import WorkQueue
from heliostat.model.fleet import AWAITING_A_HOST, Fleet, InstanceState
from heliostat.model.learnt import forget_changed
from heliostat.model.provider import Capabilities, Change, GroupChange, Observation
from heliostat.model.snapshot import Snapshot
from heliostat.model.spec import ClusterSpec
from heliostat.model.undersized import forget_redeclared

# While an instance is between states its timers are checked this often, and failures are retried.
BUSY_INTERVAL_S = 1.0
QUIET_INTERVAL_S = 10.0
# A failure that nothing has repeated for this long no longer says anything about a type.
FORGET_BACKOFF_S = 1800.0
# A write that has failed for this long is taken as a refusal, so that other types get their turn.
GIVE_UP_AFTER_S = 30.0
# A failed write is reported for longer than the longest back-off between two tries of a launch.
DEGRADED_S = 2 * MAX_BACKOFF_S
# A write that lost a race is tried again at once, since after a wait it could be stale again.
TRIES_WITHOUT_WAIT = 3

_AT_REST = (InstanceState.RUNNING, InstanceState.LOST)


@dataclass(frozen=True, slots=True)
class PassMemory:
    """What one pass leaves for the next. It is not stored."""

    work_queue: WorkQueue | None = None
    """None before the first pass."""
    refusals: Mapping[str, str] = field(default_factory=dict)
    """By node type: what the provider answered to the last change."""
    sent: Mapping[str, GroupChange] = field(default_factory=dict)
    sent_s: float = 0.0
    races_lost: int = 0
    failing_since_s: float | None = None
    write_failure: tuple[str, float] = ("", 0.0)
    """The last failure that will not pass by itself, and its time."""

    def degraded_reason(self, now_s: float) -> str:
        message, failed_s = self.write_failure
        return message if now_s < failed_s + DEGRADED_S else ""


class Pass(NamedTuple):
    update: FleetUpdate
    memory: PassMemory
    change: Change | None
    """To send now. The same change is sent at most once in `BUSY_INTERVAL_S`."""
    is_in_sync: bool
    """The provider needs no change."""

    @property
    def wait_s(self) -> float:
        """The time until the next pass, unless there is news before then."""
        unsettled = self.update.fleet.instances.unsettled.values()
        is_quiet = self.is_in_sync and all(each.state in _AT_REST for each in unsettled)
        return QUIET_INTERVAL_S if is_quiet else BUSY_INTERVAL_S


def reconcile(
    memory: PassMemory,
    fleet: Fleet,
    spec: ClusterSpec,
    allowed: Capabilities,
    observation: Observation,
    snapshot: Snapshot | None,
    now_s: float,
    *,
    was_interrupted: bool = False,
    being_drained: Set[tuple[str, str]] = frozenset(),
) -> Pass:
    """`allowed` is what the provider can do, less what it must not be asked to do at present.

    `was_interrupted` says that Heliostat has been kept from acting since the last pass, as by a
    pause. `being_drained` is the replicas for which Ray has yet to answer a drain.
    """
    work_queue, is_first = memory.work_queue or WorkQueue(), memory.work_queue is None
    nodes = work_queue.nodes if snapshot is None or snapshot.stale else snapshot.nodes
    work_queue = work_queue.with_news(fleet, observation, nodes)
    # Where the provider picks which nodes go, the load of every node of a pool matters.
    if is_first or spec.traits.removes_by_count:
        work_queue = replace(
            work_queue, ids=(*work_queue.ids, *work_queue.machines, *fleet.instances)
        )
    ids, seen = work_queue.narrow(fleet, observation)

    def synced(fleet: Fleet, allowed: Capabilities, refusals: Mapping[str, str]) -> FleetUpdate:
        return _sync(Transaction(fleet, now_s, ids), spec, allowed, seen, snapshot, refusals)

    at_first = replace(allowed, remove=False) if was_interrupted else allowed
    update = synced(fleet, at_first, memory.refusals)
    if is_first:
        update = update.then(resume(update.fleet, now_s))
    if was_interrupted:
        update = update.then(withdraw(update.fleet, seen, being_drained, now_s))
        update = update.then(synced(update.fleet, allowed, {}))
    work_queue = work_queue.after_pass(update.fleet, seen.instances)
    memory = replace(memory, work_queue=work_queue, refusals={})
    change = change_for(memory, update.fleet, spec, allowed, observation, snapshot, now_s)
    if change is None:
        return Pass(update, replace(memory, sent={}, failing_since_s=None), None, True)
    if change.groups == memory.sent and 0 <= now_s - memory.sent_s < BUSY_INTERVAL_S:
        return Pass(update, memory, None, False)
    return Pass(update, replace(memory, sent=change.groups, sent_s=now_s), change, False)


def change_for(
    memory: PassMemory,
    fleet: Fleet,
    spec: ClusterSpec,
    allowed: Capabilities,
    observation: Observation,
    snapshot: Snapshot | None,
    now_s: float,
) -> Change | None:
    """The change that the last pass asks for. A newer `snapshot` checks that change again."""
    assert memory.work_queue is not None
    _, seen = memory.work_queue.narrow(fleet, observation)
    if allowed.launch or allowed.remove:
        return change_needed(fleet, spec, seen, snapshot, now_s, allowed.remove_unseen)
    return change_during_a_pause(fleet, seen, snapshot) if allowed.restart else None


def after_write(
    memory: PassMemory, change: Change, outcome: Mapping[str, str] | Exception, now_s: float
) -> PassMemory:
    """`outcome` is the provider's refusals by node type, or else the error that it raised."""
    if not isinstance(outcome, Exception):
        return PassMemory(memory.work_queue, outcome, memory.sent, memory.sent_s)
    if isinstance(outcome, StaleError):
        lost = memory.races_lost + 1
        return replace(
            memory, races_lost=lost, sent={} if lost % TRIES_WITHOUT_WAIT else memory.sent
        )
    message = describe_failure(outcome)
    since_s = now_s if memory.failing_since_s is None else memory.failing_since_s
    gives_up = now_s - since_s > GIVE_UP_AFTER_S
    if gives_up or isinstance(outcome, RefusedError | UnauthenticatedError):
        memory = replace(memory, write_failure=(message, now_s))
    refusals = dict.fromkeys(change.groups, message) if gives_up else {}
    return replace(memory, failing_since_s=since_s, refusals=refusals)


def describe_failure(error: Exception) -> str:
    return f"cannot write to the provider: {error}"


def _sync(
    transaction: Transaction,
    spec: ClusterSpec,
    allowed: Capabilities,
    observation: Observation,
    snapshot: Snapshot | None,
    refusals: Mapping[str, str],
) -> FleetUpdate:
    forget_changed(transaction.learnt, spec, transaction.now_s)
    if spec.traits.removes_by_count:
        sync_provider_choice(transaction, observation)
    sync_provider(transaction, observation, refusals)
    match_launches(transaction, spec, observation, refusals)
    if snapshot is not None and not snapshot.stale:
        sync_ray(transaction, spec, allowed, observation, snapshot)
        if allowed.remove:
            sync_evictions(transaction, spec, observation, snapshot.nodes)
    if spec.traits.removes_by_count:
        call_off(transaction, observation, snapshot)
    forget_redeclared(transaction.shortfalls, spec)
    _forget_backoffs(transaction, spec)
    return transaction.finish()


def _forget_backoffs(transaction: Transaction, spec: ClusterSpec) -> None:
    for name, backoff in list(transaction.backoffs.items()):
        # The machines of a group that is suspended end too, and that is no failure.
        is_wanted = name in spec.node_types and spec.node_types[name].max_workers
        # A fall-back that is under way needs to know which types it has tried.
        is_old = transaction.now_s > backoff.retry_time_s + FORGET_BACKOFF_S and not any(
            each.hindrance in AWAITING_A_HOST for each in transaction.active()
        )
        if is_old or not is_wanted:
            del transaction.backoffs[name]
