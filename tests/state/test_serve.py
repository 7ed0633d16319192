"""What the state service makes of Serve's actors. `tests/e2e` has the same on real Serve."""

import time

import pytest

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.ray.v1 import gcs_pb2
from heliostat.api.state.v1 import state_pb2 as state_pb
from heliostat.model.resources import IMPLICIT_PREFIX, OBJECT_STORE
from heliostat.wire.actor_list import read_actor_list
from heliostat.wire.bundles import write_selectors
from heliostat_state.gcs.serve.movable import STARTED_AFTER_S
from tests.state.stand_in import HEAD, WORKER, node
from tests.support.values import bundle, fixed, label

Actor = gcs_pb2.ActorTableData
OTHER = b"o" * 28
ANSWER_BYTES = 116_000
SPREAD = {"spread_scheduling_strategy": {}}


class Serve:
    """A controller on the head, and one replica with a proxy on the worker."""

    def __init__(self, gcs, caller):
        self._gcs, self._caller = gcs, caller
        gcs.ray_version = "2.61.0"
        gcs.state.node_states.append(node(OTHER, CPU=2))
        self.worker = gcs.state.node_states[1]
        self.controller = self.actor("SERVE_CONTROLLER_ACTOR", HEAD)
        self.actor(f"SERVE_PROXY_ACTOR-{WORKER.hex()}", WORKER)
        self.first = self.replica()

    def actor(self, name, on, **fields):
        usual = {"state": Actor.ALIVE, "is_detached": True, "ray_namespace": "serve"}
        self._gcs.actors.append(Actor(name=name, address={"node_id": on}, **usual | fields))
        return self._gcs.actors[-1]

    def replica(self, deployment="Model", on=WORKER, strategy=SPREAD, selectors=((),), **fields):
        name = f"SERVE_REPLICA::app#{deployment}#{len(self._gcs.actors)}"
        first, *others = write_selectors(bundle({}, *selectors)) or [None]
        self._gcs.creations[name] = gcs_pb2.TaskSpec(
            scheduling_strategy=strategy,
            label_selector=first,
            fallback_strategy={"options": [{"label_selector": each} for each in others]},
        )
        return self.actor(name, on, **{"required_resources": {"CPU": 1}} | fields)

    async def listed(self):
        await self._caller.snapshot(refresh=True)
        request = state_pb.ListNodesWithActorsRequest()
        return read_actor_list(
            await self._caller.call(self._caller.ours.ListNodesWithActors, request)
        )

    async def movable(self):
        return set(map(bytes.fromhex, (await self.listed()).serve_replicas))


@pytest.fixture
def serve(gcs, mirror):
    return Serve(gcs, mirror)


async def test_node_is_listed_with_what_each_successor_would_ask_for(serve):
    resources = {"GPU": 0.5, f"{IMPLICIT_PREFIX}app:Picky": 0.25}
    selectors = label("ray.io/node-id", "ab", negated=True), label("zone", "a", "b")
    serve.replica("Picky", required_resources=resources, selectors=selectors)
    listed = await serve.listed()
    assert listed.nodes_with_actors == {HEAD.hex(), WORKER.hex()}
    assert listed.serve_replicas == {
        WORKER.hex(): (bundle({"CPU": 1}), bundle(resources, *selectors))
    }


DOUBTS = {
    "plain actor": lambda serve: serve.actor("", WORKER),
    "actor that is named like a replica": lambda serve: serve.replica(ray_namespace="mine"),
    "owner of an actor": lambda serve: serve.actor(
        "", HEAD, is_detached=False, owner_address={"node_id": WORKER}
    ),
    "replica that is being created": lambda serve: serve.replica(
        "New", state=Actor.PENDING_CREATION
    ),
    "deployment that waits for room": lambda serve: serve.replica(
        on=b"", state=Actor.PENDING_CREATION
    ),
    "update to other resources": lambda serve: serve.replica(required_resources={"CPU": 0.5}),
    "update to other labels": lambda serve: serve.replica(label_selector={"zone": "a"}),
    "replica in a placement group": lambda serve: serve.replica("Gang", strategy={}),
    "replica that follows a proxy": lambda serve: serve.replica(
        "Router", strategy={"node_affinity_scheduling_strategy": {"soft": False}}
    ),
    "replica that asks for an address": lambda serve: serve.replica(
        "Tied", required_resources={"node:10.0.0.1": 0.01}
    ),
    "replica that asks for a node id": lambda serve: serve.replica(
        "Tied", selectors=[label("ray.io/node-id", WORKER.hex())]
    ),
}


@pytest.mark.parametrize("doubt", DOUBTS)
async def test_node_in_doubt_is_left_out_and_others_are_not(serve, doubt):
    serve.replica("Elsewhere", on=OTHER)
    DOUBTS[doubt](serve)
    assert await serve.movable() == {OTHER}


async def test_node_with_a_driver_is_left_out(gcs, serve):
    gcs.jobs.append(gcs_pb2.JobTableData(driver_address={"node_id": WORKER}))
    assert not await serve.movable()


async def test_node_is_left_out_if_its_replica_ends_between_two_calls(gcs, serve):
    del gcs.creations[serve.first.name]
    assert not await serve.movable()


@pytest.mark.parametrize("sign", ["answers", "age"])
async def test_node_is_listed_once_all_its_replicas_have_started(serve, sign):
    def store(answers):
        serve.worker.total_resources[OBJECT_STORE] = 2**30
        serve.worker.available_resources[OBJECT_STORE] = 2**30 - answers * ANSWER_BYTES

    loading = serve.replica(start_time=int(time.time() * 1000))
    store(1)
    assert not await serve.movable()
    if sign == "answers":
        store(2)
    else:
        loading.start_time -= int(STARTED_AFTER_S * 1000)
    assert await serve.movable() == {WORKER}


@pytest.mark.parametrize(
    "packed",
    [{"default_scheduling_strategy": {}}, {"node_affinity_scheduling_strategy": {"soft": True}}],
)
async def test_no_node_is_listed_once_serve_packs_a_replica(serve, packed):
    serve.replica("Elsewhere", on=OTHER)
    serve.replica("Elsewhere", on=OTHER, strategy=packed, start_time=1)
    assert not await serve.movable()


@pytest.mark.parametrize("cause", ["old Ray", "no controller"])
async def test_nothing_is_expected_of_a_serve_that_would_not_move_replicas(gcs, serve, cause):
    serve.worker.status = ray_pb.DRAINING
    if cause == "old Ray":
        gcs.ray_version = "2.59.0"
    else:
        serve.controller.state = Actor.RESTARTING
    listed = await serve.listed()
    assert (listed.serve_replicas, listed.use_besides_serve) == ({}, {})


async def test_use_of_a_draining_node_leaves_out_replicas_and_their_groups(serve):
    group, foreign = b"g" * 18, b"f" * 18
    reserved = {f"CPU_group_{group.hex()}": 3, f"CPU_group_0_{group.hex()}": 3}
    reserved[f"CPU_group_{foreign.hex()}"] = 2
    serve.worker.CopyFrom(node(WORKER, ray_pb.DRAINING, CPU=8, GPU=1, **reserved))
    serve.worker.available_resources.update(CPU=1.5, GPU=0)
    serve.replica("Grouped", placement_group_id=group, required_resources=reserved)
    # The successor of the first replica waits in this node's queue, and has no room on it.
    serve.replica(state=Actor.PENDING_CREATION)
    assert (await serve.listed()).use_besides_serve == {WORKER.hex(): fixed({"CPU": 2.5, "GPU": 1})}
