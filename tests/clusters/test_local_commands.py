"""A local cluster through all five commands, with a real driver and the guide's first saving."""

import json
import os
import re
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest

from tests.e2e.processes import HELIOSTAT, without_own_settings
from tests.hub.rig import HubProcess
from tests.support.programs import ROOT
from tests.support.waiting import wait_until

pytestmark = pytest.mark.ray

DRIVER = """
import os, ray
ray.init()
print(ray.get(ray.remote(num_gpus=1)(lambda: os.environ["RAY_NODE_TYPE_NAME"]).remote()))
"""


def carrying(mark):
    found = psutil.process_iter(["environ", "status"])
    live = [each for each in found if each.info["status"] != psutil.STATUS_ZOMBIE]
    return [each for each in live if (each.info["environ"] or {}).get("TEST_MARK") == mark]


def test_five_commands_need_no_cloud_and_leave_no_process(tmp_path):
    mark = uuid.uuid4().hex
    env = without_own_settings(os.environ) | {
        "XDG_STATE_HOME": str(tmp_path / "a state"),
        "TEST_MARK": mark,
        "PATH": f"{Path(HELIOSTAT).parent}{os.pathsep}{os.environ['PATH']}",
    }

    def shell(command, *words, status=0):
        done = subprocess.run(
            ["bash", "-ec", command, "bash", *map(str, words)],
            env=env,
            cwd=tmp_path,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr * bool(status)

    (tmp_path / "examples").symlink_to(ROOT / "examples")
    guide = (ROOT / "docs" / "getting-started.md").read_text()
    _install, create, connect, waste, look, find, delete = re.findall(r"(?m)^\$ (.*)", guide)
    try:
        assert shell(create).splitlines()[-1].strip() == connect
        assert "exists" in shell(create, status=1)
        # The autoscaler's lines can come before or after it.
        assert "gpu" in shell(f'{connect}; "$1" -c "$2"', sys.executable, DRIVER).splitlines()

        shell("heliostat cluster update example --max-workers 9 --max small=7")
        status = json.loads(shell(f"{connect}; heliostat status --output json"))
        assert {each["name"]: each["max_workers"] for each in status["node_types"]}["small"] == 7
        assert json.loads(shell("heliostat cluster get example -o json"))["process"]["limits"] == {
            "small": {"min_workers": 0, "max_workers": 7},
            "gpu": {"min_workers": 0, "max_workers": 1},
        }
        printed = shell("heliostat cluster get example -o json")
        (tmp_path / "edited.json").write_text(printed.replace("max_workers: 9", "max_workers: 8"))
        shell("heliostat cluster update --file edited.json")
        assert "RUNNING  up to 8 workers" in shell("heliostat cluster list")

        shell(f"{connect}; {waste}; {look}")
        promised = guide.partition(f"$ {find}\n")[2].partition("...")[0]
        wait_until(lambda: shell(f"{connect}; {find}").startswith(promised), "a saving", poll_s=1)
        cure = shell(f"{connect}; {find}").splitlines()[-1]
        shell(f"{connect}; {cure}")
        wait_until(lambda: "cache" not in shell(f"{connect}; {find}"), "its end", poll_s=1)

        members = [p for each in carrying(mark) for p in (each, *each.children(recursive=True))]
        assert sum(each.name() == "raylet" for each in set(members)) == 2
    finally:
        deleted = shell(delete)
    assert deleted == "example is deleted.\n"
    assert [p for p in members if p.is_running() and p.status() != psutil.STATUS_ZOMBIE] == []
    assert carrying(mark) == []
    assert "no clusters" in shell("heliostat cluster list")


def test_cluster_reports_to_the_creators_hub_and_ends_there_when_it_is_deleted(tmp_path):
    with HubProcess(tmp_path / "hub", "--report-interval", 2) as hub:
        env = without_own_settings(os.environ) | hub.env | {"XDG_STATE_HOME": str(tmp_path)}
        env["HELIOSTAT_HUB_CA_FILE"] = str(hub.ca_file.relative_to(tmp_path))

        def run(*words):
            options = {"env": env, "cwd": tmp_path, "stdin": subprocess.DEVNULL, "timeout": 240}
            return subprocess.check_output([HELIOSTAT, *words], **options)

        try:
            run("cluster", "create", "--file", ROOT / "examples" / "cluster.yaml")
            wait_until(
                lambda: json.loads(run("cost", "-o", "json"))["node_hours"], "costs", poll_s=1
            )
        finally:
            run("cluster", "delete", "example")
        (cluster,) = json.loads(run("status", "--ended", "-o", "json"))["clusters"]
    assert (cluster["info"]["name"], cluster["condition"]) == ("example", "CLUSTER_CONDITION_ENDED")
