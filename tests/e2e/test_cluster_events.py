"""`ray list cluster-events` shows what Heliostat does, on a head that is not in a pod."""

import json
import subprocess
import sys

import pytest

from tests.e2e.processes import without_own_settings
from tests.llm_registry.ray_dashboard import dashboard, run_driver
from tests.support.waiting import wait_until

pytestmark = pytest.mark.ray

CLUSTER_ID = """
import json, os, ray._raylet
print(json.dumps(ray._raylet.GcsClient(address=os.environ["RAY_ADDRESS"]).cluster_id.hex()))
"""


def test_ray_lists_a_launch_among_its_cluster_events(cluster):
    def messages():
        command = [sys.executable, "-m", "ray.scripts.scripts", "list", "cluster-events"]
        command += [
            f"--address={http.base_url}",
            "--format=json",
            "--filter=source_type=AUTOSCALER",
        ]
        env = without_own_settings(cluster.head.env)
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        events = json.loads(done.stdout) if done.stdout.startswith("[") else []
        return [each["message"] for each in events]

    cluster.configure({"small": {"resources": {"CPU": 1}, "max_workers": 1}})
    # Only the GCS can then say where the session's folder is, as with `ray start --temp-dir`.
    cluster.env.pop("RAY_TMPDIR", None)
    cluster.run()
    cluster.driver("submit_tasks", count=1, num_cpus=1)
    cluster.wait_for_tasks(1)
    cluster_id = run_driver(cluster.head, CLUSTER_ID)
    with dashboard(cluster.head, cluster_id, "ServeHead,EventHead") as http:
        wait_until(lambda: "Adding 1 node of type small" in str(messages()), "the event")
    assert len(cluster.driver.wait_for_line(r"Adding 1 node of type small: .*")) == 1
