"""All but the workers' counts is fixed at creation. An update may repeat it, but not differ."""

import json
from collections.abc import Iterator

from heliostat.config.parsing.document import Document
from heliostat_instances.providers.vertex.api.pools import Pool, Resource, pools_of
from heliostat_instances.providers.vertex.clusters.images import versions_of
from heliostat_instances.providers.vertex.clusters.read_back import spec_of
from heliostat_instances.providers.vertex.spec.schema import VertexChanges, VertexNodeType

_VERSIONS = ("ray_version", "python_version")
_SETTINGS = (
    "network",
    "reserved_ip_ranges",
    "service_account",
    "nfs_mounts",
    "labels",
    "enable_metrics_collection",
    "enable_logging",
)


def check_cluster(resource: Resource, location: str, changes: VertexChanges, at: Document) -> None:
    """The network of `changes` is in full, with its project's number."""
    current, given, pools = spec_of(resource, location), changes.given(), pools_of(resource)
    for key in _SETTINGS:
        if key in given:
            _require(given[key], current.get(key), at.part(key))
    if psc := changes.psc_interface_config:
        has = current.get("psc_interface_config", {}).get("network_attachment", "")
        if not has.endswith(f"/{psc.network_attachment}"):
            _require(psc.network_attachment, has, at.part("psc_interface_config"))
    if versions := next(filter(None, (versions_of(pool.image) for pool in pools)), None):
        for key, version in zip(_VERSIONS, versions, strict=True):
            _require(given.get(key, version), version, at.part(key))
    head, here = changes.head_node_type, at.part("head_node_type")
    _require(head.node_count, 1, here.part("node_count"))
    _require(head.pool_id or pools[0].id, pools[0].id, here.part("pool_id"))
    check_node_type(pools[0], head, changes.head_image, here)
    images = {pool.image for pool in pools if pool.workers or not pool.has_head}
    image = changes.custom_images.worker
    # With entries, each is checked for the image that it would get.
    if image and images and not changes.worker_node_types and image not in images:
        _require(image, min(images), at.part("custom_images", "worker"))


def unchecked(resource: Resource, changes: VertexChanges) -> Iterator[str]:
    if not any(versions_of(pool.image) for pool in pools_of(resource)):
        for key in _VERSIONS:
            if key in changes.model_fields_set:
                yield f"{key} is not used, since every pool has a custom image"


def check_node_type(pool: Pool, nodes: VertexNodeType, image: str, at: Document) -> None:
    """`image` is the custom one that the update gives these nodes, if any."""
    given = nodes.given()
    for key, value in {**pool.shape._asdict(), **pool.disk}.items():
        _require(given.get(key, value), value, at.part(key))
    _require(image or pool.image, pool.image, at.part("custom_image"))
    if (bounds := given.get("autoscaling_spec")) is not None:
        if pool.bounds is None:
            cause = f"{pool.id} has a fixed size, and Vertex AI cannot make it autoscale later"
            raise at.error(cause, "autoscaling_spec")
        for key, value in zip(("min_replica_count", "max_replica_count"), pool.bounds, strict=True):
            _require(bounds.get(key, value), value, at.part("autoscaling_spec", key))


def _require(asked: object, current: object, at: Document) -> None:
    if asked != current and (asked or current):
        has = "none" if current in (None, "") else json.dumps(current, ensure_ascii=False)
        raise at.error(
            f"cannot be changed, and the cluster has {has}; Vertex AI can change only the workers' "
            "counts, so leave it out or create another cluster"
        )
