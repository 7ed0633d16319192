"""A real Ray head and dashboard on loopback. Its GPUs are only numbers."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import httpx2
import ray

from heliostat_instances.providers.process.head import LocalHead
from tests.support.ports import free_address, free_port
from tests.support.waiting import wait_until

APPLICATIONS = "/api/serve/applications/"


def make_head():
    resources = {"CPU": 8, "GPU": 2, "accelerator_type:L4": 1}
    return LocalHead(
        env={
            "PYTHONPATH": str(Path(__file__).with_name("stand_ins")),
            "RAY_OVERRIDE_RESOURCES": json.dumps(resources),
            "RAY_enable_worker_prestart": "0",
        }
    )


def run_driver(head, program):
    """The last line that `program` prints, as JSON."""
    done = subprocess.run(
        [sys.executable, "-c", program], env=head.env, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@contextlib.contextmanager
def dashboard(head, cluster_id, modules="ServeHead,StateHead"):
    """Yield an HTTP client of Ray's dashboard, which runs only these modules."""
    address, session = free_address(), head.logs_dir.parent.resolve()
    host, port = address.split(":")
    flags = {
        "host": host,
        "port": port,
        "port-retries": 0,
        "node-ip-address": host,
        "gcs-address": head.address,
        "cluster-id-hex": cluster_id,
        "temp-dir": session.parent,
        "session-dir": session,
        "log-dir": head.logs_dir,
        "logging-rotate-bytes": 0,
        "logging-rotate-backup-count": 0,
        "modules-to-load": modules,
    }
    program = Path(ray.__file__).parent / "dashboard" / "dashboard.py"
    command = [sys.executable, program]
    command += [f"--{name}={value}" for name, value in flags.items()]
    env = head.env | {"DASHBOARD_METRIC_PORT": str(free_port())}
    headers = {"authorization": f"Bearer {head.token}"}
    with (
        subprocess.Popen(command, env=env, start_new_session=True) as process,
        httpx2.Client(
            base_url=f"http://{address}", headers=headers, trust_env=False, timeout=120
        ) as http,
    ):

        def answers():
            assert process.poll() is None, (head.logs_dir / "dashboard.log").read_text()
            with contextlib.suppress(httpx2.TransportError):
                return http.get(APPLICATIONS).is_success

        try:
            wait_until(answers, "Ray's dashboard", timeout_s=120)
            yield http
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def deploy(http, applications, **settings):
    config = {"proxy_location": "Disabled", "applications": applications, **settings}
    reply = http.put(APPLICATIONS, json=config)
    assert reply.is_success, reply.text
