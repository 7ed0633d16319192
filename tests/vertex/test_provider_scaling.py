"""All four services scale a cluster on the stand-in."""

import asyncio

import grpc
import pytest

from heliostat.api.instances.v1 import instances_pb2
from heliostat.errors import InvalidInputError
from heliostat.model.resources import to_fixed
from heliostat.model.snapshot import Node, NodeStatus
from heliostat.model.write_status import Mode
from heliostat_instances.providers.factory import make_source
from heliostat_instances.providers.vertex import provider
from heliostat_instances.providers.vertex.machines import pool_of, resources_of
from heliostat_instances.providers.vertex.spec.schema import Shape
from tests.support.waiting import eventually
from tests.vertex.scaling import L4, LIMITS, OPT_IN, T4, everything, pools
from tests.vertex.site import HEAD, NAME, pool, resource, write_config
from tests.vertex.standin import QUOTA, UPDATE

pytestmark = pytest.mark.virtual_time


async def test_pool_grows_for_demand_and_with_the_opt_in_shrinks_once_all_of_it_is_idle(site):
    site.vertex.store(resource(*pools()))
    await site.start(busy=everything(T4, L4), **OPT_IN)
    site.vertex.hold = True
    site.nodes.want(3, GPU=1)
    await eventually(lambda: site.vertex.pending, "a resize")
    site.nodes.want(0)
    site.vertex.hold = False
    site.vertex.finish()
    await site.has(t4=4)
    site.nodes.busy = {site.nodes.by_pool[T4][-1]}
    await site.says("another node of the pool has to stay")
    assert site.vertex.counts(NAME)[T4] == 4
    site.nodes.busy.clear()
    await site.has(t4=1)
    assert not (await site.fleet()).recent_losses


async def test_workers_in_the_heads_pool_are_never_shrunk(site):
    site.vertex.store(resource(*pools(head=3)))
    await site.start(LIMITS | {HEAD: {"max_workers": 4}}, **OPT_IN)
    await site.says("the node is in the head's pool")
    site.nodes.want(3, CPU=16)
    await site.has(head=4)


@pytest.mark.parametrize("counts_show_early", [False, True])
async def test_one_resize_at_a_time_even_across_a_restart(site, counts_show_early):
    vertex = site.vertex
    vertex.store(resource(*pools()))
    vertex.hold, vertex.counts_show_early = True, counts_show_early
    first = [f"{T4}-0", f"{L4}-1"]
    await site.start(busy=first)
    site.nodes.want(2, GPU=1)
    await eventually(lambda: vertex.pending, "a resize")
    # Heliostat can show a resize's progress only once Vertex AI has named the operation.
    vertex.report("checking the quota")
    await site.says("checking the quota")
    await site.stop()
    vertex.report("waiting for machines")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vertex, "counts", lambda _: {HEAD: 1, T4: 1, L4: 1})
        await site.start(busy=first)
    site.nodes.want(3, GPU=1)
    await site.says("waiting for machines")
    await site.polls()
    assert len(vertex.sent(UPDATE)) == 1
    vertex.hold = False
    vertex.finish()
    await site.has(t4=4)
    assert len(vertex.sent(UPDATE)) == 2


@pytest.mark.parametrize("news", ["work lands", "the opt-in is withdrawn", "a restart without it"])
async def test_shrink_that_waits_its_turn_is_called_off(site, news):
    vertex = site.vertex
    vertex.store(resource(*pools(t4=3), state="UPDATING"))
    await site.start(**OPT_IN)
    waiting = instances_pb2.INSTANCE_STATE_DRAIN_REQUESTED

    async def removals():
        return sum(each.state == waiting for each in (await site.fleet()).instances)

    await eventually(removals, "a removal")
    if news == "work lands":
        site.nodes.busy.update(site.nodes.by_pool[T4][:1])
    elif news == "the opt-in is withdrawn":
        site.configure()
    else:
        await site.stop()
        await site.start()
    await site.has(t4=3)
    vertex.store(resource(*pools(t4=3)))
    await site.polls()
    assert vertex.sent(UPDATE) == []


@pytest.mark.parametrize("when", ["at once", "later"])
async def test_pool_that_vertex_refuses_makes_way_for_another(site, when):
    vertex = site.vertex
    vertex.store(resource(*pools()))
    await site.start(busy=everything(T4, L4))
    if when == "at once":
        vertex.refuse(grpc.StatusCode.RESOURCE_EXHAUSTED, QUOTA)
    vertex.hold = True
    site.nodes.want(1, GPU=1)
    if when == "later":
        await eventually(lambda: vertex.pending, "a resize")
        vertex.fail(grpc.StatusCode.RESOURCE_EXHAUSTED, QUOTA)
    await site.says(QUOTA)
    await eventually(lambda: vertex.pending, "another resize")
    site.nodes.want(0)
    vertex.finish()
    await site.has(l4=2)


async def test_lost_reply_buys_once(site):
    site.vertex.store(resource(*pools()))
    site.vertex.hold = True
    site.vertex.lose_reply()
    await site.start(busy=everything(T4, L4))
    site.nodes.want(2, GPU=1)
    await eventually(lambda: site.vertex.pending, "a resize")
    await site.polls(20)
    site.nodes.want(0)
    site.vertex.finish()
    await site.has(t4=3)
    assert len(site.vertex.sent(UPDATE)) == 1


async def test_resize_by_someone_else_is_not_undone(site):
    site.vertex.store(resource(*pools(t4=4)))
    await site.start(busy=everything(T4))
    await site.has(t4=4)
    site.vertex.store(resource(*pools(t4=2)))
    await site.polls()
    site.vertex.on_counts(NAME, site.vertex.counts(NAME))
    await site.has(t4=2)
    assert site.vertex.sent(UPDATE) == []


async def test_cluster_with_native_autoscaling_is_only_observed(site):
    bounds = {"min_replica_count": 1, "max_replica_count": 4}
    site.vertex.store(resource(*pools(l4=3, autoscaling_spec=bounds)))
    await site.start()
    site.nodes.want(9, GPU=1)
    await site.says("Vertex AI's own autoscaler has this cluster")
    await site.says("READ_ONLY")
    await site.polls()
    assert site.vertex.sent(UPDATE) == []


@pytest.mark.parametrize("mode", [Mode.SHADOW, Mode.SCALE_UP_ONLY], ids=lambda mode: mode.name)
async def test_modes_that_remove_nothing_shrink_nothing(site, mode):
    site.vertex.store(resource(*pools(t4=3)))
    await site.start(mode=mode, **OPT_IN)
    await site.polls(15)
    assert site.vertex.sent(UPDATE) == []


async def test_gcs_of_another_cluster_changes_nothing(site):
    uris = {"access_uris": {"RAY_HEAD_NODE_INTERNAL_IP": "10.9.9.9:10001"}}
    site.vertex.store(resource(*pools(t4=3), resource_runtime=uris))
    await site.start(syncs=False, **OPT_IN)
    site.nodes.want(9, GPU=1)
    await site.says("check that --gcs-address")
    await site.polls()
    assert site.vertex.sent(UPDATE) == []


async def test_pools_that_cannot_be_scaled_are_named_and_the_rest_go_on(site):
    twins = pool("twin-a", "e2-standard-2", 1), pool("twin-b", "n2-standard-2", 1)
    site.vertex.store(resource(*pools(), *twins, pool("odd", "z9-large", 1), network="vpc"))
    odd = {name: {} for name in ("twin-a", "odd", "worker-pool9")}
    await site.start(odd | {T4: {"min_workers": 2}})
    await eventually(lambda: site.vertex.counts(NAME)[T4] == 2, "the minimum")
    warnings = "\n".join((await site.fleet()).warnings)
    for words in (
        "twin-a is not scaled: its nodes cannot be told from those of twin-b",
        "odd is not scaled: its machine type is not known",
        "worker-pool9 is not scaled: there is no such pool",
        "which stay as they are: twin-b, worker-pool2",
        "cannot grow beyond 8 nodes",
    ):
        assert words in warnings


async def test_pool_with_a_machine_that_never_joins_is_named_and_not_shrunk(site, monkeypatch):
    monkeypatch.setattr(provider, "JOINS_WITHIN_S", 0)
    site.vertex.store(resource(*pools(t4=4)))
    monkeypatch.setattr(site.vertex, "counts", lambda _: {HEAD: 1, T4: 3, L4: 1})
    await site.start(**OPT_IN)
    await site.says("is paid for with a count of 4, and Ray shows 3")
    await site.polls(15)
    assert site.vertex.sent(UPDATE) == []


@pytest.mark.parametrize(
    ("other", "is_scaled"),
    [("n2d-standard-16", False), ("z9-large", False), ("c3-highmem-8", True)],
)
async def test_pool_is_scaled_beside_a_like_head_but_not_beside_a_pool_that_may_be_like_it(
    vertex, tmp_path, other, is_scaled
):
    source = make_source(write_config(tmp_path / "c.yaml", {"plain": {}}), None, None)
    delivered = []
    following = asyncio.create_task(source.follow(delivered.append))
    await asyncio.sleep(0)
    head, plain = pool(HEAD, "n1-standard-16", 1), pool("plain", "n2-standard-16", 1)
    source.see(resource(head, plain, pool("other", other, 1)))
    following.cancel()
    assert ("plain" in delivered[-1].spec.node_types) is is_scaled


def test_config_without_a_location_is_refused(tmp_path):
    config = write_config(tmp_path / "c.yaml", {}, provider={"type": "vertex", "project": 12})
    with pytest.raises(InvalidInputError, match=r"provider\.location: this key is required"):
        make_source(config, None, None)


@pytest.mark.parametrize(
    ("machine", "accelerator", "count", "cpus", "model"),
    [
        ("n1-highmem-8", "NVIDIA_TESLA_V100", 2, 8, "V100"),
        ("g2-standard-48", "NVIDIA_L4", 4, 48, "L4"),
        ("a2-megagpu-16g", "NVIDIA_TESLA_A100", 16, 96, "A100"),
        ("a2-ultragpu-2g", "NVIDIA_A100_80GB", 2, 24, "A100"),
        ("a3-megagpu-8g", "NVIDIA_H100_MEGA_80GB", 8, 208, "H100"),
        ("a4-highgpu-8g", "NVIDIA_B200", 8, 224, "B200"),
    ],
)
def test_resources_follow_from_the_machine(machine, accelerator, count, cpus, model):
    resources = resources_of(Shape(machine, accelerator, count))
    assert resources.pop("memory") > 2**30
    assert resources == {"CPU": cpus, "GPU": count, f"accelerator_type:{model}": 1}


def test_pools_that_differ_only_in_memory_are_told_apart():
    shapes = {
        name: to_fixed(resources_of(Shape(name, "", 0)), name)
        for name in ("n1-standard-8", "n1-highmem-8", "n1-highcpu-8")
    }
    node = Node("a", "a", "", NodeStatus.IDLE, to_fixed({"CPU": 8, "memory": 36 * 2**30}, ""))
    assert pool_of(node, shapes) == "n1-highmem-8"
