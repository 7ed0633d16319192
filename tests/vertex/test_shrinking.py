"""By default no pool's count falls, and `status` and `why` say what that costs."""

import io
import time
from itertools import combinations_with_replacement, permutations, product

import grpc
import pytest
from rich.console import Console

from heliostat.api.instances.v1 import instances_pb2
from heliostat.errors import RefusedError, StaleError
from heliostat.feeds.snapshot import SnapshotFeed
from heliostat.lifecycle.admit import Order, admit
from heliostat.lifecycle.reconcile import PassMemory, reconcile
from heliostat.lifecycle.work_queue import WorkQueue
from heliostat.model.fleet import InstanceState
from heliostat.model.plan import Launch, Removal
from heliostat.model.provider import Change, GroupChange, Observation
from heliostat.model.reason import Code, Reason
from heliostat.model.snapshot import NodeStatus
from heliostat_cli import queries
from heliostat_cli.render import reports
from heliostat_cli.render.status import status_view
from heliostat_cli.render.why import why_view
from heliostat_instances.providers.factory import make_provider, make_source
from heliostat_instances.providers.vertex.observation import PoolNodes
from heliostat_instances.providers.vertex.provider import VertexProvider
from heliostat_state.service import StateService
from tests.support.hosting import hosted
from tests.support.values import (
    NOW,
    fleet_of,
    instance,
    node,
    node_type,
    on_provider,
    snapshot_of,
    spec_of,
)
from tests.support.waiting import eventually
from tests.vertex.scaling import L4, LIMITS, OPT_IN, SHAPES, T4, everything, pools
from tests.vertex.site import HEAD, NAME, Nodes, resource, write_config
from tests.vertex.standin import QUOTA, UPDATE

pytestmark = pytest.mark.virtual_time


def shown(view):
    console = Console(file=io.StringIO(), width=1000)
    console.print(view)
    return console.file.getvalue()


async def idle_pools(site, count, removable, advising=""):
    """Nodes reach their idle timeouts one by one, and the advice changes with the last."""

    async def probe():
        found = (await site.status()).idle_pools
        counts = len(found), sum(each.removable_nodes for each in found)
        return counts == (count, removable) and advising in str(found)

    await eventually(probe, "status to list the idle pools")
    return await site.status()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"node_types": LIMITS | {T4: {"max_workers": 2}}},
        {"node_types": LIMITS | {T4: {"max_workers": 0}}, "over_maximum_deadline_s": 0},
        {"node_types": {L4: LIMITS[L4]}},
    ],
    ids=["past the timeout", "over a maximum", "past an eviction deadline", "not in the config"],
)
async def test_idle_pool_keeps_its_count(site, settings):
    site.vertex.store(resource(*pools(t4=4)))
    await site.start(**settings)
    await site.polls(15)
    assert site.vertex.sent(UPDATE) == []
    await site.has(t4=4)
    assert "removed once they are idle" not in str(await site.status())


async def test_pool_whose_nodes_die_or_never_join_keeps_its_count(site, monkeypatch):
    site.vertex.store(resource(*pools(t4=4)))
    with monkeypatch.context() as patch:
        patch.setattr(site.vertex, "counts", lambda _: {HEAD: 1, T4: 2, L4: 1})
        await site.start(start_timeout_s=0.1, capacity_deadline_s=0.1, node_grace_s=0)
    await site.polls(10)
    site.vertex.on_counts(NAME, {HEAD: 1, T4: 0, L4: 1})
    await site.polls(15)
    assert site.vertex.sent(UPDATE) == []


@pytest.mark.parametrize("restarts", [False, True])
async def test_growth_that_is_no_longer_needed_is_not_taken_back(site, restarts):
    vertex = site.vertex
    vertex.store(resource(*pools()))
    vertex.hold = True
    await site.start(busy=[f"{T4}-0", f"{L4}-1"], unneeded_launch_grace_s=0)
    site.nodes.want(2, GPU=1)
    await eventually(lambda: vertex.pending, "a resize")
    site.nodes.want(0)
    site.nodes.busy.clear()
    if restarts:
        await site.stop()
        await site.start(unneeded_launch_grace_s=0)
    await site.polls(40)

    async def are_both_awaited():
        states = [each.state for each in (await site.fleet()).instances]
        return states.count(instances_pb2.INSTANCE_STATE_REQUESTED) == 2

    await eventually(are_both_awaited, "the launches that cannot be cancelled")
    vertex.finish()
    await idle_pools(site, 1, removable=2)
    assert (vertex.counts(NAME)[T4], len(vertex.sent(UPDATE))) == (3, 1)


async def test_status_and_why_give_the_cost_and_both_ways_out(site):
    site.vertex.store(resource(*pools(l4=4)))
    await site.start(LIMITS | {L4: {"min_workers": 1, "max_workers": 5}})
    status = await idle_pools(site, 1, removable=3, advising="cluster update")
    (data,) = reports.as_data(status)["idle_pools"]
    advice = data.pop("advice")
    assert data == {
        "node_type": L4,
        "idle_nodes": 4,
        "removable_nodes": 3,
        "cost_per_hour": 8,
        "saving_per_hour": 6,
        "estimated": False,
    }
    assert f"heliostat cluster update demo --count {L4}=1" in advice
    assert "shrink_without_drain: true" in advice
    assert f'"{L4}" has 4 idle nodes, at 8.00 an hour' in shown(status_view(status))
    assert f"3 nodes would save 6.00 an hour. {advice}" in shown(status_view(status))

    kept = (await queries.explain(site.peer, L4)).plan.kept
    assert sorted(each.reason.code for each in kept) == ["MINIMUM", *["SHRINK_NOT_ALLOWED"] * 3]
    held = next(each for each in kept if each.reason.code == "SHRINK_NOT_ALLOWED")
    why = shown(why_view(await queries.explain(site.peer, held.instance_id)))
    assert "Vertex AI chooses which node" in why
    assert "shrink_without_drain" in why

    site.configure(**OPT_IN)
    await site.has(l4=1)
    await idle_pools(site, 0, removable=0)


async def test_idle_pool_without_a_price_has_the_estimate_that_the_table_shows(site):
    site.vertex.store(resource(*pools(t4=3)))
    await site.start(prices={L4: 2})
    status = await idle_pools(site, 1, removable=2, advising="cluster update")
    (data,) = reports.as_data(status)["idle_pools"]
    (row,) = (each for each in status.node_types if each.name == T4)
    assert data["estimated"]
    assert data["cost_per_hour"] == pytest.approx(row.cost_per_hour, abs=1e-5) != 0
    (said,) = (each for each in shown(status_view(status)).splitlines() if "Idle:" in each)
    assert f"3 idle nodes, at an estimated {data['cost_per_hour']:.2f} an hour" in said


async def test_status_does_not_advise_shrinking_a_pool_that_is_in_use(site, monkeypatch):
    site.vertex.store(resource(*pools(head=3, t4=3)))
    await site.start(LIMITS | {HEAD: {"max_workers": 4}}, busy=everything(T4)[2:3])
    status = await idle_pools(site, 2, removable=4, advising="cluster update")
    advice = {each.node_type: each.advice for each in status.idle_pools}
    assert "--count" not in advice[T4]
    assert "shrink_without_drain" in advice[T4]
    assert f"--count {HEAD}=0" in advice[HEAD]
    monkeypatch.setattr("heliostat.savings.inputs.LASTING_S", 0)
    (saving,) = (await queries.savings(site.peer)).savings
    assert saving.steps[0].command == f"heliostat cluster update demo --count {HEAD}=0"
    assert "shrink_without_drain" not in advice[HEAD]


def test_another_callers_plan_cannot_shrink_a_pool():
    kind = node_type(T4, {"CPU": 8})
    spec = on_provider(spec_of(kind), "vertex")
    snapshot = snapshot_of(node("a", kind, idle_s=999), node("b", kind, idle_s=999))
    order = Order(
        "d", snapshot.cluster_id, removals=(Removal("a", T4, Reason(Code.IDLE_TIMEOUT, "")),)
    )
    fleet = fleet_of(instance("a", kind), instance("b", kind))
    with pytest.raises(RefusedError, match="shrink_without_drain"):
        admit(fleet, spec, VertexProvider.capabilities, snapshot, order, NOW)


def test_launch_that_is_cancelled_as_vertex_accepts_it_is_still_awaited():
    kind, can = node_type(T4, {"CPU": 8}), VertexProvider.capabilities
    spec, snapshot = on_provider(spec_of(kind), "vertex"), snapshot_of()
    launch = Order("d", launches=(Launch(T4, 1, Reason(Code.DEMAND, "")),))
    fleet = admit(fleet_of(), spec, can, snapshot, launch, NOW).fleet
    (name,) = (key for key, each in fleet.instances.items() if not each.is_head)
    cancel = Order(
        "e", snapshot.cluster_id, removals=(Removal(name, T4, Reason(Code.NOT_NEEDED, "")),)
    )
    fleet = admit(fleet, spec, can, snapshot, cancel, NOW).fleet
    accepted = Observation("1", targets={T4: 1}, minimums={T4: 1}, busy=True)
    fleet = reconcile(
        PassMemory(WorkQueue()), fleet, spec, can, accepted, snapshot, NOW + 1
    ).update.fleet
    assert fleet.instances[name].state is InstanceState.REQUESTED


def losses_during(readings, target):
    """Nodes a, b and c are to go, and d is to stay. Returns the losses and the fleet's states.

    Each reading names the nodes that the provider finds dead, then those that the reconciler does.
    """
    kind, can = node_type(T4, {"CPU": 8}), VertexProvider.capabilities
    spec = on_provider(spec_of(kind), "vertex")
    fleet = fleet_of(*(instance(x, kind, "DRAIN_REQUESTED") for x in "abc"), instance("d", kind))
    losses = set()
    for unlisted, dead in readings:
        alive = [node(x, kind, idle_s=999) for x in "abcd" if x not in unlisted]
        pool_nodes = PoolNodes(HEAD, None, {T4: alive}, [])
        machines = tuple(pool_nodes.instances({T4: target}, "abc", dict.fromkeys("abcd", 0)))
        nodes = [node(x, kind, idle_s=999) for x in "abcd" if x not in dead]
        snapshot = snapshot_of(*nodes, *(node(x, kind, status=NodeStatus.DEAD) for x in dead))
        step = reconcile(
            PassMemory(WorkQueue()),
            fleet,
            spec,
            can,
            Observation("1", machines, {T4: target}),
            snapshot,
            NOW,
        ).update
        fleet, lost = step.fleet, (Code.NODE_DEAD, Code.DELETED_BY_OTHERS)
        losses |= {move.after.id for move in step.moves if move.after.reason.code in lost}
    assert fleet.backoffs == {}
    return losses, {key: each.state.name for key, each in fleet.instances.items()}


def test_no_order_in_which_vertex_takes_nodes_is_a_loss():
    # The provider reads Ray's nodes a moment before the reconciler, and either can miss a step.
    moments = list(combinations_with_replacement(range(4), 2))
    for *taken, kept in permutations("abcd"):
        for first, second in product(moments, repeat=2):
            if first[1] <= second[0]:
                readings = [(taken[:i], taken[:j]) for i, j in (first, second, (3, 3))]
                assert losses_during(readings, 1) == (set(), {kept: "RUNNING"}), readings


def test_node_that_dies_before_its_pool_shrinks_is_a_loss():
    assert losses_during([("d", "d")], 4)[0] == {"d"}


@pytest.fixture
async def provider(vertex, tmp_path):
    """The provider alone, on a cluster whose T4 pool has three idle nodes."""
    vertex.store(resource(*pools(t4=3)))
    async with hosted(lambda _: [StateService(None)]) as peer:
        await Nodes(peer, vertex, SHAPES).beat()
        source = make_source(write_config(tmp_path / "c.yaml", LIMITS), None, None)
        made = make_provider(source, None, tmp_path, SnapshotFeed(peer, time.time))
        yield made
        await made.close()


async def test_provider_lowers_no_count_whatever_it_is_asked(vertex, provider):
    seen = await provider.observe()
    going = tuple(each.id for each in seen.instances if each.node_type == T4)[:2]
    groups = {T4: GroupChange(1, release=going), L4: GroupChange(2)}
    await provider.apply(Change(seen.revision, groups), spec_of())
    assert vertex.counts(NAME) == {HEAD: 1, T4: 3, L4: 2}


async def test_second_try_at_growth_does_not_undo_anothers_larger_growth(
    vertex, provider, monkeypatch
):
    serve = vertex._serve

    def serve_and_grow(rpc, *call):
        try:
            return serve(rpc, *call)
        finally:
            if rpc == UPDATE and len(vertex.sent(UPDATE)) == 1:
                vertex.store(resource(*pools(t4=9)))

    monkeypatch.setattr(vertex, "_serve", serve_and_grow)
    vertex.refuse(grpc.StatusCode.RESOURCE_EXHAUSTED, QUOTA)
    change = Change((await provider.observe()).revision, {T4: GroupChange(4), L4: GroupChange(2)})
    with pytest.raises(StaleError):
        await provider.apply(change, spec_of())
    assert vertex.counts(NAME)[T4] == 9
