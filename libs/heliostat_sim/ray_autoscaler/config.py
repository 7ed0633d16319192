"""A cluster's spec as the config of Ray's autoscaler."""

from typing import Any

from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig

from heliostat.errors import InvalidInputError
from heliostat.model.resources import to_floats
from heliostat.model.spec import ClusterSpec, NodeType


def ray_config(spec: ClusterSpec) -> Any:
    """Raises `InvalidInputError` for a spec that Ray refuses, or that is not modelled for it."""
    if spec.head_node_type not in spec.node_types:
        raise InvalidInputError("Ray's autoscaler needs the head's node type in the config")
    if spec.traits.removes_by_count:
        raise InvalidInputError(
            f"{spec.traits.title} picks which nodes to remove, which is not modelled for Ray"
        )
    for name, each in spec.node_types.items():
        if each.hosts_per_replica > 1:
            raise InvalidInputError(
                f"node type {name!r} has multi-host replicas, which are not modelled for Ray"
            )
    try:
        return AutoscalingConfig(_document(spec), skip_content_hash=True)
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise InvalidInputError(f"Ray's autoscaler refuses the config: {cause}") from error


def _document(spec: ClusterSpec) -> dict[str, Any]:
    """In the form that Ray derives from a RayCluster."""
    return {
        "cluster_name": spec.name,
        "provider": {"type": "kuberay", "disable_node_updaters": True},
        "auth": {},
        "cluster_synced_files": [],
        "head_node_type": spec.head_node_type,
        "max_workers": spec.max_workers,
        "upscaling_speed": spec.upscaling_speed,
        "idle_timeout_minutes": spec.idle_timeout_s / 60,
        "available_node_types": {name: _type(spec, each) for name, each in spec.node_types.items()},
    }


def _type(spec: ClusterSpec, node_type: NodeType) -> dict[str, Any]:
    return {
        "node_config": {},
        "resources": to_floats(node_type.resources),
        "labels": dict(node_type.labels),
        "min_workers": node_type.min_workers,
        "max_workers": node_type.max_workers,
        "idle_timeout_s": spec.idle_timeout_of(node_type.name),
        "priority": node_type.priority,
    }
