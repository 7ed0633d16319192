"""The one interface between Heliostat and whatever supplies machines.

`tests/providers/contract.py` holds the behaviour that every provider must show.
"""

from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple, Protocol, runtime_checkable

from heliostat.model.provider import Capabilities, Change, Observation, ResizeProgress
from heliostat.model.resize import ResizeLimits
from heliostat.model.resources import Resources
from heliostat.model.spec import ClusterSpec, IdleTermination


class Provider(Protocol):
    """Declarative: it reports what exists and is told what should exist.

    `observe` and `apply` never overlap. Neither may block the event loop, and either may be
    cancelled at its deadline.
    """

    @property
    def capabilities(self) -> Capabilities: ...

    async def observe(self) -> Observation:
        """Report every instance of this cluster, whoever started it.

        The targets reflect each `apply` that has returned. A listing that fails must raise
        `UnavailableError`: it is never reported as an empty one.
        """

    async def apply(self, change: Change, spec: ClusterSpec) -> Mapping[str, str]:
        """Remove the named instances and bring each named group to its target.

        Raises `StaleError`, having changed nothing, unless `change.revision` is current; so a
        repeated call never buys twice. Ids that no longer exist are ignored. It returns once the
        change is accepted, without waiting for instances to start or end.

        A group that cannot reach its target does not stop the others. The result maps its node
        type to the cause, and its target stays at what was granted.
        """

    async def wait_for_change(self) -> None:
        """Return when an observation may differ from the last one."""

    async def close(self) -> None:
        """Release local resources. Instances keep running."""


@runtime_checkable
class EndsIdleCluster(Protocol):
    """A provider that can also suspend or delete the whole cluster."""

    async def end_cluster(self, options: IdleTermination, *, dry_run: bool) -> None:
        """Raises `StaleError`, having changed nothing, if the cluster now has other options.

        A dry run changes nothing, and raises what the real one would for lack of a permission.
        """


@runtime_checkable
class SeesClusterStop(Protocol):
    """A provider whose whole cluster can be suspended or deleted while Heliostat runs on."""

    is_cluster_stopped: bool
    """As of the last answer from its platform, even if `observe` then failed."""


class Notice(NamedTuple):
    reason: str
    """One word in CamelCase, as Kubernetes has it."""
    message: str
    is_warning: bool = False


@runtime_checkable
class RecordsEvents(Protocol):
    """A provider whose platform shows events beside the cluster."""

    async def record_event(self, notice: Notice) -> None:
        """Call it only after an observation. Raises `RefusedError` if it is not allowed."""


@runtime_checkable
class ResizesInPlace(Protocol):
    """A provider that can also grow a running instance. It keeps the record of each resize."""

    def resizes(self) -> Mapping[str, ResizeProgress]:
        """By instance id, as last observed and with no `target`: those that have a record."""

    async def resize(
        self,
        instance_id: str,
        node_id: str,
        limits: ResizeLimits,
        resize_node: Callable[[Resources], Awaitable[None]],
    ) -> ResizeProgress:
        """Take the next step of a resize. Unless `limits.largest` is empty, it may begin one.

        `resize_node` gives the Ray node a size. It is called only once the instance has that size.
        A resize never leaves an instance with less than it had.
        """
