"""Reads the live actors."""

import sys
from collections.abc import Hashable

from msgspec.structs import replace

from heliostat.api.ray.v1.gcs_pb2 import ActorTableData
from heliostat.model.holders import HolderKind
from heliostat.pacing import Pacer
from heliostat_state.gcs.holders.work import (
    Traits,
    Work,
    clip,
    group_id_of,
    plain_shape,
    seconds_from_ms,
)
from heliostat_state.gcs.internal_names import SUPERVISOR_PREFIX, is_librarys
from heliostat_state.gcs.serve import names as serve
from heliostat_state.gcs.tables import Tables


async def read_actors(tables: Tables, pacer: Pacer, warnings: list[str]) -> dict[bytes, Work]:
    """By actor id."""
    found: dict[bytes, Work] = {}
    # Thousands of actors are equal, and share one copy of their traits and of their owner's id.
    known: dict[Hashable, Traits] = {}
    owners: dict[bytes, bytes] = {}
    async for actor in tables.live_actors(pacer, warnings):
        address, is_alive = actor.address, actor.state == ActorTableData.ALIVE
        worker_id = address.worker_id
        # An actor holds its resources as soon as it has a worker, while its constructor runs too.
        is_placed = is_alive or bool(worker_id.strip(b"\xff"))
        if actor.name or actor.is_detached:
            traits = _traits(actor, is_placed)
            traits = known.setdefault(traits, traits)
        else:
            asked = tuple(actor.required_resources.items())
            key = actor.job_id, actor.class_name, actor.placement_group_id, asked, is_placed
            traits = known.get(key) or known.setdefault(key, _traits(actor, is_placed))
        actor_id, owner_id = actor.actor_id, actor.owner_address.worker_id
        found[actor_id] = Work(
            traits,
            sys.intern(address.node_id.hex()) if is_placed else "",
            seconds_from_ms(actor.start_time) if is_alive else None,
            actor_id,
            worker_id,
            owners.setdefault(owner_id, owner_id),
            "" if is_placed else sys.intern(address.node_id.hex()),
        )
    return found


def _traits(actor: ActorTableData, is_placed: bool) -> Traits:
    traits = Traits(
        HolderKind.ACTOR,
        actor.job_id,
        plain_shape(actor.required_resources, is_placed=is_placed),
        clip(actor.name),
        clip(actor.class_name),
        clip(actor.ray_namespace) if actor.name else "",
        group_id=group_id_of(actor.placement_group_id),
        detached=actor.is_detached,
    )
    if not actor.is_detached:
        return traits
    if serve.is_replica(actor):
        app, deployment = serve.app_and_deployment(actor.name)
        return replace(traits, name=clip(deployment), app=clip(app), of_serve=True)
    if actor.name.startswith(SUPERVISOR_PREFIX):
        # It stands for the user's entry point, and ends with that.
        submission_id = clip(actor.name.removeprefix(SUPERVISOR_PREFIX))
        return replace(
            traits, name="", ray_namespace="", detached=False, submission_id=submission_id
        )
    is_internal = is_librarys(actor) or serve.is_serves_own(actor)
    return replace(traits, id=actor.actor_id.hex(), internal=is_internal)
