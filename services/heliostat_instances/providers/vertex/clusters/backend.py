"""The cluster service's backend for Vertex AI."""

from heliostat.config.parsing.document import Document
from heliostat.errors import NotFoundError, PermissionDeniedError, RefusedError
from heliostat_instances.clusters.backend import (
    ClusterChange,
    ManagedCluster,
    OperationKind,
    OperationProgress,
    Ref,
    Spec,
    State,
)
from heliostat_instances.providers.vertex.api import peering
from heliostat_instances.providers.vertex.api.gateway import Gateway, OperationStatus
from heliostat_instances.providers.vertex.api.names import parent_name, resource_name
from heliostat_instances.providers.vertex.api.pools import (
    Resource,
    is_ray_cluster,
    replica_counts,
    resize_request,
)
from heliostat_instances.providers.vertex.clusters import immutable_fields, outcome
from heliostat_instances.providers.vertex.clusters.creation import create_request, spec_warnings
from heliostat_instances.providers.vertex.clusters.read_back import cluster_of, state_of
from heliostat_instances.providers.vertex.clusters.resizing import new_replicas
from heliostat_instances.providers.vertex.spec.offers import NETWORK
from heliostat_instances.providers.vertex.spec.reader import read_changes, read_spec


class VertexBackend:
    def __init__(self) -> None:
        self._gateways: dict[str, Gateway] = {}

    def name_for(self, spec: Spec, unique: str) -> str:
        return f"ray-cluster-{unique}"

    async def get(self, ref: Ref) -> ManagedCluster:
        return cluster_of(ref, await self._resource(ref))

    async def list(self, scope: Ref, size: int, token: str) -> tuple[list[ManagedCluster], str]:
        parent = parent_name(scope.project, scope.location)
        resources, next_token = await self._gateway(scope).list(parent, size, token)
        clusters = [
            cluster_of(scope._replace(name=each["name"].rpartition("/")[2]), each)
            for each in resources
            if is_ray_cluster(each)
        ]
        return clusters, next_token

    async def plan_create(self, ref: Ref, spec: Spec, *, offline: bool) -> ClusterChange:
        _name(ref)
        checked = read_spec(_document(spec))
        warnings = [*spec_warnings(checked)]
        network = await self._network(ref, checked.network, offline=offline)
        if network and not (project := network.split("/")[1]).isdigit():
            warnings.append(
                f"the network needs the number of {project}; the real call looks it up and puts "
                "it in place of the id"
            )
        request = create_request(ref, checked, network)
        warnings += peering.creation_warnings(request["persistent_resource"])
        return ClusterChange(OperationKind.CREATE, ref, request, tuple(warnings))

    async def plan_update(self, ref: Ref, changes: Spec) -> ClusterChange:
        document = _document(changes)
        asked = read_changes(document)
        resource = await self._resource(ref)
        if asked.network:
            network = await self._network(ref, asked.network, offline=False)
            asked = asked.model_copy(update={"network": network})
        replicas = new_replicas(resource, asked, document)
        immutable_fields.check_cluster(resource, ref.location, asked, document)
        _require_running(ref, resource)
        request = resize_request(resource, replicas)
        warnings = (
            *immutable_fields.unchecked(resource, asked),
            *peering.growth_warnings(resource, request["persistent_resource"]),
            *(
                f"Vertex AI picks which nodes of {pool} go, whatever runs on them"
                for pool, had in replica_counts(resource).items()
                if replicas.get(pool, had) < had
            ),
        )
        return ClusterChange(OperationKind.UPDATE, ref, request, warnings, not replicas, replicas)

    async def start(self, order: ClusterChange) -> str:
        name, gateway = _name(order.ref), self._gateway(order.ref)
        if order.kind is OperationKind.CREATE:
            return await gateway.create(order.request)
        if order.kind is OperationKind.DELETE:
            try:
                return await gateway.delete(name)
            except RefusedError:
                if await self.has_arrived(order):
                    return ""
                raise
        resource = await self._resource(order.ref)
        # An update carries every pool's count, and someone else may have changed the others'.
        _require_running(order.ref, resource)
        return await gateway.update(resize_request(resource, order.changes))

    async def has_arrived(self, order: ClusterChange) -> bool:
        return outcome.shows(order, await self._resource_if_any(order.ref))

    async def poll(self, order: ClusterChange, handle: str) -> OperationProgress:
        status = await self._status(order.ref, handle)
        if status is None:
            return outcome.progress(order, await self._resource_if_any(order.ref))
        if order.kind is OperationKind.DELETE and status.done:
            if await self._resource_if_any(order.ref) is None:
                return OperationProgress(done=True)
            if status.error is None:
                return OperationProgress(
                    "Vertex AI has ended the operation, but still has the cluster"
                )
        if order.kind is OperationKind.CREATE and status.done and status.error is None:
            return outcome.progress(order, await self._resource_if_any(order.ref))
        return OperationProgress(status.progress, status.done, status.error)

    async def close(self) -> None:
        while self._gateways:
            await self._gateways.popitem()[1].close()

    def _gateway(self, ref: Ref) -> Gateway:
        if ref.location not in self._gateways:
            self._gateways[ref.location] = Gateway(ref.location)
        return self._gateways[ref.location]

    async def _resource(self, ref: Ref) -> Resource:
        name = _name(ref)
        resource = await self._gateway(ref).get(name)
        if not is_ray_cluster(resource):
            raise NotFoundError(f"{ref.name} is a persistent resource, but not a Ray cluster")
        return resource

    async def _resource_if_any(self, ref: Ref) -> Resource | None:
        try:
            return await self._resource(ref)
        except NotFoundError:
            return None

    async def _status(self, ref: Ref, handle: str) -> OperationStatus | None:
        """None if its name was lost, or Vertex AI has forgotten it or does not let us read it."""
        try:
            return await self._gateway(ref).poll(handle) if handle else None
        except (NotFoundError, PermissionDeniedError):
            return None

    async def _network(self, ref: Ref, network: str, *, offline: bool) -> str:
        """In full, and unless `offline` with its project's number. Empty if there is none."""
        if not (found := NETWORK.fullmatch(network)):
            return ""
        project = found["project"] or ref.project
        if not offline:
            project = await self._gateway(ref).project_number(project)
        return f"projects/{project}/global/networks/{found['name']}"


def _name(ref: Ref) -> str:
    """It also checks `ref`."""
    return resource_name(ref.project, ref.location, ref.name)


def _require_running(ref: Ref, resource: Resource) -> None:
    """In any other state the counts that were read, and would be sent back, may be out of date."""
    if (state := state_of(resource)) is not State.RUNNING:
        raise RefusedError(f"{ref.name} is {state.name}, and can be resized only when RUNNING")


def _document(spec: Spec) -> Document:
    return Document("the request", dict(spec), None)
