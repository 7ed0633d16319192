"""What a real node does when it is drained with no deadline, and which nodes must be spared."""

import asyncio
import sys

import pytest

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.model.provider import Change, GroupChange
from heliostat.model.resources import HEAD_RESOURCE, UNIT
from heliostat.model.spec import ClusterSpec, NodeType
from heliostat_instances.providers.process.head import LocalHead
from heliostat_instances.providers.process.provider import ProcessProvider
from heliostat_state.gcs.actors import nodes_with_actors_or_drivers
from heliostat_state.gcs.client import GcsClient
from tests.state.caller import PREEMPTION
from tests.state.real_ray import read_directly
from tests.support.waiting import eventually

pytestmark = pytest.mark.ray

SMALL = NodeType("small", {"CPU": 2 * UNIT, "worker": 2 * UNIT}, 1)
SPEC = ClusterSpec("closing", "process", {"small": SMALL}, "", 1)

# It evaluates one expression for each line of its input, and prints the value.
DRIVER = """
import os, pathlib, sys, time, ray
ray.init(log_to_driver=False)
kept = []

def wait_for(path):
    pathlib.Path(f"{path}.{os.getpid()}").touch()
    while not os.path.exists(path):
        time.sleep(0.05)

@ray.remote(num_cpus=0)
class Actor:
    def __init__(self, gate=None):
        if gate:
            wait_for(gate)

@ray.remote(max_retries=0)
def task(gate, size=1):
    wait_for(gate)
    return b"x" * size

@ray.remote
def create_on_head(**options):
    actor = Actor.options(resources={"node:__internal_head__": 0.01}, **options).remote()
    ray.get(actor.__ray_ready__.remote())
    return actor

for line in sys.stdin:
    print("=", eval(line), flush=True)
"""


@pytest.fixture(scope="module")
def head():
    with LocalHead() as started:
        yield started


@pytest.fixture
async def reader(head, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", head.token)
    async with GcsClient(head.address, read_only=True) as client:
        yield client


@pytest.fixture
async def worker(head, reader, tmp_path):
    """The id of the only live worker node."""
    known = await nodes_of(head)

    async def new_nodes():
        return (await nodes_of(head)).keys() - known.keys()

    provider = ProcessProvider(SPEC.name, head.address, tmp_path, env=head.env)
    try:
        revision = (await provider.observe()).revision
        assert not await provider.apply(Change(revision, {"small": GroupChange(1)}), SPEC)
        [node_id] = await eventually(new_nodes, "the worker to join", 60)
        yield node_id
    finally:
        await provider.remove_all()


@pytest.fixture
async def driver(head, worker):
    """Evaluates an expression in a driver on the head."""
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-c", DRIVER, env=head.env, stdin=pipe, stdout=pipe
    )

    async def evaluate(expression):
        child.stdin.write(f"{expression}\n".encode())
        async with asyncio.timeout(60):
            async for line in child.stdout:
                if line.startswith(b"= "):
                    return line[2:].decode().strip()
        pytest.fail("the driver ended")

    try:
        yield evaluate
    finally:
        child.kill()
        await child.wait()


async def nodes_of(head):
    state = (await read_directly(head)).cluster_resource_state
    return {node.node_id: node for node in state.node_states}


async def head_id(head):
    nodes = (await nodes_of(head)).values()
    return next(node.node_id for node in nodes if HEAD_RESOURCE in node.total_resources)


async def until_listed(reader, expected):
    async def matches():
        return await nodes_with_actors_or_drivers(reader) == expected

    await eventually(matches, f"{len(expected)} nodes to be listed")


async def close(head, node_id):
    async with GcsClient(head.address) as client:
        request = ray_pb.DrainNodeRequest(node_id=node_id, reason=PREEMPTION)
        assert (await client.send(client.autoscaler.DrainNode, request)).is_accepted


async def until_status(head, node_id, status):
    async def matches():
        return (await nodes_of(head))[node_id].status == status

    await eventually(matches, f"the node to be {ray_pb.NodeStatus.Name(status)}")


async def until_waiting(gate, count):
    await eventually(
        lambda: len(list(gate.parent.glob(f"{gate.name}.*"))) == count, "the work to start", 60
    )


async def test_node_is_listed_from_its_actors_creation_to_its_death(
    head, reader, worker, driver, tmp_path
):
    gate, only_head = tmp_path / "gate", {await head_id(head)}
    await driver("kept.append(Actor.options(resources={'nowhere': 1}).remote())")
    assert await nodes_with_actors_or_drivers(reader) == only_head

    await driver(f"kept.append(Actor.options(resources={{'worker': 1}}).remote('{gate}'))")
    await until_waiting(gate, 1)
    assert await nodes_with_actors_or_drivers(reader) == only_head | {worker}
    gate.touch()
    await driver("ray.get(kept[1].__ray_ready__.remote())")
    assert await nodes_with_actors_or_drivers(reader) == only_head | {worker}

    await driver("ray.kill(kept[1])")
    await until_listed(reader, only_head)


async def test_owners_node_is_listed_unless_the_actor_is_detached(head, reader, worker, driver):
    await driver("kept.append(ray.get(create_on_head.remote(lifetime='detached')))")
    assert worker not in await nodes_with_actors_or_drivers(reader)
    await driver("ray.kill(kept[0])")
    await driver("kept.append(ray.get(create_on_head.remote()))")
    assert worker in await nodes_with_actors_or_drivers(reader)


async def test_drivers_node_is_listed_until_the_job_ends(head, reader, driver):
    await driver("1")
    await until_listed(reader, {await head_id(head)})
    await driver("ray.shutdown()")
    await until_listed(reader, set())


async def test_closed_node_finishes_its_plain_tasks_and_then_exits(
    head, reader, worker, driver, tmp_path
):
    gate = tmp_path / "gate"
    await driver(f"kept.extend(task.remote('{gate}') for _ in range(2))")
    await until_waiting(gate, 2)
    assert worker not in await nodes_with_actors_or_drivers(reader)
    await close(head, worker)
    await until_status(head, worker, ray_pb.DRAINING)
    gate.touch()
    assert await driver("ray.get(kept)") == "[b'x', b'x']"
    await until_status(head, worker, ray_pb.DEAD)


async def test_closed_node_stays_for_an_object_that_it_already_held(head, worker, driver, tmp_path):
    """Ray samples the object store's use, so only an object that it has noticed holds the node."""

    async def holds_object():
        return "object_store_memory" in str((await nodes_of(head))[worker].node_activity)

    gate = tmp_path / "gate"
    gate.touch()
    await driver(f"kept.append(task.remote('{gate}', 2**20))")
    await eventually(holds_object, "Ray to notice the object", 60)
    await close(head, worker)
    await until_status(head, worker, ray_pb.DRAINING)
    assert await driver("len(ray.get(kept.pop()))") == str(2**20)
    await until_status(head, worker, ray_pb.DEAD)
