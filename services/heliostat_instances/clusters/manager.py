"""The rules that all backends share: one operation at a time, and each request only once."""

import hashlib
import json
import uuid
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace

from heliostat.config.parsing.document import did_you_mean
from heliostat.errors import (
    AlreadyExistsError,
    InvalidInputError,
    NotFoundError,
    RefusedError,
    StaleError,
)
from heliostat_instances.clusters.backend import (
    Backend,
    ClusterChange,
    ManagedCluster,
    OperationKind,
    Ref,
    Spec,
)
from heliostat_instances.clusters.operations import Operation, Operations
from heliostat_instances.clusters.tracker import Tracker


@dataclass(frozen=True, slots=True)
class ClusterRequest:
    ref: Ref
    spec: Spec
    id: str
    timeout_s: float
    etag: str = ""
    validate_only: bool = False


def etag_of(cluster: ManagedCluster) -> str:
    return _digest(cluster.spec, cluster.create_time_s)[:16]


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


class Manager:
    def __init__(
        self,
        backends: Mapping[str, Callable[[], Backend]],
        operations: Operations,
        clock: Callable[[], float],
    ) -> None:
        self._makers = backends
        self._backends: dict[str, Backend] = {}
        self._operations = operations
        self._tracker = Tracker(operations, clock)
        self._clock = clock

    async def create(self, request: ClusterRequest) -> Operation:
        backend = self._backend(request.ref)
        digest = _digest(OperationKind.CREATE, request.ref, request.spec)
        name = request.ref.name or self._name_for(backend, request, digest)
        ref = request.ref._replace(name=name)

        async def plan() -> ClusterChange:
            order = await backend.plan_create(ref, request.spec, offline=request.validate_only)
            if not request.validate_only and await self._exists(ref):
                raise AlreadyExistsError(f"there is already a cluster named {name!r}")
            return order

        return await self._submit(OperationKind.CREATE, replace(request, ref=ref), plan, digest)

    async def update(self, request: ClusterRequest) -> Operation:
        async def plan() -> ClusterChange:
            order = await self._backend(request.ref).plan_update(request.ref, request.spec)
            if request.etag:
                await self._require_current(request)
            return order

        return await self._submit(OperationKind.UPDATE, request, plan)

    async def delete(self, request: ClusterRequest) -> Operation:
        async def plan() -> ClusterChange:
            await self._require_current(request)
            return ClusterChange(OperationKind.DELETE, request.ref)

        return await self._submit(OperationKind.DELETE, request, plan)

    async def get(self, ref: Ref) -> tuple[ManagedCluster, Operation | None]:
        backend, latest = self._backend(ref), self._operations.latest(ref)
        operation = latest and await self._refreshed(latest)
        try:
            return await backend.get(ref), operation
        except NotFoundError as error:
            if operation is None or operation.order.kind is not OperationKind.CREATE:
                raise
            if not operation.done:
                raise NotFoundError(
                    f"{error}; its creation began, but {operation.progress}"
                ) from None
            if operation.error_code:
                raise NotFoundError(
                    f"{error}; its creation failed: {operation.error_message}"
                ) from None
            raise

    async def list(
        self, scope: Ref, size: int, token: str
    ) -> tuple[list[tuple[ManagedCluster, Operation | None]], str]:
        clusters, next_token = await self._backend(scope).list(scope, size, token)
        found = []
        for cluster in clusters:
            latest = self._operations.latest(cluster.ref)
            found.append((cluster, latest and await self._refreshed(latest)))
        return found, next_token

    async def operation(self, operation_id: str) -> Operation:
        if (stored := self._operations.by_id(operation_id)) is None:
            raise NotFoundError(f"there is no operation {operation_id!r}")
        return await self._refreshed(stored)

    async def latest_operation(self, ref: Ref) -> Operation:
        if (stored := self._operations.latest(ref)) is None:
            raise NotFoundError(f"there is no operation on {ref.name!r}")
        return await self._refreshed(stored)

    async def close(self) -> None:
        for backend in self._backends.values():
            await backend.close()
        self._operations.close()

    async def _submit(
        self,
        kind: OperationKind,
        request: ClusterRequest,
        plan: Callable[[], Awaitable[ClusterChange]],
        digest: str = "",
    ) -> Operation:
        backend, store = self._backend(request.ref), self._operations
        digest = digest or _digest(kind, request.ref, request.spec)

        async def check_etag() -> None:
            # The cluster can change while an order whose answer was lost waits to be sent again.
            if request.etag and kind is not OperationKind.CREATE:
                await self._require_current(request)

        if request.validate_only:
            return Operation("", await plan(), digest, 0, 0, done=True)
        async with store.lock(request.ref):
            earlier = store.by_request(request.id)
            if earlier is not None and earlier.digest != digest:
                raise InvalidInputError(
                    f"request_id {request.id!r} has been used for a different request"
                )
            if earlier is not None and earlier.done:
                return earlier
            latest = earlier or store.latest(request.ref)
            current = latest and await self._tracker.advance(backend, latest)
            # Its sender never heard that it had worked.
            was_unconfirmed = latest is not None and latest.handle is None and not latest.done
            is_news = was_unconfirmed and current is not None and not current.error_code
            if current and (earlier or is_news or not current.done) and current.digest == digest:
                store.save(current, request.id)
                if current.done or current.handle is not None:
                    return current
                return await self._tracker.send(backend, current, check_etag, is_repeat=True)
            if current and not current.done and kind is not OperationKind.DELETE:
                _refuse_beside(current, kind)
            order, now_s = await plan(), self._clock()
            new = Operation(uuid.uuid4().hex, order, digest, now_s, now_s + request.timeout_s)
            if order.changes_nothing:
                done = replace(new, done=True, progress="it is already as asked")
                return store.save(done, request.id)
            stored = store.save(new, request.id)
            sent = await self._tracker.send(backend, stored, check_etag, is_repeat=False)
            if current and not current.done:
                self._tracker.fail(current, StaleError("the cluster was deleted meanwhile"))
            return sent

    def _name_for(self, backend: Backend, request: ClusterRequest, digest: str) -> str:
        """Whoever repeats a request that got no answer cannot know the name that it was given."""
        earlier = self._operations.by_request(request.id) or self._operations.unconfirmed(digest)
        if earlier is not None and earlier.digest == digest:
            return earlier.order.ref.name
        # From the request's id, so that a repeat finds the cluster even if its operation is lost.
        return backend.name_for(request.spec, _digest(request.id)[:10])

    async def _refreshed(self, operation: Operation) -> Operation:
        if operation.done:
            return operation
        ref = operation.order.ref
        # If someone else is at work on it, what is stored is as good as a reading of our own.
        async with self._operations.lock(ref, wait=False) as is_ours:
            stored = self._operations.by_id(operation.id)
            if stored is None or not is_ours:
                return stored or operation
            return await self._tracker.advance(self._backend(ref), stored)

    async def _exists(self, ref: Ref) -> bool:
        try:
            await self._backend(ref).get(ref)
        except NotFoundError:
            return False
        return True

    async def _require_current(self, request: ClusterRequest) -> None:
        cluster = await self._backend(request.ref).get(request.ref)
        if request.etag not in ("", etag_of(cluster)):
            raise StaleError(f"{request.ref.name} has changed since that etag; read it again")

    def _backend(self, ref: Ref) -> Backend:
        if ref.provider not in self._makers:
            raise InvalidInputError(
                f"there is no provider {ref.provider!r}{did_you_mean(ref.provider, self._makers)}; "
                f"there are: {', '.join(self._makers)}"
            )
        if ref.provider not in self._backends:
            self._backends[ref.provider] = self._makers[ref.provider]()
        return self._backends[ref.provider]


def _refuse_beside(current: Operation, kind: OperationKind) -> None:
    doing = {
        OperationKind.CREATE: "created",
        OperationKind.UPDATE: "updated",
        OperationKind.DELETE: "deleted",
    }
    message = f"{current.order.ref.name} is still being {doing[current.order.kind]}"
    if current.handle is None:
        message += ", by a request that the provider has not confirmed"
    if kind is OperationKind.CREATE:
        raise AlreadyExistsError(f"the name is taken: {message}")
    raise RefusedError(f"{message}; wait for that, as with `heliostat cluster get --wait`")
