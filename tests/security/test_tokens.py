"""Who may call a real server that was given no token, or was given both kinds."""

import asyncio
import getpass
import json
import os
import stat
import subprocess
import sys

import pytest

from heliostat.client import Client
from heliostat.rpc.auth import Security
from heliostat.rpc.default_token import token_path
from heliostat.rpc.permissions import CLUSTER_READS, READS
from tests.cli.processes import environment, heliostat, server
from tests.input.server import METHODS
from tests.security.calls import HEALTH, code_of_call
from tests.state.stand_in import stand_in_gcs
from tests.support.programs import missing
from tests.support.waiting import eventually, wait_until

PATHS = {
    each.name: f"/{each.containing_service.full_name}/{each.name}" for each in METHODS.values()
}
# Written out, so that a method which joins the reads by mistake fails a test.
CHANGES = {
    *(
        "AdvertiseMetrics",
        "ApplyPlan",
        "SetScalingHistory",
        "SetShadowComparison",
        "ClaimCluster",
        "CreateCluster",
        "DeleteCluster",
    ),
    *("DrainNode", "GetGcsAccess", "Heartbeat", "InternalKVDel", "InternalKVPut", "Pause"),
    *("RecordCost", "RecordEvents", "RecordModels", "RemoveModels", "ReportAutoscalingState"),
    *("ReportClusterConfig", "RequestClusterResourceConstraint", "ResizeRayletResourceInstances"),
    "RecordTimeline",
    *("Resume", "TellDrivers", "UpdateCluster", "WriteUsageTags", "GetUsageByOwner"),
    "ListJobTotals",
}
NOT_A_REQUEST = b"\xff" * 9
READ = "INVALID_ARGUMENT"
"""What a call with `NOT_A_REQUEST` gets once it is let in."""
NOBODY = 65534

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))


def answers(address, token=None):
    """The methods, grouped by the status that a caller with this token gets."""
    grouped = {}
    for name, path in PATHS.items():
        grouped.setdefault(code_of_call(address, path, NOT_A_REQUEST, token), set()).add(name)
    return grouped


def printed_token(*flags, env=None):
    done = heliostat("token", *flags, env=env)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_server_with_no_settings_serves_only_its_own_user(tmp_path):
    with server(tmp_path, "run") as address:
        assert stat.S_IMODE(token_path().stat().st_mode) == 0o600
        token = token_path().read_text().strip()
        assert answers(address) == answers(address, "a guess") == {"UNAUTHENTICATED": set(PATHS)}
        assert answers(address, token) == {READ: set(PATHS)}
        assert code_of_call(address, HEALTH) == "OK"

        stranger = {"XDG_STATE_HOME": str(tmp_path / "another home")}
        refused = heliostat("pause", "--address", address, env=stranger)
        assert (refused.returncode, "`heliostat token`" in refused.stderr) == (1, True)
        assert heliostat("token", env=stranger).returncode == 1
        assert heliostat("pause", "--address", address).returncode == 0
        with Client(address) as client:
            assert client.resume().was_paused
    with server(tmp_path, "run") as address:
        assert printed_token() == token
        assert code_of_call(address, PATHS["Resume"], token=token) == "OK"
    assert token not in (tmp_path / "output").read_text()
    stored = [path for path in (tmp_path / "state").rglob("*") if path.is_file()]
    assert stored
    assert not [path for path in stored if token.encode() in path.read_bytes()]


@pytest.mark.parametrize("given", [{}, {"HELIOSTAT_TOKEN": "full", "HELIOSTAT_READ_TOKEN": "look"}])
def test_read_only_token_reads_everything_and_changes_nothing(tmp_path, given):
    with server(tmp_path, "run", env=given) as address:
        token = printed_token("--read-only", env=given)
        expected = {"PERMISSION_DENIED": CHANGES, READ: set(PATHS) - CHANGES}
        assert answers(address, token) == expected
        viewer = {"HELIOSTAT_TOKEN": token, "HELIOSTAT_ADDRESS": address}
        refused = heliostat("pause", env=viewer)
        assert (refused.returncode, "read-only" in refused.stderr) == (1, True)
        wait_until(lambda: heliostat("status", env=viewer).returncode == 0, "a healthy status")


def test_read_only_token_that_is_also_the_full_one_is_refused(tmp_path):
    env = {"HELIOSTAT_TOKEN": "same", "HELIOSTAT_READ_TOKEN": "same"}
    refused = heliostat("run", "--state-dir", tmp_path, env=env)
    assert (refused.returncode, "a different full token" in refused.stderr) == (2, True)


@pytest.mark.parametrize("command", [("run",), ("serve", "state")])
async def test_reads_are_open_only_while_the_gcs_is(tmp_path, command):
    async def reads_get(code):
        found = await asyncio.to_thread(code_of_call, address, PATHS["GetSnapshot"])
        return found == code

    # A token that is merely lying about does not make the GCS guarded.
    env = {"RAY_AUTH_TOKEN": "rays"}
    async with stand_in_gcs() as gcs:
        with server(tmp_path, *command, "--gcs-address", gcs.address, env=env) as address:
            await eventually(lambda: reads_get("OK"), "reads to open")
            refused = (await asyncio.to_thread(answers, address))["UNAUTHENTICATED"]
            assert refused == CHANGES | {"GetCluster", "GetOperation", "ListClusters"}
            gcs.token = "rays"
            gcs.restart(keeping_storage=True)
            await eventually(lambda: reads_get("UNAUTHENTICATED"), "reads to close")


def test_every_read_names_a_method():
    assert (READS | CLUSTER_READS) - set(PATHS) == {"ServerReflectionInfo"}


@pytest.mark.slow
def test_pause_records_who_asked_across_a_restart(tmp_path):
    with server(tmp_path, "run") as address:
        paused = heliostat("pause", "--reason", "new driver", "--address", address).stdout
        who = f"{getpass.getuser()}@{os.uname().nodename} (from 127.0.0.1)"
        assert f"at the request of {who}: new driver" in " ".join(paused.split())
        with Client(address) as client:
            wait_until(lambda: any(who in e.reason.message for e in client.events()), "the event")
    with server(tmp_path, "run") as address:

        def pause():
            status = json.loads(heliostat("status", "--address", address, "-o", "json").stdout)
            return (status["standing"] or {}).get("pause")

        assert wait_until(pause, "the pause")["requested_by"] == who
        assert code_of_call(address, PATHS["Pause"], token=printed_token()) == "OK"
        wait_until(lambda: pause()["requested_by"] == "a caller (from 127.0.0.1)", "the new pause")


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["empty", "readable by all"])
def test_token_file_that_cannot_be_trusted_is_replaced(tmp_path, damage):
    path = token_path()
    path.parent.mkdir(parents=True)
    path.write_text("" if damage == "empty" else "ab" * 32)
    path.chmod(0o600 if damage == "empty" else 0o644)
    cause = "damaged, or other users can read"
    assert cause in heliostat("token").stderr
    with server(tmp_path, "run") as address:
        assert cause in (tmp_path / "output").read_text()
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        assert code_of_call(address, PATHS["Resume"], token="ab" * 32) == "UNAUTHENTICATED"
        assert code_of_call(address, PATHS["Resume"], token=path.read_text().strip()) == "OK"


@linux_only
def test_own_user_finds_the_token_with_no_home_and_another_user_does_not(tmp_path):
    """As under `kubectl exec`, in a container with a read-only root."""
    env = {"XDG_STATE_HOME": "/proc/no-home"}
    with server(tmp_path, "run", env=env) as address:
        assert heliostat("pause", "--address", address, env=env).returncode == 0
        assert "changes when the server restarts" in (tmp_path / "output").read_text()
        if os.geteuid() != 0:
            missing("only root can become another user")
        look = (
            "import os; from heliostat.rpc.default_token import find_token as find; "
            f"print(bool(find())); os.setgid({NOBODY}); os.setuid({NOBODY}); print(bool(find()))"
        )
        found = subprocess.check_output([sys.executable, "-c", look], env=environment(env))
        assert found.split() == [b"True", b"False"]


@pytest.mark.parametrize("is_writable", [True, pytest.param(False, marks=linux_only)])
def test_servers_that_start_together_make_the_same_token(tmp_path, is_writable):
    """The first server is slow to write its token, so the others catch it half-way."""
    make = (
        "import os, sys, time; from heliostat.rpc.default_token import make_token; "
        "write, slow_s = os.write, float(sys.argv[1]); "
        "os.write = lambda *args: (time.sleep(slow_s), write(*args))[1]; print(flush=True); "
        "sys.stdin.read(1); time.sleep(0 if slow_s else 0.05); print(make_token(), flush=True); "
        "sys.stdin.read()"
    )
    env = environment({} if is_writable else {"XDG_STATE_HOME": f"/proc/{tmp_path.name}"})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    servers = [
        subprocess.Popen([sys.executable, "-c", make, slow_s], env=env, **pipes)
        for slow_s in ("0.3", "0", "0", "0")
    ]
    try:
        for each in servers:
            each.stdout.readline()
        for each in servers:
            each.stdin.write(b"!")
        (token,) = {each.stdout.readline().strip() for each in servers}
        assert len(token) == 64
    finally:
        for each in servers:
            each.communicate()


def test_default_token_is_sent_to_no_other_machine():
    security = Security("made", is_default=True)
    assert security.authorization("localhost:7460") == "Bearer made"
    assert security.authorization("head.example:7460") is None
    assert Security("given").authorization("head.example:7460") == "Bearer given"
