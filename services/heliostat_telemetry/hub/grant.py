"""What the caller of the current RPC may read and write."""

from contextvars import ContextVar
from dataclasses import dataclass

from heliostat.errors import PermissionDeniedError
from heliostat_telemetry.hub.selection import Selection


@dataclass(frozen=True, slots=True)
class Grant:
    """In both sets of namespaces, None means all of them."""

    caller: str
    """For messages and logs, such as `system:serviceaccount:vision:train`."""
    reads: frozenset[str] | None = frozenset()
    writes: frozenset[str] | None = frozenset()

    def check_write(self, namespace: str) -> None:
        if self.writes is not None and namespace not in self.writes:
            raise PermissionDeniedError(
                f"{self.caller} may not report for the namespace {namespace!r}"
            )

    def select(self, namespace: str = "", cluster: str = "") -> Selection:
        """A request's filters, narrowed to what the caller may read."""
        if not namespace:
            return Selection(self.reads, cluster)
        if self.reads is not None and namespace not in self.reads:
            raise PermissionDeniedError(f"{self.caller} may not read the namespace {namespace!r}")
        return Selection(frozenset([namespace]), cluster)


current_grant: ContextVar[Grant] = ContextVar("current_grant")
"""Set when the call's token is checked. It has no default, so an unchecked call fails."""
