"""What a real node does when it is drained with no deadline, and which nodes must be spared."""

import asyncio
import sys
from unittest.mock import AsyncMock

import pytest

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.ray.v1 import gcs_pb2
from heliostat.model.provider import Change, GroupChange
from heliostat.model.resources import HEAD_RESOURCE, UNIT
from heliostat.model.spec import ClusterSpec, NodeType
from heliostat.pacing import Pacer
from heliostat_instances.providers.process.head import LocalHead
from heliostat_instances.providers.process.provider import ProcessProvider
from heliostat_state.gcs.actors import job_in_use, read_actors_and_drivers
from heliostat_state.gcs.client import ClusterReplacedError, GcsClient
from heliostat_state.gcs.drivers import running_drivers
from heliostat_state.gcs.placeholders import cleanup, groups
from heliostat_state.gcs.placeholders.groups import place_on
from heliostat_state.gcs.placeholders.visibility import pending_placeholders, placeholders_on
from heliostat_state.gcs.tables import Tables
from tests.state.caller import IDLE_TERMINATION, PREEMPTION, state_service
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

@ray.remote
class DefaultActor:
    pass

@ray.remote
def create_unplaceable():
    return Actor.options(resources={"nowhere": 1}, lifetime="detached").remote()

@ray.remote(max_retries=0)
def task(gate, size=1):
    wait_for(gate)
    return b"x" * size

@ray.remote(num_cpus=0, resources={"node:__internal_head__": 0.01})
class Owner:
    def submit(self, gate, size):
        self.result = task.remote(gate, size)

    def size(self):
        return len(ray.get(self.result))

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
async def caller(head, reader):
    async with state_service(head.address) as started:
        yield started


@pytest.fixture
async def worker(head, reader, tmp_path, driver):
    """The id of the only live worker. It comes after the driver, which Ray 2.47 would put on it."""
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
async def driver(head):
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
        await evaluate("ray.is_initialized()")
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


async def listed_nodes(reader):
    return (await read_actors_and_drivers(Tables(reader), Pacer())).nodes()


async def until_listed(reader, expected):
    async def matches():
        return await listed_nodes(reader) == expected

    await eventually(matches, f"{len(expected)} nodes to be listed")


async def close(caller, node_id):
    assert (await caller.drain(node_id, PREEMPTION)).is_accepted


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
    assert await listed_nodes(reader) == only_head

    await driver(f"kept.append(Actor.options(resources={{'worker': 1}}).remote('{gate}'))")
    await until_waiting(gate, 1)
    assert await listed_nodes(reader) == only_head | {worker}
    gate.touch()
    await driver("ray.get(kept[1].__ray_ready__.remote())")
    assert await listed_nodes(reader) == only_head | {worker}

    await driver("ray.kill(kept[1])")
    await until_listed(reader, only_head)


async def test_idle_drain_spares_an_actor_that_reserves_nothing_or_still_waits(
    head, caller, worker, driver, tmp_path
):
    async def refusal():
        return (await caller.drain(worker, IDLE_TERMINATION)).rejection_reason_message

    # It holds up the actor's process, as the installation of a runtime environment does.
    gate, python = tmp_path / "gate", tmp_path / "python"
    wait = f"touch {gate}.$$; until [ -e {gate} ]; do sleep 0.05; done"
    python.write_text(f'#!/bin/sh\n{wait}\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    options = f"runtime_env={{'py_executable': '{python}'}}"
    await driver(f"kept.append(DefaultActor.options({options}).remote())")
    await until_waiting(gate, 1)
    await until_status(head, worker, ray_pb.IDLE)
    assert "an actor is starting" in await refusal()
    gate.touch()
    await driver("ray.get(kept[0].__ray_ready__.remote())")
    assert "no longer idle" in await refusal()

    await driver("kept.append(ray.get(create_unplaceable.remote()))")
    await driver("ray.kill(kept[0])")
    await until_status(head, worker, ray_pb.IDLE)
    assert "waits in its queue" in await refusal()
    await driver("ray.kill(kept[1])")

    async def is_accepted():
        return not await refusal()

    await eventually(is_accepted, "the drain to be accepted")


async def test_owners_node_is_listed_unless_the_actor_is_detached(head, reader, worker, driver):
    await driver("kept.append(ray.get(create_on_head.remote(lifetime='detached')))")
    assert worker not in await listed_nodes(reader)
    await driver("ray.kill(kept[0])")
    await driver("kept.append(ray.get(create_on_head.remote()))")
    assert worker in await listed_nodes(reader)
    assert worker in (await read_actors_and_drivers(Tables(reader), Pacer())).owners


async def test_drivers_node_is_listed_until_the_job_ends(head, reader, driver):
    await until_listed(reader, {await head_id(head)})
    await driver("ray.shutdown()")
    await until_listed(reader, set())


async def test_live_workers_show_the_same_drivers_as_the_jobs(head, reader, driver):
    async def drivers(*, has_too_many_jobs):
        tables = Tables(reader)
        tables._has_too_many_jobs = has_too_many_jobs
        return await running_drivers(tables, Pacer())

    async def agree_on(expected):
        found = [await drivers(has_too_many_jobs=each) for each in (False, True)]
        return found == [expected, expected]

    await driver("ray.get((kept.append(Actor.remote()), kept[0].__ray_ready__.remote())[1])")
    job_id = bytes.fromhex(await driver("ray.get_runtime_context().get_job_id()"))
    expected = [(job_id, await head_id(head))]
    await eventually(lambda: agree_on(expected), "the driver in both lists")
    await driver("ray.shutdown()")
    await eventually(lambda: agree_on([]), "no driver in either list")


async def test_closed_node_finishes_its_plain_tasks_and_then_exits(
    head, reader, caller, worker, driver, tmp_path
):
    gate = tmp_path / "gate"
    await driver(f"kept.extend(task.remote('{gate}') for _ in range(2))")
    await until_waiting(gate, 2)
    assert worker not in await listed_nodes(reader)
    await close(caller, worker)
    await until_status(head, worker, ray_pb.DRAINING)
    gate.touch()
    assert await driver("ray.get(kept)") == "[b'x', b'x']"
    await until_status(head, worker, ray_pb.DEAD)


async def test_closed_node_stays_for_an_object_that_it_already_held(
    head, caller, worker, driver, tmp_path
):
    async def holds_object():
        return "object_store_memory" in str((await nodes_of(head))[worker].node_activity)

    gate = tmp_path / "gate"
    gate.touch()
    await driver(f"kept.append(task.remote('{gate}', 2**20))")
    await eventually(holds_object, "Ray to notice the object", 60)
    await close(caller, worker)
    await until_status(head, worker, ray_pb.DRAINING)
    assert await driver("len(ray.get(kept.pop()))") == str(2**20)
    await until_status(head, worker, ray_pb.DEAD)


async def until_only_objects(caller, node_id):
    """By then, a node that exits with its last task is gone."""

    async def matches():
        node = await caller.node(node_id)
        assert node.status == ray_pb.DRAINING
        return ["object_store_memory" in each for each in node.node_activity] == [True]

    await eventually(matches, "the node to hold only objects")


@pytest.mark.parametrize(
    "options",
    [
        "",
        "num_cpus=0, resources={'worker': 0.001}",
        "resources={'node:127.0.0.1': 1}",
    ],
    ids=["plain", "no CPU", "all of the address"],
)
async def test_large_result_of_a_closed_nodes_last_task_is_kept(
    head, caller, worker, driver, tmp_path, options
):
    async def shows_the_task():
        return "Busy workers" in str((await nodes_of(head))[worker].node_activity)

    gate = tmp_path / "gate"
    await driver(f"kept.append(task.options({options}).remote('{gate}', 2**20))")
    await until_waiting(gate, 1)
    await eventually(shows_the_task, "the GCS to show the task")
    await close(caller, worker)
    gate.touch()
    await until_only_objects(caller, worker)
    assert "_group_" not in str(await caller.snapshot())
    assert await driver("len(ray.get(kept.pop()))") == str(2**20)
    await until_status(head, worker, ray_pb.DEAD)
    assert not (await read_directly(head)).cluster_resource_state.pending_gang_resource_requests


async def test_result_is_kept_for_an_actor_whose_job_has_ended_and_across_a_restart(
    head, reader, worker, driver, tmp_path
):
    gate = tmp_path / "gate"
    options = "name='owner', namespace='test', lifetime='detached'"
    await driver(f"kept.append(Owner.options({options}).remote())")
    await driver(f"ray.get(kept[0].submit.remote('{gate}', 2**20))")
    await until_waiting(gate, 1)
    await driver("ray.shutdown()")

    async def jobs_have_ended():
        reply = await reader.send(reader.jobs.GetAllJobInfo, gcs_pb2.GetAllJobInfoRequest())
        return all(job.is_dead for job in reply.job_info_list)

    await eventually(jobs_have_ended, "the jobs to end")
    async with state_service(head.address) as first:
        await close(first, worker)
    gate.touch()
    async with state_service(head.address) as second:
        await second.fresh()
        await until_only_objects(second, worker)
        await driver("ray.init(log_to_driver=False) and None")
        await driver("kept.append(ray.get_actor('owner', 'test'))")
        assert await driver("ray.get(kept[1].size.remote())") == str(2**20)
        await driver("ray.kill(kept[1])")
        await until_status(head, worker, ray_pb.DEAD)


async def test_placeholder_without_a_drain_is_removed(head, caller, worker, driver, monkeypatch):
    async def is_held():
        return placeholders_on((await nodes_of(head))[worker])

    async with GcsClient(head.address) as client:
        await client.identify()
        await place_on(client, (await nodes_of(head))[worker])
    await eventually(is_held, "the placeholder to show")
    monkeypatch.setattr(cleanup, "ABANDONED_AFTER_S", 0)
    await until_status(head, worker, ray_pb.IDLE)
    assert not await is_held()


async def test_placeholder_of_a_node_that_dies_is_removed(
    head, caller, worker, driver, tmp_path, monkeypatch
):
    async def remains():
        state = (await read_directly(head)).cluster_resource_state
        return pending_placeholders(state).union(*map(placeholders_on, state.node_states))

    async def has_moved_on():
        return (await nodes_of(head))[worker].status == ray_pb.DEAD and await remains()

    async def is_gone():
        return not await remains()

    gate = tmp_path / "gate"
    await driver(f"kept.append(task.remote('{gate}'))")
    await until_waiting(gate, 1)
    await close(caller, worker)
    await ProcessProvider(SPEC.name, head.address, tmp_path, env=head.env).remove_all()
    await eventually(has_moved_on, "Ray to look for another node", 60)
    assert "_group_" not in str(await caller.snapshot())
    monkeypatch.setattr(cleanup, "ABANDONED_AFTER_S", 0)
    await eventually(is_gone, "the placeholder to be removed")


async def test_gcs_refuses_a_placement_group_that_is_meant_for_another_cluster(
    head, worker, driver, monkeypatch
):
    """This is what keeps the job ids of a replaced cluster from crashing the new GCS."""
    async with GcsClient(head.address) as client:
        await client.identify()
        job_id = await job_in_use(client)
        monkeypatch.setattr(groups, "job_in_use", AsyncMock(return_value=job_id))
        client.cluster_id = b"c" * 28
        with pytest.raises(ClusterReplacedError):
            await place_on(client, (await nodes_of(head))[worker])
