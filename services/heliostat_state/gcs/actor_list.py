"""Answers `ListNodesWithActors`."""

import time

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.state.v1 import state_pb2 as state_pb
from heliostat.model.resources import to_floats
from heliostat.pacing import Pacer
from heliostat.ray_versions import serve_moves_replicas
from heliostat.wire.bundles import write_bundle
from heliostat.wire.ray_state import read_node
from heliostat_state.gcs.actors import read_actors_and_drivers
from heliostat_state.gcs.mirror import Mirror
from heliostat_state.gcs.serve.draining import use_besides_serve
from heliostat_state.gcs.serve.movable import movable_replicas
from heliostat_state.gcs.serve.names import has_live_controller
from heliostat_state.gcs.tables import Tables


async def list_nodes_with_actors(
    tables: Tables, mirror: Mirror, request: state_pb.ListNodesWithActorsRequest
) -> state_pb.ListNodesWithActorsResponse:
    pacer = Pacer(unhurried=request.unhurried)
    draining = {
        each.node_id: read_node(each, 0.0, "a draining node", [])
        async for each in pacer.each(mirror.nodes())
        if each.status == ray_pb.DRAINING
    }
    client = tables.client
    listed = await read_actors_and_drivers(
        tables, pacer, accept_incomplete=request.accept_incomplete
    )
    answer = state_pb.ListNodesWithActorsResponse(
        node_ids=sorted(x.hex() for x in listed.nodes()),
        owner_node_ids=sorted(x.hex() for x in listed.owners),
        incomplete_reason=listed.incomplete_reason,
    )
    if listed.incomplete_reason or not (
        has_live_controller(listed.of_serve) and serve_moves_replicas(await client.ray_version())
    ):
        return answer
    movable = await movable_replicas(client, listed, mirror.node, time.time())
    for node_id, replicas in sorted(movable.items()):
        answer.serve_nodes.add(node_id=node_id.hex(), replicas=map(write_bundle, replicas))
    for node_id, use in sorted(use_besides_serve(draining, listed.of_serve).items()):
        answer.draining_nodes.add(node_id=node_id.hex(), use_besides_serve=to_floats(use))
    return answer
