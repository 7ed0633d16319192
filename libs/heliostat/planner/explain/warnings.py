"""What a plan has to say beyond its decisions."""

import math
from collections.abc import Iterator

from heliostat.model.fleet import BEING_DRAINED, STAYING, Drain, Fleet
from heliostat.model.provider import WaitReason
from heliostat.model.reason import Code, Reason, counted, duration, nodes_of, type_named
from heliostat.model.resources import describe, to_shape
from heliostat.model.write_status import Mode
from heliostat.planner.disruption.budget import Removals
from heliostat.planner.supply.undersized import describe_undersized


def notes(removals: Removals) -> Iterator[Reason]:
    spec, fleet, now_s = removals.inputs.spec, removals.inputs.view.fleet, removals.inputs.now_s
    if spec.read_only:
        return
    if fleet.idle_termination is not None:
        yield fleet.idle_termination
    workers, deadline_s = +removals.count.workers, spec.policy.over_maximum_deadline_s
    outcome = "nodes are removed once they are idle and no job needs them"
    if deadline_s is not None:
        outcome += f", and the rest are evicted after {duration(deadline_s)}"
    if spec.traits.removes_by_count:
        outcome = "a pool is shrunk only when all of it is idle and shrink_without_drain is set"
    if spec.policy.max_concurrent_drains == 0 or removals.inputs.mode is Mode.SCALE_UP_ONLY:
        outcome = "none is removed in scale-up-only mode, or while max_concurrent_drains is 0"
    for instance in fleet.instances.unsettled.values():
        if instance.drain is Drain.EVICT and instance.state in BEING_DRAINED:
            left = duration(max(instance.eviction_due_s(spec.policy) - now_s, 0))
            message = (
                f"{instance.id} will be deleted in {left}, with any work that still runs on it, "
                "unless the maximum is raised"
            )
            yield Reason(Code.EVICTED, message)
    yield from _failing_actor_list(removals)
    yield from _orphans(removals)
    for name, count in sorted(workers.items()):
        if name in spec.node_types and (over := count - spec.node_types[name].max_workers) > 0:
            is_heads_pool = spec.traits.removes_by_count and name == spec.head_node_type
            then = "the head's pool is only shrunk by hand" if is_heads_pool else outcome
            message = f"{type_named(name)} is {counted(over, 'node')} over its maximum; {then}"
            yield Reason(Code.BUSY_OVER_MAXIMUM, message)
    if (over := workers.total() - spec.max_workers) > 0:
        message = f"the cluster is {counted(over, 'node')} over its maximum; {outcome}"
        yield Reason(Code.BUSY_OVER_MAXIMUM, message)
    yield from _resizes(fleet)
    for undersized in fleet.shortfalls.values():
        wait_s = undersized.retry_time_s - now_s
        planned = f"; Heliostat assumes that size for another {duration(wait_s)}" * (wait_s > 0)
        yield Reason(Code.UNDERSIZED, describe_undersized(undersized) + planned)


def _failing_actor_list(removals: Removals) -> Iterator[Reason]:
    snapshot = removals.inputs.view.snapshot
    if snapshot.actor_list_problem and removals.needs_actor_list:
        left_s = math.ceil(snapshot.actor_list_wait_s)
        waits = f"wait for another {duration(left_s)}, and then " * (left_s > 0)
        yield Reason(
            Code.MAY_BE_NEEDED_BY_JOB,
            f"the list of actors fails, so drains {waits}spare only the nodes that are known to "
            f"hold a driver or an actor's owner: {snapshot.actor_list_problem}",
        )


def _orphans(removals: Removals) -> Iterator[Reason]:
    inputs = removals.inputs
    present = inputs.view.fleet.instances.workers(STAYING)
    for name in filter(inputs.spec.manages, sorted(present.keys() - inputs.spec.node_types.keys())):
        of_type = (each for each in inputs.capacity if each.node_type == name and each.is_worker)
        if nodes := [each for each in of_type if each.id not in removals.removed]:
            price = sum(inputs.view.prices.of(name, each.total) for each in nodes)
            instances = (each.instance for each in nodes if each.instance)
            stuck = (x.provider_detail for x in instances if x.hindrance is WaitReason.UNDELETABLE)
            yield Reason(
                Code.ORPHANED,
                f"the cluster still has {nodes_of(len(nodes), name)}, which is no longer in the "
                f"config, at about {price:,.2f} an hour; "
                + next(stuck, "each is removed once it is idle"),
            )


def _resizes(fleet: Fleet) -> Iterator[Reason]:
    """One note for each node type's nodes that are growing, and one for those that cannot."""
    alike: dict[tuple[str, bool], list[str]] = {}
    for key, each in sorted(fleet.resizes.items()):
        alike.setdefault((each.node_type, bool(each.target)), []).append(key)
    for (name, is_growing), (key, *others) in alike.items():
        first = fleet.resizes[key]
        also = f" (and {len(others):,} more of {type_named(name)})" if others else ""
        if is_growing:
            target = describe(to_shape(first.target))
            yield Reason(Code.RESIZING, f"{key}{also} is growing in place to {target}")
        else:
            message = f"{key}{also} cannot grow any further in place: {first.obstacle}"
            yield Reason(Code.CANNOT_RESIZE, message)
