"""A list of actors or jobs that is not complete is an error, never a smaller set of nodes."""

import types

import grpc
import pytest

from heliostat import errors
from heliostat.api.ray.v1 import gcs_pb2, gcs_service_pb2_grpc
from heliostat.pacing import Pacer
from heliostat.rpc import channel
from heliostat_state.gcs.actors import read_actors_and_drivers
from heliostat_state.gcs.client import GcsClient
from heliostat_state.gcs.tables import Tables

FAILED = {"status": {"code": 5, "message": "storage is down"}}
ACTOR = {"address": {"node_id": b"w" * 28}}


def answer(reply):
    async def handler(request, context):
        return reply

    return handler


@pytest.mark.real_time
@pytest.mark.parametrize(
    ("actors", "jobs", "message"),
    [
        ({"actor_table_data": [ACTOR], "total": 5, "num_filtered": 1}, {}, "left 3 actors out"),
        ({"actor_table_data": [ACTOR] * 100, "total": 100}, {}, "larger than max"),
        (FAILED, {}, "storage is down"),
        ({}, FAILED, "storage is down"),
    ],
    ids=["truncated", "too large", "actors failed", "jobs failed"],
)
async def test_incomplete_answer_is_an_error(monkeypatch, actors, jobs, message):
    monkeypatch.setattr(channel, "_OPTIONS", [("grpc.max_receive_message_length", 1000)])
    gcs = types.SimpleNamespace(
        GetClusterId=answer(gcs_pb2.GetClusterIdReply(cluster_id=b"c" * 28)),
        GetAllActorInfo=answer(gcs_pb2.GetAllActorInfoReply(**actors)),
        GetNamedActorInfo=None,
        GetAllJobInfo=answer(gcs_pb2.GetAllJobInfoReply(**jobs)),
    )
    server = grpc.aio.server()
    gcs_service_pb2_grpc.add_NodeInfoGcsServiceServicer_to_server(gcs, server)
    gcs_service_pb2_grpc.add_ActorInfoGcsServiceServicer_to_server(gcs, server)
    gcs_service_pb2_grpc.add_JobInfoGcsServiceServicer_to_server(gcs, server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        async with GcsClient(f"127.0.0.1:{port}", read_only=True) as client:
            with pytest.raises(errors.HeliostatError, match=message):
                await read_actors_and_drivers(Tables(client), Pacer())
    finally:
        await server.stop(None)
