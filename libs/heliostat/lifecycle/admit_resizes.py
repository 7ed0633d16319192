"""Checks the resizes of a plan, whoever made it."""

from collections.abc import Iterable, Mapping

from heliostat.errors import NotFoundError, RefusedError
from heliostat.model.fleet import Fleet, InstanceState
from heliostat.model.resize import ResizeState
from heliostat.model.spec import ClusterSpec


def admit_resizes(
    fleet: Fleet,
    spec: ClusterSpec,
    known: Mapping[str, ResizeState],
    instance_ids: Iterable[str],
    *,
    allow_partial: bool,
) -> dict[str, ResizeState]:
    """The resizes to begin. With `allow_partial`, one that is not allowed is left out."""
    admitted = {}
    for key in instance_ids:
        try:
            admitted[key] = _admit(fleet, spec, known.get(key), key)
        except (NotFoundError, RefusedError):
            if not allow_partial:
                raise
    return admitted


def _admit(fleet: Fleet, spec: ClusterSpec, known: ResizeState | None, key: str) -> ResizeState:
    if (instance := fleet.instances.get(key)) is None:
        raise NotFoundError(f"there is no instance {key!r} to resize")
    node_type = spec.node_types.get(instance.node_type)
    if node_type is None or node_type.resize is None:
        raise RefusedError(f"the config does not let nodes of {instance.node_type} grow in place")
    if instance.state is not InstanceState.RUNNING:
        raise RefusedError(f"{key} cannot be resized, since it is {instance.state.name}")
    if known is not None:
        raise RefusedError(f"{key} cannot be resized: {known.obstacle or 'it is already growing'}")
    return ResizeState(instance.node_type, node_type.resize.largest)
