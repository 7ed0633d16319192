"""From a persistent resource to a cluster, with a spec that would create it again."""

import re
from datetime import datetime
from typing import Any

from heliostat_instances.clusters.backend import ManagedCluster, Ref, State
from heliostat_instances.providers.vertex.api.pools import Pool, Resource, pools_of, ray_spec_of
from heliostat_instances.providers.vertex.clusters.images import (
    DEFAULT_VERSIONS,
    Versions,
    stock_image,
    versions_of,
)

_ENDPOINTS = {
    "dashboard": "RAY_DASHBOARD_URI",
    "client": "RAY_CLIENT_ENDPOINT",
    "head_ip": "RAY_HEAD_NODE_INTERNAL_IP",
}
# Whoever uses the dashboard sends it a bearer token.
_TRUSTED_DASHBOARD = re.compile(
    r"([a-z0-9-]{1,63}\.)+aiplatform-training\.googleusercontent\.com", re.ASCII | re.IGNORECASE
)


def cluster_of(ref: Ref, resource: Resource) -> ManagedCluster:
    uris = resource.get("resource_runtime", {}).get("access_uris", {})
    endpoints = {name: uris[key] for name, key in _ENDPOINTS.items() if uris.get(key)}
    warnings = []
    if "dashboard" in endpoints and not _TRUSTED_DASHBOARD.fullmatch(endpoints["dashboard"]):
        del endpoints["dashboard"]
        warnings.append("the dashboard's address is left out, since it is not a host of Vertex AI")
    if pools_of(resource)[0].bounds:
        warnings.append("the head's pool autoscales, and its bounds may count the head")
    created = resource.get("create_time")
    return ManagedCluster(
        ref=ref,
        state=state_of(resource),
        spec=spec_of(resource, ref.location),
        detail=resource.get("error", {}).get("message", ""),
        create_time_s=datetime.fromisoformat(created).timestamp() if created else None,
        endpoints=endpoints,
        warnings=tuple(warnings),
    )


def state_of(resource: Resource) -> State:
    return State.__members__.get(resource.get("state", ""), State.UNKNOWN)


def spec_of(resource: Resource, location: str) -> dict[str, Any]:
    """The API's `VertexCluster` as JSON data."""
    pools, ray = pools_of(resource), ray_spec_of(resource)
    versions = versions_of(pools[0].image)
    implied = versions or DEFAULT_VERSIONS
    workers = [
        _node_type(pool, location, implied) | _size(pool)
        for pool in pools
        if pool.workers or pool.bounds or not pool.has_head
    ]
    account = resource["resource_runtime_spec"].get("service_account_spec", {})
    attachment = resource.get("psc_interface_config", {}).get("network_attachment")
    optional = {
        "worker_node_types": workers,
        "ray_version": versions and versions.ray,
        "python_version": versions and versions.python,
        "network": resource.get("network"),
        "reserved_ip_ranges": resource.get("reserved_ip_ranges"),
        "psc_interface_config": attachment and {"network_attachment": attachment},
        "service_account": account.get("service_account"),
        "nfs_mounts": [
            {key: mount.get(key, "") for key in ("server", "path", "mount_point")}
            for mount in ray.get("nfs_mounts", ())
        ],
        "labels": resource.get("labels"),
    }
    return {
        "head_node_type": _node_type(pools[0], location, implied) | {"node_count": 1},
        **{key: value for key, value in optional.items() if value},
        "head_only": not workers,
        "enable_metrics_collection": not ray.get("ray_metric_spec", {}).get("disabled"),
        "enable_logging": not ray.get("ray_logs_spec", {}).get("disabled"),
    }


def _node_type(pool: Pool, location: str, versions: Versions) -> dict[str, Any]:
    """Even a stock image is named, if it is not the one that the rest of the spec would give."""
    is_implied = pool.image == stock_image(location, versions, pool.shape.accelerator_type)
    fields = {
        **pool.shape._asdict(),
        "boot_disk_type": pool.disk.get("boot_disk_type"),
        "boot_disk_size_gb": pool.disk.get("boot_disk_size_gb"),
        "custom_image": "" if is_implied else pool.image,
        "pool_id": pool.id,
    }
    return {key: value for key, value in fields.items() if value}


def _size(pool: Pool) -> dict[str, Any]:
    if pool.bounds is None:
        return {"node_count": pool.workers}
    least, most = pool.bounds
    return {"autoscaling_spec": {"min_replica_count": least, "max_replica_count": most}}
