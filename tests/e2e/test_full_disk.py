"""Heliostat starts and scales real Ray nodes while its state folder's disk is really full."""

import pytest

from heliostat.api.telemetry.v1.telemetry_pb2 import EVENT_KIND_LAUNCH
from tests.support.disk import small_disk
from tests.support.waiting import wait_until

pytestmark = pytest.mark.ray


@pytest.fixture
def disk(cluster, tmp_path):
    with small_disk(tmp_path / "disk") as mounted:
        cluster.prefix = mounted.prefix
        cluster.env["HELIOSTAT_STATE_DIR"] = str(mounted.path / "state")
        cluster.configure({"small": {"resources": {"CPU": 1}, "max_workers": 2}})
        yield mounted


def says_full(status):
    return any("journal" in each and "is full" in each for each in status.warnings)


def test_run_with_a_new_folder_and_its_logs_on_a_disk_that_has_no_inodes(cluster, disk):
    disk.fill(inodes=True)
    server = cluster.run(f"--logs-dir={disk.path}/logs", f"--stdout-filepath={disk.path}/out")
    cluster.driver("submit_tasks", count=1, num_cpus=1)
    cluster.wait_for_tasks(1)
    cluster.wait_for_status(says_full, "status to name the disk")
    assert '"disk_full"' in server.log.read_text()
    assert "Traceback" not in server.log.read_text()

    disk.free()
    cluster.wait_for_status(lambda status: not says_full(status), "the journal to be written")
    wait_until(lambda: cluster.launches() == {"small": 1}, "the launch to be stored after all")
    wait_until((disk.outside / "out").exists, "the output to be redirected")
    assert server.terminate() == 0
    assert '"stopped"' in (disk.outside / "logs" / "monitor.log").read_text()


def test_serve_with_an_existing_folder_on_a_disk_that_has_no_blocks(cluster, disk):
    first = cluster.run()
    cluster.driver("submit_tasks", count=1, num_cpus=1)
    cluster.wait_for_tasks(1)
    assert first.terminate() == 0

    disk.fill(inodes=False)
    cluster.serve()
    wait_until(lambda: cluster.launches() == {"small": 1}, "the stored launch to be read")
    (launch,) = cluster.events(EVENT_KIND_LAUNCH)
    cluster.wait_for_status(says_full, "status to name the disk")
    assert [each.decision_id for each in cluster.instances().values()] == [launch.decision_id]
    cluster.driver("submit_tasks", count=1, num_cpus=1)
    cluster.wait_for_tasks(2)

    disk.free()
    cluster.wait_for_status(lambda status: not says_full(status), "the journal to be written")
    wait_until(lambda: cluster.launches() == {"small": 2}, "the second launch to be stored")
