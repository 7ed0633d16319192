"""Whether this autoscaler is the one that acts, when several stand ready."""

import secrets
import socket
from collections.abc import Callable


class LeaderElection:
    """With no Lease it always leads. A standby plans too, so it answers queries as well.

    Two leaders for a moment do no harm: `ApplyPlan` takes only one plan for each version.
    """

    def __init__(self, lease: tuple[str, str] | None, on_change: Callable[[], None]) -> None:
        """`lease` is a namespace and a name."""
        self._lease = None
        if lease is not None:
            # Imported here so that a process with no Lease does not hold the client.
            from heliostat.kubernetes.client import connect
            from heliostat.kubernetes.lease import Lease

            self._client = connect()
            identity = f"{socket.gethostname()}-{secrets.token_hex(3)}"
            self._lease = Lease(self._client, *lease, identity, on_change=on_change)

    @property
    def leads(self) -> bool:
        return self._lease is None or self._lease.held

    @property
    def problem(self) -> str | None:
        """Why it can neither lead nor tell whether another autoscaler does."""
        return None if self._lease is None or self._lease.held else self._lease.problem

    def warnings(self) -> list[str]:
        if self._lease is None or self._lease.held:
            return []
        cause = self._lease.problem or f"{self._lease.holder or 'nobody'} holds the Lease"
        return [f"this autoscaler is a standby, and does not act: {cause}"]

    async def run(self) -> None:
        if self._lease is not None:
            try:
                await self._lease.run()
            finally:
                await self._client.close()
