"""The process provider, on real Ray."""

import asyncio
import contextlib
import dataclasses
import json
import os
import resource
import secrets
import shutil
import signal
import socket
import sys
import time

import psutil
import pytest

from heliostat.errors import InvalidInputError, StaleError
from heliostat.model.provider import Change, GroupChange, Phase
from heliostat.model.resources import to_fixed
from heliostat.model.spec import NodeType
from heliostat_instances.providers.process import children, launcher, local_nodes, node_files
from heliostat_instances.providers.process.head import LocalHead
from heliostat_instances.providers.process.process_tree import is_alive
from heliostat_instances.providers.process.provider import ProcessProvider
from tests.providers.contract import (
    Harness,
    ProviderContract,
    change,
    gone,
    observe_until,
    populate,
    workers,
)
from tests.support.python_process import python, read_until
from tests.support.waiting import eventually

pytestmark = pytest.mark.ray

OWNER = """
import asyncio, pathlib, sys
from heliostat.errors import StaleError
from heliostat.model.provider import Change, GroupChange
from heliostat.model.spec import ClusterSpec, NodeType
from heliostat_instances.providers.process.provider import ProcessProvider

name, address, log_dir, count = sys.argv[1:]
provider = ProcessProvider(name, address, pathlib.Path(log_dir))
spec = ClusterSpec(name, "process", {"small": NodeType("small", {}, 99)})
change = Change(asyncio.run(provider.observe()).revision, {"small": GroupChange(int(count))})
print("ready", flush=True)
input()
try:
    asyncio.run(provider.apply(change, spec))
    print("bought", "ray" in sys.modules, flush=True)
except StaleError:
    print("stale", "ray" in sys.modules, flush=True)
input()
"""

# Reports from inside a task, then leaves an actor and a detached process on the node.
OCCUPY = """
import json, os, ray, subprocess, time

@ray.remote(num_cpus=0.5, num_gpus=2, resources={"TPU": 1})
class Tenant:
    def report(self):
        print("words from the task")
        daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
        return {"env": dict(os.environ), "gpus": ray.get_gpu_ids(), "daemon": daemon.pid}

ray.init()
tenant = Tenant.options(name="tenant", lifetime="detached").remote()
report = ray.get(tenant.report.remote(), timeout=90)
print("report", json.dumps(report | {"nodes": ray.nodes()}), flush=True)
input()
"""


class Cluster(Harness):
    def __init__(self, head, log_dir):
        self.head = head
        self.log_dir = log_dir
        self.name = f"test-{secrets.token_hex(4)}"
        self._made = []

    def provider(self, name=None, address=None, **env):
        self._made.append(
            ProcessProvider(
                name or self.name,
                address or self.head.address,
                self.log_dir,
                env=self.head.env | env,
            )
        )
        return self._made[-1]

    async def connect(self):
        return self.provider()

    async def crash(self, instance_id):
        (await self.raylet(instance_id)).kill()

    @contextlib.contextmanager
    def broken_listing(self):
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    async def raylet(self, instance_id):
        def started():
            # During `exec`, a process has its new name before it has its arguments.
            found = (x for x in processes_of(instance_id) if x.name() == "raylet" and x.cmdline())
            return next(found, None)

        return await eventually(started, "the raylet to start", timeout_s=90)

    async def whole_node(self, instance_id):
        """The raylet, its keeper, and every process of the node once its agents run."""
        raylet = await self.raylet(instance_id)
        await eventually(lambda: len(raylet.children()) >= 2, "the agents to start")
        keeper = raylet.parent()
        return raylet, keeper, [keeper, *keeper.children(recursive=True)]

    @contextlib.contextmanager
    def owner(self, count, log_dir=None):
        """A process in Heliostat's place that has observed, and applies when told to."""
        arguments = [self.name, self.head.address, log_dir or self.log_dir, str(count)]
        with python(OWNER, *arguments, env=self.head.env) as process:
            assert process.stdout.readline() == "ready\n"
            yield process

    async def clear(self):
        for provider in [self.provider(), *self._made]:
            await provider.remove_all()


def processes_of(instance_id):
    return [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get("RAY_CLOUD_INSTANCE_ID") == instance_id
    ]


def with_type(resources, **fields):
    node_type = NodeType("odd", to_fixed(resources, "odd"), max_workers=1, **fields)
    return dataclasses.replace(Harness.spec, node_types={"odd": node_type})


async def one_node(cluster, provider):
    (instance_id,) = workers(await populate(cluster, provider, small=1), "small")
    return instance_id


async def exited(provider):
    seen = await observe_until(
        provider, lambda seen: seen.instances[0].phase is Phase.EXITED, "the node to exit"
    )
    return seen.instances[0]


async def all_end(processes):
    await eventually(lambda: not any(map(is_alive, processes)), "the processes to end")


@pytest.fixture(scope="module")
def head():
    with LocalHead() as started:
        yield started


@pytest.fixture
async def cluster(head, tmp_path):
    made = Cluster(head, tmp_path / "state" / "logs")
    yield made
    await made.clear()


class TestProcessProvider(ProviderContract):
    @pytest.fixture
    def harness(self, cluster):
        return cluster


async def test_node_is_as_declared_runs_work_and_goes_without_a_trace(cluster):
    declared = {
        "CPU": 0.5,
        "GPU": 2,
        "TPU": 4,
        "accelerator_type:A100": 1,
        "licence": 0.25,
        "memory": 2**40,
        "object_store_memory": 2**38,
    }
    provider = cluster.provider(
        HELIOSTAT_TOKEN="secret", RAY_OVERRIDE_RESOURCES='{"stray": 1}', CUDA_VISIBLE_DEVICES="3"
    )
    await change(provider, with_type(declared, labels={"team": "a"}), odd=GroupChange(1))
    (instance_id,) = workers(await provider.observe())
    with python(OCCUPY, env=cluster.head.env) as driver:
        lines = read_until(driver, "report ", "words from the task")
    report = json.loads(next(x for x in lines if x.startswith("report ")).partition(" ")[2])

    (node,) = [n for n in report["nodes"] if n["Labels"].get("ray.io/node-group") == "odd"]
    assert node["Resources"] == declared | {"node:127.0.0.1": 1}
    assert node["Labels"]["team"] == "a"
    assert report["env"]["RAY_CLOUD_INSTANCE_ID"] == instance_id
    assert "HELIOSTAT_TOKEN" not in report["env"]
    assert sorted(map(int, report["gpus"])) == [3, 1001]
    _, keeper, members = await cluster.whole_node(instance_id)
    assert report["daemon"] in [process.pid for process in members]
    # A second log monitor would repeat every line that the head's forwards.
    assert not any("log_monitor" in " ".join(process.cmdline()) for process in members)

    await provider.remove_all()
    assert not any(map(is_alive, members))
    await eventually(lambda: not keeper.is_running(), "the keeper to be reaped")
    session = cluster.head.logs_dir.resolve().parent
    assert not list(session.rglob(f"*{instance_id.removeprefix('node-')}*"))


async def test_node_has_no_cpu_or_gpu_unless_declared(cluster):
    provider = cluster.provider()
    await change(provider, with_type({}), odd=GroupChange(1))
    (instance_id,) = workers(await provider.observe())
    command = (await cluster.raylet(instance_id)).cmdline()
    (amounts,) = [word.partition("=")[2] for word in command if "static_resource_list" in word]
    assert set(amounts.split(",")[::2]) == {"memory", "object_store_memory", "node:127.0.0.1"}


@pytest.mark.parametrize(
    ("resources", "fields", "cause"),
    [
        ({"GPU": 0.5}, {}, "whole GPUs"),
        ({"a,b": 1}, {}, "'a,b'"),
        ({"node:__internal_head__": 1}, {}, "only the head"),
        ({"TPU": 4}, {"hosts_per_replica": 2}, "multi-host"),
    ],
)
async def test_type_that_ray_would_get_wrong_is_refused(cluster, resources, fields, cause):
    provider = cluster.provider()
    failures = await change(provider, with_type(resources, **fields), odd=GroupChange(1))
    assert cause in failures["odd"]
    assert (await provider.observe()).instances == ()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
async def test_node_outlives_its_owner_and_the_state_folder(cluster, number):
    with cluster.owner(1) as owner:
        owner.stdin.write("\n")
        assert read_until(owner, "bought")[-1] == "bought False\n", "Ray was imported"
        os.killpg(owner.pid, number)
        owner.wait()
    shutil.rmtree(cluster.log_dir.parent)

    provider = cluster.provider(address=f"localhost:{cluster.head.port}")
    (instance,) = (await provider.observe()).instances
    assert (instance.node_type, instance.phase) == ("small", Phase.UP)
    assert instance.create_time_s == pytest.approx(time.time(), abs=60)
    if number == signal.SIGKILL:
        await cluster.raylet(instance.id)


async def test_owner_killed_in_mid_apply_leaves_no_hidden_node(cluster):
    with cluster.owner(12) as owner:
        owner.stdin.write("\n")
        read_until(owner, "node_process_started")
    seen = await cluster.provider().observe()
    started = {
        process.info["environ"]["RAY_CLOUD_INSTANCE_ID"]
        for process in psutil.process_iter(["environ"])
        if str(cluster.log_dir) in str(process.info["environ"])
    }
    assert started == workers(seen) != set()


async def test_two_processes_with_their_own_state_folders_buy_once(cluster, tmp_path):
    with cluster.owner(1, tmp_path / "a") as first, cluster.owner(1, tmp_path / "b") as second:
        first.stdin.write("\n")
        second.stdin.write("\n")
        outcomes = {read_until(owner, " False")[-1] for owner in (first, second)}
    assert outcomes == {"bought False\n", "stale False\n"}
    assert (await cluster.provider().observe()).targets == {"small": 1}


async def test_revision_holds_for_another_provider_once(cluster):
    purchase = Change((await cluster.provider().observe()).revision, {"small": GroupChange(1)})
    assert await cluster.provider().apply(purchase, cluster.spec) == {}
    with pytest.raises(StaleError):
        await cluster.provider().apply(purchase, cluster.spec)


async def test_other_clusters_neither_list_nor_end_a_node(cluster):
    provider = cluster.provider()
    instance_id = await one_node(cluster, provider)
    for other in (cluster.provider(name=cluster.name + "2"), cluster.provider(address="[::1]:1")):
        assert (await other.observe()).instances == ()
        await change(other, cluster.spec, small=GroupChange(0, (instance_id,)))
        await other.remove_all()
    assert [instance.phase for instance in (await provider.observe()).instances] == [Phase.UP]


async def test_another_users_node_is_not_listed(cluster, monkeypatch):
    await one_node(cluster, cluster.provider())
    stranger = cluster.provider()
    with monkeypatch.context() as patch:
        patch.setattr(os, "getuid", lambda: os.geteuid() + 1)
        assert (await stranger.observe()).instances == ()


async def test_crash_wakes_the_waiter_and_leaves_a_cause_but_no_process(cluster):
    provider = cluster.provider()
    raylet, _, members = await cluster.whole_node(await one_node(cluster, provider))
    waiting = asyncio.create_task(provider.wait_for_change())
    raylet.kill()
    await asyncio.wait_for(waiting, 30)
    assert not any(map(is_alive, members))
    for each in (provider, cluster.provider()):
        (instance,) = (await each.observe()).instances
        assert instance.phase is Phase.EXITED
        assert instance.detail == "the raylet was killed by signal 9"


async def test_failed_start_reports_its_cause(cluster):
    provider = cluster.provider(RAY_AUTH_TOKEN="wrong")
    log = cluster.log_dir / f"{await one_node(cluster, provider)}.log"
    detail = (await exited(provider)).detail
    assert detail.endswith(f"code 77, since it has no token that the GCS accepts; see {log}")
    assert "InvalidAuthToken" in log.read_text()


async def test_what_a_failed_node_printed_stays_in_its_owners_log(cluster, tmp_path):
    (tmp_path / "ray.py").write_text("raise ImportError('KEY=s3cret')")
    provider = cluster.provider(PYTHONPATH=str(tmp_path))
    log = cluster.log_dir / f"{await one_node(cluster, provider)}.log"
    detail = (await exited(provider)).detail
    assert detail == f"Ray did not start: its launcher exited with code 1; see {log}"
    assert "s3cret" in log.read_text()
    assert log.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("token_auth", [False, True], ids=["open", "guarded"])
async def test_node_takes_its_heads_auth_mode_where_none_is_set(tmp_path, token_auth):
    with LocalHead(token_auth=token_auth) as head:
        del head.env["RAY_AUTH_MODE"]
        cluster = Cluster(head, tmp_path)
        provider = cluster.provider()
        try:
            await cluster.whole_node(await one_node(cluster, provider))
        finally:
            await provider.remove_all()


async def test_node_whose_keeper_is_killed_stays_up_and_can_be_removed(cluster):
    instance_id = await one_node(cluster, cluster.provider())
    raylet, keeper, members = await cluster.whole_node(instance_id)
    keeper.kill()
    await all_end([keeper])

    provider = cluster.provider()
    assert [instance.phase for instance in (await provider.observe()).instances] == [Phase.UP]
    assert is_alive(raylet)
    await change(provider, cluster.spec, small=GroupChange(0, (instance_id,)))
    await gone(provider, instance_id)
    await all_end(members)


async def test_node_killed_with_its_keeper_is_exited_and_swept(cluster):
    provider = cluster.provider()
    raylet, keeper, members = await cluster.whole_node(await one_node(cluster, provider))
    keeper.kill()
    raylet.kill()
    assert (await exited(provider)).detail == local_nodes.NO_EXIT_NOTE
    await all_end(members)


async def test_frozen_node_is_killed_without_holding_up_apply(cluster, monkeypatch):
    monkeypatch.setattr(local_nodes, "KILL_AFTER_S", 2)
    provider = cluster.provider()
    instance_id = await one_node(cluster, provider)
    *_, members = await cluster.whole_node(instance_id)
    for process in members:
        process.suspend()

    await change(provider, cluster.spec, small=GroupChange(0, (instance_id,)))
    for each in (provider, cluster.provider()):
        seen = await each.observe()
        assert ([i.phase for i in seen.instances], seen.targets) == ([Phase.DELETING], {})
    await gone(provider, instance_id)
    await all_end(members)


async def test_only_the_newest_logs_of_removed_nodes_are_kept(cluster, monkeypatch):
    monkeypatch.setattr(node_files, "KEPT_LOGS", 1)
    provider = cluster.provider()
    (lasting,) = workers(await populate(cluster, provider, large=1))
    for _ in range(3):
        newest = await one_node(cluster, provider)
        await change(provider, cluster.spec, small=GroupChange(0, (newest,)))
        await gone(provider, newest)
    assert {path.name for path in cluster.log_dir.iterdir()} == {f"{lasting}.log", f"{newest}.log"}


def test_missing_ray_is_named_with_the_extra_that_has_it(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InvalidInputError, match=r"needs ray,.*`ray` extra"):
        ProcessProvider("any", "127.0.0.1:1", tmp_path)


def test_launcher_gives_up_on_a_gcs_that_does_not_listen(monkeypatch, capsys):
    monkeypatch.setattr(launcher, "CONNECT_TIMEOUT_S", 0.1)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(SystemExit, match=str(children.NO_GCS)):
            launcher.wait_for_gcs(*unused.getsockname())
    assert "cannot reach the GCS" in capsys.readouterr().err


def test_native_crash_is_explained_by_its_message_not_its_stack(tmp_path):
    log = tmp_path / "log"
    log.write_text(
        "[2026-01-01 00:00:00,000 I 7 7] (raylet) main.cc:1: Starting\n"
        "[2026-01-01 00:00:01,000 C 7 7] (raylet) store.cc:2: Out of room\n"
        "*** StackTrace Information ***\n"
        "raylet(+0x12) [0x55aa] main\n"
        "[2026-01-01 00:00:02,000 I 7 7] (raylet) main.cc:3: Stopping\n"
        "more of that message\n"
    )
    with log.open() as file:
        assert children.last_complaint(file.fileno()) == "Out of room"
