"""Seeded random clusters with every feature that the referee does not know."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from heliostat.lifecycle.admit import Order, admit
from heliostat.model.cluster_view import ClusterView
from heliostat.model.demand import Locality, Strategy, matches
from heliostat.model.provider import Capabilities
from heliostat.model.resources import amount_of, total
from heliostat.planner.memory import Memory
from heliostat.planner.plan import plan_round
from heliostat.planner.supply.node_types import hosts_of, labels_of
from tests.planner.planning import launched, plan_for, world_of
from tests.support.values import NOW, bundle, gang, instance, label, node, node_type, spec_of, tasks


def random_type(rng, name, priced):
    size = rng.choice([1, 1, 1, 2, 4])
    resources = {"CPU": rng.choice([2, 4, 8, 32]), "GPU": rng.choice([0, 0, 1, 4])}
    return node_type(
        name,
        resources | {"disk": rng.choice([10, 25, 100])},
        max_workers=size * rng.choice([1, 3, 8, 200]),
        min_workers=size * (rng.random() < 0.15),
        price=round(rng.uniform(0, 3), 1) if priced else None,
        priority=rng.choice([0, 0, 1]),
        labels={"zone": rng.choice("abc")},
        hosts_per_replica=size,
        first_host={"lead": 1} if size > 1 else None,
    )


def random_bundle(rng):
    resources = {"CPU": rng.choice([0.5, 1, 2, 3]), "disk": rng.choice([0, 3, 7])}
    resources |= rng.choice([{}, {}, {}, {"GPU": 1}, {"GPU": 0.4}, {"lead": 1}])
    zones = [label("zone", each) for each in rng.sample("abcd", rng.choice([0, 0, 0, 1, 2]))]
    return bundle(resources, *zones)


def random_world(seed):
    rng = random.Random(seed)
    priced = rng.random() < 0.7
    types = [random_type(rng, f"t{n}", priced) for n in range(rng.randint(1, 5))]
    spec = spec_of(
        *types,
        max_workers=rng.choice([20, 30, 1000]),
        upscaling_speed=rng.choice([1.0, 1e9, 1e9]),
        strict_priority=rng.random() < 0.3,
        max_price_per_hour=rng.choice([None, None, 12.0]),
    )
    things = []
    for number, kind in enumerate(rng.choices(types, k=rng.randint(0, 5))):
        standing = rng.choice(
            [{"free": {"CPU": 1.5, "disk": 5}}, {"idle_s": 9}, {"idle_s": 99}, None]
        )
        replica = f"r{number}" if kind.hosts_per_replica > 1 else ""
        for name in (f"n{number}-{host}" for host in range(kind.hosts_per_replica)):
            things.append(
                instance(name, kind, "RUNNING" if standing else "STARTING", replica_id=replica)
            )
            things += [node(name, kind, **standing)] if standing else []
    for _ in range(rng.randint(0, 5)):
        things.append(tasks(rng.choice([1, 5, 60]), {})._replace(bundle=random_bundle(rng)))
    for number in range(rng.choice([0, 1, 3])):
        bundles = [random_bundle(rng) for _ in range(2)] * rng.randint(1, 2)
        strict = rng.choice([None, None, Strategy.STRICT_PACK, Strategy.STRICT_SPREAD])
        locality = strict and Locality("zone", strict)
        strategy = "PACK" if locality else rng.choice(list(Strategy)).name
        things.append(gang(strategy, *bundles, id=str(number), locality=locality))
    floor = [tasks(rng.choice([2, 30]), {"CPU": 2})] if rng.random() < 0.3 else []
    return replace(spec, policy=replace(spec.policy, load_lag_s=0)), *world_of(*things, floor=floor)


def check_placements(spec, snapshot, plan):
    demand, nodes, zones = snapshot.demand, snapshot.nodes.by_instance, {}
    for each in plan.placements:
        kind, live = spec.node_types[each.node_type], nodes.get(each.instance_id)
        room, labels = (
            (live.available, live.labels) if live else (hosts_of(kind)[0][0], labels_of(kind))
        )
        held = [demand.requests[r].bundle for r, count in each.requests for _ in range(count)]
        held += [demand.gangs[g].bundles[b] for g, b in each.gang_bundles]
        assert all(any(matches(s, labels) for s in one.selectors) for one in held)
        assert all(
            n <= amount_of(room, name) for name, n in total(dict(b.shape) for b in held).items()
        )
        assert each.instance_id not in {removal.instance_id for removal in plan.removals}
        for g, _ in each.gang_bundles:
            zones.setdefault(g, []).append(labels["zone"])
    for g, used in zones.items():
        whole = demand.gangs[g]
        assert len(used) == len(whole.bundles)
        if whole.locality:
            packed = whole.locality.strategy is Strategy.STRICT_PACK
            assert len(set(used)) == (1 if packed else len(used))
    new_hosts = Counter()
    for each in plan.placements:
        new_hosts[each.node_type] += each.copies * (each.instance_id is None)
    for launch in plan.launches:
        new_hosts[launch.node_type] -= launch.hosts
    assert not +new_hosts


@pytest.mark.parametrize("seed", range(150))
def test_plan_is_admitted_and_replanning_asks_for_nothing_new(seed):
    spec, fleet, snapshot = random_world(seed)
    # Otherwise the first round would only ask which idle nodes hold a driver or an actor's owner.
    first = Memory(asked_for_actors=True)
    plan, memory = plan_round(first, ClusterView(spec, fleet, snapshot), NOW)
    assert plan_round(first, ClusterView(spec, fleet, snapshot), NOW)[0] == plan
    check_placements(spec, snapshot, plan)
    order = Order("first", snapshot.cluster_id, plan.launches, plan.removals)
    fleet = admit(fleet, spec, Capabilities(multi_host=True), snapshot, order, NOW).fleet
    view = ClusterView(spec, fleet, replace(snapshot, time_s=NOW + 1))
    again, _ = plan_round(memory, view, NOW + 1)
    check_placements(spec, snapshot, again)
    assert again.launches == ()


@pytest.mark.parametrize("shapes", [12, 50])
def test_nothing_new_is_asked_for_as_the_nodes_join_one_by_one(shapes):
    rng = random.Random(shapes)
    sizes = ((8, 64, 1.0), (16, 32, 1.1), (64, 256, 5.3))
    types = {f"t{c}": node_type(f"t{c}", {"CPU": c, "disk": d}, 1000, price=p) for c, d, p in sizes}
    spec = spec_of(*types.values())
    demand = [
        tasks(rng.randint(5, 60), {"CPU": rng.choice([1, 2, 3, 5]), "disk": rng.randint(1, 20)})
        for _ in range(shapes)
    ]
    hosts = list(enumerate(launched(plan_for(spec, *demand)).elements()))
    for joined in (1, len(hosts) // 2):
        nodes = [node(str(n), types[name], idle_s=0.5) for n, name in hosts[:joined]]
        coming = [instance(str(n), name, "STARTING") for n, name in hosts[joined:]]
        assert plan_for(spec, *demand, *nodes, *coming).launches == ()


def test_work_beyond_the_maximum_is_not_blamed_on_the_size_of_the_plan():
    spec = spec_of(node_type("small", {"CPU": 1}, max_workers=8), upscaling_speed=1.0)
    plan = plan_for(spec, tasks(20, {"CPU": 1}))
    assert launched(plan) == {"small": 5}
    assert sum(each.copies for each in plan.unmet) == 15
    assert all("upscaling_speed is 1" in each.reason.message for each in plan.unmet)
