"""Tells Serve's actors from others, by their names."""

from collections.abc import Iterable

from heliostat.api.ray.v1.gcs_pb2 import ActorTableData

NAMESPACE = "serve"
CONTROLLER_NAME = "SERVE_CONTROLLER_ACTOR"
# The rest of the name is `<application>#<deployment>#<id>`.
REPLICA_PREFIX = "SERVE_REPLICA::"
PROXY_PREFIX = "SERVE_PROXY_ACTOR"


def has_live_controller(actors: Iterable[ActorTableData]) -> bool:
    """Without one, nothing moves the replicas."""
    return any(_is(each, CONTROLLER_NAME) and each.state == each.ALIVE for each in actors)


def is_replica(actor: ActorTableData) -> bool:
    return _is(actor, REPLICA_PREFIX)


def is_proxy(actor: ActorTableData) -> bool:
    return _is(actor, PROXY_PREFIX)


def deployment_of(replica: ActorTableData) -> str:
    return replica.name.rpartition("#")[0]


def _is(actor: ActorTableData, prefix: str) -> bool:
    return actor.is_detached and actor.ray_namespace == NAMESPACE and actor.name.startswith(prefix)
