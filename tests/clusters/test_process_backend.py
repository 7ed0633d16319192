"""Local clusters: what is refused before anything starts, and their life on real Ray."""

import asyncio
import contextlib
import fcntl
import json
import os
import shutil
import stat
import subprocess
import sys
import sysconfig
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import yaml

from heliostat.errors import (
    AlreadyExistsError,
    InvalidInputError,
    NotFoundError,
    RefusedError,
    StaleError,
)
from heliostat_instances.clusters.backend import ClusterChange, OperationKind, Ref, State
from heliostat_instances.providers.process import children, process_tree
from heliostat_instances.providers.process.local_cluster import cluster_processes, launcher_file
from heliostat_instances.providers.process.local_cluster.backend import ProcessBackend
from heliostat_instances.providers.process.local_cluster.folder import ClusterFolder
from heliostat_instances.providers.process.local_cluster.record import ClusterPhase, Record
from tests.support.waiting import eventually

CONFIG = """\
# Kept for as long as nothing overrides the file.
cluster_name: lab
max_workers: 4
head_node_type: boss
provider: {type: process}
available_node_types:
  boss: {resources: {CPU: 0, desk: 1.5}, labels: {floor: top}}
  small: &worker {resources: {CPU: 1}}
  twin: *worker
"""
SCOPE = Ref("process", "", "", "")
LAB = SCOPE._replace(name="lab")

CREATOR = """
import asyncio, pathlib, sys
from heliostat_instances.clusters.backend import Ref
from heliostat_instances.providers.process.local_cluster.backend import ProcessBackend

async def create(backend, ref):
    order = await backend.plan_create(ref, {"config": sys.argv[2]}, offline=False)
    return await backend.start(order)

print(asyncio.run(create(ProcessBackend(pathlib.Path(sys.argv[1])), Ref("process", "", "", "lab"))))
"""
DRIVER = """
import json, os, subprocess, sys, ray

@ray.remote(num_cpus=1)
class Busy:
    def look(self):
        return {"pid": os.getpid(), "env": dict(os.environ)}

    def leave_a_child(self):
        return subprocess.Popen(["/bin/sleep", "600"], env={}, start_new_session=True).pid

# Ray prints the GCS's warnings to sys.stdout.
answers, sys.stdout = sys.stdout, sys.stderr
ray.init(log_to_driver=False)
busy = Busy.remote()
child = ray.get(busy.leave_a_child.remote())
head = next(node for node in ray.nodes() if "node:__internal_head__" in node["Resources"])
while True:
    seen = ray.get(busy.look.remote()) | {"child": child, "head": head}
    print(json.dumps(seen), file=answers, flush=True)
    input()
"""


@pytest.fixture
def root(tmp_path):
    return tmp_path / "clusters"


@pytest.fixture
def backend(root, tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    monkeypatch.setenv("HOME", str(home))
    yield ProcessBackend(root)
    for folder in map(ClusterFolder, root.glob("*")):
        if mark := folder.mark():
            cluster_processes.end(mark)
            folder.remove()


@pytest.fixture
def stand_in(root):
    """Makes the folder of a running cluster. This process holds its lock, and nothing runs."""
    with contextlib.ExitStack() as locks:

        def make(name="lab", **fields):
            file = launcher_file.overridden(launcher_file.parse(CONFIG), name, {})
            record = Record(
                create_time_s=1.0,
                name_in_file="lab",
                head=file.head,
                **{"phase": ClusterPhase.RUNNING} | fields,
            )
            folder = ClusterFolder(root / name)
            folder.lock_fd = locks.enter_context(folder.creating(file.text, record))
            return folder

        yield make


@pytest.fixture
def marked():
    """Starts a process with a cluster's mark, which has a child with none. Returns both."""
    started = []

    def start(folder):
        shell = subprocess.Popen(
            ["/bin/sh", "-c", "env -i /bin/sh -c 'echo $$; exec /bin/sleep 600' & wait"],
            env={cluster_processes.MARK_VARIABLE: folder.mark()},
            stdout=subprocess.PIPE,
        )
        pair = [psutil.Process(shell.pid), psutil.Process(int(shell.stdout.readline()))]
        started.append((shell, pair))
        return pair

    yield start
    for shell, pair in started:
        with shell:
            process_tree.kill_all(pair.copy)


async def finished(backend, order, handle):
    async def done():
        progress = await backend.poll(order, handle)
        assert progress.message or progress.error
        return progress.done and progress

    return await eventually(done, f"the {order.kind.name} to finish", 120)


async def carry_out(backend, order):
    return await finished(backend, order, await backend.start(order))


async def create(backend, ref=LAB):
    order = await backend.plan_create(ref, {"config": CONFIG}, offline=False)
    return await carry_out(backend, order)


async def delete(backend, ref=LAB):
    assert (await carry_out(backend, ClusterChange(OperationKind.DELETE, ref))).error is None
    with pytest.raises(NotFoundError):
        await backend.get(ref)


async def failure(backend, ref):
    async def failed():
        cluster = await backend.get(ref)
        return cluster.state is State.ERROR and cluster

    return (await eventually(failed, "the cluster to fail")).detail


def member(folder, word):
    for process in cluster_processes.find(folder.mark()):
        with contextlib.suppress(psutil.NoSuchProcess):
            if any(each.endswith(word) for each in process.cmdline()[:4]):
                return process
    pytest.fail(f"the cluster has no {word}")


def alive(processes):
    return list(filter(process_tree.is_alive, processes))


def run(*command, **options):
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def limits_in(order):
    return launcher_file.parse(order.request["config"]).read_back()["limits"]


async def test_plan_keeps_the_text_passes_on_warnings_and_writes_nothing(backend, root):
    text = CONFIG + "setup_commands: [make]\n"
    spec = {"config": text, "max_workers": 4, "limits": {"small": {"max_workers": 4}}}
    order = await backend.plan_create(LAB, spec, offline=True)
    assert backend.name_for(spec, "0123456789") == "lab"
    assert order.request["config"] == text
    assert "not honoured: setup_commands" in order.warnings[0]
    assert not root.exists()


async def test_overrides_change_only_what_they_name(backend):
    spec = {"config": CONFIG, "max_workers": 9, "limits": {"small": {"max_workers": 4}}}
    order = await backend.plan_create(LAB._replace(name="007"), spec, offline=True)
    assert yaml.safe_load(order.request["config"])["cluster_name"] == "007"
    assert limits_in(order) == {
        "small": {"min_workers": 0, "max_workers": 4},
        "twin": {"min_workers": 0, "max_workers": 9},
    }


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({}, "needs a launcher file"),
        ({"config": ""}, "the file is empty"),
        ({"config": CONFIG.replace("type: process", "type: external")}, "must be 'process'"),
        ({"config": CONFIG.replace("CPU: 1", "GPU: 0.5")}, "'small'.*only whole GPUs"),
        ({"config": CONFIG, "limits": {"smal": {}}}, "did you mean 'small'"),
        ({"config": CONFIG, "max_workers": -1}, "^max_workers: must"),
        ({"config": CONFIG, "limits": {"twin": {"min_workers": 5}}}, "twin.min_workers: 5 is"),
    ],
)
async def test_bad_spec_is_refused(backend, spec, cause):
    with pytest.raises(InvalidInputError, match=cause):
        await backend.plan_create(LAB, spec, offline=True)


@pytest.mark.parametrize(
    "fields",
    [{"name": name} for name in ("", "..", "a/b", ".new-lab", "lab\n", "x" * 64)]
    + [{"project": "p"}, {"location": "l"}, {"provider": "vertex"}],
)
async def test_bad_ref_is_refused(backend, fields):
    with pytest.raises(InvalidInputError, match="local cluster"):
        await backend.start(ClusterChange(OperationKind.DELETE, LAB._replace(**fields)))


async def test_missing_ray_extra_is_named(backend, monkeypatch):
    monkeypatch.setattr(children.importlib.util, "find_spec", lambda _: None)
    with pytest.raises(InvalidInputError, match="`ray` extra"):
        await backend.plan_create(LAB, {"config": CONFIG}, offline=True)


async def test_taken_name_is_refused(backend, stand_in):
    order = await backend.plan_create(LAB, {"config": CONFIG}, offline=False)
    assert not await backend.has_arrived(order)
    stand_in()
    assert await backend.has_arrived(order)
    with pytest.raises(AlreadyExistsError):
        await backend.plan_create(LAB, {"config": CONFIG}, offline=False)
    with pytest.raises(AlreadyExistsError):
        await backend.start(order)


async def test_folder_that_is_no_cluster_is_left_alone(backend, root):
    (root / "lab" / "notes").mkdir(parents=True)
    assert await backend.list(SCOPE, 10, "") == ([], "")
    with pytest.raises(NotFoundError):
        await backend.start(ClusterChange(OperationKind.DELETE, LAB))
    with pytest.raises(AlreadyExistsError, match="is no cluster"):
        await create(backend)
    assert (root / "lab" / "notes").exists()


async def test_read_back_or_first_file_as_an_update_changes_nothing(backend, stand_in):
    ref = LAB._replace(name="renamed")
    stand_in(ref.name)
    for spec in ((await backend.get(ref)).spec, {"config": CONFIG}, {}):
        assert (await backend.plan_update(ref, spec)).changes_nothing


@pytest.mark.parametrize(
    ("old", "new", "error", "cause"),
    [
        ("name: lab", "name: other", RefusedError, "cannot be renamed"),
        ("type: process", "type: aws", InvalidInputError, "must be 'process'"),
        ("type: boss", "type: small", RefusedError, "head's node type"),
        ("desk: 1.5", "desk: 2", RefusedError, "head's resources"),
        ("floor: top", "floor: low", RefusedError, "head's labels"),
    ],
)
async def test_update_cannot_change_what_the_cluster_is(backend, stand_in, old, new, error, cause):
    stand_in()
    with pytest.raises(error, match=cause):
        await backend.plan_update(LAB, {"config": CONFIG.replace(old, new)})


async def test_cluster_that_is_not_running_cannot_be_updated(backend, stand_in):
    folder = stand_in(phase=ClusterPhase.STARTING_HEAD)
    with pytest.raises(RefusedError, match="PROVISIONING"):
        await backend.plan_update(LAB, {"max_workers": 1})
    fcntl.flock(folder.lock_fd, fcntl.LOCK_UN)
    with pytest.raises(RefusedError, match="ERROR: the cluster's supervisor is gone"):
        await backend.plan_update(LAB, {"max_workers": 1})


async def test_update_fails_if_the_file_is_changed_under_it(backend, stand_in):
    folder = stand_in()
    order = await backend.plan_update(LAB, {"max_workers": 1})
    handle = await backend.start(order)
    folder.config.write_text("{")
    assert isinstance((await backend.poll(order, handle)).error, StaleError)
    assert "is unusable" in (await backend.get(LAB)).warnings[0]
    await backend.start(await backend.plan_update(LAB, {"config": CONFIG}))
    assert (await backend.get(LAB)).spec["config"] == CONFIG


async def test_list_is_sorted_paged_and_shows_unreadable_clusters(backend, stand_in, root):
    for name in "dbca":
        stand_in(name)
    (root / "b" / "record.json").write_bytes(b"\xff")
    (root / "c" / "record.json").write_text('{"format": 2}')
    first, token = await backend.list(SCOPE, 2, "")
    second, last = await backend.list(SCOPE, 2, token)
    assert [(c.ref.name, c.state.name) for c in first + second] == list(
        zip("abcd", ["RUNNING", "ERROR", "ERROR", "RUNNING"], strict=True)
    )
    assert (len(first), last) == (2, "")
    assert "is damaged" in first[1].detail
    assert "format 2" in second[0].detail


async def test_newer_format_is_neither_read_nor_deleted(backend, stand_in):
    folder = stand_in()
    (folder.path / "record.json").write_text('{"format": 2}')
    for call in (backend.get(LAB), backend.start(ClusterChange(OperationKind.DELETE, LAB))):
        with pytest.raises(RefusedError, match=r"format 2.*knows up to 1"):
            await call
    assert folder.exists()


async def test_delete_with_a_damaged_record_ends_only_that_cluster(backend, stand_in, marked):
    folder, neighbour = stand_in(), stand_in("neighbour")
    own, others = marked(folder), marked(neighbour)
    ray_folder = folder.ray_link.readlink()
    ray_folder.mkdir()
    (folder.path / "record.json").write_text("")
    shutil.copytree(neighbour.path, neighbour.path.with_name("copy"), symlinks=True)
    await delete(backend)
    await delete(backend, LAB._replace(name="copy"))
    assert (alive(own), alive(others)) == ([], others)
    assert not ray_folder.exists()


async def test_poll_finishes_an_interrupted_delete_and_spares_a_namesake(backend, stand_in, marked):
    folder, order = stand_in(), ClusterChange(OperationKind.DELETE, LAB)
    own, handle = marked(folder), folder.mark()
    assert not await backend.has_arrived(order)
    folder.begin_deletion()
    assert await backend.has_arrived(order)
    assert (await backend.get(LAB)).state is State.STOPPING
    await finished(backend, order, "")
    assert (alive(own), folder.exists()) == ([], False)
    stand_in()
    assert (await backend.poll(order, handle)).done
    assert (await backend.get(LAB)).state is State.RUNNING


async def test_failed_start_is_an_error_that_names_its_log(backend, root, tmp_path, monkeypatch):
    (tmp_path / "ray.py").write_text("raise ImportError('this Ray is broken')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", ".")
    error = (await create(backend)).error
    folder = ClusterFolder(root / "lab")
    log = folder.logs / "head.log"
    assert str(error) == await failure(backend, LAB) == f"the Ray head did not start; see {log}"
    assert "ImportError: this Ray is broken" in log.read_text()
    assert log.stat().st_mode & 0o777 == 0o600
    assert cluster_processes.find(folder.mark()) == []
    assert not folder.ray_link.readlink().exists()
    await delete(backend)


async def test_cluster_can_be_deleted_while_it_starts(backend, root, tmp_path, monkeypatch):
    (tmp_path / "ray.py").write_text("import signal; signal.pause()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    order = await backend.plan_create(LAB, {"config": CONFIG}, offline=False)
    handle, folder = await backend.start(order), ClusterFolder(root / "lab")
    await eventually(lambda: len(cluster_processes.find(handle)) == 2, "the head's process")
    started, ray_folder = cluster_processes.find(handle), folder.ray_link.readlink()
    assert (await backend.poll(order, handle)).message == "starting the Ray head"
    await delete(backend)
    assert (alive(started), ray_folder.exists()) == ([], False)
    assert isinstance((await backend.poll(order, handle)).error, NotFoundError)


@pytest.mark.ray
async def test_cluster_scales_recovers_changes_and_leaves_nothing(backend, root, tmp_path):
    order = await backend.plan_create(LAB, {"config": CONFIG}, offline=False)
    leaky = {"HELIOSTAT_MODE": "shadow", "HELIOSTAT_TLS_CA": "none", "RAY_AUTH_TOKEN": "other"}
    creator = sys.executable, "-c", CREATOR, root.name, CONFIG
    handle = run(*creator, env=os.environ | leaky, cwd=tmp_path).strip()
    assert (await finished(backend, order, handle)).error is None
    cluster, folder = await backend.get(LAB), ClusterFolder(root / "lab")
    assert cluster.state is State.RUNNING
    assert [stat.S_IMODE(p.stat().st_mode) for p in (folder.path, folder.token)] == [0o700, 0o600]
    env = {"HOME": os.environ["HOME"], "PATH": os.environ["PATH"], **cluster.environment}
    scripts, pipes = Path(sysconfig.get_path("scripts")), asyncio.subprocess.PIPE

    driver = await asyncio.create_subprocess_exec(
        sys.executable, "-c", DRIVER, env=env, cwd=tmp_path, stdin=pipes, stdout=pipes, limit=2**20
    )
    try:
        seen = json.loads(await asyncio.wait_for(driver.stdout.readline(), 120))
        assert seen["env"]["HOME"] == env["HOME"]
        assert not seen["env"].keys() & leaky.keys()
        assert (seen["head"]["Resources"]["desk"], seen["head"]["Labels"]["floor"]) == (1.5, "top")
        assert "1 boss" in run(scripts / "ray", "status", env=env)

        member(folder, "heliostat_cli").kill()
        edited = cluster.spec["limits"] | {"twin": {"min_workers": 0, "max_workers": 2}}
        update = await backend.plan_update(LAB, {**cluster.spec, "limits": edited})
        assert (await carry_out(backend, update)).error is None
        # This one finds Heliostat running, and so is taken up from the file as it changes.
        update = await backend.plan_update(LAB, {"limits": {"small": {"max_workers": 3}}})
        assert (await carry_out(backend, update)).error is None
        status = json.loads(run(scripts / "heliostat", "status", "-o", "json", env=env))
        most = {each["name"]: each["max_workers"] for each in status["node_types"]}
        assert (most["small"], most["twin"]) == (3, 2)

        async def is_as_before():
            return replace(await backend.get(LAB), spec=cluster.spec) == cluster

        await eventually(is_as_before, "the restart to be over")
        driver.stdin.write(b"\n")
        again = json.loads(await asyncio.wait_for(driver.stdout.readline(), 60))
        assert again["pid"] == seen["pid"]
        token = folder.token.read_text()
        assert token not in repr(cluster) + "".join(p.read_text() for p in folder.logs.iterdir())

        started = [
            *cluster_processes.find(handle),
            *map(psutil.Process, (seen["pid"], seen["child"])),
        ]
        ray_folder = folder.ray_link.readlink()
        assert ray_folder.is_dir()
        member(folder, "local_cluster.supervisor").kill()
        assert "supervisor is gone" in await failure(backend, LAB)
        await delete(backend)
        assert (alive(started), ray_folder.exists(), list(root.iterdir())) == ([], False, [])
        assert process_tree.is_alive(psutil.Process(driver.pid))
    finally:
        with contextlib.suppress(ProcessLookupError):
            driver.kill()
        await driver.wait()


@pytest.mark.ray
async def test_end_of_the_head_is_recorded_and_ends_the_workers(backend, root):
    spec = {"config": CONFIG, "limits": {"small": {"min_workers": 1}}}
    order = await backend.plan_create(LAB, spec, offline=False)
    assert (await carry_out(backend, order)).error is None
    folder = ClusterFolder(root / "lab")
    await eventually(lambda: any(folder.state.glob("*/nodes/node-*.log")), "a worker")
    started = cluster_processes.find(folder.mark())
    member(folder, "gcs_server").kill()
    cause = "the Ray head ended: its GCS was killed by signal 9; see "
    assert (await failure(backend, LAB)).startswith(cause)
    assert cluster_processes.find(folder.mark()) == []
    await eventually(lambda: not alive(started), "the supervisor to finish its exit")
    assert not folder.ray_link.readlink().exists()
    await delete(backend)
