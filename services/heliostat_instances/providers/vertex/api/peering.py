"""How far a cluster can grow under VPC peering: its addresses are reserved when it is created."""

from collections.abc import Iterator

from heliostat_instances.providers.vertex.api.pools import Resource, pools_of

# Above 32 nodes, another band ends this far below each power of two.
_STEP = 16


def band_top(nodes: int) -> int:
    """The largest size of a cluster that was created with `nodes`. Both include the head."""
    power = 1 << (max(nodes, 1) - 1).bit_length()
    return power - _STEP if 2 * _STEP < nodes <= power - _STEP else power


def creation_warnings(resource: Resource) -> Iterator[str]:
    if not resource.get("network"):
        return
    nodes = _size(resource)
    top = band_top(nodes)
    growth = f"can grow to at most {top}" if top > nodes else f"cannot grow beyond {top}"
    most = sum(pool.bounds[1] if pool.bounds else pool.replicas for pool in pools_of(resource))
    bounds = f", though its autoscaling bounds add up to {most}" if most > top else ""
    yield (
        f"with VPC peering, a cluster created with a size of {nodes} {growth}, head included"
        f"{bounds}; create it at its largest size and shrink it, or use psc_interface_config"
    )


def growth_warnings(before: Resource, after: Resource) -> Iterator[str]:
    """A resource does not tell the size that it was created with, so this cannot be a refusal."""
    top = band_top(_size(before))
    if before.get("network") and _size(after) > top:
        yield (
            f"with VPC peering, Vertex AI will refuse {_size(after)} nodes unless the cluster was "
            f"created with more than {top}, head included"
        )


def _size(resource: Resource) -> int:
    return sum(
        max(pool.replicas, pool.bounds[0] if pool.bounds else 0) for pool in pools_of(resource)
    )
