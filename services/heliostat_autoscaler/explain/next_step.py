"""The end of a chain: what the provider says now, and what happens next."""

import math
from collections.abc import Iterator

from heliostat.api.autoscaler.v1.chain_pb2 import STAGE_HELIOSTAT, STAGE_NEXT, STAGE_PROVIDER, Step
from heliostat.explain.from_events import step
from heliostat.model.fleet import AWAITING_A_HOST, Backoff, Drain, Instance, InstanceState
from heliostat.model.plan import Kept
from heliostat.model.reason import Code, Reason, duration, type_named
from heliostat.model.spec import ClusterSpec
from heliostat_autoscaler.actor_cache import GIVE_UP_AFTER_S

COMING = (InstanceState.QUEUED, InstanceState.REQUESTED, InstanceState.STARTING)

_SO_FAR = {
    InstanceState.QUEUED: "the provider has not accepted the launch yet",
    InstanceState.REQUESTED: "the provider accepted the launch, but has created no instance yet",
    InstanceState.STARTING: "the instance exists, but its node has not joined Ray yet",
}
_BY_STATE = {
    InstanceState.MISSING: "the instance becomes LOST if its node is not back within node_grace_s",
    InstanceState.LOST: (
        "the instance is kept in case it holds work; check it, and then delete it at the provider"
    ),
    InstanceState.DRAIN_REQUESTED: (
        "Heliostat asks Ray to drain the node, which Ray may refuse if the node has work"
    ),
    InstanceState.DRAINING: "Heliostat deletes the instance once its node has stopped",
    InstanceState.STOPPED: "Heliostat deletes the instance",
    InstanceState.DELETING: "Heliostat repeats the deletion until the instance is gone",
}
_NEVER_S = 2.0**32
_IN_STAGES = "Heliostat launches more as the nodes that are on their way join"
_BY_CODE: dict[str, str] = {
    Code.BUSY: "the node stays until that work ends",
    Code.BUSY_OVER_MAXIMUM: "Heliostat removes the node once it is idle and no job needs it",
    Code.HOLDING_OBJECTS: "the node stays until the references to those objects are dropped",
    Code.NEEDED_BY_JOB: "the node stays until no driver or actor depends on it",
    Code.MAY_BE_NEEDED_BY_JOB: (
        "Heliostat drains the node once the GCS shows that nothing needs it, or has failed to "
        f"list its actors for {duration(GIVE_UP_AFTER_S)}"
    ),
    Code.MINIMUM: "the node stays unless you lower min_workers",
    Code.REQUESTED_RESOURCES: "the node stays until request_resources is called with less",
    Code.SHRINK_NOT_ALLOWED: (
        "the node stays until you set shrink_without_drain, or lower the count with "
        "`heliostat cluster update`"
    ),
    Code.DRAIN_BUDGET: "Heliostat drains the node when the removal budget allows it",
    Code.NO_TYPE_FITS: "the work waits until the config has a node type with these resources",
    Code.NO_LABEL_MATCH: "the work waits until a node type has these resources and labels",
    Code.GANG_TOO_LARGE: "the placement group waits until you raise max_workers",
    Code.TYPE_MAXIMUM: "the work waits until other work ends, or you raise the type's max_workers",
    Code.CLUSTER_MAXIMUM: (
        "the work waits until other work ends, or you raise the cluster's max_workers"
    ),
    Code.SPENDING_CAP: "the work waits until other work ends, or you raise max_price_per_hour",
    Code.NO_LOCALITY: "the work waits until you raise a maximum or add a type with that label",
    Code.UPSCALING_SPEED: _IN_STAGES,
    Code.LAUNCH_STAGED: _IN_STAGES,
    Code.NOT_SCHEDULED: (
        "Heliostat launches no more for this work until some of it starts; check its scheduling "
        "strategy"
    ),
    Code.NODES_FULL: "the work waits until other work on those nodes ends",
    Code.READ_ONLY: "nothing changes until you start Heliostat with --config",
    Code.GANG_DEADLINE: "Heliostat tries the placement group again after a pause",
    Code.SHORT_BACKLOG: "Heliostat launches nodes for this work if it keeps waiting",
    Code.FORECAST: "the node stays until the forecast load arrives, or is overdue",
    Code.HEADROOM: "the node stays for as long as the work keeps needing more nodes",
    Code.CHEAPER_NODE: "once this node has joined, the more expensive one takes no new work",
}


def after(code: str) -> Iterator[Step]:
    """What follows for a node that is kept, or demand that is unmet, with this code."""
    if code in _BY_CODE:
        yield step(STAGE_NEXT, _BY_CODE[code])


def failure(backoff: Backoff) -> Step:
    message = f"a launch of {type_named(backoff.node_type)} failed: {backoff.message}"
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
        yield step(STAGE_NEXT, f"the launch stays for now: {kept.message}", code=kept.code)
    elif kept and kept.code == Code.MINIMUM and math.isfinite(stall_s):
        yield step(STAGE_NEXT, "Heliostat keeps waiting, since min_workers needs this node")
    elif instance.is_gated:
        yield step(STAGE_NEXT, "the pod keeps its place in the queue while it is needed")
        if now_s < stall_s < math.inf:
            yield step(
                STAGE_NEXT,
                "if the pod is still queued, Heliostat also tries other node types",
                stall_s,
            )
    elif math.isfinite(stall_s):
        yield step(
            STAGE_NEXT, "if the node is still held up, Heliostat tries other node types", stall_s
        )
    elif instance.hindrance not in AWAITING_A_HOST:
        deadline_s = instance.state_time_s + spec.policy.start_timeout_s
        yield step(
            STAGE_NEXT, "if the node has not joined, the launch counts as failed", deadline_s
        )


def of_host(instance: Instance | None, kept: Kept | None, spec: ClusterSpec) -> Iterator[Step]:
    """For a node, or an instance that is past its launch."""
    if instance and instance.provider_detail:
        yield step(STAGE_PROVIDER, instance.provider_detail, instance.hindrance_time_s)
    if instance and instance.state in _BY_STATE:
        message = _BY_STATE[instance.state]
        if instance.state is InstanceState.DRAIN_REQUESTED and spec.traits.removes_by_count:
            message = "Heliostat lowers the pool's count, unless work starts on the pool first"
        is_put_off = instance.state in (InstanceState.STOPPED, InstanceState.DELETING)
        next_s = instance.keep_until_s if is_put_off else None
        if instance.state is InstanceState.DRAINING and instance.drain is Drain.EVICT:
            message = "Heliostat deletes the instance, even if work still runs on it"
            next_s = instance.eviction_due_s(spec.policy)
        yield step(STAGE_NEXT, message, next_s)
    elif kept:
        yield step(STAGE_HELIOSTAT, f"keeps the node: {kept.reason.message}", code=kept.reason.code)
        if kept.until_s is not None:
            message = "Heliostat drains the node, unless work needs it first"
            if spec.traits.removes_by_count:
                message = (
                    "Heliostat shrinks the pool, if it is all idle and shrink_without_drain is set"
                )
            # A timeout that stands for "never" gives a time that no clock can show.
            due_s = kept.until_s if kept.until_s < _NEVER_S else None
            yield step(STAGE_NEXT, message, due_s)
        yield from after(kept.reason.code)
        if instance and (evicts_s := instance.surplus_too_long_s(spec.policy)) < _NEVER_S:
            message = (
                "if a maximum is still exceeded, Heliostat evicts the newest nodes, which may "
                "include this one, with whatever runs on them"
            )
            yield step(STAGE_NEXT, message, evicts_s)
