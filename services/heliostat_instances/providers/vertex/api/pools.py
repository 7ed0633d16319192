"""The pools of a persistent resource, which is given as proto JSON with proto field names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from heliostat_instances.providers.vertex.spec.schema import Shape

Resource = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Pool:
    id: str
    shape: Shape
    replicas: int
    """With the head, if it is here."""
    bounds: tuple[int, int] | None
    """Those of Vertex AI's own autoscaler."""
    disk: Mapping[str, Any]
    image: str
    has_head: bool

    @property
    def workers(self) -> int:
        return max(self.replicas - self.has_head, 0)


def ray_spec_of(resource: Resource) -> Mapping[str, Any]:
    found: Mapping[str, Any] = resource.get("resource_runtime_spec", {}).get("ray_spec", {})
    return found


def is_ray_cluster(resource: Resource) -> bool:
    has_ray = "ray_spec" in resource.get("resource_runtime_spec", {})
    return has_ray and bool(resource.get("resource_pools"))


def head_pool_id(resource: Resource) -> str:
    ids: list[str] = [pool.get("id", "") for pool in resource["resource_pools"]]
    named = ray_spec_of(resource).get("head_node_resource_pool_id")
    return next((each for each in ids if each == named), ids[0])


def pools_of(resource: Resource) -> list[Pool]:
    """The head's comes first."""
    ray, head = ray_spec_of(resource), head_pool_id(resource)
    pools = (_pool(each, ray, head) for each in resource["resource_pools"])
    return sorted(pools, key=lambda pool: not pool.has_head)


def replica_counts(resource: Resource) -> dict[str, int]:
    """Of the pools that do not autoscale."""
    return {pool.id: pool.replicas for pool in pools_of(resource) if pool.bounds is None}


def resize_request(resource: Resource, replicas: Mapping[str, int]) -> dict[str, Any]:
    """`replicas` is by pool id, and counts the head. Other pools stay as they are."""
    pools = [
        {**pool, "replica_count": str(replicas[pool_id])}
        if (pool_id := pool.get("id", "")) in replicas
        else pool
        for pool in resource["resource_pools"]
    ]
    return {
        "persistent_resource": {**resource, "resource_pools": pools},
        "update_mask": "resourcePools.replicaCount",
    }


def _pool(data: Mapping[str, Any], ray: Mapping[str, Any], head: str) -> Pool:
    pool_id, machine = data.get("id", ""), data.get("machine_spec", {})
    bounds = None
    if scaling := data.get("autoscaling_spec"):
        bounds = int(scaling.get("min_replica_count", 0)), int(scaling.get("max_replica_count", 0))
    return Pool(
        id=pool_id,
        shape=Shape(
            machine.get("machine_type", ""),
            # It is a number if Google's client is older than the accelerator.
            str(machine.get("accelerator_type", "")),
            machine.get("accelerator_count", 0),
        ),
        replicas=int(data.get("replica_count", 0)),
        bounds=bounds,
        disk=data.get("disk_spec", {}),
        image=ray.get("resource_pool_images", {}).get(pool_id) or ray.get("image_uri", ""),
        has_head=pool_id == head,
    )
