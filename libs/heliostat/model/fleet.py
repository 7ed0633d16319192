"""The instances of one cluster, as the instances service records them."""

import math
from collections import Counter
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum

from heliostat.model.learnt import LearntType
from heliostat.model.provider import WaitReason
from heliostat.model.reason import Code, Reason
from heliostat.model.resize import ResizeState
from heliostat.model.resources import Resources
from heliostat.model.spec import Policy

STAND_IN_PREFIX = "launch-"
# What we tell Ray of a drain begins with this, and Ray repeats it when the node has died.
OWN_DRAIN_PREFIX = "Heliostat: "
REMOVAL_WINDOW_S = 60.0
# A launch waits this long for the place of a closed node. After that another node may be closed.
CLOSED_NODE_PATIENCE_S = 600.0
# The defaults of `capacity_deadline_s` and `capacity_retry_s`. They leave time for a node
# autoscaler that Heliostat cannot see.
CAPACITY_DEADLINE_S = CAPACITY_RETRY_S = 300.0
# The same where the provider has said that there is no capacity, which makes each try cheap.
SHORTAGE_DEADLINE_S, SHORTAGE_RETRY_S = 10.0, 60.0


class InstanceState(IntEnum):
    """`heliostat.lifecycle.states` has the legal moves. The numbers are those of the API."""

    QUEUED = 1
    REQUESTED = 2
    STARTING = 3
    RUNNING = 4
    MISSING = 5
    LOST = 6
    DRAIN_REQUESTED = 7
    DRAINING = 8
    STOPPED = 9
    DELETING = 10
    GONE = 11


class Drain(IntEnum):
    """How a node is asked to leave. The numbers are those of the API."""

    IDLE = 0
    """It refuses if it holds work."""
    GRACEFUL = 1
    """It takes no new work, and leaves when its work has ended. That cannot be taken back."""
    EVICT = 2
    """The same, but its machine is deleted at `evict_time_s`, with whatever still runs."""
    CLOSE = 3
    """As GRACEFUL, for a node that is in the way of waiting work. A launch waits for its place."""


AWAITING_A_HOST = frozenset(
    {WaitReason.UNSCHEDULABLE, WaitReason.GATED, WaitReason.PROVISIONING, WaitReason.NO_CAPACITY}
)
"""It has a place in someone's queue, which deleting it would give up."""

ON_THE_WAY = frozenset(
    {InstanceState.QUEUED, InstanceState.REQUESTED, InstanceState.STARTING, InstanceState.MISSING}
)
"""A node is expected, so a plan counts on its capacity."""

SERVING = ON_THE_WAY | {InstanceState.RUNNING}
"""These count towards a minimum."""

STAYING = SERVING | {InstanceState.LOST}
"""These count towards a maximum when planning."""

BEING_DRAINED = frozenset({InstanceState.DRAIN_REQUESTED, InstanceState.DRAINING})


@dataclass(frozen=True, slots=True)
class Instance:
    """A provider's machine, or a launch that is to become one. The API describes each field."""

    id: str
    node_type: str
    state: InstanceState
    reason: Reason
    create_time_s: float
    state_time_s: float
    allocate_time_s: float | None = None
    join_time_s: float | None = None
    keep_until_s: float | None = None
    node_id: str = ""
    ip: str = ""
    replica_id: str = ""
    is_head: bool = False
    decision_id: str = ""
    traceparent: str = ""
    waiting_for_host: bool = False
    provider_detail: str = ""
    hindrance: WaitReason = WaitReason.NONE
    hindrance_time_s: float | None = None
    drain: Drain = Drain.IDLE
    surplus_time_s: float | None = None
    evict_time_s: float | None = None
    resources: Resources = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)
    outdated: bool = False
    group_size: int = 0
    host_time_s: float | None = None

    @property
    def is_settled(self) -> bool:
        """It is a running worker with no change under way, like most of a large cluster."""
        return (
            self.state is InstanceState.RUNNING
            and not (self.is_head or self.hindrance or self.waiting_for_host or self.resources)
            and self.evict_time_s is None
            and self.surplus_time_s is None
        )

    @property
    def has_machine(self) -> bool:
        return self.allocate_time_s is not None

    @property
    def has_host(self) -> bool:
        """From then on it is paid for."""
        return self.has_machine and self.hindrance not in AWAITING_A_HOST

    @property
    def paid_since_s(self) -> float | None:
        return (self.host_time_s or self.allocate_time_s) if self.has_host else None

    @property
    def is_gated(self) -> bool:
        return self.hindrance is WaitReason.GATED

    @property
    def can_be_cancelled(self) -> bool:
        """Nothing runs on it yet, so it can go without a drain."""
        if self.state is InstanceState.STARTING:
            return self.waiting_for_host
        return self.state in (InstanceState.QUEUED, InstanceState.REQUESTED)

    @property
    def replica(self) -> tuple[str, str]:
        """Equal for the hosts that come and go together."""
        return self.node_type, self.replica_id or self.id

    @property
    def leaves_slowly(self) -> bool:
        """Its node is draining with work on it, for as long as that takes."""
        return self.state in BEING_DRAINED and self.drain is Drain.GRACEFUL

    @property
    def is_closed(self) -> bool:
        return self.state in BEING_DRAINED and self.drain is Drain.CLOSE

    def lingers(self, now_s: float) -> bool:
        """It is to go, but may keep its place under a maximum for hours."""
        if self.is_closed:
            return now_s >= self.state_time_s + CLOSED_NODE_PATIENCE_S
        fails_to_go = self.state is InstanceState.DELETING and self.keep_until_s is not None
        return self.leaves_slowly or fails_to_go

    @property
    def is_restarting(self) -> bool:
        """Ray is being started on it again. Until then, `node_id` is that of its dead node."""
        return self.state is InstanceState.STARTING and self.reason.code == Code.RESTARTING

    def eviction_due_s(self, policy: Policy) -> float:
        """When its machine is deleted. The fallback is for a drain that carried no deadline."""
        return self.evict_time_s or self.state_time_s + policy.node_grace_s

    def stall_time_s(self, policy: Policy) -> float:
        """When to stop counting on a host that is on its way, if nothing changes."""
        if self.state not in (InstanceState.REQUESTED, InstanceState.STARTING):
            return math.inf
        if (
            self.hindrance in (WaitReason.NONE, WaitReason.NOT_READY)
            or self.hindrance_time_s is None
        ):
            return math.inf
        if self.hindrance is WaitReason.CRASH_LOOP:
            return self.hindrance_time_s
        if self.hindrance is WaitReason.PROVISIONING:
            patience_s = max(policy.provisioning_deadline_s, policy.capacity_deadline_s or 0)
            return self.hindrance_time_s + patience_s
        is_certain = self.hindrance is WaitReason.NO_CAPACITY
        default_s = SHORTAGE_DEADLINE_S if is_certain else CAPACITY_DEADLINE_S
        return self.hindrance_time_s + (policy.capacity_deadline_s or default_s)

    def unready_too_long_s(self, policy: Policy) -> float:
        """When its node may be drained for failing the provider's readiness check.

        Never for a node that has not once been ready: its probe is faulty, and its replacement's
        would be too. Nor for one host of several, since the provider would take the rest along.
        """
        since_s, join_s = self.hindrance_time_s or 0, self.join_time_s or math.inf
        if self.hindrance is not WaitReason.NOT_READY or since_s <= join_s or self.replica_id:
            return math.inf
        return since_s + policy.not_ready_grace_s

    def surplus_too_long_s(self, policy: Policy) -> float:
        """When it may be evicted for being beyond a maximum."""
        if self.surplus_time_s is None or policy.over_maximum_deadline_s is None:
            return math.inf
        return self.surplus_time_s + policy.over_maximum_deadline_s

    def is_held(self, now_s: float) -> bool:
        return self.keep_until_s is not None and now_s < self.keep_until_s


class InstanceTable(dict[str, Instance]):
    """Instances by id, indexed so that no reader has to go through the settled ones.

    To change a table, `put` into a `copy` of it. Other readers may still hold the original.
    """

    def __init__(self, instances: Iterable[Instance] = ()) -> None:
        self.unsettled: dict[str, Instance] = {}
        self._workers: Counter[tuple[str, InstanceState]] = Counter()
        self._replicas: dict[tuple[str, str], tuple[str, ...]] = {}
        for instance in instances:
            self.put(instance.id, instance)

    def copy(self) -> "InstanceTable":
        copy = InstanceTable()
        copy.update(self)
        copy.unsettled, copy._replicas = self.unsettled.copy(), self._replicas.copy()
        copy._workers = +self._workers
        return copy

    def put(self, instance_id: str, instance: Instance | None) -> None:
        """None removes it."""
        old = self.get(instance_id)
        if old is not None:
            self._workers[old.node_type, old.state] -= not old.is_head
        if old and old.replica_id and (instance is None or instance.replica != old.replica):
            hosts = tuple(each for each in self._replicas.pop(old.replica) if each != instance_id)
            self._replicas |= {old.replica: hosts} if hosts else {}
        if instance is None or instance.is_settled:
            self.unsettled.pop(instance_id, None)
        else:
            self.unsettled[instance_id] = instance
        if instance is None:
            self.pop(instance_id, None)
            return
        self[instance_id] = instance
        self._workers[instance.node_type, instance.state] += not instance.is_head
        if instance.replica_id and (old is None or instance.replica != old.replica):
            hosts = self._replicas.get(instance.replica, ())
            self._replicas[instance.replica] = (*hosts, instance_id)

    def workers(self, states: Container[InstanceState]) -> Counter[str]:
        """By node type: how many instances other than the head are in these states."""
        counts: Counter[str] = Counter()
        for (node_type, state), count in self._workers.items():
            if count and state in states:
                counts[node_type] += count
        return counts

    def hosts_of(self, replica: tuple[str, str]) -> list[Instance]:
        ids = self._replicas.get(replica, replica[1:])
        return [self[each] for each in ids if each in self]


@dataclass(frozen=True, slots=True)
class Backoff:
    node_type: str
    attempts: int
    hosts: int
    message: str
    request_time_s: float
    fail_time_s: float
    retry_time_s: float
    last_resort: bool = False
    """Its hosts only waited too long, so it may still be launched for what nothing else fits."""


@dataclass(frozen=True, slots=True)
class UndersizedType:
    """A node type whose latest node came up with less than it declares."""

    node_type: str
    declared: Resources
    observed: Resources
    """Of the resources that fell short, and likewise `declared`."""
    attempts: int
    seen_time_s: float
    retry_time_s: float
    """Until then, plans take the type to have what was observed."""

    def shrink(self, resources: Resources) -> Resources:
        return {k: n for k, n in resources.items() if k not in self.declared} | dict(self.observed)


@dataclass(frozen=True, slots=True)
class Fleet:
    instances: InstanceTable = field(default_factory=InstanceTable)
    backoffs: Mapping[str, Backoff] = field(default_factory=dict)
    """By node type. An entry outlasts its retry time, until a launch of that type succeeds."""
    shortfalls: Mapping[str, UndersizedType] = field(default_factory=dict)
    removal_times_s: tuple[float, ...] = ()
    """When each replica that was drained in the last minute was told to go, oldest first."""
    learnt: Mapping[str, LearntType] = field(default_factory=dict)
    """By node type. Only the instances service has it; the others get the spec that results."""
    idle_termination: Reason | None = None
    """When the cluster will be ended, or what keeps it. Only the fleet's readers have it."""
    resizes: Mapping[str, ResizeState] = field(default_factory=dict)
    """By instance id. It is not in the journal either, since the provider keeps that record."""

    def broken_replicas(self, now_s: float) -> set[tuple[str, str]]:
        """Multi-host replicas that have lost a host for good. They serve no minimum."""
        return {
            each.replica
            for each in self.instances.unsettled.values()
            if each.replica_id and each.state is InstanceState.STOPPED and not each.is_held(now_s)
        }

    def drains_allowed(self, policy: Policy, now_s: float) -> float:
        """How many more replicas the two budgets allow. It is negative once one is overspent."""
        allowed = math.inf
        if policy.max_concurrent_drains is not None:
            unsettled = self.instances.unsettled.values()
            draining = {each.replica for each in unsettled if each.state in BEING_DRAINED}
            allowed = policy.max_concurrent_drains - len(draining)
        if policy.max_removals_per_minute is not None:
            recent = sum(now_s < each + REMOVAL_WINDOW_S for each in self.removal_times_s)
            allowed = min(allowed, policy.max_removals_per_minute - recent)
        return allowed
