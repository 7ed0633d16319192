"""Which nodes actors and drivers depend on. Ray's cluster state does not show this.

A node that is drained with no deadline exits once no task or actor runs on it. It does not wait
for a driver, nor for a process that owns an actor on another node, and both die with it. An actor
on the node itself keeps it up, but Ray Train and Ray Data stop using such an actor.

A node that is not listed can still lose the objects that one of its workers owns when it exits.
The GCS has no record of those.
"""

from typing import NamedTuple

from heliostat.api.ray.v1.gcs_pb2 import ActorTableData
from heliostat.errors import HeliostatError
from heliostat.pacing import Pacer
from heliostat_state.gcs.client import GcsClient
from heliostat_state.gcs.drivers import running_drivers
from heliostat_state.gcs.serve.names import NAMESPACE, is_proxy, is_replica
from heliostat_state.gcs.tables import Tables, is_job_id

_NO_NODE = {b"", b"\xff" * 28}


class ActorsAndDrivers(NamedTuple):
    """Actors that are starting or restarting count."""

    of_serve: list[ActorTableData]
    """The actors in Serve's namespace."""
    pinned: set[bytes]
    """As `nodes`, but Serve's replicas and proxies do not count."""
    owners: set[bytes]
    """The nodes that hold a driver, or the owner of an actor that is not on the same node."""
    incomplete_reason: str = ""
    """Why actors may be missing. No driver ever is."""

    def nodes(self) -> set[bytes]:
        """The ids of the nodes that hold an actor, the owner of an actor, or a driver."""
        return (self.pinned | {each.address.node_id for each in self.of_serve}) - _NO_NODE


async def read_actors_and_drivers(
    tables: Tables, pacer: Pacer, *, accept_incomplete: bool = False
) -> ActorsAndDrivers:
    of_serve, pinned, owners, reason = [], set(), set(), ""
    try:
        async for actor in tables.live_actors(pacer):
            if actor.ray_namespace == NAMESPACE:
                # A copy without the runtime environment lets the reply be freed.
                actor.DiscardUnknownFields()
                of_serve.append(ActorTableData.FromString(actor.SerializeToString()))
                if is_replica(actor) or is_proxy(actor):
                    continue
            pinned.add(actor.address.node_id)
            if not actor.is_detached and actor.owner_address.node_id != actor.address.node_id:
                owners.add(actor.owner_address.node_id)
    except HeliostatError as error:
        if not accept_incomplete:
            raise
        reason = str(error)
    owners.update(each.node_id for each in await running_drivers(tables, pacer))
    return ActorsAndDrivers(of_serve, (pinned | owners) - _NO_NODE, owners - _NO_NODE, reason)


async def job_in_use(client: GcsClient) -> bytes | None:
    """The id of a job whose driver runs or, failing that, of one that has left a live actor."""
    tables, pacer = Tables(client), Pacer()
    job_ids = [each.job_id for each in await running_drivers(tables, pacer)] or [
        actor.job_id async for actor in tables.live_actors(pacer) if actor.state == actor.ALIVE
    ]
    return next(filter(is_job_id, job_ids), None)
