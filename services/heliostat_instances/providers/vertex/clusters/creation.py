"""From a spec that has been checked to Google's `CreatePersistentResourceRequest`."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from heliostat_instances.clusters.backend import Ref
from heliostat_instances.providers.vertex.api.names import parent_name
from heliostat_instances.providers.vertex.clusters.images import Versions, stock_image, versions_of
from heliostat_instances.providers.vertex.spec.schema import VertexNodeType, VertexSpec

HEAD_POOL = "head-node"


def create_request(ref: Ref, spec: VertexSpec, network: str) -> dict[str, Any]:
    """`network` is the spec's in full."""
    head = spec.head_node_type
    merged = sum(each.node_count for each in spec.workers if spec.joins_head(each))
    pools = [_pool(HEAD_POOL, head, 1 + merged)]
    images = {HEAD_POOL: spec.head_image or _stock(ref, spec, head)}
    for pool_id, workers in _own_pools(spec).items():
        pools.append(_pool(pool_id, workers, workers.node_count))
        images[pool_id] = spec.image_of(workers) or _stock(ref, spec, workers)
    resource = _present(
        resource_pools=pools,
        labels=spec.labels,
        network=network,
        psc_interface_config=spec.psc_interface_config and spec.psc_interface_config.given(),
        resource_runtime_spec=_runtime(spec, images),
        reserved_ip_ranges=spec.reserved_ip_ranges,
    )
    return {
        "parent": parent_name(ref.project, ref.location),
        "persistent_resource": resource,
        "persistent_resource_id": ref.name,
    }


def spec_warnings(spec: VertexSpec) -> Iterator[str]:
    pools = _own_pools(spec)
    scaling = [pool_id for pool_id, each in pools.items() if each.autoscaling_spec]
    if scaling and len(scaling) < len(spec.workers):
        yield (
            "some workers autoscale and others have a fixed count; Google's guide asks for an "
            "autoscaling_spec on every worker pool"
        )
    for pool_id in scaling:
        if (count := pools[pool_id].node_count) > 1:
            yield f"{pool_id} autoscales, so its node_count of {count} is not used"
    for shape, times in Counter(each.shape for each in pools.values()).items():
        if times > 1:
            yield f"{times} pools are {shape}, so an update must name them by pool_id"
    if spec.reserved_ip_ranges and not spec.network:
        yield "reserved_ip_ranges are ranges of a peered VPC, and no network is given"
    if not spec.uses_stock_images:
        yield from _unused_versions(spec)


def _unused_versions(spec: VertexSpec) -> Iterator[str]:
    given, heads = spec.given(), versions_of(spec.head_image) or ("", "")
    for key, version in zip(("ray_version", "python_version"), heads, strict=True):
        if given.get(key, version) != version:
            yield f"{key} is not used, since every pool has a custom image"


def _own_pools(spec: VertexSpec) -> dict[str, VertexNodeType]:
    """Numbered by their place in the spec, as Google's module does, so numbers can be skipped."""
    places = enumerate(spec.workers, start=1)
    return {f"worker-pool{place}": each for place, each in places if not spec.joins_head(each)}


def _stock(ref: Ref, spec: VertexSpec, nodes: VertexNodeType) -> str:
    versions = Versions(spec.ray_version, spec.python)
    return stock_image(ref.location, versions, nodes.accelerator_type)


def _pool(pool_id: str, nodes: VertexNodeType, replicas: int) -> dict[str, Any]:
    bounds = nodes.autoscaling_spec
    return _present(
        id=pool_id,
        machine_spec=_present(**nodes.shape._asdict()),
        replica_count=None if bounds else str(replicas),
        disk_spec=nodes.model_dump(include={"boot_disk_type", "boot_disk_size_gb"}),
        autoscaling_spec=bounds and {key: str(count) for key, count in bounds},
    )


def _runtime(spec: VertexSpec, images: dict[str, str]) -> dict[str, Any]:
    ray = {
        "resource_pool_images": images,
        "ray_metric_spec": _present(disabled=not spec.enable_metrics_collection),
        "ray_logs_spec": _present(disabled=not spec.enable_logging),
        **_present(nfs_mounts=[each.given() for each in spec.nfs_mounts]),
    }
    account = {"enable_custom_service_account": True, "service_account": spec.service_account}
    return _present(ray_spec=ray, service_account_spec=spec.service_account and account)


def _present(**fields: object) -> dict[str, Any]:
    """Proto JSON leaves out what is empty."""
    return {key: value for key, value in fields.items() if value}
