"""Reads the placement groups that hold nodes or wait for them.

The GCS's list has every group that was ever removed, so we do not ask for it. The cluster state
already says which groups there are and what they reserve. Each is then read once, for its name,
its creator and its times.
"""

import re
from collections import Counter, defaultdict
from typing import NamedTuple

from msgspec.structs import replace

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.ray.v1 import gcs_pb2
from heliostat.errors import HeliostatError
from heliostat.model.holders import HolderKind
from heliostat.pacing import Pacer
from heliostat_state.gcs.client import GcsClient
from heliostat_state.gcs.holders.work import (
    GROUP_RESOURCE,
    Traits,
    Work,
    clip,
    plain_shape,
    seconds_from_ms,
)
from heliostat_state.gcs.mirror import Mirror
from heliostat_state.gcs.placeholders.visibility import ID_PREFIX
from heliostat_state.gcs.serve import names as serve

MAX_LOOKUPS = 1000

_PENDING = re.compile("([0-9a-f]{36}):")
_Amounts = defaultdict[str, dict[str, dict[str, float]]]
"""By group and node. The node of the bundles that wait is empty."""


class _Group(NamedTuple):
    traits: Traits
    creator_id: bytes = b""
    created_s: float | None = None
    placed_s: float | None = None


class Groups:
    def __init__(self, client: GcsClient) -> None:
        self._client = client
        self._known: dict[tuple[str, bool], _Group] = {}
        """By id and whether it waits, since a group gets its last time when it is placed."""

    async def read(self, mirror: Mirror, pacer: Pacer, warnings: list[str]) -> list[Work]:
        amounts = await _reservations(mirror, pacer)
        keys = [(x, "" in by_node) for x, by_node in amounts.items() if not _is_placeholder(x)]
        known = self._known = {key: self._known[key] for key in keys if key in self._known}
        problem = "there are too many new ones"
        try:
            for key in [each for each in keys if each not in known][:MAX_LOOKUPS]:
                known[key] = await self._look_up(key[0], pacer)
        except HeliostatError as error:
            problem = str(error)
        if unread := len(keys) - len(known):
            warnings.append(f"{unread:,} of the placement groups have not been read: {problem}")
        found = []
        async for group_id, waits in pacer.each(keys):
            group = known.get((group_id, waits)) or _Group(_traits_from_id(group_id))
            # Ray does not say when a group that was once placed lost a node.
            waits_since_s = None if group.placed_s else group.created_s
            async for node_id, resources in pacer.each(amounts[group_id].items()):
                traits = replace(
                    group.traits, shape=plain_shape(resources, is_placed=bool(node_id))
                )
                since_s = group.placed_s if node_id else waits_since_s
                found.append(Work(traits, node_id, since_s, parent_id=group.creator_id))
        return found

    async def _look_up(self, group_id: str, pacer: Pacer) -> _Group:
        client = self._client
        request = gcs_pb2.GetPlacementGroupRequest(placement_group_id=bytes.fromhex(group_id))
        reply = await pacer.wait_for(client.send(client.groups.GetPlacementGroup, request))
        client.check(reply.status)
        record = reply.placement_group_table_data
        app, name = "", record.name
        if name.startswith(serve.REPLICA_PREFIX):
            app, name = serve.app_and_deployment(name)
        traits = replace(
            _traits_from_id(group_id),
            name=clip(name),
            app=clip(app),
            ray_namespace=clip(record.ray_namespace) if name else "",
            detached=record.is_detached,
            of_serve=record.name.startswith((serve.REPLICA_PREFIX, serve.GANG_PREFIX)),
        )
        return _Group(
            traits,
            record.creator_actor_id,
            seconds_from_ms(record.placement_group_creation_timestamp_ms),
            seconds_from_ms(record.placement_group_final_bundle_placement_timestamp_ms),
        )


async def _reservations(mirror: Mirror, pacer: Pacer) -> _Amounts:
    amounts: _Amounts = defaultdict(dict)
    gangs = mirror.header.pending_gang_resource_requests
    async for node in pacer.each(mirror.nodes()):
        for name in [each for each in node.total_resources if "_group_" in each]:
            if (found := GROUP_RESOURCE.fullmatch(name)) and not found["index"]:
                on_node = amounts[found["id"]].setdefault(node.node_id.hex(), {})
                on_node[name] = node.total_resources[name]
    async for gang in pacer.each(gangs):
        if found := _PENDING.match(gang.details):
            amounts[found[1]][""] = _asked_by(gang)
    return amounts


def _asked_by(gang: ray_pb.GangResourceRequest) -> dict[str, float]:
    asked: Counter[str] = Counter()
    selectors = gang.bundle_selectors
    for bundle in selectors[0].resource_requests if selectors else gang.requests:
        asked.update(bundle.resources_bundle)
    return dict(asked)


def _traits_from_id(group_id: str) -> Traits:
    """A group's id ends with that of its job."""
    return Traits(HolderKind.PLACEMENT_GROUP, bytes.fromhex(group_id[-8:]), id=group_id)


def _is_placeholder(group_id: str) -> bool:
    return group_id.startswith(ID_PREFIX.hex())
