"""Sends an order at most once with effect, and follows it to its end.

Nothing runs in the background: whoever reads an operation brings it up to date. So the command
line needs no daemon, and a restart loses nothing. A read never sends an order again; only a
repeated request does.
"""

from collections.abc import Awaitable, Callable
from dataclasses import replace

import tenacity

from heliostat.errors import HeliostatError, TimedOutError, UnavailableError
from heliostat.model.reason import duration
from heliostat.rpc.errors import code_of
from heliostat_instances.clusters.backend import Backend, OperationProgress
from heliostat_instances.clusters.operations import Operation, Operations

SEND_ATTEMPTS = 3
WAIT_BEFORE_RESENDING = tenacity.wait_exponential(multiplier=0.5, exp_base=4)
# An order that the provider does not show by then never reached it.
ARRIVES_WITHIN_S = 300.0
_UNCONFIRMED = "the provider has not confirmed the request"

Check = Callable[[], Awaitable[None]]
"""Called before each attempt to send an order. It raises if the order no longer applies."""


class Tracker:
    """Its caller holds the cluster's lock."""

    def __init__(self, operations: Operations, clock: Callable[[], float]) -> None:
        self._operations = operations
        self._clock = clock

    async def send(
        self, backend: Backend, operation: Operation, check: Check, *, is_repeat: bool
    ) -> Operation:
        """`operation` is stored. If the provider or `check` refuses it, it is forgotten."""
        try:
            async for attempt in tenacity.AsyncRetrying(
                retry=tenacity.retry_if_exception_type(UnavailableError),
                wait=WAIT_BEFORE_RESENDING,
                stop=tenacity.stop_after_attempt(SEND_ATTEMPTS),
                reraise=True,
            ):
                is_repeat |= attempt.retry_state.attempt_number > 1
                with attempt:
                    handle = await self._send_once(backend, operation, check, is_repeat)
        except UnavailableError as error:
            self._operations.save(replace(operation, progress=f"{_UNCONFIRMED}: {error}"))
            raise type(error)(
                f"{error}; the request for {operation.order.ref.name} may have taken effect, and "
                "is safe to repeat"
            ) from error
        except HeliostatError:
            self._operations.forget(operation)
            raise
        return self._operations.save(replace(operation, handle=handle, progress=""))

    async def _send_once(
        self, backend: Backend, operation: Operation, check: Check, is_repeat: bool
    ) -> str:
        order = operation.order
        if is_repeat and await backend.has_arrived(order):
            return ""
        try:
            await check()
            return await backend.start(order)
        except UnavailableError:
            raise
        except HeliostatError:
            # The first copy may have come in between, and be the cause of this refusal.
            if is_repeat and await backend.has_arrived(order):
                return ""
            raise

    async def advance(self, backend: Backend, operation: Operation) -> Operation:
        if operation.done:
            return operation
        handle, order, now_s = operation.handle, operation.order, self._clock()
        try:
            if handle is None and await backend.has_arrived(order):
                handle = ""
            if handle is not None:
                progress = await backend.poll(order, handle)
            elif now_s > operation.start_s + ARRIVES_WITHIN_S:
                lost = UnavailableError("the request never reached the provider; send it again")
                progress = OperationProgress(error=lost)
            else:
                progress = OperationProgress(operation.progress or _UNCONFIRMED)
        except HeliostatError as error:
            progress = OperationProgress(f"its progress cannot be read: {error}")
        error_now = progress.error
        if not progress.done and error_now is None and now_s > operation.deadline_s:
            error_now = TimedOutError(
                f"not done within {duration(operation.deadline_s - operation.start_s)}, and last: "
                f"{progress.message or 'no word'}; nothing is undone, and it may yet finish"
            )
        later = replace(operation, handle=handle, progress=progress.message, done=progress.done)
        if error_now is not None:
            return self.fail(later, error_now)
        return later if later == operation else self._operations.save(later)

    def fail(self, operation: Operation, error: HeliostatError) -> Operation:
        code = code_of(error).name
        return self._operations.save(
            replace(operation, done=True, error_code=code, error_message=str(error))
        )
