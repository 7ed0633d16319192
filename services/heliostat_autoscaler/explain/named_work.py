"""Explains a job, a Serve app or a named actor: what it holds, and what it waits for."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from heliostat.api.autoscaler.v1 import chain_pb2, explanation_pb2
from heliostat.api.autoscaler.v1.autoscaler_pb2 import ExplainResponse
from heliostat.api.autoscaler.v1.chain_pb2 import STAGE_NEXT, STAGE_RAY, Step
from heliostat.explain.from_events import step
from heliostat.model.cluster_view import ClusterView
from heliostat.model.demand import Demand
from heliostat.model.holders import Holder, HolderKind, HolderList, Job, outermost
from heliostat.model.reason import Code, counted
from heliostat.model.resources import UNIT, size_of, to_floats, total
from heliostat.planner.explain.holders import (
    age,
    describe_held,
    describe_waiting,
    hourly,
    is_replica,
    short,
)
from heliostat.wire.holders import write_holder, write_job
from heliostat_autoscaler.explain.holder_costs import (
    MAX_HOLDERS,
    Charge,
    NodePrices,
    by_node,
    charges,
    listed,
)
from heliostat_autoscaler.explain.left_over import in_the_way
from heliostat_autoscaler.explain.waiting import Waiting

MAX_MATCHES = 20
MAX_WAITING = 20
MAX_CAUSES = 4
LARGE_WORK_HOLDERS = 200

_AT_A_MAXIMUM = (Code.TYPE_MAXIMUM, Code.CLUSTER_MAXIMUM)


class Match(NamedTuple):
    """One of the things that a name stands for."""

    kind: explanation_pb2.WorkKind.ValueType
    name: str
    title: str
    owns: Callable[[Holder], bool]
    job: Job | None = None


def matches(name: str, named: HolderList, now_s: float) -> list[Match]:
    """`named` is what the state service lists under the name."""
    found = [
        Match(
            explanation_pb2.WORK_KIND_JOB,
            job.name,
            _job_title(job, now_s),
            _of_job(job, named.holders),
            job,
        )
        for job in named.jobs
    ]
    if any(each.app == name for each in named.holders):
        title = f"Serve app {short(name)}"
        found.append(
            Match(explanation_pb2.WORK_KIND_SERVE_APP, name, title, lambda x: x.app == name)
        )
    for key in sorted({_scope(each) for each in named.holders if each.name == name}):
        found.append(_in_scope(name, *key))
    return found


def explain_work(
    match: Match,
    named: HolderList,
    beside: HolderList | None,
    left_over: HolderList | None,
    cluster: ClusterView,
    waiting: Waiting,
    now_s: float,
) -> explanation_pb2.Work:
    """`beside` is all that holds the nodes of `named`, if that is known."""
    work = explanation_pb2.Work(
        kind=match.kind, name=match.name, job=write_job(match.job) if match.job else None
    )
    found: list[Charge] = []
    held, prices = [], NodePrices(cluster)
    for node_id, holders in by_node((beside or named).holders).items():
        own, node = list(filter(match.owns, holders)), cluster.snapshot.nodes.by_id.get(node_id)
        if not own or node is None:
            continue
        on = prices.of(node)
        all_charges = charges(on, holders, now_s if beside else None)
        found += (each for each in all_charges if match.owns(each.holder))
        held += [each.resources for each in outermost(own)]
        work.nodes += 1
        work.cost_per_hour += (price := on.price_of(own))
        work.estimated |= on.estimated and price > 0
        if beside and not node.is_head and all(match.owns(x) or x.internal for x in holders):
            work.nodes_kept_alone += 1
            work.kept_alone_per_hour += on.per_hour
            work.estimated |= on.estimated
    resources = dict(size_of(total(held)))
    work.resources.update(to_floats(resources))
    is_owner = match.kind in (explanation_pb2.WORK_KIND_JOB, explanation_pb2.WORK_KIND_SERVE_APP)
    work.holders.extend(itertools.islice(listed(found, now_s, with_job=not is_owner), MAX_HOLDERS))
    work.holders_omitted = len(found[MAX_HOLDERS:])
    pending = [each for each in named.holders if not each.node_id and match.owns(each)]
    pending.sort(key=lambda each: (each.since_s or now_s, bool(each.placement_group_id)))
    for each in pending[:MAX_WAITING]:
        chain = chain_pb2.Chain(steps=why_it_waits(each, pending, waiting, now_s))
        is_at_limit = any(x.reason.code in _AT_A_MAXIMUM for x in chain.steps)
        if (
            is_at_limit
            and left_over
            and (said := in_the_way(each, left_over.holders, cluster, now_s))
        ):
            chain.steps.append(step(STAGE_NEXT, said))
        work.waiting.add(holder=write_holder(each), chain=chain)
    work.waiting_omitted = len(pending[MAX_WAITING:])
    parts = [
        *_holding(work, match, found, describe_held(resources)),
        *_waits(match, pending, now_s),
    ]
    if match.job and match.job.id and match.job.end_s is None:
        parts += _objects(cluster)
    work.message = "; ".join(parts)
    return work


def is_of_large_work(answer: ExplainResponse) -> bool:
    """Whether it took long enough to make that callers should share it."""
    return sum(len(x.holders) + x.holders_omitted for x in answer.work) > LARGE_WORK_HOLDERS


def _scope(holder: Holder) -> tuple[bool, str, str]:
    """A name is unique only within a Serve app, or within a kind and a namespace."""
    is_group = holder.kind is HolderKind.PLACEMENT_GROUP
    # Serve names a replica's placement group as it names the replica.
    if is_replica(holder) or (is_group and holder.app):
        return False, holder.app, ""
    return is_group, "", holder.ray_namespace


def _in_scope(name: str, is_group: bool, app: str, namespace: str) -> Match:
    kind, noun = explanation_pb2.WORK_KIND_ACTOR, "actor"
    if is_group:
        kind, noun = explanation_pb2.WORK_KIND_PLACEMENT_GROUP, "placement group"
    elif app:
        kind, noun = explanation_pb2.WORK_KIND_SERVE_DEPLOYMENT, "deployment"
    place = (
        f" of Serve app {short(app)}" if app else namespace and f" in namespace {short(namespace)}"
    )

    def owns(holder: Holder) -> bool:
        return holder.name == name and _scope(holder) == (is_group, app, namespace)

    return Match(kind, name, f"{noun} {short(name)}{place}", owns)


def _of_job(job: Job, holders: Sequence[Holder]) -> Callable[[Holder], bool]:
    """Ray's own actors serve every job, so they count only for a job that has nothing else."""

    def has_its_id(holder: Holder) -> bool:
        return holder.job is not None and holder.job[:2] == job[:2]

    if any(has_its_id(each) and not each.internal for each in holders):
        return lambda holder: has_its_id(holder) and not holder.internal
    return has_its_id


def _job_title(job: Job, now_s: float) -> str:
    title = f"job {short(job.name)}"
    if job.end_s is not None:
        return f"{title} ended {age(job.end_s, now_s)} ago"
    if not job.id:
        ago = "" if job.start_s is None else f" {age(job.start_s, now_s)} ago"
        return f"{title} was submitted{ago}, and has no driver connected to Ray"
    if job.start_s is None:
        return f"{title} is running"
    return f"{title} has been running for {age(job.start_s, now_s)}"


def _what_outlives(holders: Sequence[Holder]) -> str:
    """Names what an ended job still has. Serve apps and Ray's own actors are meant to stay."""
    users = [each for each in holders if not each.internal]
    apps = sorted({each.app for each in users if each.app})
    if not users:
        return "what Ray started for its own use"
    if not apps:
        return "what it left behind"
    deployed = f"Serve app {short(apps[0])}" if len(apps) == 1 else counted(len(apps), "Serve app")
    if all(each.app for each in users):
        return f"what it deployed ({deployed})"
    return f"what it deployed ({deployed}), with its other work,"


def _holding(
    work: explanation_pb2.Work, match: Match, found: Sequence[Charge], resources: str
) -> Iterator[str]:
    has_ended = match.job is not None and match.job.end_s is not None
    subject = match.title
    if match.job:
        yield match.title
        subject = _what_outlives([x.holder for x in found]) if has_ended and found else "it"
    nodes = counted(work.nodes, "node")
    if resources:
        price = hourly(work.cost_per_hour, estimated=work.estimated)
        yield f"{subject} runs on {nodes} and holds {resources}, at {price}"
    elif work.nodes:
        yield f"{subject} runs on {nodes}, and reserves no resources"
    else:
        yield f"{subject} holds nothing"
    if alone := work.nodes_kept_alone:
        price = hourly(work.kept_alone_per_hour, estimated=work.estimated)
        which = "that node" if work.nodes == 1 else f"{alone:,} of those nodes"
        yield f"nothing else runs on {which}, which {'costs' if alone == 1 else 'cost'} {price}"


def _objects(cluster: ClusterView) -> Iterator[str]:
    """Ray's GCS does not say who owns an object, so it may be any job that runs."""
    if kept := [x for x in cluster.snapshot.nodes if x.holds_only_objects and not x.is_head]:
        more = f" and {counted(len(kept) - 1, 'other node')}" if kept[1:] else ""
        yield f"it may own the objects that keep {min(x.instance_id for x in kept)}{more}"


def _waits(match: Match, pending: Sequence[Holder], now_s: float) -> Iterator[str]:
    if not pending:
        if match.job is None or (match.job.id and match.job.end_s is None):
            yield "it is not waiting for a node"
        return
    is_owner = match.kind not in (
        explanation_pb2.WORK_KIND_ACTOR,
        explanation_pb2.WORK_KIND_PLACEMENT_GROUP,
    )
    subject, since_s = "some of its work" if is_owner else "it", pending[0].since_s
    if since_s is None:
        yield f"{subject} is waiting"
    else:
        yield f"{subject} has been waiting for {age(since_s, now_s)}"


def demand_of(holder: Holder, demand: Demand) -> tuple[set[int], set[int]]:
    """The indexes of the requests and of the placement groups that waiting work depends on."""
    group = holder.id if holder.kind is HolderKind.PLACEMENT_GROUP else holder.placement_group_id
    if group:
        return set(), {n for n, each in enumerate(demand.gangs) if each.id == group}
    return _requests(holder, demand), set()


def why_it_waits(
    holder: Holder, pending: Sequence[Holder], waiting: Waiting, now_s: float
) -> Iterator[Step]:
    yield step(STAGE_RAY, describe_waiting(holder, now_s), holder.since_s)
    group, (requests, gangs) = holder.placement_group_id, demand_of(holder, waiting.demand)
    if group and holder.kind is not HolderKind.PLACEMENT_GROUP:
        if not gangs:
            message = "the work starts when its placement group has room; a new node would not help"
            yield step(STAGE_NEXT, message)
            return
        yield step(STAGE_NEXT, "the work starts once Ray has placed its placement group")
        if any(each.id == group for each in pending):
            return
    chains = waiting.chains_for(requests, gangs)
    for chain in chains[:MAX_CAUSES]:
        # Ray's demand is that of all jobs together. It is shown only to tell several causes apart,
        # or for its time when the work has none of its own.
        for each in chain:
            has_the_only_time = holder.since_s is None and each.HasField("time")
            if each.stage != STAGE_RAY or chains[1:] or has_the_only_time:
                yield each
    if not chains:
        yield step(
            STAGE_NEXT,
            "Ray is not asking for a node for this work, so it may be about to start, or be "
            "waiting for its runtime environment, its arguments or one particular node",
        )


def _requests(holder: Holder, demand: Demand) -> set[int]:
    """Ray's demand does not name its jobs, so it is matched by the resources that it asks for."""
    each = {name: round(units / holder.count) for name, units in holder.resources.items()}
    shapes = [each]
    if holder.kind is HolderKind.ACTOR and "CPU" not in each:
        # An actor that asks for no CPU explicitly needs one to be placed, and then holds none.
        shapes.append(each | {"CPU": UNIT})
    for shape in map(size_of, shapes):
        found = {
            index
            for index, (bundle, copies) in enumerate(demand.requests)
            if copies and size_of(dict(bundle.shape)) == shape
        }
        if found:
            return found
    return set()
