"""A private Ray head for local clusters, the demo, tests and benchmarks.

It shares nothing with any other Ray on the machine: not its folders, ports, token or settings.

So its tasks get the head's own folder as their `HOME`.
"""

import contextlib
import json
import os
import secrets
import select
import shutil
import site
import socket
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from heliostat.errors import RefusedError, TimedOutError, UnavailableError
from heliostat.files import open_private_log
from heliostat_instances.providers.process import children

HOST = "127.0.0.1"
START_TIMEOUT_S = 120.0
STOP_TIMEOUT_S = 15.0
# Ray adds about 80 characters to reach its sockets, whose paths may have 103 on macOS.
_MAX_PARENT_FOLDER = 16


class LocalHead:
    """A head node with no dashboard, which ends when the process that started it does.

    `env` is set on the head, over the defaults, and is passed on in `self.env`. With
    `autoscaling_config` the head runs Ray's own autoscaler. A head that is stopped and started
    again keeps its address and token, which is what its clients see of a GCS restart.

    `resources` take the place of `num_cpus`. `token` and `folder` are made up unless given.
    With `log`, the head's output goes to that file, and errors name it. Otherwise a failed start
    quotes the output, which is deleted with the folder.

    Worker nodes are not the head's: remove them before stopping it.
    """

    def __init__(
        self,
        *,
        port: int = 0,
        num_cpus: int = 0,
        node_type: str = "head",
        resources: Mapping[str, float] | None = None,
        labels: Mapping[str, str] | None = None,
        token_auth: bool = True,
        token: str | None = None,
        folder: Path | None = None,
        log: Path | None = None,
        autoscaler_v2: bool = True,
        autoscaling_config: Path | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        children.require_ray("a local Ray head")
        self.port = port or claim_port(0)
        self.token = (token or secrets.token_hex(32)) if token_auth else None
        self.folder = folder or temp_folder(secrets.token_hex(4))
        self.env = self._environment(autoscaler_v2) | dict(env or {})
        """The whole environment for drivers, `ray status` and Heliostat."""
        self._settings = {
            "host": HOST,
            "port": self.port,
            "folder": str(self.folder),
            "num_cpus": num_cpus,
            "resources": dict(resources or {}),
            "labels": dict(labels or {}),
            "autoscaling_config": autoscaling_config and str(autoscaling_config.absolute()),
        }
        self._identity = {"RAY_CLOUD_INSTANCE_ID": "head", "RAY_NODE_TYPE_NAME": node_type}
        self._log = log
        self._child: subprocess.Popen[bytes] | None = None

    @property
    def address(self) -> str:
        return f"{HOST}:{self.port}"

    @property
    def logs_dir(self) -> Path:
        """Ray's log folder, which worker nodes on this machine share."""
        return self.folder / "ray" / "session_latest" / "logs"

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Return once the head node has joined its GCS."""
        if self._child is not None:
            raise RefusedError(f"the Ray head at {self.address} is already started")
        claim_port(self.port)
        self.folder.mkdir(mode=0o700)
        try:
            # Where this file is missing, Ray asks cloud metadata addresses which cloud it is on.
            (self.folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
            with open_private_log(self._log or self.folder / "head.log") as log:
                self._child = subprocess.Popen(
                    children.command("head_main", json.dumps(self._settings)),
                    env=self._identity | self.env,
                    # A line that sat in a buffer would be missed by a poll of the pipe.
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    start_new_session=True,
                )
                _wait_until_ready(self._child, log.fileno(), self._log)
        except BaseException:
            self.stop()
            if self.folder.exists():
                shutil.rmtree(self.folder)
            raise

    def wait_for_failure(self, timeout_s: float) -> str | None:
        """Why the head no longer works, or None if it still does. A cause is told only once."""
        assert self._child is not None
        line = _next_line(self._child, timeout_s)
        if line is None:
            return None
        cause = line.decode(errors="replace").strip() or "the process that kept it was ended"
        return f"{cause}; see {self._log}" if self._log else cause

    def stop(self) -> None:
        """End the head's processes and delete its folder. Without a start it does nothing."""
        child, self._child = self._child, None
        if child is None:
            return
        from heliostat_instances.providers.process import process_tree

        # The child is reaped last: until then, its id cannot come to name another session.
        members = process_tree.session_members(child.pid)
        process_tree.terminate(process for process in members if process.pid == child.pid)
        process_tree.wait_for_end((p for p in members if p.pid == child.pid), STOP_TIMEOUT_S)
        process_tree.kill_all(
            lambda: process_tree.with_descendants(process_tree.session_members(child.pid))
        )
        with child:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _environment(self, autoscaler_v2: bool) -> dict[str, str]:
        env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        env |= children.OFFLINE_SWITCHES
        env |= {
            "HOME": str(self.folder),
            # Packages installed with `pip --user` must still be found under the new HOME.
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_TMPDIR": str(self.folder),
            "RAY_ADDRESS": self.address,
            "RAY_AUTH_MODE": "token" if self.token else "disabled",
            "RAY_enable_autoscaler_v2": "1" if autoscaler_v2 else "0",
        }
        if self.token:
            env["RAY_AUTH_TOKEN"] = self.token
        return env


def temp_folder(tag: str) -> Path:
    """Where a head can keep its files. `tag` has eight characters."""
    parent = tempfile.gettempdir()
    return Path(parent if len(parent) <= _MAX_PARENT_FOLDER else "/tmp", f"hs{tag}")


def claim_port(port: int) -> int:
    """Check that a port is free, or with 0 find one that is."""
    try:
        with contextlib.closing(socket.create_server((HOST, port))) as listener:
            return int(listener.getsockname()[1])
    except OSError as error:
        raise UnavailableError(f"a Ray head cannot listen on {HOST}:{port}: {error}") from error


def _next_line(child: subprocess.Popen[bytes], timeout_s: float) -> bytes | None:
    """Empty once the child has ended, and None if it says nothing in time."""
    assert child.stdout is not None
    poller = select.poll()
    poller.register(child.stdout, select.POLLIN)
    return child.stdout.readline() if poller.poll(timeout_s * 1000) else None


def _wait_until_ready(child: subprocess.Popen[bytes], log_fd: int, kept_at: Path | None) -> None:
    line = _next_line(child, START_TIMEOUT_S)
    if line is None:
        raise TimedOutError(f"the Ray head did not start within {START_TIMEOUT_S:g} s")
    if not line and kept_at:
        raise UnavailableError(f"the Ray head did not start; see {kept_at}")
    if not line:
        cause = children.last_complaint(log_fd) or "it gave no reason"
        raise UnavailableError(f"the Ray head did not start: {cause}")
