"""Which nodes actors and drivers depend on. Ray's cluster state does not show this.

A node that is drained with no deadline exits once no task or actor runs on it. It does not wait
for a driver, nor for a process that owns an actor on another node, and both die with it. An actor
on the node itself keeps it up, but Ray Train and Ray Data stop using such an actor.

A node that is not listed can still lose the objects that one of its workers owns when it exits.
The GCS has no record of those.
"""

from typing import NamedTuple

from heliostat import errors
from heliostat.api.ray.v1 import gcs_pb2
from heliostat_state.gcs.client import GcsClient

_Actor = gcs_pb2.ActorTableData
# We ask state by state, because a GCS also keeps up to 100,000 dead actors. ALIVE comes last, so
# that an actor which starts between two calls is still seen.
_STATES = (_Actor.DEPENDENCIES_UNREADY, _Actor.PENDING_CREATION, _Actor.RESTARTING, _Actor.ALIVE)
_NO_NODE = {b"", b"\xff" * 28}
_NO_JOB = {b"", b"\xff" * 4}


class ActorsAndDrivers(NamedTuple):
    actors: list[_Actor]
    """Those that are starting or restarting count."""
    driver_nodes: set[bytes]

    def nodes(self) -> set[bytes]:
        """The ids of the nodes that hold an actor, the owner of an actor, or a driver."""
        hosts = {each.address.node_id for each in self.actors}
        owners = {each.owner_address.node_id for each in self.actors if not each.is_detached}
        return (hosts | owners | self.driver_nodes) - _NO_NODE


async def read_actors_and_drivers(client: GcsClient) -> ActorsAndDrivers:
    """An incomplete answer raises a `HeliostatError`."""
    actors = await live_actors(client)
    drivers = {job.driver_address.node_id for job in await _running_jobs(client)}
    return ActorsAndDrivers(actors, drivers)


async def job_in_use(client: GcsClient) -> bytes | None:
    """The id of a job whose driver runs or, failing that, of one that has left a live actor."""
    users = await _running_jobs(client) or await _actors_in(client, _Actor.ALIVE)
    return next((each.job_id for each in users if each.job_id not in _NO_JOB), None)


async def live_actors(client: GcsClient) -> list[_Actor]:
    """Those that are starting or restarting count."""
    return [actor for state in _STATES for actor in await _actors_in(client, state)]


async def _running_jobs(client: GcsClient) -> list[gcs_pb2.JobTableData]:
    return [job for job in await all_jobs(client) if not job.is_dead]


async def all_jobs(client: GcsClient) -> list[gcs_pb2.JobTableData]:
    request = gcs_pb2.GetAllJobInfoRequest(
        skip_submission_job_info_field=True, skip_is_running_tasks_field=True
    )
    reply = await client.send(client.jobs.GetAllJobInfo, request)
    client.check(reply.status)
    return list(reply.job_info_list)


async def _actors_in(client: GcsClient, state: "_Actor.ActorState.ValueType") -> list[_Actor]:
    request = gcs_pb2.GetAllActorInfoRequest()
    request.filters.state = state
    reply = await client.send(client.actors.GetAllActorInfo, request)
    client.check(reply.status)
    if (missing := reply.total - reply.num_filtered - len(reply.actor_table_data)) > 0:
        raise errors.UnavailableError(
            f"{client.name} at {client.address} left {missing} actors out of its list"
        )
    return list(reply.actor_table_data)
