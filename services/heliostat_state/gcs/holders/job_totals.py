"""Sums up a reading by job and by Serve application."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

from heliostat.api.state.v1 import holders_pb2
from heliostat.model.holders import HolderKind, Job
from heliostat.model.resources import UNIT, Shape, to_shape
from heliostat.pacing import Pacer
from heliostat.wire.holders import write_holder, write_job
from heliostat_state.gcs.holders.reading import MAX_UNITS, Reading, Row
from heliostat_state.gcs.holders.work import Traits


class _Total:
    def __init__(self) -> None:
        self.team = ""
        self.nodes: defaultdict[Shape, list[str]] = defaultdict(list)
        """By what it holds on each."""
        self.waiting: list[Row] = []
        self.has_more_than_apps = False


async def write_totals(
    reading: Reading,
    waiting: Sequence[Row],
    team_key: str,
    response: holders_pb2.ListJobTotalsResponse,
) -> None:
    """`waiting` takes the place of the reading's own rows that wait."""
    jobs: defaultdict[Job, _Total] = defaultdict(_Total)
    # Ray's own actors serve every job, so they count only for a job that has nothing else.
    internal: defaultdict[Job, _Total] = defaultdict(_Total)
    apps: defaultdict[str, _Total] = defaultdict(_Total)

    @cache
    def totals_of(traits: Traits) -> list[_Total]:
        found = [apps[traits.app]] if traits.app else []
        if known := reading.job_of(traits):
            found.append((internal if traits.internal else jobs)[known.job])
            for each in found:
                each.team = known.teams.get(team_key, "")
                each.has_more_than_apps |= not traits.app
        return found

    pacer = Pacer()
    async for row in pacer.each(waiting):
        for total in totals_of(row.traits):
            total.waiting.append(row)
    async for node_id, rows in pacer.each(reading.rows.items()):
        here: dict[_Total, list[Row]] = {}
        for row in rows if node_id else ():
            for total in totals_of(row.traits):
                here.setdefault(total, []).append(row)
        for total, own in here.items():
            total.nodes[_held(own)].append(node_id)

    listed: list[tuple[Job | None, str, _Total]] = [(None, *each) for each in apps.items()]
    for job, total in ({k: x for k, x in internal.items() if any(x.nodes)} | jobs).items():
        if job.end_s is None or total.has_more_than_apps:
            listed.append((job, "", total))
    async for of, app, total in pacer.each(listed):
        message = response.totals.add(job=of and write_job(of), app=app, team=total.team)
        for shape, node_ids in total.nodes.items():
            resources = {name: min(units, MAX_UNITS) / UNIT for name, units in shape}
            message.held.add(resources=resources, node_ids=node_ids)
        async for row in pacer.each(total.waiting):
            message.waiting.append(write_holder(reading.holder("", row)))


def _held(rows: list[Row]) -> Shape:
    """On one node. What runs in one of these placement groups is counted with the group."""
    groups = {row.traits.id for row in rows if row.traits.kind is HolderKind.PLACEMENT_GROUP}
    held: dict[str, int] = {}
    for row in rows:
        traits = row.traits
        if traits.group_id not in groups or traits.kind is HolderKind.PLACEMENT_GROUP:
            for name, units in traits.shape:
                held[name] = held.get(name, 0) + units * row.count
    return to_shape(held)
