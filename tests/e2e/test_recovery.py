"""Crashes and races on real Ray. Tasks are never retried and actors never restarted, so any work
that loses its node fails the test.
"""

import contextlib
import itertools
import subprocess

import grpc
import psutil
import pytest

from heliostat.api.instances.v1.instances_pb2 import INSTANCE_STATE_RUNNING
from heliostat.api.telemetry.v1.telemetry_pb2 import EVENT_KIND_INSTANCE
from heliostat_instances.providers.process.head import LocalHead
from tests.e2e.cluster import SERVICES, Cluster
from tests.e2e.processes import Driver
from tests.e2e.proxy import proxy_to
from tests.support.ports import free_address
from tests.support.ray_version import not_on_oldest_ray
from tests.support.waiting import wait_until

pytestmark = pytest.mark.ray

# The maximum is well above the need, so that it cannot hide a second purchase.
NODE_TYPES = {"small": {"resources": {"CPU": 1}, "max_workers": 12}}


@contextlib.contextmanager
def gcs_killed_and_restarted(head, while_down):
    """Only the GCS's process, so that the head's raylet and the workers live through it."""
    gcs = next(
        each
        for each in psutil.Process().children(recursive=True)
        if each.name() == "gcs_server" and f"--gcs_server_port={head.port}" in each.cmdline()
    )
    command, env = gcs.cmdline(), gcs.environ()
    gcs.kill()
    while_down()
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, env=env, stdout=quiet, stderr=quiet) as restarted:
        try:
            yield
        finally:
            restarted.kill()


def answers(cluster):
    with contextlib.suppress(grpc.RpcError):
        return cluster.ray_state().node_states


@not_on_oldest_ray("cannot keep a GCS's data in RocksDB")
def test_no_work_is_lost_to_killed_services_a_deleted_journal_or_a_gcs_restart(tmp_path):
    (tmp_path / "gcs").mkdir()
    storage = {"RAY_gcs_storage": "rocksdb", "RAY_gcs_storage_path": str(tmp_path / "gcs")}
    with contextlib.ExitStack() as stack:
        head = stack.enter_context(LocalHead(env=storage))
        lasting = stack.enter_context(contextlib.ExitStack())
        cluster = stack.enter_context(contextlib.closing(Cluster(head, tmp_path)))
        driver, tasks, calls = cluster.driver, 0, itertools.count(1)

        def add_work():
            nonlocal tasks
            tasks += 1
            driver("submit_tasks", count=1, num_cpus=1)

        def check_it_runs():
            cluster.wait_for_tasks(tasks)
            assert driver("count_call", name="counter") == next(calls)

        # A node that is slow to get its task would otherwise be removed and bought again.
        cluster.configure({"small": NODE_TYPES["small"] | {"idle_timeout_s": 600}})
        servers = cluster.serve()
        add_work()
        cluster.wait_for_tasks(1)
        (first,) = cluster.live_workers().values()
        driver("start_actor", name="counter", num_cpus=0, node_id=first.node_id.hex())
        check_it_runs()

        # Each dies with launches under way, and more demand follows when it is back.
        cluster.boot_hold.touch()
        for name in SERVICES:
            add_work()
            wait_until(lambda: len(cluster.instances()) == tasks, f"a launch before {name} dies")
            servers[name].kill()
            servers[name].start()
            cluster.wait_for_status(lambda status: status.rounds, f"a round after {name} is back")
        cluster.boot_hold.unlink()
        check_it_runs()

        servers["instances"].kill()
        for path in cluster.state_dir.glob("*/journal.*"):
            path.unlink()
        add_work()
        servers["instances"].start()
        check_it_runs()

        def until_the_outage_shows():
            wait_until(lambda: "no fresh snapshot" in cluster.status().problem, "the outage")

        lasting.enter_context(gcs_killed_and_restarted(head, until_the_outage_shows))
        wait_until(lambda: answers(cluster), "the GCS to be back")
        add_work()
        check_it_runs()

        assert len(set(driver("finish_tasks"))) == tasks
        cluster.configure(NODE_TYPES)
        cluster.wait_for_hosts("busy", small=1)
        assert cluster.joined() == {"small": tasks}
        assert driver("count_call", name="counter") == next(calls)


def test_task_that_races_a_drain_runs_whichever_is_first(cluster):
    def land_a_task():
        driver("submit_tasks", count=1, num_cpus=1)
        cluster.wait_for_tasks(2)

    def was_refused():
        events = cluster.events(EVENT_KIND_INSTANCE)
        return any(
            e.to_state == INSTANCE_STATE_RUNNING and "Ray refused the drain" in e.reason.message
            for e in events
        )

    driver, state_address = cluster.driver, free_address()
    cluster.configure(NODE_TYPES)
    with proxy_to(state_address) as link:
        cluster.serve(state_address=state_address, link=link.address)
        link.before["DrainNode"] = land_a_task
        driver("submit_tasks", count=1, num_cpus=1)
        cluster.wait_for_tasks(1)
        (first,) = driver("finish_tasks")
        wait_until(was_refused, "the node to refuse")
        assert driver("finish_tasks") == [first, first]

        link.after["DrainNode"] = lambda: driver("submit_tasks", count=1, num_cpus=1)
        wait_until(lambda: len(cluster.workers()) == 2, "another node")
        assert driver("finish_tasks")[2] != first


def test_scaling_resumes_on_a_gcs_that_has_lost_everything(head, cluster):
    cluster.configure(NODE_TYPES, node_grace_s=1)
    cluster.run()
    cluster.driver("submit_tasks", count=1, num_cpus=1)
    cluster.wait_for_tasks(1)
    (old,) = cluster.instances()
    removals_so_far = cluster.removals_of(old)

    cluster.driver.kill()
    head.stop()
    head.start()
    (cluster.folder / "again").mkdir()
    cluster.driver = Driver(head.env, cluster.folder / "again")
    cluster.driver("submit_tasks", count=1, num_cpus=1)
    assert cluster.driver("finish_tasks") != [old]
    assert cluster.removals_of(old) == removals_so_far
