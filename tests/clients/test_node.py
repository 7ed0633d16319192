"""The Node example, generated from `protos/` and run against a real server. It needs a registry."""

import json
import os
import re
import shutil
import subprocess

import pytest

from heliostat.api.instances.v1.instances_pb2 import INSTANCE_STATE_RUNNING
from heliostat.client import Client
from tests.cli.processes import environment, heliostat
from tests.clients.played import EXAMPLE, played_server
from tests.support.programs import ROOT, missing

PATH = os.pathsep.join([str(ROOT / ".tools" / "bin"), os.environ["PATH"]])


def run(folder, *command, **env):
    env = environment({"PATH": PATH} | env)
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=300)


@pytest.fixture
def example(tmp_path):
    """A copy, so that the test sees only what is committed and leaves nothing in the checkout."""
    has_both = all(shutil.which(name, path=PATH) for name in ("node", "npm"))
    if not has_both or int(run(ROOT, "node", "--version").stdout[1:].partition(".")[0]) < 20:
        verb = "install" if (ROOT / ".tools" / "conda-meta").exists() else "create"
        missing(f"Node 20 is not installed: micromamba {verb} -p ./.tools -c conda-forge nodejs")
    folder = tmp_path / EXAMPLE.relative_to(ROOT)
    shutil.copytree(EXAMPLE, folder, ignore=shutil.ignore_patterns("node_modules", "gen"))
    shutil.copytree(ROOT / "protos", tmp_path / "protos")
    install = ("install", "--prefer-offline", "--ignore-scripts", "--no-audit", "--no-fund")
    for arguments in (install, ("run", "generate")):
        done = run(folder, "npm", *arguments)
        assert done.returncode == 0, done.stdout + done.stderr
    return folder


def test_generated_client_drives_a_scale_up_and_watches_it(example, tmp_path):
    with played_server(tmp_path) as address, Client(address) as client:
        token = heliostat("token").stdout
        refused = run(example, "node", "scale-up.js", HELIOSTAT_ADDRESS=address)
        done = run(example, "node", "scale-up.js", HELIOSTAT_ADDRESS=address, HELIOSTAT_TOKEN=token)
        # Had it lingered, its nodes would have been dropped by now.
        workers, status = client.instances("small"), client.status()
    assert (refused.returncode, len(refused.stderr.splitlines())) == (1, 1)
    assert "unauthenticated" in refused.stderr
    assert done.returncode == 0, done.stdout + done.stderr
    for name in ("machine-1", "machine-2", "machine-3"):
        assert re.findall(rf"^{name} \(small\) is (\w+)", done.stdout, re.M) == [
            "STARTING",
            "RUNNING",
        ]
    assert done.stdout.endswith("Nothing waits: 3 workers, 6 of 6 CPUs in use.\n")
    assert [worker.state for worker in workers] == [INSTANCE_STATE_RUNNING] * 3
    assert (status.healthy, list(status.demand)) == (True, [])
    assert not (example / "package-lock.json").exists()


def test_versions_are_exact():
    package = json.loads((EXAMPLE / "package.json").read_text())
    versions = (package["dependencies"] | package["devDependencies"]).values()
    assert all(re.fullmatch(r"\d+\.\d+\.\d+", version) for version in versions)
