"""Short ways to write the model's values in tests."""

from dataclasses import replace

from heliostat.model.demand import Bundle, Demand, LabelRule, PlacementGroup, Request, Strategy
from heliostat.model.fleet import Fleet, Instance, InstanceState, InstanceTable
from heliostat.model.reason import Reason
from heliostat.model.resources import HEAD_RESOURCE, to_fixed, to_shape
from heliostat.model.snapshot import Node, NodeList, NodeStatus, Snapshot
from heliostat.model.spec import ClusterSpec, NodeType, Policy
from heliostat.providers import traits_of

NOW = 1_000_000.0
GIB = 2**30


def fixed(resources):
    return to_fixed(resources, "a test")


def node_type(name, resources, max_workers=100, price=None, first_host=None, **fields):
    return NodeType(
        name,
        fixed(resources),
        max_workers,
        price_per_hour=price,
        first_host_resources=fixed(first_host or {}),
        **fields,
    )


def spec_of(*node_types, max_workers=1000, upscaling_speed=1e9, idle_timeout_s=60, **policy):
    head = NodeType("head", {}, 0)
    return ClusterSpec(
        "test",
        "fake",
        {each.name: each for each in (head, *node_types)},
        "head",
        max_workers,
        upscaling_speed,
        idle_timeout_s,
        Policy(**policy),
    )


def label(key, *values, negated=False):
    """A selector with one rule."""
    return (LabelRule(key, tuple(sorted(values)), negated),)


def bundle(resources, *selectors):
    return Bundle(to_shape(fixed(resources)), selectors or ((),))


def tasks(count, resources, *selectors):
    return Request(bundle(resources, *selectors), count)


def gang(strategy, *bundles, id="g", locality=None):
    bundles = tuple(each if isinstance(each, Bundle) else bundle(each) for each in bundles)
    return PlacementGroup(id, Strategy[strategy], bundles, locality)


def node(name, kind, *, free=None, idle_s=None, status=None, labels=None, total=None):
    """A node of the type `kind`: full unless it is idle or `free` says otherwise."""
    resources = kind.resources if total is None else fixed(total)
    idle = idle_s is not None
    return Node(
        id=name.encode().ljust(28, b".").hex(),
        instance_id=name,
        node_type=kind.name,
        status=status or (NodeStatus.IDLE if idle else NodeStatus.RUNNING),
        total=resources,
        available=resources if idle else fixed(free or {}),
        labels={**kind.labels, **(labels or {})},
        idle_since_s=NOW - idle_s if idle else None,
    )


def head(idle_s=10_000):
    return node("head", NodeType("head", fixed({HEAD_RESOURCE: 1}), 0), idle_s=idle_s)


def snapshot_of(*things, floor=(), stale=False, time_s=NOW):
    """`things` are nodes, requests and gangs, in any order."""
    nodes, requests, gangs = (
        tuple(each for each in things if isinstance(each, kind))
        for kind in (Node, Request, PlacementGroup)
    )
    return Snapshot(
        "cluster", time_s, NodeList(nodes), Demand(requests, gangs, tuple(floor)), stale
    )


def instance(name, kind, state="RUNNING", **fields):
    """`kind` is a node type or its name."""
    defaults = {
        "create_time_s": NOW - 100,
        "state_time_s": NOW - 10,
        "allocate_time_s": None if state in ("QUEUED", "REQUESTED") else NOW - 90,
    }
    if state in ("RUNNING", "DRAIN_REQUESTED", "DRAINING"):
        defaults |= {"node_id": name.encode().ljust(28, b".").hex(), "join_time_s": NOW - 80}
    reason = Reason("TEST", "a test put it there")
    kind = getattr(kind, "name", kind)
    return Instance(name, kind, InstanceState[state], reason, **defaults | fields)


def fleet_of(*instances, backoffs=()):
    return Fleet(InstanceTable(instances), {b.node_type: b for b in backoffs})


def on_provider(spec, provider_type):
    return replace(spec, provider_type=provider_type, traits=traits_of(provider_type))
