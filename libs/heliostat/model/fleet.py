"""The instances of one cluster, as the instances service records them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum

from heliostat.model.provider import Hindrance
from heliostat.model.reason import Reason
from heliostat.model.resources import Resources

STAND_IN_PREFIX = "launch-"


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
    hindrance: Hindrance = Hindrance.NONE
    hindrance_time_s: float | None = None
    resources: Resources = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)

    @property
    def has_machine(self) -> bool:
        return self.allocate_time_s is not None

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

    def is_held(self, now_s: float) -> bool:
        return self.keep_until_s is not None and now_s < self.keep_until_s


@dataclass(frozen=True, slots=True)
class Backoff:
    node_type: str
    attempts: int
    hosts: int
    message: str
    request_time_s: float
    fail_time_s: float
    retry_time_s: float


@dataclass(frozen=True, slots=True)
class Fleet:
    instances: Mapping[str, Instance] = field(default_factory=dict)
    backoffs: Mapping[str, Backoff] = field(default_factory=dict)
    """By node type. An entry outlasts its retry time, until a launch of that type succeeds."""
