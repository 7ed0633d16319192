"""A real sshd on loopback, with its own user, home, keys and process table."""

import os
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
from ray.autoscaler._private.command_runner import SSHCommandRunner

from heliostat_instances.providers.process.children import OFFLINE_SWITCHES
from tests.support.ports import free_port, is_free
from tests.support.programs import missing, program
from tests.support.waiting import wait_until

USER = "worker"
HOSTS = tuple(f"127.0.0.{number}" for number in range(1, 9))
NO_COMMANDS = {
    "initialization_commands": [],
    "setup_commands": [],
    "head_start_ray_commands": [],
    "worker_start_ray_commands": [],
}
"""The base of every launcher file. Ray's defaults would install things, and run `ray stop`."""

_UNSHARE = ("unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child")
# Only root's sshd needs a system account and folder of its own.
_AS_USER = ("unshare", "--map-user=1000", "--map-group=1000")


def write_program(path, text):
    path.write_text(text)
    path.chmod(0o755)


class Sshd:
    """All of `HOSTS` are this one machine. Whatever was started on it ends with it."""

    def __init__(self, folder, env=None):
        self.folder, self.home, self.key = folder, folder / "home", folder / "client-key"
        self.programs = folder / "bin"
        """First on the sessions' PATH."""
        self.twin, self.twin_inside = folder / "twin", folder / "twin-inside"
        """The sessions see the content of the second at the path of the first."""
        self.auth = {"ssh_user": USER, "ssh_private_key": str(self.key)}
        self.client_path = f"{folder / 'client'}{os.pathsep}{os.environ['PATH']}"
        """A PATH whose `ssh` knows the port, for which Ray has no setting."""
        self._port = free_port()
        self._env = OFFLINE_SWITCHES | dict(env or {})

    def __enter__(self):
        probe = [*_UNSHARE, *_AS_USER, "true"]
        if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
            missing("unshare cannot make user and PID namespaces here")
        for each in (self.home, self.programs, self.twin, self.twin_inside, self.folder / "client"):
            each.mkdir(parents=True)
        for key in (self.key, self.folder / "host-key"):
            keygen = [program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", key]
            subprocess.run(keygen, check=True)
        self._write_client()
        self._write_server()
        steps = (
            ("mount", "--bind", self.folder / "passwd", "/etc/passwd"),
            ("mount", "--bind", self.folder / "group", "/etc/group"),
            ("mount", "--bind", self.twin_inside, self.twin),
            # The machine's own terminals belong to a group that does not exist in here.
            ("mount", "-t", "devpts", "-o", "ptmxmode=666", "devpts", "/dev/pts"),
            ("mount", "--bind", "/dev/pts/ptmx", "/dev/ptmx"),
            ("exec", *_AS_USER, program("sshd"), "-D", "-e", "-f", self.folder / "sshd_config"),
        )
        script = " && ".join(shlex.join(map(str, step)) for step in steps)
        with (self.folder / "sshd.log").open("wb") as log:
            self._process = subprocess.Popen(
                [*_UNSHARE, "sh", "-c", script], stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        try:
            wait_until(self._is_listening, "sshd to listen")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        wait_until(lambda: is_free(self._port), "sshd to end")

    def run(self, command):
        """As Ray's updater would. It needs `client_path` as the PATH."""
        plugin = SimpleNamespace(internal_ip=lambda _: HOSTS[0])
        runner = SSHCommandRunner("", "", plugin, self.auth, "tests", subprocess, True)
        return runner.run(command, with_output=True)

    def lines(self, name):
        """Of a file in the home folder."""
        path = self.home / name
        return path.read_text().splitlines() if path.exists() else []

    def processes(self, name):
        found = []
        for process in psutil.Process(self._process.pid).children(recursive=True):
            try:
                if process.name() == name and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
            except psutil.NoSuchProcess:
                continue
        return found

    def _write_client(self):
        config = self.folder / "ssh_config"
        config.write_text(f"Port {self._port}\nBatchMode yes\nIdentityAgent none\n")
        ssh = shlex.join([program("ssh"), "-F", str(config)])
        write_program(self.folder / "client" / "ssh", f'#!/bin/sh\nexec {ssh} "$@"\n')
        for side in (self.folder / "client", self.programs):
            (side / "rsync").symlink_to(program("rsync"))

    def _write_server(self):
        path = f"{self.programs}:{Path(sys.executable).parent}:/usr/bin:/bin"
        # A login shell's /etc/profile sets PATH anew. Ray reads this file after it.
        (self.home / ".bashrc").write_text(f"export PATH={shlex.quote(path)}\n")
        # Where this file is missing, Ray asks cloud metadata addresses which cloud it is on.
        (self.home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        (self.folder / "passwd").write_text(f"{USER}:x:1000:1000::{self.home}:/bin/bash\n")
        (self.folder / "group").write_text(f"{USER}:x:1000:\n")
        env = self._env | {"PATH": path, "RAY_TMPDIR": self.home}
        settings = (
            *(f"ListenAddress {host}:{self._port}" for host in HOSTS),
            f'HostKey "{self.folder}/host-key"',
            f'AuthorizedKeysFile "{self.key}.pub"',
            "AuthenticationMethods publickey",
            "StrictModes no",
            "PidFile none",
            "SetEnv " + " ".join(f'"{name}={value}"' for name, value in env.items()),
        )
        (self.folder / "sshd_config").write_text("\n".join(settings) + "\n")

    def _is_listening(self):
        assert self._process.poll() is None, (self.folder / "sshd.log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex((HOSTS[0], self._port)) == 0
