"""Real `heliostat` processes, with no Ray behind them."""

import contextlib
import os
import socket
import subprocess
import sys

from tests.support.ports import free_address
from tests.support.waiting import wait_until

COMMAND = [sys.executable, "-m", "heliostat_cli"]


def environment(extra=None):
    left_out = ("HELIOSTAT_", "OTEL_", "RAY_CLUSTER_", "KUBERNETES_SERVICE_", "COLUMNS")
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(left_out)}
    return inherited | (extra or {})


def heliostat(*args, env=None):
    command = [*COMMAND, *map(str, args)]
    return subprocess.run(
        command, capture_output=True, text=True, env=environment(env), timeout=120
    )


@contextlib.contextmanager
def server(folder, *args, env=None, program=COMMAND):
    """Yield the address of a server whose output goes to `folder / "output"`. It must end well."""
    address = free_address()
    command = [*program, *map(str, args), "--listen", address]
    env = environment({"HELIOSTAT_STATE_DIR": str(folder / "state")} | (env or {}))
    with (
        (folder / "output").open("ab") as output,
        subprocess.Popen(command, stdout=output, stderr=output, env=env) as process,
    ):

        def accepts():
            assert process.poll() is None, (folder / "output").read_text()
            host, port = address.split(":")
            with contextlib.suppress(OSError), socket.create_connection((host, port)) as probe:
                # The port is bound before it is served, and only a server answers or hangs up.
                probe.settimeout(30)
                probe.sendall(b"are you there?\r\n\r\n" * 4)
                probe.recv(1)
                return True

        try:
            wait_until(accepts, "the server to listen")
            yield address
        finally:
            process.terminate()
        assert process.wait(60) == 0, (folder / "output").read_text()
