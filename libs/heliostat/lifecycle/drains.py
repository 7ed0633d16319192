"""What Ray's answer to a drain means for an instance."""

from heliostat.lifecycle.step import Draft, Step
from heliostat.model.fleet import Fleet, Instance, InstanceState
from heliostat.model.reason import Code, Reason

# The snapshot that showed the node idle has been replaced long before this is over.
RETRY_DRAIN_AFTER_S = 10.0


def drains_due(fleet: Fleet) -> list[list[Instance]]:
    """The instances to drain, by replica."""
    replicas: dict[tuple[str, str], list[Instance]] = {}
    for instance in fleet.instances.values():
        if instance.state is InstanceState.DRAIN_REQUESTED:
            replicas.setdefault(instance.replica, []).append(instance)
    return list(replicas.values())


def drain_answered(fleet: Fleet, instance_id: str, refusal: str | None, now_s: float) -> Step:
    """`refusal` is None when Ray accepted. No answer is a refusal.

    A refusal also keeps the replica's hosts that have not been asked yet.
    """
    draft = Draft(fleet, now_s)
    asked = fleet.instances.get(instance_id)
    if asked is None or asked.state is not InstanceState.DRAIN_REQUESTED:
        return draft.finish()
    if refusal is None:
        draft.move(asked, InstanceState.DRAINING, asked.reason)
        return draft.finish()
    reason = Reason(Code.DRAIN_FAILED, refusal)
    for host in fleet.instances.values() if asked.replica_id else [asked]:
        if host.replica == asked.replica and host.state is InstanceState.DRAIN_REQUESTED:
            draft.move(
                host, InstanceState.RUNNING, reason, keep_until_s=now_s + RETRY_DRAIN_AFTER_S
            )
    return draft.finish()
