"""Sums up a reading by node and owner."""

import secrets
from collections import defaultdict
from typing import NamedTuple

from heliostat.api.state.v1 import holders_pb2
from heliostat.model.holders import HolderKind, Owner, OwnerUsage
from heliostat.model.resources import UNIT, Shape, to_shape
from heliostat.pacing import Pacer
from heliostat_state.gcs.holders.reading import Reading, Row

_OF_THIS_PROCESS = secrets.token_hex(4)


class Usage(NamedTuple):
    version: str
    by_node: dict[str, frozenset[OwnerUsage]]


async def sum_usage(reading: Reading, team_key: str, pacer: Pacer) -> Usage:
    by_node, digest = {}, 0
    # Many nodes are used in the same way, and share one copy.
    shared: dict[OwnerUsage, OwnerUsage] = {}
    async for node_id, rows in pacer.each(reading.rows.items()):
        if node_id and (entries := _on_one_node(reading, rows, team_key)):
            by_node[node_id] = frozenset(shared.setdefault(each, each) for each in entries)
            digest = hash((digest, node_id, by_node[node_id]))
    return Usage(f"{_OF_THIS_PROCESS}-{digest % 2**64:x}", by_node)


async def write_usage(
    usage: Usage, response: holders_pb2.GetUsageByOwnerResponse, pacer: Pacer
) -> None:
    positions: dict[Owner, int] = {}
    async for node_id, entries in pacer.each(usage.by_node.items()):
        for owner, reserved, tasks, parent_task_cpus in sorted(entries):
            position = positions.setdefault(owner, len(positions))
            if position == len(response.owners):
                response.owners.add(job=owner.job, team=owner.team, app=owner.app)
            response.usage.add(
                node_id=node_id,
                owner=position,
                reserved=_floats(reserved),
                tasks=_floats(tasks),
                parent_task_cpus=parent_task_cpus / UNIT,
            )


def _on_one_node(reading: Reading, rows: list[Row], team_key: str) -> list[OwnerUsage]:
    sums: defaultdict[Owner, tuple[dict[str, int], dict[str, int]]] = defaultdict(lambda: ({}, {}))
    parent_cpus: defaultdict[Owner, int] = defaultdict(int)
    for row in rows:
        traits = row.traits
        # An actor that reserves nothing is listed with nothing, since it still keeps its node.
        keeps_node = traits.kind is HolderKind.ACTOR and not traits.internal
        if traits.group_id or not (traits.shape or keeps_node):
            continue
        owner = Owner(app=traits.app)
        if known := reading.job_of(traits):
            owner = Owner(known.job.name, known.teams.get(team_key, ""), traits.app)
        held = sums[owner][traits.kind is HolderKind.TASK]
        for name, units in traits.shape:
            held[name] = held.get(name, 0) + units * row.count
        if row.parent_tasks:
            parent_cpus[owner] += dict(traits.shape).get("CPU", 0) * row.parent_tasks
    return [
        OwnerUsage(owner, to_shape(held), to_shape(tasks), parent_cpus[owner])
        for owner, (held, tasks) in sums.items()
    ]


def _floats(shape: Shape) -> dict[str, float] | None:
    """An empty map would take as much memory as a full one."""
    return {name: units / UNIT for name, units in shape} or None
