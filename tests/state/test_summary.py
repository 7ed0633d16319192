"""The load summary, held against Ray's own `LoadMetrics`."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest
from ray.autoscaler._private import load_metrics
from ray.core.generated.gcs_pb2 import PlacementGroupTableData

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.state.v1 import state_pb2 as state_pb
from heliostat_state.heartbeats.node_table import NodeTable
from heliostat_state.heartbeats.render import render
from heliostat_state.heartbeats.report import read_report
from heliostat_state.summary import summarize
from tests.state.stand_in import WORKER, node

NOW_S = 1000
NODE_SHAPES = [
    {"CPU": 2, "memory": 2**33, "object_store_memory": 2**31},
    {"CPU": 7.5, "GPU": 4, "accelerator_type:A100": 1},
    {"TPU": 8, "custom": 0.25},
]
BUNDLES = [{"CPU": 1}, {"CPU": 0.5, "memory": 2**30}, {"GPU": 1, "CPU": 4}, {"TPU": 4}]


def feed_both(rng, monkeypatch):
    """Give one random cluster to Ray's class and to ours."""
    clock = SimpleNamespace(now_s=0)
    monkeypatch.setattr(load_metrics, "time", SimpleNamespace(time=lambda: clock.now_s))
    theirs, roster = load_metrics.LoadMetrics(), NodeTable(timeout_s=NOW_S)
    waiting, infeasible, groups = [], [], []
    for index, heard_s in enumerate(sorted(rng.sample(range(NOW_S), rng.randint(1, 12)))):
        clock.now_s, ip, idle_s = heard_s, f"10.0.0.{index}", rng.randint(1, 500)
        total = rng.choice(NODE_SHAPES)
        free = {name: total[name] * rng.randint(1, 4) / 4 for name in total if rng.random() < 0.7}
        request = state_pb.HeartbeatRequest(
            node_id=ip, ip=ip, total_resources=total, available_resources=free
        )
        request.idle_duration.FromSeconds(idle_s)
        for ours, all_nodes in (
            (request.waiting_bundles, waiting),
            (request.infeasible_bundles, infeasible),
        ):
            for bundle in rng.choices(BUNDLES, k=rng.randint(0, 3)):
                all_nodes.extend([bundle] * ours.add(resources=bundle, count=index + 1).count)
        for _ in range(rng.randint(0, 2)):
            strategy, bundles = rng.randrange(4), rng.choices(BUNDLES[:2], k=rng.randint(1, 3))
            request.pending_placement_groups.add(
                strategy=strategy, bundles=[{"resources": each} for each in bundles]
            )
            units = [{"unit_resources": each} for each in bundles]
            groups.append(PlacementGroupTableData(strategy=strategy, bundles=units))
        roster.hear(read_report(request), heard_s)
        # Ray's class takes the whole cluster's demand with each node.
        theirs.update(ip, ip.encode(), total, free, idle_s, waiting, infeasible, groups)
    clock.now_s = NOW_S
    state = render(roster, None, NOW_S)
    requested = rng.choices(BUNDLES, k=rng.randint(0, 6))
    theirs.set_resource_requests(requested)
    state.cluster_resource_constraints.add(
        resource_requests=[{"request": {"resources_bundle": b}, "count": 1} for b in requested]
    )
    ages_s = {node_id: NOW_S - member.heard_s for node_id, member in roster.live.items()}
    return summarize(state, ages_s), theirs


def bag(pairs):
    return tuple(sorted((tuple(sorted(shape.items())), count) for shape, count in pairs))


def our_bag(entries):
    return bag((entry.resources, entry.count) for entry in entries)


def usage(by_resource):
    return {name: (each.used, each.total) for name, each in by_resource.items()}


def spread(stats):
    return f"Min={stats.min.seconds} Mean={stats.mean.seconds} Max={stats.max.seconds}"


@pytest.mark.parametrize("seed", range(40))
def test_summary_equals_ray_load_metrics_field_by_field(seed, monkeypatch):
    ours, metrics = feed_both(random.Random(seed), monkeypatch)
    theirs, info = metrics.summary(), metrics._info()
    assert usage(ours.usage) == theirs.usage
    assert {each.ip: usage(each.usage) for each in ours.nodes} == theirs.usage_by_node
    assert our_bag(ours.resource_demand) == bag(theirs.resource_demand)
    assert our_bag(ours.requested_resources) == bag(theirs.request_demand)
    assert our_bag(ours.node_shapes) == bag(theirs.node_types)
    assert Counter(
        (ray_pb.PlacementStrategy.Name(each.strategy), our_bag(each.bundles), each.count)
        for each in ours.placement_group_demand
    ) == Counter((each["strategy"], bag(each["bundles"]), n) for each, n in theirs.pg_demand)
    assert ours.capacity == metrics.resources_avail_summary()
    assert spread(ours.idle_durations) == info["NodeIdleSeconds"]
    assert spread(ours.heartbeat_ages) == info["TimeSinceLastHeartbeat"]
    delayed = [(each.ip, each.heartbeat_age.seconds) for each in ours.most_delayed_nodes]
    assert delayed == list(info["MostDelayedHeartbeats"].items())


async def test_nodes_that_share_an_ip_are_counted_apart(fed):
    for name, total in (("a", {"CPU": 1, "GPU": 4}), ("b", {"CPU": 2, "TPU": 8})):
        await fed.heartbeat(name, ip="127.0.0.1", total_resources=total)
    summary = await fed.summary()
    assert summary.capacity == "3 CPUs, 4 GPUs, 8 TPUs"
    assert usage(summary.usage)["CPU"] == (3, 3)
    assert len(summary.nodes) == len(summary.most_delayed_nodes) == 2


async def test_dead_nodes_and_unreadable_demand_are_left_out(gcs, mirror):
    gcs.state.node_states.append(node(b"d" * 28, ray_pb.DEAD))
    for amount in (-1, 1):
        gcs.state.pending_resource_requests.add(
            request={"resources_bundle": {"CPU": amount}}, count=2
        )
    await gcs.polled()
    summary = await mirror.summary()
    assert [each.node_id for each in summary.nodes][1:] == [WORKER.hex()]
    assert our_bag(summary.resource_demand) == bag([({"CPU": 1}, 2)])
