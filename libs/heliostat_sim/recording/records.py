"""The lines of a recording. Released fields keep their meaning; a new one needs a default."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

FORMAT = "heliostat-recording"
VERSION = 1

Amounts = dict[str, Annotated[int, Meta(ge=0, le=2**63 - 1)]]
"""In steps of 1/10,000."""
Index = Annotated[int, Meta(ge=0)]
"""Of a bundle or a node, in the order in which the session has introduced them."""
Rule = tuple[str, tuple[str, ...], bool]
StrategyNumber = Annotated[int, Meta(ge=0, le=3)]
Counts = tuple[tuple[Index, Annotated[int, Meta(ge=0)]], ...]
"""Pairs of a bundle and its copies."""


class Header(Struct):
    format: str
    version: int


class BundleRecord(Struct, array_like=True):
    amounts: Amounts
    selectors: tuple[tuple[Rule, ...], ...] = ((),)


class NodeRecord(Struct, array_like=True):
    id: str
    node_type: str
    is_head: bool


class LoadRecord(Struct, array_like=True, omit_defaults=True):
    node: Index
    used: Amounts = {}
    """By tasks and actors outside of placement groups."""
    busy: bool = False
    reserved: tuple[tuple[str, Index, Index], ...] = ()
    """Each is a placement group's id, the position of one of its bundles, and that bundle."""


class GangRecord(Struct, array_like=True):
    id: str
    strategy: StrategyNumber
    bundles: tuple[Index, ...]
    locality: tuple[str, StrategyNumber, tuple[Rule, ...]] | None = None


class BootRecord(Struct, array_like=True):
    node_type: str
    seconds: Annotated[float, Meta(ge=0, lt=1e10)]
    """From when the provider made the machine until its node joined."""


class Sample(Struct, omit_defaults=True):
    """What has changed since the last sample. One with no change shows that recording went on."""

    time_s: Annotated[float, Meta(gt=0, lt=1e10)]
    first: bool = False
    """It begins a session: nothing is known from before it."""
    bundles: list[BundleRecord] = []
    joined: list[NodeRecord] = []
    loads: list[LoadRecord] = []
    left: list[Index] = []
    requests: Counts | None = None
    gangs: list[GangRecord] = []
    """Those that have begun to wait, or wait for other bundles than before."""
    gangs_left: list[str] = []
    floor: Counts | None = None
    boots: list[BootRecord] = []
    """Those that have ended since the last sample."""


def line_of(record: Header | Sample) -> bytes:
    return msgspec.json.encode(record) + b"\n"
