"""The one interface between the cluster service and whatever holds clusters.

The backend is the truth about clusters. The service only keeps the operations, so that a request
can be repeated and an operation followed after a restart.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

from heliostat.errors import HeliostatError

Spec = Mapping[str, Any]
"""The API's `ProcessCluster` or `VertexCluster` as JSON data, with only the fields that are set."""


class Ref(NamedTuple):
    provider: str
    project: str
    location: str
    name: str


class State(IntEnum):
    """The numbers are those of the API."""

    UNKNOWN = 0
    PROVISIONING = 1
    RUNNING = 2
    UPDATING = 3
    REBOOTING = 4
    STOPPING = 5
    ERROR = 6


class OperationKind(IntEnum):
    """The numbers are those of the API."""

    CREATE = 1
    UPDATE = 2
    DELETE = 3


@dataclass(frozen=True, slots=True)
class ManagedCluster:
    """The API describes each field."""

    ref: Ref
    state: State
    spec: Spec
    detail: str = ""
    create_time_s: float | None = None
    endpoints: Mapping[str, str] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class ClusterChange:
    """A change that has been checked. It is stored, so its form is part of a stored format."""

    kind: OperationKind
    ref: Ref
    request: Mapping[str, Any] = field(default_factory=dict)
    """JSON data: what the provider is sent, and what a dry run prints. Empty for a deletion."""
    warnings: tuple[str, ...] = ()
    changes_nothing: bool = False
    changes: Mapping[str, int] = field(default_factory=dict)
    """The part of `request` that was asked for. The rest may be out of date when it is sent."""


@dataclass(frozen=True, slots=True)
class OperationProgress:
    message: str = ""
    done: bool = False
    error: HeliostatError | None = None
    """Why it failed. It is then done."""


class Backend(Protocol):
    """Calls raise `HeliostatError`, have deadlines of their own and never block the event loop.

    Each call checks the `Ref` that it is given. Calls that change one cluster never overlap, even
    between processes that share a folder, but reads can come at any time.
    """

    def name_for(self, spec: Spec, unique: str) -> str:
        """The name of a cluster whose request gave none. `unique` is ten hex digits."""

    async def get(self, ref: Ref) -> ManagedCluster:
        """Raises `NotFoundError`."""

    async def list(self, scope: Ref, size: int, token: str) -> tuple[list[ManagedCluster], str]:
        """One page, and the token of the next. `scope` has no name."""

    async def plan_create(self, ref: Ref, spec: Spec, *, offline: bool) -> ClusterChange:
        """Check all of the input before any call. With `offline`, call nobody and write nothing."""

    async def plan_update(self, ref: Ref, changes: Spec) -> ClusterChange:
        """Check `changes` against the cluster as it is, and change nothing."""

    async def start(self, order: ClusterChange) -> str:
        """Send it once, and return a handle for `poll`, which may be empty.

        After `UnavailableError` it may or may not have arrived. After any other error it has not.
        """

    async def has_arrived(self, order: ClusterChange) -> bool:
        """Whether the cluster shows that an order whose answer was lost is under way or done."""

    async def poll(self, order: ClusterChange, handle: str) -> OperationProgress:
        """`handle` is empty if the answer was lost. A deletion is done once the cluster is gone."""

    async def close(self) -> None:
        """Release local resources. Clusters keep running."""
