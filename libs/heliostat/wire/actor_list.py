"""The answer to `ListNodesWithActors` as a value."""

from heliostat.api.state.v1 import state_pb2
from heliostat.model.actor_list import ActorList
from heliostat.model.resources import to_fixed
from heliostat.wire.ray_state import read_bundle


def read_actor_list(answer: state_pb2.ListNodesWithActorsResponse) -> ActorList:
    if answer.incomplete_reason:
        return ActorList(
            nodes_with_owners=frozenset(answer.owner_node_ids),
            is_late=True,
            problem=answer.incomplete_reason,
            is_incomplete=True,
        )
    return ActorList(
        frozenset(answer.node_ids),
        {
            node.node_id: tuple(read_bundle(each, "serve_nodes.replicas") for each in node.replicas)
            for node in answer.serve_nodes
        },
        {
            node.node_id: to_fixed(node.use_besides_serve, "draining_nodes.use_besides_serve")
            for node in answer.draining_nodes
        },
        frozenset(answer.owner_node_ids),
    )
