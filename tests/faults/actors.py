"""The model's actors, as the GCS lists them."""

import time

from heliostat.api.ray.v1.gcs_pb2 import ActorTableData
from heliostat.model.resources import to_floats
from heliostat_sim.ray.jobs import JobKind
from heliostat_state.gcs.serve.names import CONTROLLER_NAME, NAMESPACE, REPLICA_PREFIX

_OF_SERVE = {"state": ActorTableData.ALIVE, "is_detached": True, "ray_namespace": NAMESPACE}


def live_actors(ray):
    """Serve runs once a replica has been submitted. A group's bundles are taken to hold actors."""
    if any(job.work.kind is JobKind.REPLICA for job in ray.jobs):
        yield ActorTableData(name=CONTROLLER_NAME, **_OF_SERVE)
    for node in ray.nodes.values():
        address = {"node_id": bytes.fromhex(node.id)}
        for job, _ in node.grants:
            if job.work.kind is JobKind.REPLICA:
                yield _replica(job, address)
            elif job.work.kind is not JobKind.TASK:
                yield ActorTableData(state=ActorTableData.ALIVE, address=address)


def _replica(job, address):
    """Replicas of one size are one deployment. Only a successor looks as if it were starting."""
    [bundle] = job.work.bundles
    return ActorTableData(
        name=f"{REPLICA_PREFIX}app#{bundle}#{job.number}{'+' * bool(job.succeeds)}",
        address=address,
        start_time=int(time.time() * 1000) if job.succeeds else 0,
        required_resources=to_floats(dict(bundle.shape)),
        **_OF_SERVE,
    )
