"""Polls something that scaling can do without, and that KubeRay's default Role may not read."""

import math
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import structlog

from heliostat.errors import HeliostatError, NotFoundError, RefusedError

log = structlog.get_logger()

T = TypeVar("T")

# Someone may add to the Role, and should soon see the effect.
ASK_AGAIN_AFTER_REFUSAL_S = 60.0


class OptionalRead(Generic[T]):
    def __init__(self, nothing: T) -> None:
        self.value = self._nothing = nothing
        self._read_at = self._refused_at = -math.inf

    async def refresh(self, read: Callable[[], Awaitable[T]], every_s: float) -> None:
        """A refusal clears the value. Any other failure keeps what was last read."""
        now_s = time.monotonic()
        if now_s < max(self._read_at + every_s, self._refused_at + ASK_AGAIN_AFTER_REFUSAL_S):
            return
        self._read_at = now_s
        try:
            self.value = await read()
        except HeliostatError as error:
            log.debug("optional_read_failed", cause=str(error))
            if isinstance(error, RefusedError | NotFoundError):
                self.value, self._refused_at = self._nothing, now_s
