"""The end of a chain: what the provider says now, and what happens next."""

import math
from collections.abc import Iterator

from heliostat.api.autoscaler.v1.chain_pb2 import STAGE_HELIOSTAT, STAGE_NEXT, STAGE_PROVIDER, Step
from heliostat.model.fleet import AWAITING_A_HOST, Backoff, Drain, Instance, InstanceState
from heliostat.model.plan import Kept
from heliostat.model.reason import Code, Reason
from heliostat.model.spec import ClusterSpec
from heliostat_autoscaler.explain.from_events import step

COMING = (InstanceState.QUEUED, InstanceState.REQUESTED, InstanceState.STARTING)

_SO_FAR = {
    InstanceState.QUEUED: "it has yet to accept the launch",
    InstanceState.REQUESTED: "it has accepted the launch, and has made no machine yet",
    InstanceState.STARTING: "the machine exists, and Ray has not joined from it yet",
}
_BY_STATE = {
    InstanceState.MISSING: "it is kept as LOST if its node is not back within node_grace_s",
    InstanceState.LOST: "it is kept, since it may hold work; delete it at the provider if not",
    InstanceState.DRAIN_REQUESTED: "Ray is asked to drain it, and may refuse if it holds work",
    InstanceState.DRAINING: "its machine is deleted once its node has ended",
    InstanceState.STOPPED: "its machine is deleted",
    InstanceState.DELETING: "the provider is asked to delete it until it is gone",
}
_NEVER_S = 2.0**32
_BY_CODE: dict[str, str] = {
    Code.BUSY: "it stays while it holds work",
    Code.BUSY_OVER_MAXIMUM: "it leaves as soon as it is idle",
    Code.HOLDING_OBJECTS: "it stays until those objects go out of scope",
    Code.MINIMUM: "it stays unless min_workers is lowered",
    Code.REQUESTED_RESOURCES: "it stays until request_resources is called with less",
    Code.SHRINK_NOT_ALLOWED: (
        "it stays until shrink_without_drain is set, or `heliostat cluster update` lowers the count"
    ),
    Code.DRAIN_BUDGET: "it is drained when its turn comes",
    Code.NO_TYPE_FITS: "it waits until the config has a node type with these resources",
    Code.NO_LABEL_MATCH: "it waits until a node type with these resources has these labels",
    Code.GANG_TOO_LARGE: "it waits until a max_workers is raised",
    Code.TYPE_MAXIMUM: "it waits until other work ends, or the type's max_workers is raised",
    Code.CLUSTER_MAXIMUM: "it waits until other work ends, or the cluster's max_workers is raised",
    Code.SPENDING_CAP: "it waits until other work ends, or max_price_per_hour is raised",
    Code.NO_LOCALITY: "it waits until a maximum is raised, or a type with that label is added",
    Code.UPSCALING_SPEED: "more is launched as the hosts that are on their way join",
    Code.LAUNCH_STAGED: "more is launched as the hosts that are on their way join",
    Code.NOT_SCHEDULED: "nothing more is bought until some of it starts; check its strategy",
    Code.NODES_FULL: "it waits until work on those nodes ends",
    Code.READ_ONLY: "nothing changes until Heliostat is given --config",
    Code.GANG_DEADLINE: "the group is tried again after a pause",
    Code.SHORT_BACKLOG: "nodes are bought for it if it keeps waiting",
    Code.FORECAST: "it stays until the forecast load has come, or should have",
    Code.HEADROOM: "it stays while the work keeps needing more nodes",
    Code.CHEAPER_NODE: "the other node is closed to new work once this one has joined",
}


def after(code: str) -> Iterator[Step]:
    """What follows for a node that is kept, or demand that is unmet, with this code."""
    if code in _BY_CODE:
        yield step(STAGE_NEXT, _BY_CODE[code])


def failure(backoff: Backoff) -> Step:
    message = f"{backoff.node_type} failed: {backoff.message}"
    return step(STAGE_PROVIDER, message, backoff.fail_time_s, Code.LAUNCH_FAILED)


def of_launch(
    instance: Instance, kept: Reason | None, spec: ClusterSpec, now_s: float
) -> Iterator[Step]:
    """For an instance that is in one of the states of `COMING`."""
    hindrance = instance.hindrance.name.lower().replace("_", " ") if instance.hindrance else ""
    words = instance.provider_detail or _SO_FAR[instance.state] + (
        f" ({hindrance})" if hindrance and instance.has_machine else ""
    )
    yield step(STAGE_PROVIDER, words, instance.hindrance_time_s or instance.state_time_s)
    stall_s = instance.stall_time_s(spec.policy)
    has_stalled = stall_s <= now_s and not instance.is_gated
    if kept and (kept.code == Code.WITHIN_GRACE or has_stalled):
        yield step(STAGE_NEXT, f"it stays for now: {kept.message}", code=kept.code)
    elif kept and kept.code == Code.MINIMUM and math.isfinite(stall_s):
        yield step(STAGE_NEXT, "it waits for the provider, since a minimum is never withdrawn")
    elif instance.is_gated:
        yield step(STAGE_NEXT, "it keeps its place in the queue for as long as it is needed")
        if now_s < stall_s < math.inf:
            yield step(
                STAGE_NEXT, "other types that fit are tried too, if it has not come", stall_s
            )
    elif math.isfinite(stall_s):
        yield step(STAGE_NEXT, "other types that fit are tried, if it has not come", stall_s)
    elif instance.hindrance not in AWAITING_A_HOST:
        deadline_s = instance.state_time_s + spec.policy.start_timeout_s
        yield step(STAGE_NEXT, "the launch fails, if no node has joined", deadline_s)


def of_host(instance: Instance | None, kept: Kept | None, spec: ClusterSpec) -> Iterator[Step]:
    """For a node, or an instance that is past its launch."""
    if instance and instance.provider_detail:
        yield step(STAGE_PROVIDER, instance.provider_detail, instance.hindrance_time_s)
    if instance and instance.state in _BY_STATE:
        message = _BY_STATE[instance.state]
        if instance.state is InstanceState.DRAIN_REQUESTED and spec.traits.removes_by_count:
            message = "its pool's count is lowered, unless work starts on the pool first"
        is_put_off = instance.state in (InstanceState.STOPPED, InstanceState.DELETING)
        next_s = instance.keep_until_s if is_put_off else None
        if instance.state is InstanceState.DRAINING and instance.drain is Drain.EVICT:
            message = "its machine is deleted, with whatever still runs"
            next_s = instance.eviction_due_s(spec.policy)
        yield step(STAGE_NEXT, message, next_s)
    elif kept:
        yield step(STAGE_HELIOSTAT, f"keeps it: {kept.reason.message}", code=kept.reason.code)
        if kept.until_s is not None:
            message = "it is drained, unless work needs it first"
            if spec.traits.removes_by_count:
                message = "its pool is shrunk, if all of it is idle and shrink_without_drain is set"
            # A timeout that stands for "never" gives a time that no clock can show.
            due_s = kept.until_s if kept.until_s < _NEVER_S else None
            yield step(STAGE_NEXT, message, due_s)
        yield from after(kept.reason.code)
