"""The holders of a real cluster, on which one program starts every kind of work."""

import asyncio
import subprocess
import sys
import time

import pytest

from heliostat.model.holders import HolderKind
from heliostat.model.resources import to_floats
from heliostat_instances.providers.process.head import LocalHead
from heliostat_state.gcs import tables
from heliostat_state.gcs.client import GcsClient
from heliostat_state.gcs.holders.last_calls import MAY_STILL_RUN, NOT_RECORDED
from heliostat_state.gcs.holders.lookups import Lookups
from tests.state.caller import state_service
from tests.state.work import SECRET
from tests.support.ray_version import IS_OLDEST
from tests.support.waiting import eventually

pytestmark = [pytest.mark.ray, pytest.mark.real_time]

ACTOR, GROUP, TASK, DRIVER = HolderKind
# The environment of the oldest Ray lacks the packages that Serve needs.
WITH_SERVE = not IS_OLDEST
WORK = """
import asyncio, os, sys, time, ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy as InGroup

@ray.remote
def nap(seconds):
    time.sleep(seconds)

@ray.remote
class Child:
    pass

@ray.remote
class Embedder:
    def start(self):
        self.child = Child.options(num_cpus=0.5).remote()

    def loop(self):
        time.sleep(999)

class Model:
    async def __call__(self, signal):
        self.later = asyncio.create_task(self.create(signal))

    async def create(self, signal):
        # After a job's end, the GCS marks all its running tasks as failed, even those that live on.
        while not os.path.exists(signal):
            await asyncio.sleep(0.1)
        self.group = ray.util.placement_group([{"CPU": 0.25}])
        self.made = nap.remote(999), Child.options(num_cpus=0.5).remote()

if sys.argv[1] == "leave":
    ray.init(namespace="app")
    embedder = Embedder.options(name="embedder", lifetime="detached", num_gpus=0.1).remote()
    ray.get(embedder.start.remote())
    poller = Embedder.options(name="poller", lifetime="detached").remote()
    ray.get(poller.__ray_ready__.remote())
    poller.loop.remote()
    quiet = Child.options(name="quiet", lifetime="detached", enable_task_events=False).remote()
    ray.get(quiet.__ray_ready__.remote())
    ray.util.placement_group([{"CPU": 1}], name="pool", lifetime="detached").wait()
    if WITH_SERVE:
        from ray import serve
        serve.start(proxy_location="Disabled")
        app = serve.deployment(Model, ray_actor_options={"num_cpus": 1}).bind()
        serve.run(app, name="shop", route_prefix=None).remote(f"{__file__}.ended").result()
else:
    group = ray.util.placement_group([{"CPU": 2}], name="trial")
    kept = [
        Child.options(num_cpus=1, scheduling_strategy=InGroup(group, 0)).remote(),
        Child.options(name="default").remote(),
        Child.options(num_gpus=8).remote(),
        nap.options(num_gpus=8).remote(0),
        ray.util.placement_group([{"GPU": 8}] * 2),
    ]
    while True:
        ray.get([nap.options(num_cpus=0, resources={"slot": 1}).remote(0.01) for _ in range(500)])
"""
# The dashboard submits jobs in just this way.
SUBMIT = f"""
import asyncio, ray, sys
from ray.dashboard.modules.job.job_manager import JobManager

async def submit():
    ray.init(namespace="_ray_internal_dashboard")
    manager = JobManager(ray._private.worker.global_worker.gcs_client, sys.argv[1])
    program = f"{{sys.executable}} {{sys.argv[1]}}/work.py"
    commands = dict(old=f"{{program}} leave", new=f"{{program}} run", sh="sleep 999")
    for name, command in commands.items():
        await manager.submit_job(
            entrypoint=f"{{command}} # {SECRET}",
            submission_id=name,
            metadata={{"team": f"team-{{name}}", "token": "{SECRET}"}},
            runtime_env={{"env_vars": {{"TOKEN": "{SECRET}"}}}},
            entrypoint_num_cpus=0.5,
        )
        while not (await manager.get_job_status("old")).is_terminal():
            await asyncio.sleep(0.1)
        open(f"{{sys.argv[1]}}/work.py.ended", "w")
    await asyncio.Event().wait()

asyncio.run(submit())
"""
USAGE = {
    ("old", "team-old", ""): ({"CPU": 2.5, "GPU": 0.1}, {}),
    ("new", "team-new", ""): ({"CPU": 2.5}, {"slot": 2}),
    ("sh", "team-sh", ""): ({"CPU": 0.5}, {}),
}
INTERNAL = {(DRIVER, "")}
if WITH_SERVE:
    USAGE["old", "team-old", "shop"] = {"CPU": 1.75}, {"CPU": 1}
    INTERNAL.add((ACTOR, "SERVE_CONTROLLER_ACTOR"))


@pytest.fixture
def head(tmp_path):
    (tmp_path / "work.py").write_text(f"WITH_SERVE = {WITH_SERVE}{WORK}")
    # Otherwise Ray starts a worker for each CPU.
    env = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
    env["RAY_gcs_mark_task_failed_on_job_done_delay_ms"] = "0"
    with LocalHead(resources={"CPU": 12, "GPU": 1, "slot": 2}, env=env) as started:
        command = [sys.executable, "-c", SUBMIT, str(tmp_path)]
        with subprocess.Popen(command, env=started.env) as dashboard:
            try:
                yield started
            finally:
                dashboard.kill()


async def test_every_kind_of_work_reaches_its_owner(head, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", head.token)
    async with state_service(head.address, read_only=True) as caller:
        await caller.fresh()
        found = {}

        async def is_as_expected():
            await asyncio.sleep(0.5)
            answer = await caller.usage(team_key="team")
            assert SECRET.encode() not in answer.SerializeToString()
            owners = [(each.job, each.team, each.app) for each in answer.owners]
            found.clear()
            found.update({owners[x.owner]: (dict(x.reserved), dict(x.tasks)) for x in answer.usage})
            return found == USAGE

        try:
            await eventually(is_as_expected, "all the work to run", 150)
        finally:
            assert found == USAGE
        everything = await caller.holders()
        left_over = await caller.holders(left_over=True)
        new = await caller.holders(name="new")

        async def read_anew():
            return (found := await caller.holders()).read_s > changed_s and [found]

        monkeypatch.setattr(tables, "SPLIT_FROM_BYTES", 1)
        changed_s = time.time()
        (job_by_job,) = await eventually(read_anew, "another reading")
    async with GcsClient(head.address, read_only=True) as client:
        (old,) = await Lookups(client).jobs_named("old")

    at_once, split = ([x for x in y.holders if x.kind is ACTOR] for y in (everything, job_by_job))
    assert sorted((x.name, x.class_name, x.count) for x in split) == sorted(
        (x.name, x.class_name, x.count) for x in at_once
    )
    assert {each.job for each in left_over.holders} == {old}
    assert SECRET not in repr([everything, left_over, new])
    assert everything.warnings == left_over.warnings == new.warnings == ()
    left = {each.name or each.class_name: each for each in left_over.holders}
    assert left.keys() == {"embedder", "poller", "Child", "pool", "quiet"}
    assert left["quiet"].last_call_doubt == NOT_RECORDED
    assert (left["pool"].last_call_s, left["pool"].last_call_doubt) == (None, "")
    embedder = left["embedder"]
    assert embedder.since_s <= embedder.last_call_s <= embedder.job.end_s
    assert not embedder.last_call_doubt
    assert (
        left["poller"].last_call_doubt == MAY_STILL_RUN
        or left["poller"].last_call_s >= left_over.read_s - 5
    )
    assert (left["Child"].last_call_s, left["Child"].last_call_doubt) == (None, "")
    assert {(x.kind, x.name) for x in everything.holders if x.internal} == INTERNAL
    waiting = [each for each in new.holders if not each.node_id and "GPU" in each.resources]
    assert {x.kind: to_floats(x.resources)["GPU"] for x in waiting} == {
        ACTOR: 8,
        GROUP: 16,
        TASK: 8,
    }
    assert all(new.jobs[0].start_s <= each.since_s <= new.read_s for each in waiting)
    (trial,) = [each for each in new.holders if each.name == "trial"]
    assert [to_floats(x.resources) for x in new.holders if x.placement_group_id == trial.id] == [
        {"CPU": 1}
    ]
