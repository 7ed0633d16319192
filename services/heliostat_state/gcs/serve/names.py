"""Tells Serve's actors from others, by their names."""

from collections.abc import Iterable

from heliostat.api.ray.v1.gcs_pb2 import ActorTableData

NAMESPACE = "serve"
CONTROLLER_NAME = "SERVE_CONTROLLER_ACTOR"
# The rest of the name is `<application>#<deployment>#<id>`.
REPLICA_PREFIX = "SERVE_REPLICA::"
PROXY_PREFIX = "SERVE_PROXY_ACTOR"
# Of the placement group that a gang of replicas shares. A replica's own group has its name.
GANG_PREFIX = "SERVE_GANG::"


def has_live_controller(actors: Iterable[ActorTableData]) -> bool:
    """Without one, nothing moves the replicas."""
    return any(_is(each, CONTROLLER_NAME) and each.state == each.ALIVE for each in actors)


def is_replica(actor: ActorTableData) -> bool:
    return _is(actor, REPLICA_PREFIX)


def is_proxy(actor: ActorTableData) -> bool:
    return _is(actor, PROXY_PREFIX)


def is_serves_own(actor: ActorTableData) -> bool:
    """Its controller, a proxy, or the prefix tree that routes the requests to an LLM."""
    return _is(actor, CONTROLLER_NAME) or is_proxy(actor) or actor.class_name == "PrefixTreeActor"


def deployment_of(replica: ActorTableData) -> str:
    return replica.name.rpartition("#")[0]


def app_and_deployment(replica_name: str) -> tuple[str, str]:
    without_id = replica_name.removeprefix(REPLICA_PREFIX).rpartition("#")[0]
    app, _, deployment = without_id.rpartition("#")
    return app, deployment


def _is(actor: ActorTableData, prefix: str) -> bool:
    return actor.is_detached and actor.ray_namespace == NAMESPACE and actor.name.startswith(prefix)
