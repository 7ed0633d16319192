"""From the changes that a user asks for to the pools' new replica counts.

Google's `vertex_ray` matches pools by position, so a count can reach the wrong pool. Here an entry
names its pool by id, or by machine type and accelerators. That module also drops new autoscaling
bounds, and for a count of 0 removes other workers or does nothing. Both are refused here.
"""

from collections.abc import Sequence

from heliostat.config.parsing.document import Document, did_you_mean, shown
from heliostat_instances.providers.vertex.api.pools import Pool, Resource, pools_of
from heliostat_instances.providers.vertex.clusters import immutable_fields
from heliostat_instances.providers.vertex.spec.schema import Shape, VertexChanges, VertexNodeType


def new_replicas(resource: Resource, changes: VertexChanges, at: Document) -> dict[str, int]:
    """By pool id, for the pools whose size changes."""
    pools = pools_of(resource)
    entries: dict[str, list[VertexNodeType]] = {}
    for index, workers in enumerate(changes.worker_node_types):
        here = at.part("worker_node_types", index)
        pool = _addressed(pools, workers, here)
        if pool.id in entries and not pool.has_head:
            raise here.error(f"the pool {pool.id} is named twice; give it one entry")
        immutable_fields.check_node_type(pool, workers, changes.image_of(workers), here)
        _check_count(pool, workers, here.part("node_count"))
        entries.setdefault(pool.id, []).append(workers)
    replicas = {}
    for pool in pools:
        asked = entries.get(pool.id, [])
        if pool.bounds is None and any("node_count" in each.model_fields_set for each in asked):
            # Beside one that has a count, an entry without one stands for 1, as it did at creation.
            count = pool.has_head + sum(each.node_count for each in asked)
            if count != pool.replicas:
                replicas[pool.id] = count
    _check_head_only(pools, replicas, changes, at)
    return replicas


def _addressed(pools: Sequence[Pool], workers: VertexNodeType, at: Document) -> Pool:
    if workers.pool_id:
        found = [pool for pool in pools if pool.id == workers.pool_id]
        wanted = shown(workers.pool_id) + did_you_mean(workers.pool_id, (p.id for p in pools))
    else:
        # First as a create file would mean it, with the defaults; then by what is given alone.
        given = {key: value for key, value in workers.given().items() if key in Shape._fields}
        found = [pool for pool in pools if pool.shape == workers.shape] or [
            pool for pool in pools if pool.shape._replace(**given) == pool.shape
        ]
        wanted = "with " + ", ".join(f"{key} {value}" for key, value in given.items())
    if not found:
        raise at.error(
            f"there is no pool {wanted}, and Vertex AI cannot add or reshape one; there are: "
            f"{_listed(pools)}"
        )
    if len(found) > 1:
        raise at.error(f"this fits several pools, so give its pool_id: {_listed(found)}")
    return found[0]


def _listed(pools: Sequence[Pool]) -> str:
    return ", ".join(f"{pool.id} ({pool.shape})" for pool in pools)


def _check_count(pool: Pool, workers: VertexNodeType, at: Document) -> None:
    if "node_count" not in workers.model_fields_set:
        return
    if pool.bounds is not None:
        # Google's module writes its default of 1 beside any bounds.
        if workers.autoscaling_spec is None or workers.node_count != 1:
            least, most = pool.bounds
            raise at.error(
                f"Vertex AI scales {pool.id} itself, from {least} to {most}; leave its count out"
            )
    elif workers.node_count == 0 and pool.replicas and not pool.has_head:
        raise at.error(
            f"Vertex AI cannot shrink {pool.id} below 1; only the head's pool can have 0 workers"
        )


def _check_head_only(
    pools: Sequence[Pool], replicas: dict[str, int], changes: VertexChanges, at: Document
) -> None:
    """It may describe the cluster before the change or after it, but changes nothing itself."""
    head = pools[0]
    sizes = (head.replicas, replicas.get(head.id, head.replicas))
    states = {len(pools) == 1 and head.bounds is None and size <= 1 for size in sizes}
    asked = changes.as_api().get("head_only")
    if asked is not None and asked not in states:
        fact = "has workers" if asked else "has no workers"
        raise at.error(
            f"the cluster {fact}; to change that, give a node_count for the pool {head.id}",
            "head_only",
        )
