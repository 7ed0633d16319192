"""Keeps the nodes that a job depends on although they would accept a drain.

A drained node exits once no task or actor runs on it. It does not wait for a driver, for an actor
that is starting, or for a process that owns an actor on another node. The list of actors shows all
three.
"""

from heliostat.model.reason import Code, Reason
from heliostat.model.snapshot import Snapshot
from heliostat.planner.supply.capacity import Replica

NEEDED_BY_JOB = Reason(
    Code.NEEDED_BY_JOB,
    "Ray calls the node idle, but a driver, a starting actor or an actor's owner would die with it",
)
WAS_NEEDED_BY_JOB = Reason(
    Code.NEEDED_BY_JOB,
    "the node held a driver or an actor's owner when the GCS last listed them",
)
MAY_BE_NEEDED = Reason(
    Code.MAY_BE_NEEDED_BY_JOB,
    "the node is due to go, but the GCS has not yet said if a driver or an actor's owner is on it",
)


def is_needed_by_job(snapshot: Snapshot, hosts: Replica) -> bool:
    """An actor that runs keeps its node up, so on a busy node only owners and drivers count."""
    listed, owners = snapshot.nodes_with_actors or (), snapshot.nodes_with_owners
    return any(
        host.node.id in owners or (host.idle_since_s is not None and host.node.id in listed)
        for host in hosts
        if host.node
    )


def with_warning(reason: Reason, snapshot: Snapshot) -> Reason:
    """The reason for a drain, which admits it if the node could not be checked."""
    if not snapshot.actor_list_problem:
        return reason
    unchecked = "the GCS could not say for certain that no job depends on the node"
    return reason._replace(message=f"{reason.message}; {unchecked}")


def is_list_too_old(snapshot: Snapshot, hosts: Replica) -> bool:
    """A list from before the node's last task lacks any actor that the task created."""
    idle_since_s = max(host.idle_since_s or 0 for host in hosts)
    return snapshot.actor_list_time_s < min(idle_since_s, snapshot.time_s)
