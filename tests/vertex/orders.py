"""Specs, and the way from a spec to the stand-in."""

from google.protobuf import json_format

from heliostat.api.clusters.v1.vertex_pb2 import VertexCluster
from heliostat.config.parsing.document import Document
from heliostat_instances.clusters.backend import Ref
from heliostat_instances.providers.vertex.spec.reader import read_changes, read_spec
from tests.vertex.standin import LOCATION, PROJECT

REF = Ref("vertex", PROJECT, LOCATION, "demo")
CPU = {"machine_type": "n1-standard-16"}
T4 = {
    "machine_type": "n1-standard-8",
    "accelerator_type": "NVIDIA_TESLA_T4",
    "accelerator_count": 1,
}
L4 = {"machine_type": "g2-standard-24", "accelerator_type": "NVIDIA_L4", "accelerator_count": 2}


def workers(*entries, **settings):
    return {"worker_node_types": list(entries), **settings}


def sized(shape, count):
    return {**shape, "node_count": count}


def bounded(shape, least, most):
    return {**shape, "autoscaling_spec": {"min_replica_count": least, "max_replica_count": most}}


def over_the_api(spec):
    message = json_format.ParseDict(spec, VertexCluster())
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


async def plan_create(backend, data, ref=REF, offline=False):
    spec = read_spec(Document("spec.yaml", data, None))
    return await backend.plan_create(ref, over_the_api(spec.as_api()), offline=offline)


async def plan_update(backend, data, ref=REF):
    changes = read_changes(Document("changes.yaml", data, None))
    return await backend.plan_update(ref, over_the_api(changes.as_api()))


async def create(backend, data, ref=REF):
    order = await plan_create(backend, data, ref)
    await backend.start(order)
    return order


async def update(backend, data, ref=REF):
    order = await plan_update(backend, data, ref)
    await backend.start(order)
    return order
