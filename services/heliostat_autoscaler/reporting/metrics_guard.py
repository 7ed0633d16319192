"""Who may scrape the autoscaler's metrics."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from heliostat.feeds.gcs_access import GcsAccess
from heliostat.rpc.permissions import carries


@dataclass(frozen=True, slots=True)
class RayMetricsGuard:
    """Wants a token whenever Ray 2.61's own metrics ports do."""

    gcs: GcsAccess
    known_tokens: Callable[[], Sequence[str | None]]

    async def refusal(self, authorization: str) -> str | None:
        if await self._admits(authorization):
            return None
        return (
            "Ray's token authentication is on. Send `Authorization: Bearer TOKEN` with Ray's "
            "token, or with one of Heliostat's."
        )

    async def _admits(self, authorization: str) -> bool:
        if os.environ.get("RAY_AUTH_SKIP_METRICS", "").lower() in ("1", "true"):
            return True
        if any(carries(authorization, token) for token in self.known_tokens()):
            return True
        is_on_here = os.environ.get("RAY_AUTH_MODE", "").lower() == "token"
        if not (is_on_here or await self.gcs.wants_token()):
            return True
        scheme, _, token = authorization.partition(" ")
        return scheme == "Bearer" and await self.gcs.takes(token)
