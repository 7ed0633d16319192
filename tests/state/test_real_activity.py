"""What counts as using a cluster, on a real GCS."""

import asyncio
import contextlib
import subprocess
import sys

import pytest

from heliostat.api.state.v1 import state_pb2 as state_pb
from heliostat_instances.providers.process.head import LocalHead
from tests.state.caller import state_service
from tests.state.real_ray import run_python
from tests.support.ports import free_port
from tests.support.waiting import eventually

pytestmark = [pytest.mark.ray, pytest.mark.real_time]

KILL = "ray.kill(ray.get_actor('cache'))"
REMOVE = "ray.util.remove_placement_group(ray.util.get_placement_group('pool'))"
# The dashboard submits jobs in just this way. The job's command is no Ray driver.
SUBMIT = """
import asyncio, ray, sys
from ray.dashboard.modules.job.job_manager import JobManager

async def submit():
    ray.init(namespace="_ray_internal_dashboard")
    manager = JobManager(ray._private.worker.global_worker.gcs_client, sys.argv[1])
    command = f"until [ -e {sys.argv[1]}/done ]; do sleep 0.1; done"
    await manager.submit_job(entrypoint=command, submission_id="nightly")
    await asyncio.Event().wait()

asyncio.run(submit())
"""


@pytest.fixture(scope="module")
def head():
    with LocalHead(num_cpus=2) as started:
        yield started


class Cluster:
    def __init__(self, head, caller):
        self.head, self._caller = head, caller

    async def activity(self):
        return await self._caller.call(self._caller.ours.GetActivity, state_pb.GetActivityRequest())

    async def until(self, in_use):
        async def probe():
            answer = await self.activity()
            is_expected = in_use in answer.in_use if in_use else not answer.in_use
            return [answer] if is_expected else None

        return (await eventually(probe, in_use or "an idle cluster", 90))[0]

    async def drive(self, program):
        code, output = await run_python(
            self.head.env, "-c", f"import ray; ray.init(namespace='app')\n{program}"
        )
        assert code == 0, output

    @contextlib.contextmanager
    def running(self, *arguments):
        command = [sys.executable, *arguments]
        with subprocess.Popen(command, env=self.head.env, stdin=subprocess.PIPE) as child:
            try:
                yield child
            finally:
                child.kill()


@pytest.fixture
async def cluster(head, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", head.token)
    async with state_service(head.address) as caller:
        await caller.fresh()
        opened = Cluster(head, caller)
        await opened.until("")
        yield opened


async def test_driver_that_came_and_went_shows_and_what_ray_data_leaves_keeps_nothing(cluster):
    before = await cluster.activity()
    assert before == await cluster.activity()
    await cluster.drive(
        "import ray.data, ray.autoscaler.sdk as sdk; ray.data.range(2).take_all()\n"
        "assert ray.util.list_named_actors(all_namespaces=True)\n"
        "sdk.request_resources(num_cpus=1)"
    )
    assert (await cluster.until("")).jobs_version != before.jobs_version


@pytest.mark.parametrize(
    ("program", "in_use", "undo"),
    [
        (
            "ray.get(ray.remote(type('Cache', (), {})).options(name='cache', lifetime='detached')"
            ".remote().__ray_ready__.remote())",
            "the detached actor 'cache' is alive",
            KILL,
        ),
        (
            "ray.util.placement_group([{'CPU': 1}], name='pool', lifetime='detached').wait()",
            "a placement group holds resources",
            REMOVE,
        ),
        (
            "ray.util.placement_group([{'GPU': 1}], name='pool', lifetime='detached')",
            "a placement group is pending",
            REMOVE,
        ),
        (
            "from ray import serve; serve.start(proxy_location='Disabled')\n"
            "scaling = {'min_replicas': 0, 'initial_replicas': 0}\n"
            "app = serve.deployment(name='app', autoscaling_config=scaling)(lambda: 1)\n"
            "serve.run(app.bind(), route_prefix=None)",
            "Ray Serve is running",
            "from ray import serve; serve.shutdown()",
        ),
    ],
    ids=["actor", "placement group", "pending placement group", "Serve app with no replica"],
)
async def test_what_outlives_its_driver_keeps_the_cluster(cluster, program, in_use, undo):
    await cluster.drive(program)
    await cluster.until(in_use)
    await cluster.drive(undo)
    await cluster.until("")


async def test_submitted_job_keeps_the_cluster_and_the_dashboards_driver_does_not(
    cluster, tmp_path
):
    before = await cluster.activity()
    with cluster.running("-c", SUBMIT, str(tmp_path)) as dashboard:
        await cluster.until("the submitted job 'nightly' has not ended")
        (tmp_path / "done").touch()
        assert (await cluster.until("")).jobs_version != before.jobs_version
        assert dashboard.poll() is None


async def test_ray_client_session_keeps_the_cluster_and_its_server_does_not(cluster):
    port = free_port()
    flags = f"--address={cluster.head.address} --host=127.0.0.1 --port={port} --mode=legacy"
    session = f"import ray; ray.init('ray://127.0.0.1:{port}'); input(); ray.shutdown()"
    with (
        cluster.running("-m", "ray.util.client.server", *flags.split()) as server,
        cluster.running("-c", session) as client,
    ):
        await cluster.until("is connected")
        await asyncio.to_thread(client.communicate, b"\n")
        await cluster.until("")
        assert server.poll() is None
