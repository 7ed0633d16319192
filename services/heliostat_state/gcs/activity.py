"""Answers `GetActivity`: whether anyone is using the cluster.

Ray's own autoscaler asks only whether a driver is connected. But a Serve app or a detached actor
outlives its driver, and a submitted job has none while its runtime environment is being installed.
A Ray Client session counts as a driver. `request_resources` does not count: it too outlives its
driver, and a forgotten one is just what idle termination is for.
"""

import hashlib
from collections.abc import Iterator

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.ray.v1.gcs_pb2 import ActorTableData
from heliostat.api.state.v1 import state_pb2 as state_pb
from heliostat.model.resources import belongs_to_group
from heliostat_state import keys
from heliostat_state.gcs.actors import all_jobs, live_actors
from heliostat_state.gcs.client import GcsClient
from heliostat_state.gcs.placeholders.visibility import hide_placeholders
from heliostat_state.gcs.poller import Poller
from heliostat_state.gcs.serve.names import NAMESPACE as SERVE_NAMESPACE

_MAX_NAME_CHARS = 100
# The dashboard's own driver has such a namespace.
_INTERNAL = "_ray_internal_"
# This actor runs a submitted job's command, from the submission until the job has ended.
_SUPERVISOR = f"{_INTERNAL}job_actor_"
# Ray Data, Ray Train and Ray's LLM libraries leave detached actors in these namespaces, for their
# statistics and bookkeeping. They would keep every cluster that has once used such a library.
_LIBRARY_NAMESPACES = frozenset(
    {
        "ActorLocationTracker",
        "AutoscalingCoordinator",
        "AutoscalingRequester",
        "DataUsageCollectionActor",
        "_dataset_stats_actor",
        "_dataset_stats_summary_actor",
        "_train_state_actor",
        "llm_batch_telemetry",
        "llm_serve_telemetry",
        "ray_data_shuffle_disk",
    }
)


async def read_activity(client: GcsClient, poller: Poller) -> state_pb.GetActivityResponse:
    """The jobs are read first, so what a driver leaves behind as it exits is not missed."""
    submitted = await client.list_keys(keys.SUBMITTED_JOBS)
    jobs = [x for x in await all_jobs(client) if not x.config.ray_namespace.startswith(_INTERNAL)]
    if driver := min((job.job_id.hex() for job in jobs if not job.is_dead), default=""):
        return state_pb.GetActivityResponse(in_use=f"the driver of job {driver} is connected")
    # Any other actor dies with the driver or the detached actor that owns it.
    detached = (each for each in await live_actors(client) if each.is_detached)
    if users := sorted(
        _describe(x) for x in detached if x.ray_namespace not in _LIBRARY_NAMESPACES
    ):
        return state_pb.GetActivityResponse(in_use=users[0])
    await poller.poll()
    state = poller.mirror.state(None)
    hide_placeholders(state)
    if user := next(_in_cluster_state(state), ""):
        return state_pb.GetActivityResponse(in_use=user)
    past = client.cluster_id, sorted(submitted), sorted((job.job_id, job.end_time) for job in jobs)
    return state_pb.GetActivityResponse(
        jobs_version=hashlib.sha256(repr(past).encode()).hexdigest()
    )


def _describe(actor: ActorTableData) -> str:
    if actor.ray_namespace == SERVE_NAMESPACE:
        return "Ray Serve is running"
    if actor.name.startswith(_SUPERVISOR):
        job = actor.name.removeprefix(_SUPERVISOR)[:_MAX_NAME_CHARS]
        return f"the submitted job {job!r} has not ended"
    if actor.name:
        return f"the detached actor {actor.name[:_MAX_NAME_CHARS]!r} is alive"
    return f"a detached actor of the class {actor.class_name[:_MAX_NAME_CHARS]!r} is alive"


def _in_cluster_state(state: ray_pb.ClusterResourceState) -> Iterator[str]:
    for node in state.node_states:
        if node.status != ray_pb.DEAD and any(map(belongs_to_group, node.total_resources)):
            yield "a placement group holds resources"
    if state.pending_gang_resource_requests:
        yield "a placement group is pending"
    if any(each.count for each in state.pending_resource_requests):
        yield "tasks or actors are pending"
