"""Lists and explains one cluster's nodes and jobs, from its last report, its events and its costs.

Ages and costs so far are as of the time at which the cluster last checked them, by its own clock.
"""

import time
from collections.abc import Awaitable, Callable, Iterator
from typing import NamedTuple

from heliostat.api.autoscaler.v1 import explanation_pb2, listings_pb2
from heliostat.api.autoscaler.v1.autoscaler_pb2 import ExplainResponse
from heliostat.api.autoscaler.v1.chain_pb2 import STAGE_HELIOSTAT, Chain, Step
from heliostat.api.hub.v1 import hub_pb2
from heliostat.api.hub.v1.hub_pb2 import ExplainOnHubResponse
from heliostat.api.hub.v1.report_pb2 import Explanations
from heliostat.api.instances.v1.instances_pb2 import INSTANCE_STATE_GONE, INSTANCE_STATE_RUNNING
from heliostat.api.state.v1.holders_pb2 import Holder
from heliostat.api.telemetry.v1 import cost_pb2, telemetry_pb2
from heliostat.errors import InvalidInputError, NotFoundError, UnavailableError
from heliostat.explain import from_events
from heliostat.explain.clock_marks import bring_to
from heliostat.explain.history import EventReader
from heliostat.explain.list_queries import matching_jobs, page_of_nodes
from heliostat.model.reason import counted
from heliostat.planner.explain.holders import elapsed, hourly, money, short
from heliostat.storage import Database
from heliostat.wire.hub_words import full_name
from heliostat.wire.times import seconds, timestamp
from heliostat_telemetry.hub.cluster_queries import ClusterQueries
from heliostat_telemetry.hub.event_queries import decision_ids, list_events
from heliostat_telemetry.hub.explanation_store import ExplanationStore
from heliostat_telemetry.hub.report_store import ENDED, SILENT
from heliostat_telemetry.hub.selection import Selection
from heliostat_telemetry.hub.shared_thread import SharedThread
from heliostat_telemetry.hub.slices import Steps

MAX_SUBJECT_CHARS = 4096
# Explanations that are older than the cluster's last report by this much get a warning.
OLD_AFTER_S = 180.0
_IN_THE_CLUSTER = "`heliostat why` in the cluster tells more"
_NOUNS = {explanation_pb2.WORK_KIND_JOB: "job", explanation_pb2.WORK_KIND_SERVE_APP: "Serve app"}

SumCosts = Callable[[cost_pb2.GetCostRequest, Selection], Awaitable[cost_pb2.GetCostResponse]]


class _Cluster(NamedTuple):
    key: int
    brief: hub_pb2.HubCluster
    reported: Explanations
    time_s: float | None
    """When `reported` last held. None if it has reported no explanations."""
    now_s: float
    """By its own clock."""

    @property
    def selection(self) -> Selection:
        return Selection(frozenset([self.brief.info.namespace]), self.brief.info.uid, self.key)


class Explainer:
    def __init__(
        self, database: Database, disk: SharedThread, clusters: ClusterQueries, sum_costs: SumCosts
    ) -> None:
        self._database, self._disk = database, disk
        self._clusters = clusters
        self._sum_costs = sum_costs
        self._store = ExplanationStore(database)

    async def nodes(
        self, selection: Selection, query: listings_pb2.ListNodesRequest
    ) -> hub_pb2.ListHubNodesResponse:
        first, end = page_of_nodes(query)
        cluster = await self._disk.query_in_steps(self._find(selection))
        whole, text = cluster.reported.nodes, query.query.strip().lower()
        found = [
            each
            for each in whole.nodes
            if query.node_type in ("", each.node_type)
            and query.state in ("", each.state)
            and (text in each.id.lower() or text in each.ip)
        ]
        answer = hub_pb2.ListHubNodesResponse(
            listing=listings_pb2.ListNodesResponse(
                nodes=found[first:end],
                next_page_token=str(end) if found[end:] else "",
                total=len(found),
                warnings=whole.warnings,
            ),
            unreported=max(whole.total - len(whole.nodes), 0),
            report_time=timestamp(cluster.time_s),
        )
        bring_to(cluster.time_s or 0, answer.listing, cluster.reported)
        return answer

    async def jobs(
        self, selection: Selection, query: listings_pb2.ListJobsRequest
    ) -> hub_pb2.ListHubJobsResponse:
        cluster = await self._disk.query_in_steps(self._find(selection))
        whole = cluster.reported.jobs
        listing = matching_jobs(whole, query.query)
        if cluster.time_s is None:
            listing.unavailable = True
            listing.warnings.append(_why_incomplete(cluster))
        if not query.query.strip():
            listing.omitted += whole.omitted
        elif whole.omitted:
            missed = counted(whole.omitted, "job")
            listing.warnings.append(f"the search misses {missed} that the report had no room for")
        bring_to(cluster.time_s or 0, listing, cluster.reported)
        return hub_pb2.ListHubJobsResponse(listing=listing, report_time=timestamp(cluster.time_s))

    async def explain(self, selection: Selection, subject: str) -> ExplainOnHubResponse:
        if not 0 < len(subject) <= MAX_SUBJECT_CHARS:
            raise InvalidInputError(f"subject must have from 1 to {MAX_SUBJECT_CHARS:,} characters")
        cluster = await self._disk.query_in_steps(self._find(selection))
        history = _History(self._database, self._disk, cluster)
        node, job = await _node(cluster, subject, history), _job(cluster, subject)
        if node and job:
            node.explanation.work.extend(job.explanation.work)
        answer = (
            node
            or job
            or await self._past_job(cluster, subject)
            or await _decision(subject, history)
            or await self._job_in_costs(cluster, subject)
        )
        if answer is None and history.warnings:
            raise UnavailableError(history.warnings[0])
        if answer is None:
            name, lacks = full_name(cluster.brief.info), _why_incomplete(cluster)
            raise NotFoundError(
                f"{short(subject)!r} is no node, job, Serve app or decision that the hub knows in "
                f"{name}" + (f"; {lacks}" if lacks else "")
            )
        warnings = answer.explanation.warnings
        warnings.extend(history.warnings)
        if not answer.explanation.decision_id and (why := _why_outdated(cluster)):
            answer.outdated = True
            warnings.insert(0, why)
        return answer

    def _find(self, selection: Selection) -> Steps[_Cluster]:
        key, brief, _, clock_error_s = yield from self._clusters.last_to_report(selection)
        reported, time_s = self._store.latest(key) or (Explanations(), None)
        return _Cluster(key, brief, reported, time_s, time.time() + clock_error_s)

    async def _past_job(self, cluster: _Cluster, name: str) -> ExplainOnHubResponse | None:
        past = await self._disk.query(lambda: self._store.past_jobs(cluster.key))
        if (job := next((each for each in past.jobs if each.name == name), None)) is None:
            return None
        ago = f"{elapsed(cluster.now_s - seconds(job.time))} ago"
        for work in job.explanation.work:
            work.message = f"as last reported, {ago}: {work.message}"
        job.explanation.warnings.insert(0, f"{_why_unlisted(cluster)}; this is how it was {ago}")
        return ExplainOnHubResponse(
            explanation=job.explanation, report_time=job.time, outdated=True
        )

    async def _job_in_costs(self, cluster: _Cluster, name: str) -> ExplainOnHubResponse | None:
        """A job can come and go between two reports, and costs outlast all else."""
        for by, kind in (
            (cost_pb2.GROUP_BY_JOB, explanation_pb2.WORK_KIND_JOB),
            (cost_pb2.GROUP_BY_APP, explanation_pb2.WORK_KIND_SERVE_APP),
        ):
            sums = await self._sum_costs(cost_pb2.GetCostRequest(group_by=by), cluster.selection)
            for row in sums.groups:
                if row.kind == cost_pb2.GROUP_KIND_NAMED and row.name == name:
                    cost = money(row.cost, estimated=row.estimated_cost > 0)
                    message = f"{_NOUNS[kind]} {short(name)} has cost {cost}, without idle cost"
                    explanation = ExplainResponse(
                        work=[explanation_pb2.Work(kind=kind, name=name, message=message)],
                        warnings=[f"{_why_unlisted(cluster)}; the hub has only its cost"],
                    )
                    return ExplainOnHubResponse(explanation=explanation, outdated=True)
        return None


class _History(EventReader):
    def __init__(self, database: Database, disk: SharedThread, cluster: _Cluster) -> None:
        super().__init__(self._page)
        self._database, self._disk, self._cluster = database, disk, cluster

    async def decision_ids(self, prefix: str) -> list[str]:
        key = self._cluster.key
        return await self._disk.query(lambda: decision_ids(self._database, key, prefix))

    async def _page(
        self, request: telemetry_pb2.ListEventsRequest
    ) -> telemetry_pb2.ListEventsResponse:
        page = await self._disk.query_in_steps(
            list_events(self._database, request, request.page_size, self._cluster.selection)
        )
        for event in page.events:
            event.ClearField("cluster")
        return page


async def _node(cluster: _Cluster, subject: str, history: _History) -> ExplainOnHubResponse | None:
    reported, time_s = cluster.reported, cluster.time_s or 0
    found = [each for each in reported.nodes.nodes if each.id == subject]
    # The id of a head's instance can be the name of its type.
    found = found or [x for x in reported.nodes.nodes if subject in (x.ip, x.head and x.node_type)]
    if len(found) > 1:
        some = ", ".join(short(each.id) for each in found[:5])
        raise InvalidInputError(
            f"{short(subject)!r} matches {len(found)} instances, such as {some}; name one of them"
        )
    answer = ExplainResponse()
    if found:
        (node,) = found
        if node.id in reported.of_nodes:
            answer.CopyFrom(reported.of_nodes[node.id])
        else:
            answer.instance_id, answer.node_type = node.id, node.node_type
            name = from_events.instance_named(answer)
            answer.summary = f"{name} is {node.state}: {node.reason.message}".removesuffix(": ")
            answer.warnings.append(f"the report had no room for what holds it; {_IN_THE_CLUSTER}")
        answer.node.CopyFrom(node)
        bring_to(time_s, answer, reported)
    instance_id = answer.instance_id or await history.machine_of(subject)
    launch = answer.instance.decision_id if answer.instance.state < INSTANCE_STATE_RUNNING else ""
    events = await history.of_instance(instance_id, launch, answer.node_type)
    if found and not any(each.to_state and seconds(each.time) > time_s for each in events):
        outlook = [each for chain in answer.chains for each in chain.steps]
        chain = Chain(steps=[*from_events.told(events, name_instances=False), *outlook])
        del answer.chains[:]
        answer.MergeFrom(ExplainResponse(chains=[chain], history=events))
        return ExplainOnHubResponse(explanation=answer, report_time=timestamp(time_s))
    return _node_from_events(cluster, instance_id, events) if events else None


def _node_from_events(
    cluster: _Cluster, instance_id: str, events: list[telemetry_pb2.Event]
) -> ExplainOnHubResponse:
    answer = ExplainResponse(
        instance_id=instance_id,
        node_type=events[0].node_type,
        history=events,
        chains=[Chain(steps=from_events.told(events, name_instances=False))],
    )
    last, nodes = events[-1], cluster.reported.nodes
    is_news = seconds(last.time) > (cluster.time_s or 0)
    if last.to_state == INSTANCE_STATE_GONE or not (is_news or nodes.total > len(nodes.nodes)):
        answer.summary = from_events.gone(answer)
    else:
        name, ago = from_events.instance_named(answer), elapsed(cluster.now_s - seconds(last.time))
        answer.summary = f"{name} last changed {ago} ago: {last.reason.message}"
        cause = "no report has told of it since" if is_news else "the report had no room for it"
        answer.warnings.append(f"only the node's events are known: {cause}; {_IN_THE_CLUSTER}")
    return ExplainOnHubResponse(explanation=answer)


def _job(cluster: _Cluster, name: str) -> ExplainOnHubResponse | None:
    reported = cluster.reported
    answer = ExplainOnHubResponse(report_time=timestamp(cluster.time_s))
    if name in reported.of_jobs:
        answer.explanation.CopyFrom(reported.of_jobs[name])
    elif listed := [each for each in reported.jobs.jobs if each.name == name]:
        answer.explanation.work.extend(_in_brief(each, cluster.time_s or 0) for each in listed)
        answer.explanation.warnings.append(
            f"the report had room only for its totals; {_IN_THE_CLUSTER}"
        )
    else:
        return None
    bring_to(cluster.time_s or 0, answer.explanation, reported)
    return answer


def _in_brief(job: listings_pb2.JobSummary, now_s: float) -> explanation_pb2.Work:
    work = explanation_pb2.Work(
        kind=job.kind,
        name=job.name,
        message="; ".join(_totals(job, now_s)),
        nodes=job.nodes,
        resources=job.resources,
        cost_per_hour=job.cost_per_hour,
        estimated=job.estimated,
    )
    if job.HasField("pending_reason"):
        work.waiting.add(
            holder=Holder(count=job.pending),
            chain=Chain(steps=[Step(stage=STAGE_HELIOSTAT, reason=job.pending_reason)]),
        )
    return work


def _totals(job: listings_pb2.JobSummary, now_s: float) -> Iterator[str]:
    title = f"{_NOUNS.get(job.kind, 'job')} {short(job.name)}"
    price = hourly(job.cost_per_hour, estimated=job.estimated)
    if job.nodes:
        yield f"{title} runs on {counted(job.nodes, 'node')}, at {price}"
    else:
        yield f"{title} holds nothing"
    if job.HasField("pending_since_time"):
        waited = elapsed(now_s - seconds(job.pending_since_time))
        yield f"some of its work has been waiting for {waited}"
    elif job.pending:
        yield "some of its work is waiting"


async def _decision(subject: str, history: _History) -> ExplainOnHubResponse | None:
    if not (whole_id := await history.whole_decision_id(subject)):
        return None
    events = await history.of_decision(whole_id)
    return ExplainOnHubResponse(explanation=from_events.of_decision(whole_id, events))


def _why_outdated(cluster: _Cluster) -> str:
    brief = cluster.brief
    since_report_s = time.time() - seconds(brief.last_report_time)
    if brief.condition == ENDED:
        ago = elapsed(time.time() - seconds(brief.condition_time))
        return f"the cluster ended {ago} ago, and this is from its reports before that"
    if brief.condition == SILENT:
        return f"the cluster has not reported for {elapsed(since_report_s)}, so this may be past"
    if cluster.time_s and (age_s := cluster.now_s - cluster.time_s) > since_report_s + OLD_AFTER_S:
        return f"the cluster last reported its jobs and nodes {elapsed(age_s)} ago"
    return ""


def _why_incomplete(cluster: _Cluster) -> str:
    """Why something that exists may be missing from what the cluster reported."""
    jobs, nodes = cluster.reported.jobs, cluster.reported.nodes
    if cluster.time_s is None:
        return "the hub has no list of that cluster's jobs and nodes"
    if jobs.omitted or nodes.total > len(nodes.nodes):
        return f"the cluster's report had no room for all jobs and nodes; {_IN_THE_CLUSTER}"
    return "; ".join(jobs.warnings[:1])


def _why_unlisted(cluster: _Cluster) -> str:
    jobs = cluster.reported.jobs
    if cluster.time_s is None or jobs.omitted or jobs.warnings:
        return "it may have ended, or be missing from the cluster's last report"
    return "it held nothing and waited for nothing at the cluster's last report"
