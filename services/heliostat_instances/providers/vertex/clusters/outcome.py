"""What a resource shows of an order, where Vertex AI's operation is lost or says too little.

`resource` is None if there is none.
"""

from typing import Any

from heliostat.errors import HeliostatError, NotFoundError, StaleError
from heliostat_instances.clusters.backend import (
    ClusterChange,
    OperationKind,
    OperationProgress,
    State,
)
from heliostat_instances.providers.vertex.api.failures import status_error
from heliostat_instances.providers.vertex.api.pools import Resource, replica_counts
from heliostat_instances.providers.vertex.clusters.read_back import spec_of, state_of

_HAS_RUN = (State.RUNNING, State.UPDATING, State.REBOOTING)


def shows(order: ClusterChange, resource: Resource | None) -> bool:
    if resource is None:
        return order.kind is OperationKind.DELETE
    state = state_of(resource)
    if order.kind is OperationKind.DELETE:
        return state is State.STOPPING
    if order.kind is OperationKind.UPDATE:
        # New counts may show only at the end. If the update is another's, `progress` finds out.
        return state is State.UPDATING or _has_counts(order, resource)
    ordered, location = order.request["persistent_resource"], order.ref.location
    return _identity(resource, location) == _identity(ordered, location)


def progress(order: ClusterChange, resource: Resource | None) -> OperationProgress:
    name = order.ref.name
    if resource is None:
        if order.kind is OperationKind.DELETE:
            return OperationProgress(done=True)
        return _failed(NotFoundError(f"{name} no longer exists on Vertex AI"))
    state = state_of(resource)
    waiting = OperationProgress(f"Vertex AI reports it as {state.name}")
    if order.kind is OperationKind.DELETE and state is State.STOPPING:
        return waiting
    if state is State.ERROR or (state is State.STOPPING and resource.get("error")):
        error = resource.get("error", {})
        words = error.get("message") or f"{name} is in the state {state.name}"
        return _failed(status_error(error.get("code", 0), words))
    if order.kind is OperationKind.DELETE:
        return _failed(StaleError(f"{name} is {state.name} and not being deleted; delete it again"))
    if state is State.STOPPING:
        return _failed(StaleError(f"{name} is being deleted"))
    if order.kind is OperationKind.CREATE:
        return OperationProgress(done=True) if state in _HAS_RUN else waiting
    if state is not State.RUNNING:
        return waiting
    if _has_counts(order, resource):
        return OperationProgress(done=True)
    return _failed(
        StaleError(f"{name} does not have the counts asked for: the update failed or was overtaken")
    )


def _failed(error: HeliostatError) -> OperationProgress:
    return OperationProgress(done=True, error=error)


def _has_counts(order: ClusterChange, resource: Resource) -> bool:
    return order.changes.items() <= replica_counts(resource).items()


def _identity(resource: Resource, location: str) -> dict[str, Any]:
    spec = spec_of(resource, location)
    # An attachment has a short name and a full one.
    attachment = spec.get("psc_interface_config", {}).get("network_attachment", "")
    return {**spec, "psc_interface_config": attachment.rpartition("/")[2]}
