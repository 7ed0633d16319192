"""On real Ray: the printed commands end what a job has left, and the cost falls as was said."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.e2e.processes import HELIOSTAT
from tests.support.waiting import wait_until

pytestmark = pytest.mark.ray

JOB = """
import ray

@ray.remote(num_cpus=0, lifetime="detached")
class Embedder:
    def ping(self): ...

ray.init()
group = ray.util.placement_group([{"slot": 1}], lifetime="detached")
named = Embedder.options(name="it's $HOME", num_gpus=0.1).remote()
unnamed = Embedder.options(resources={"slot": 1}, max_restarts=-1).remote()
ray.get([named.ping.remote(), unnamed.ping.remote(), group.ready()])
"""


def test_forgotten_actors_head_the_list_and_the_command_saves_what_it_says(cluster):
    types = {
        "gpu": {"resources": {"CPU": 1, "GPU": 1}},
        "cpu": {"resources": {"CPU": 1, "slot": 2}},
    }
    cluster.configure(types, prices={"head": 0.25, "gpu": 3, "cpu": 0.5})
    cluster.run()
    path = os.pathsep.join([str(Path(sys.executable).parent), cluster.env["PATH"]])

    def run(*command):
        env = cluster.env | {"PATH": path}
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def savings(*flags):
        return run(HELIOSTAT, "savings", "--address", cluster.addresses["autoscaler"], *flags)

    def with_both_nodes():
        found = json.loads(savings("--output=json"))["savings"]
        return found and found[0]["instance_count"] == 2 and found

    run("python", "-c", JOB)
    (saving,) = wait_until(with_both_nodes, "the job's left-overs to be listed")
    text, before = savings(), cluster.status().cost.per_hour
    print(text)
    assert (saving["kind"], saving["per_hour"], saving["per_month"]) == ("left_over", 3.5, 2555)
    assert "detached actor it's $HOME, from job " in text
    (command,) = (line for line in text.splitlines() if line.lstrip().startswith("python -c"))
    run("sh", "-c", command)
    cluster.wait_for_no_workers()
    assert before - cluster.status().cost.per_hour == pytest.approx(saving["per_hour"])
    assert savings() == "Nothing is worth changing at present.\n"
