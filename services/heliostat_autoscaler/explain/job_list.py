"""The answer to `ListJobs`: for every job, the totals that `named_work` gives for one."""

import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from heliostat.api.autoscaler.v1 import chain_pb2, explanation_pb2
from heliostat.api.autoscaler.v1.listings_pb2 import JobSummary, ListJobsResponse
from heliostat.api.state.v1.holders_pb2 import JobTotal
from heliostat.model.cluster_view import ClusterView
from heliostat.model.holders import Holder
from heliostat.model.reason import Reason
from heliostat.model.resources import size_of, to_fixed, to_floats
from heliostat.rpc.channel import Peer
from heliostat.wire.holders import read_holder, read_job
from heliostat.wire.reason import write_reason
from heliostat.wire.times import seconds, timestamp
from heliostat.words.holds import not_launched
from heliostat_autoscaler.explain.holder_costs import NodePrices
from heliostat_autoscaler.explain.named_work import MAX_WAITING, demand_of, why_it_waits
from heliostat_autoscaler.explain.state_reader import StateReader
from heliostat_autoscaler.explain.waiting import Waiting
from heliostat_autoscaler.latest_round import LatestRound


async def all_jobs(rounds: LatestRound, state: Peer) -> ListJobsResponse:
    """In order, and with none left out."""
    ray = StateReader(state)
    team_key = rounds.view.spec.policy.team_key if rounds.view else ""
    answer = await ray.job_totals(team_key) if rounds.decision else None
    view, cluster, decision = rounds.view, rounds.cluster, rounds.decision
    if not (answer and view and cluster and decision):
        problem = ray.problem or f"the jobs cannot be listed yet: {rounds.problem}"
        return ListJobsResponse(unavailable=True, warnings=[problem])

    def summarize() -> list[JobSummary]:
        waiting = Waiting(view, decision, (), decision.time_s)
        by_name: defaultdict[tuple[str, str], list[JobTotal]] = defaultdict(list)
        for each in answer.totals:
            by_name[each.job.name, each.app].append(each)
        prices = NodePrices(cluster)
        found = (_summary(each, cluster, prices, waiting) for each in by_name.values())
        return sorted(found, key=_rank)

    return ListJobsResponse(jobs=await asyncio.to_thread(summarize), warnings=answer.warnings)


def _summary(
    totals: Sequence[JobTotal], cluster: ClusterView, prices: NodePrices, waiting: Waiting
) -> JobSummary:
    """`totals` have one name. A submitted job has one for each of its drivers."""
    first, jobs = totals[0], [read_job(each.job) for each in totals]
    ends_s = [each.end_s for each in jobs]
    summary = JobSummary(
        kind=explanation_pb2.WORK_KIND_SERVE_APP if first.app else explanation_pb2.WORK_KIND_JOB,
        name=first.app or first.job.name,
        team=next((each.team for each in totals if each.team), cluster.spec.team),
        start_time=timestamp(min((each.start_s for each in jobs if each.start_s), default=None)),
        end_time=timestamp(max(filter(None, ends_s))) if all(ends_s) else None,
    )
    by_id, node_ids = cluster.snapshot.nodes.by_id, set()
    resources: Counter[str] = Counter()
    for held in (each for total in totals for each in total.held):
        own = to_fixed(held.resources, "held.resources")
        nodes = list(filter(None, map(by_id.get, held.node_ids)))
        node_ids.update([each.id for each in nodes])
        resources.update({name: units * len(nodes) for name, units in own.items()})
        keys = list(map(prices.key, nodes))
        samples = dict(zip(keys, nodes, strict=True))
        for key, count in Counter(keys).items():
            on = prices.of(samples[key])
            summary.cost_per_hour += (price := on.per_hour * on.split.share_of(own)) * count
            summary.estimated |= on.estimated and price > 0
    summary.nodes = len(node_ids)
    summary.resources.update(to_floats(dict(size_of(resources))))
    if pending := [read_holder(each) for total in totals for each in total.waiting]:
        pending.sort(key=lambda each: (each.since_s or math.inf, bool(each.placement_group_id)))
        summary.pending = sum(each.count for each in pending)
        if since := timestamp(pending[0].since_s):
            summary.pending_since_time.CopyFrom(since)
        reason, summary.unmet = _why(pending, waiting)
        summary.pending_reason.CopyFrom(write_reason(reason))
    return summary


def _why(pending: Sequence[Holder], waiting: Waiting) -> tuple[Reason, bool]:
    """Also returns whether that is a reason for which no node is on its way."""
    indexes = [demand_of(each, waiting.demand) for each in pending[:MAX_WAITING]]
    requests, gangs = (set[int]().union(*each) for each in zip(*indexes, strict=True))
    if unmet := waiting.unmet_of(requests, gangs):
        return waiting.why(unmet[0]), True
    if hold := waiting.hold:
        steps = (step for chain in waiting.chains_for(requests, gangs) for step in chain)
        if any(x.reason.code == hold.code for x in steps):
            return not_launched(hold), True
    asking = next((x for x, found in zip(pending, indexes, strict=False) if any(found)), pending[0])
    chain = list(why_it_waits(asking, [asking], waiting, 0.0))
    said = [x.reason for x in chain if x.stage == chain_pb2.STAGE_HELIOSTAT][:1]
    if not said:
        return Reason(chain[-1].reason.code, chain[-1].reason.message), False
    said += [x.reason for x in chain if x.stage == chain_pb2.STAGE_PROVIDER][-1:]
    return Reason(said[0].code, "Heliostat " + "; ".join(x.message for x in said)), False


def _rank(job: JobSummary) -> tuple[bool, float, float, str]:
    since_s = seconds(job.pending_since_time) if job.HasField("pending_since_time") else math.inf
    return not job.pending, since_s, -job.cost_per_hour, job.name
