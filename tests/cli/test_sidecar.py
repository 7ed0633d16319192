"""The `ray` shim and its supervisor, with no Kubernetes. `test_image.py` adds the API server."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import trustme

from heliostat.errors import InvalidInputError
from heliostat_server.sidecar import launch, pod
from heliostat_server.sidecar.liveness import Liveness
from heliostat_server.sidecar.output import SidecarOutput
from tests.cli.processes import environment, server
from tests.cli.sidecars import PATH, running
from tests.support.ports import free_address
from tests.support.waiting import wait_until

STOCK = "ray kuberay-autoscaler --cluster-name demo --cluster-namespace team"
SUPERVISE = """
import os, sys
from pathlib import Path
from heliostat_server.sidecar.output import SidecarOutput
from heliostat_server.sidecar.supervisor import Pace, SidecarSupervisor

if sys.platform == "linux":  # Inherit orphans, as PID 1 does.
    import ctypes
    ctypes.CDLL(None).prctl(36, 1)
pace = Pace(first_pause_s=0.01, longest_pause_s=0.04, probe_interval_s=0.01, stop_grace_s={grace_s})
SidecarSupervisor(SidecarOutput(Path("logs")), pace).keep_running(
    {command!r}, lambda: not os.path.exists("hung")
)
"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def supervising(folder, child, grace_s=60):
    prelude = "import os, signal, sys, time\n"
    command = [sys.executable, "-uc", prelude + textwrap.dedent(child)]
    program = SUPERVISE.format(command=command, grace_s=grace_s)
    return running(folder, [sys.executable, "-c", program])


@pytest.mark.parametrize(
    ("line", "env", "complaint"),
    [
        ("ray", {}, "not Ray"),
        ("ray start --head", {}, "not Ray"),
        ("ray --version", {}, "not Ray"),
        ("ray kuberay-autoscaler --cluster-name demo", {}, "--cluster-namespace"),
        (f"{STOCK}/x", {}, "'team/x' is not a Kubernetes name"),
        (f"{STOCK} --gcs-address head", {}, "HOST:PORT"),
        (STOCK, {"HELIOSTAT_SIDECAR": "off"}, "HELIOSTAT_SIDECAR is 'off'"),
        (STOCK, {"HELIOSTAT_HEALTH_LISTEN": "127.0.0.1:0"}, "fixed port"),
    ],
)
def test_bad_command_is_refused_with_its_cause(line, env, complaint):
    done = subprocess.run(
        ["/bin/bash", "-c", "--", line],
        env=environment({"PATH": PATH} | env),
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (done.returncode, done.stdout) == (2, "")
    assert complaint in done.stderr


@pytest.mark.parametrize("flag", ["-c", "-lc"])
def test_idle_sidecar_starts_nothing_and_gets_the_shells_signal(tmp_path, flag):
    # A login shell resets PATH, on which the image has the shim anyway.
    (tmp_path / ".bash_profile").write_text(f"PATH='{PATH}'\n")
    env = {"PATH": PATH, "HOME": str(tmp_path), "RAY_TMPDIR": str(tmp_path)}
    env = environment(env | {"HELIOSTAT_SIDECAR": "idle"})
    with running(tmp_path, ["/bin/bash", flag, "--", STOCK], env) as sidecar:
        sidecar.await_events("sidecar_idle")
        assert sidecar.stop() == 0
        assert not sidecar.events("sidecar_started")


@pytest.mark.parametrize(
    ("child", "cause"),
    [
        ("sys.exit(0)", "exited with status 0"),
        ("sys.exit(2)", "exited with status 2"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "lack of memory"),
    ],
)
def test_child_that_ends_is_restarted_with_growing_pauses(tmp_path, child, cause):
    with supervising(tmp_path, child) as supervisor:
        restarts = supervisor.await_events("sidecar_restarting", 4)[:4]
        assert [each["pause_s"] for each in restarts] == [0.01, 0.02, 0.04, 0.04]
        assert all(cause in each["cause"] for each in restarts)
        assert supervisor.stop() == 0


def test_child_that_cannot_be_started_is_tried_again(tmp_path):
    program = SUPERVISE.format(command=[str(tmp_path / "absent")], grace_s=60)
    with running(tmp_path, [sys.executable, "-c", program]) as supervisor:
        assert "absent" in supervisor.await_events("sidecar_restarting", 2)[1]["cause"]


def test_child_that_hangs_is_replaced(tmp_path):
    with supervising(tmp_path, "print('up'); time.sleep(600)") as supervisor:
        supervisor.await_text("up\n")
        assert not supervisor.events("sidecar_restarting")
        (tmp_path / "hung").touch()
        first, *_ = supervisor.await_events("sidecar_started", 2)
        assert "liveness" in supervisor.events("sidecar_restarting")[0]["cause"]
        with pytest.raises(ProcessLookupError):
            os.kill(first["pid"], 0)


LIMITED = """
    import asyncio, logging, threading, structlog
    from heliostat.observability.logs import LogOptions, configure_logging
    from heliostat.observability.conditions import Conditions
    from heliostat_server import memory_limit
    from heliostat_server.sidecar.pod import WORKER_MEMORY_VARIABLE

    os.environ[WORKER_MEMORY_VARIABLE] = str(100 * 2**20)
    configure_logging(LogOptions())
    memory_limit.apply()

    def allocate():
        return b"x" * (100 * 2**20)
"""


@linux_only
@pytest.mark.parametrize(
    ("attempt", "on_error"),
    [
        ("allocate()", "structlog.get_logger().debug('too quiet to be logged')"),
        ("allocate()", "Conditions().report('a problem that is no news', None)"),
        ("allocate()", "logging.getLogger('grpc').exception('a library says so')"),
        ("threading.Thread(target=allocate).start()", "pass"),
        (
            "[threading.Thread(target=time.sleep, args=[600]).start() for _ in range(200)]",
            "Conditions().report('threads', 'no more')",
        ),
    ],
)
def test_child_that_catches_a_failed_allocation_ends_all_the_same(tmp_path, attempt, on_error):
    child = f"""{LIMITED}
    try:
        {attempt}
    except Exception:
        {on_error}
    time.sleep(600)
    """
    with supervising(tmp_path, child) as supervisor:
        assert "ran out of memory" in supervisor.await_events("sidecar_restarting")[0]["cause"]


@linux_only
def test_stacks_and_numpys_buffers_leave_a_child_its_memory(tmp_path):
    child = f"""{LIMITED}
    import numpy
    for _ in range(50):
        threading.Thread(target=time.sleep, args=[600], daemon=True).start()
    numpy.ones((300, 300)) @ numpy.ones((300, 300))
    """
    with supervising(tmp_path, child.replace("str(100", "str(128")) as supervisor:
        assert "status 0" in supervisor.await_events("sidecar_restarting")[0]["cause"]


def test_signals_reach_the_child_and_its_last_words_are_kept(tmp_path):
    child = """
        signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"poked\\n"))
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("goodbye"))
        print("up")
        time.sleep(600)
    """
    with supervising(tmp_path, child) as supervisor:
        supervisor.await_text("up\n")
        supervisor.process.send_signal(signal.SIGUSR1)
        supervisor.await_text("poked")
        assert supervisor.stop() == 0
        assert "goodbye" in supervisor.text()
        assert not supervisor.events("sidecar_restarting")


def test_child_that_will_not_stop_is_killed(tmp_path):
    child = "signal.signal(signal.SIGTERM, signal.SIG_IGN); print('up'); time.sleep(600)"
    with supervising(tmp_path, child, grace_s=0.1) as supervisor:
        supervisor.await_text("up\n")
        assert supervisor.stop() == 0
        with pytest.raises(ProcessLookupError):
            os.kill(supervisor.events("sidecar_started")[0]["pid"], 0)


@linux_only
def test_orphans_are_reaped(tmp_path):
    child = """
        if not os.fork():
            if orphan := os.fork():
                print('{"event": "orphan", "pid": %d}' % orphan)
            os._exit(0)
        time.sleep(600)
    """
    with supervising(tmp_path, child) as supervisor:
        (orphan,) = supervisor.await_events("orphan")
        wait_until(lambda: not Path(f"/proc/{orphan['pid']}").exists(), "the zombie to go")
        assert not supervisor.events("sidecar_restarting")


@pytest.mark.parametrize("tls", [False, True])
def test_liveness_holds_with_a_token_or_tls_while_the_gcs_is_down(tmp_path, monkeypatch, tls):
    monkeypatch.setenv("HELIOSTAT_HEALTH_LISTEN", "")
    liveness = Liveness()
    files = certificate(tmp_path, "*.team.svc") if tls else ()
    env = dict(zip([f"HELIOSTAT_TLS_{p}" for p in ("CERT", "KEY", "CA")], files, strict=False))
    env["HELIOSTAT_TOKEN"] = "secret"
    env["HELIOSTAT_HEALTH_LISTEN"] = os.environ["HELIOSTAT_HEALTH_LISTEN"]
    with server(tmp_path, "serve", "state", "--gcs-address", free_address(), env=env):
        wait_until(liveness.answers, "the liveness check to pass")
    assert not liveness.answers()


def test_logs_follow_rays_folder_and_never_make_it(tmp_path, capsys):
    latest = tmp_path / "session_latest"
    output = SidecarOutput(latest / "logs")
    output.log("info", "early")
    assert not list(tmp_path.iterdir())
    for session in ("first", "second"):
        (tmp_path / session / "logs" / "events").mkdir(parents=True)
        latest.unlink(missing_ok=True)
        latest.symlink_to(session)
        output.log("warning", session)
        assert json.loads((latest / "logs" / "monitor.log").read_text())["event"] == session
    printed = capsys.readouterr()
    assert [json.loads(line)["event"] for line in printed.out.splitlines()] == ["early"]
    assert [json.loads(line)["event"] for line in printed.err.splitlines()] == ["first", "second"]


def test_state_goes_to_rays_volume_or_else_the_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert pod.state_folder("team", "demo").parent == tmp_path
    (tmp_path / "ray").mkdir()
    assert pod.state_folder("team", "demo").parent == tmp_path / "ray"


@pytest.mark.parametrize(("text", "limit"), [("536870912\n", 512 * 2**20), ("max\n", None)])
def test_memory_limit_is_read_from_the_cgroup(tmp_path, text, limit):
    assert pod.memory_limit_bytes(tmp_path) is None
    (tmp_path / "memory.max").write_text(text)
    assert pod.memory_limit_bytes(tmp_path) == limit


@pytest.mark.parametrize(
    ("flags", "port"), [(None, 6379), ({"port": "6380"}, 6380), ({"port": "'6381'"}, 6381)]
)
def test_gcs_port_is_the_head_groups(flags, port):
    assert launch.gcs_port({"spec": {"headGroupSpec": {"rayStartParams": flags}}}) == port


@pytest.mark.parametrize("text", ["$PORT", "0", "65536", ""])
def test_gcs_port_that_is_no_port_is_named(text):
    with pytest.raises(InvalidInputError, match=r"rayStartParams\.port"):
        launch.gcs_port({"spec": {"headGroupSpec": {"rayStartParams": {"port": text}}}})


@pytest.mark.parametrize(
    ("names", "host"), [(["127.0.0.9", "127.0.0.1"], "127.0.0.1"), (["127.0.0.9"], "127.0.0.9")]
)
def test_gcs_is_dialled_at_an_address_that_its_certificate_names(
    tmp_path, monkeypatch, names, host
):
    files = certificate(tmp_path, *names)
    for part, file in zip(("SERVER_CERT", "SERVER_KEY", "CA_CERT"), files, strict=True):
        monkeypatch.setenv(f"RAY_TLS_{part}", file)
    monkeypatch.setenv("RAY_USE_TLS", "0")
    assert launch.gcs_host("127.0.0.9") == "127.0.0.1"
    monkeypatch.setenv("RAY_USE_TLS", "1")
    assert launch.gcs_host("127.0.0.9") == host


def certificate(folder, *names):
    write_guard = trustme.CA()
    issued = write_guard.issue_cert(*names)
    pems = {
        "cert": issued.cert_chain_pems[0],
        "key": issued.private_key_pem,
        "ca": write_guard.cert_pem,
    }
    for name, pem in pems.items():
        pem.write_to_path(folder / name)
    return tuple(str(folder / name) for name in pems)
