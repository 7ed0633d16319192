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
from heliostat.pacing import Pacer
from heliostat_state import keys
from heliostat_state.gcs.internal_names import SUPERVISOR_PREFIX, is_dashboards, is_librarys
from heliostat_state.gcs.placeholders.visibility import hide_placeholders
from heliostat_state.gcs.poller import Poller
from heliostat_state.gcs.serve.names import NAMESPACE as SERVE_NAMESPACE
from heliostat_state.gcs.tables import Tables

_MAX_NAME_CHARS = 100


async def read_activity(tables: Tables, poller: Poller) -> state_pb.GetActivityResponse:
    """The jobs are read first, so what a driver leaves behind as it exits is not missed."""
    client, pacer = tables.client, Pacer()
    submitted = await client.list_keys(keys.SUBMITTED_JOBS)
    jobs = [
        (job.job_id, job.end_time, job.is_dead)
        async for job in tables.all_jobs(pacer)
        if not is_dashboards(job)
    ]
    if driver := min((job_id.hex() for job_id, _, is_dead in jobs if not is_dead), default=""):
        return state_pb.GetActivityResponse(in_use=f"the driver of job {driver} is connected")
    # Any other actor dies with the driver or the detached actor that owns it.
    actors = tables.live_actors(pacer)
    if users := {_describe(x) async for x in actors if x.is_detached and not is_librarys(x)}:
        return state_pb.GetActivityResponse(in_use=min(users))
    await poller.poll()
    state = poller.mirror.state(None)
    hide_placeholders(state)
    if user := next(_in_cluster_state(state), ""):
        return state_pb.GetActivityResponse(in_use=user)
    past = client.cluster_id, sorted(submitted), sorted(jobs)
    return state_pb.GetActivityResponse(
        jobs_version=hashlib.sha256(repr(past).encode()).hexdigest()
    )


def _describe(actor: ActorTableData) -> str:
    if actor.ray_namespace == SERVE_NAMESPACE:
        return "Ray Serve is running"
    if actor.name.startswith(SUPERVISOR_PREFIX):
        job = actor.name.removeprefix(SUPERVISOR_PREFIX)[:_MAX_NAME_CHARS]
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
