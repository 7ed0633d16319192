"""Actors, placement groups, tasks and drivers in one compact form.

The garbage collector is told to leave these values alone. They form no cycles, and going through
100,000 of them would stop the process for a tenth of a second.
"""

import re
from collections.abc import Mapping

from msgspec import Struct

from heliostat.model.holders import HolderKind
from heliostat.model.resources import MAX_AMOUNT, UNIT, Shape, to_shape

MAX_NAME_CHARS = 256
# A group that reserves CPU adds `CPU_group_<id>` to the node, and `CPU_group_<index>_<id>` for each
# bundle. Work in the group asks for the first, and for the second too if it names a bundle.
GROUP_RESOURCE = re.compile(r"(?P<name>.+)_group_(?P<index>[0-9]+_)?(?P<id>[0-9a-f]{36})", re.S)


class Traits(Struct, frozen=True, cache_hash=True, gc=False):
    """What equal things have in common. `holders.proto` describes most fields."""

    kind: HolderKind
    job_id: bytes
    shape: Shape = ()
    """Of one of them."""
    name: str = ""
    class_name: str = ""
    ray_namespace: str = ""
    id: str = ""
    group_id: str = ""
    submission_id: str = ""
    """Only for the actor that runs a submitted job's entry point."""
    app: str = ""
    detached: bool = False
    internal: bool = False
    of_serve: bool = False
    left_over: bool = False
    queued: bool = False


class Work(Struct, gc=False):
    traits: Traits
    node_id: str
    """Empty while it waits."""
    since_s: float | None
    id: bytes = b""
    """Of an actor or a task."""
    worker_id: bytes = b""
    parent_id: bytes = b""
    """The id of the worker, task or actor that created it."""
    queue_node_id: str = ""
    """For an actor that waits: the node in whose queue it stands."""
    is_parent_task: bool = False
    """It is a task with unfinished work of its own, and so may be blocked in `ray.get`."""


def clip(name: str) -> str:
    return name if len(name) <= MAX_NAME_CHARS else name[: MAX_NAME_CHARS - 3] + "..."


def seconds_from_ms(time_ms: int) -> float | None:
    return time_ms / 1000 if time_ms > 0 else None


def group_id_of(raw: bytes) -> str:
    """All ones is Ray's id for no group."""
    return raw.hex() if raw.strip(b"\xff") else ""


def plain_shape(resources: Mapping[str, float], *, is_placed: bool) -> Shape:
    """With `GPU` for `GPU_group_<id>`. `node:` resources matter only to work that still waits."""
    amounts = {}
    for raw_name, amount in resources.items():
        in_group = GROUP_RESOURCE.fullmatch(raw_name) if "_group_" in raw_name else None
        name = in_group["name"] if in_group else raw_name
        is_marker = (in_group and name == "bundle") or (is_placed and name.startswith("node:"))
        if not is_marker and amount > 0:
            amounts[clip(name)] = round(min(amount, MAX_AMOUNT) * UNIT)
    return to_shape(amounts)
