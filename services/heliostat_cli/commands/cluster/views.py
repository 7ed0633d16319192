"""Clusters and operations in words."""

import shlex
from collections.abc import Iterator, Sequence
from importlib import metadata

from rich.console import Group, RenderableType

from heliostat.api.clusters.v1 import clusters_pb2 as pb
from heliostat.api.clusters.v1 import vertex_pb2
from heliostat.model.reason import counted
from heliostat_cli.commands.cluster.options import Where
from heliostat_cli.render.reports import line, table, unbroken

_VERBS = {
    pb.OPERATION_KIND_CREATE: ("Creating", "created"),
    pb.OPERATION_KIND_UPDATE: ("Updating", "updated"),
    pb.OPERATION_KIND_DELETE: ("Deleting", "deleted"),
}


def state_of(cluster: pb.Cluster) -> str:
    if cluster.state not in pb.ClusterState.values()[1:]:
        return "in an unknown state"
    return pb.ClusterState.Name(cluster.state).removeprefix("CLUSTER_STATE_")


def doing(operation: pb.Operation) -> str:
    return f"{_VERBS[operation.kind][0]} {operation.ref.name}"


def how_to_follow(where: Where, operation: pb.Operation) -> str:
    return f"{doing(operation)} goes on. To follow it: {_get(where, operation.ref, '--wait')}"


def question(cluster: pb.Cluster) -> str:
    return f"Delete {cluster.ref.name} ({_place(cluster.ref)}, {_size(cluster)}) and all its work?"


def exports(cluster: pb.Cluster) -> str:
    pairs = sorted(cluster.environment.items())
    return "\n".join(f"export {shlex.quote(name)}={shlex.quote(text)}" for name, text in pairs)


def version_warnings(cluster: pb.Cluster) -> Iterator[str]:
    try:
        ours, theirs = metadata.version("ray"), cluster.vertex.ray_version
    except metadata.PackageNotFoundError:
        return
    if theirs and not f"{ours}.".startswith(f"{theirs}."):
        yield (
            f"the cluster has Ray {theirs} and this machine has {ours}; Ray Client needs the same "
            "version on both sides, while the Jobs API does not"
        )


def operation_view(where: Where, operation: pb.Operation) -> RenderableType:
    name = operation.ref.name
    if not operation.done:
        return unbroken(how_to_follow(where, operation))
    if operation.HasField("error"):
        return line(f"{doing(operation)} failed: {operation.error.message}")
    return line(f"{name} is {_VERBS[operation.kind][1]}.")


def list_view(scope: pb.ClusterRef, clusters: Sequence[pb.Cluster]) -> RenderableType:
    if not clusters:
        return line(f"There are no clusters ({_place(scope)}).")
    rows = ((each.ref.name, state_of(each), _size(each), _created(each)) for each in clusters)
    return table(["NAME", "STATE", "SIZE", "CREATED"], rows)


def cluster_view(where: Where, cluster: pb.Cluster) -> RenderableType:
    name, operation = cluster.ref.name, cluster.operation
    detail = f": {cluster.detail}" if cluster.detail else ""
    parts: list[RenderableType] = [
        line((name, "bold"), f" ({_place(cluster.ref)}) is {state_of(cluster)}{detail}")
    ]
    if operation.HasField("error"):
        parts.append(operation_view(where, operation))
    elif operation.id and not operation.done:
        parts.append(line(f"{doing(operation)}: {operation.progress or 'it has begun'}"))
    parts += ["", _pools(cluster.vertex) if cluster.HasField("vertex") else _limits(cluster), ""]
    parts += [unbroken(f"{key + ':':<18}{text}") for key, text in _facts(cluster) if text]
    if cluster.environment:
        command = f'eval "$({_get(where, cluster.ref, "--env")})"'
        parts += ["", "To point `ray.init()`, `ray status` and `heliostat status` at it:"]
        parts.append(unbroken(f"  {command}"))
    return Group(*parts)


def _facts(cluster: pb.Cluster) -> Iterator[tuple[str, str]]:
    yield "created", _created(cluster)
    yield from sorted(cluster.endpoints.items())
    if not cluster.HasField("vertex"):
        yield "max_workers", str(cluster.process.max_workers)
        return
    spec = cluster.vertex
    yield "ray", spec.ray_version and f"{spec.ray_version} on Python {spec.python_version}"
    yield "network", spec.network or spec.psc_interface_config.network_attachment
    yield "reserved ranges", ", ".join(spec.reserved_ip_ranges)
    yield "service account", spec.service_account
    yield "nfs", ", ".join(f"{m.server}:{m.path} at {m.mount_point}" for m in spec.nfs_mounts)
    yield "labels", ", ".join(f"{key}={text}" for key, text in sorted(spec.labels.items()))
    yield "metrics", "" if spec.enable_metrics_collection else "off"
    yield "logs", "" if spec.enable_logging else "off"


def _pools(spec: vertex_pb2.VertexCluster) -> RenderableType:
    roles = [("head", spec.head_node_type), *(("worker", w) for w in spec.worker_node_types)]
    rows = (
        (
            *(each.pool_id, role, _count(each), each.machine_type),
            f"{each.accelerator_count} x {each.accelerator_type}" if each.accelerator_count else "",
            f"{each.boot_disk_size_gb} GB {each.boot_disk_type}",
            each.custom_image,
        )
        for role, each in roles
    )
    return table(["POOL", "ROLE", ">NODES", "MACHINE", "ACCELERATORS", "DISK", "OWN IMAGE"], rows)


def _count(nodes: vertex_pb2.VertexNodeType) -> str:
    if not nodes.HasField("autoscaling_spec"):
        return str(nodes.node_count)
    bounds = nodes.autoscaling_spec
    return f"{bounds.min_replica_count} to {bounds.max_replica_count}"


def _limits(cluster: pb.Cluster) -> RenderableType:
    limits = sorted(cluster.process.limits.items())
    rows = ((name, str(each.min_workers), str(each.max_workers)) for name, each in limits)
    return table(["NODE TYPE", ">MIN", ">MAX"], rows)


def _size(cluster: pb.Cluster) -> str:
    if not cluster.HasField("vertex"):
        return f"up to {counted(cluster.process.max_workers, 'worker')}"
    workers = cluster.vertex.worker_node_types
    most = sum(each.autoscaling_spec.max_replica_count or each.node_count for each in workers)
    scales = any(each.HasField("autoscaling_spec") for each in workers)
    return "up to " * scales + counted(most, "worker")


def _created(cluster: pb.Cluster) -> str:
    if not cluster.HasField("create_time"):
        return ""
    return cluster.create_time.ToDatetime().strftime("%Y-%m-%d %H:%M UTC")


def _place(ref: pb.ClusterRef) -> str:
    return f"Vertex AI, {ref.project}, {ref.location}" if ref.project else "local"


def _get(where: Where, ref: pb.ClusterRef, flag: str) -> str:
    words = ["heliostat", "cluster", "get", ref.name, flag]
    if ref.project:
        words += ["--project", ref.project, "--location", ref.location]
    if where.address is not None:
        words += ["--address", where.address]
    elif where.state_dir is not None:
        words += ["--state-dir", str(where.state_dir.absolute())]
    return shlex.join(words)
