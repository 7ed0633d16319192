"""Runs `heliostat demo` in folders of its own, so that all that it leaves behind can be found."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil

from heliostat.rpc.address import Address
from heliostat_instances.providers.process import process_tree
from heliostat_instances.providers.process.lock_file import lock_path
from heliostat_instances.providers.process.process_scan import cluster_key
from tests.e2e.processes import without_own_settings
from tests.support.waiting import wait_until

TIME_LIMIT_S = 200


class Demo:
    def __init__(self, heliostat, folder, *flags):
        self._log = folder / "demo.log"
        self._home = folder.resolve() / "home"
        self._home.mkdir()
        # The demo passes over a temporary folder whose path is too long for Ray's sockets.
        self._temp = Path(tempfile.mkdtemp(prefix="", dir="/tmp"))
        env = without_own_settings(os.environ)
        env = {name: env[name] for name in env if not name.startswith(("PYTHONPATH", "XDG_"))}
        with self._log.open("wb") as output:
            self._process = subprocess.Popen(
                [heliostat, "demo", *flags],
                env=env | {"HOME": str(self._home), "TMPDIR": str(self._temp)},
                cwd=self._home,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._lock_file = None

    def close(self):
        self._process.kill()
        self._process.wait()
        process_tree.kill_all(self.processes)
        shutil.rmtree(self._temp, ignore_errors=True)

    def output(self):
        return self._log.read_text()

    def processes(self):
        """The demo and all that it started, which its working folder marks even as orphans."""
        everyone = psutil.process_iter(["cwd"])
        return [each for each in everyone if each.info["cwd"] == str(self._home)]

    def names(self):
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                found.append(process.name())
        return found

    def wait_for(self, probe, what):
        def while_running():
            assert self._process.poll() is None, self.output()
            return probe()

        return wait_until(while_running, what, TIME_LIMIT_S)

    def wait_for_gcs(self):
        """Also learns where the demo keeps its files."""
        self.wait_for(lambda: "gcs_server" in self.names(), "the demo's GCS")
        [head] = psutil.Process(self._process.pid).children()
        self._lock_file = lock_path(
            cluster_key("demo", Address.parse(head.environ()["RAY_ADDRESS"]))
        )
        assert list(self._temp.iterdir())

    def press_ctrl_c(self):
        os.killpg(self._process.pid, signal.SIGINT)

    def check_it_ends_cleanly(self, exit_status):
        assert self._process.wait(TIME_LIMIT_S) == exit_status, self.output()
        assert self.names() == []
        assert [*self._temp.iterdir(), *self._home.iterdir()] == []
        assert not self._lock_file.exists()
        assert "Traceback" not in self.output()


def check_full_run(heliostat, folder):
    with contextlib.closing(Demo(heliostat, folder)) as demo:
        demo.wait_for_gcs()
        demo.check_it_ends_cleanly(0)
    story = demo.output()
    steps = (
        r"launch \d x small",
        r"The tasks ran on node-",
        r"launch 1 x gpu",
        r"The actor answered from GPU \d+ of node-",
        r"launch 1 x large, for 1 pending STRICT_PACK placement group",
        r"Both of its bundles ran on node-\w+\n",
        r"back to zero workers",
    )
    assert re.search(".*".join(steps), story, re.DOTALL), story
    started = set(re.findall(r"(node-\w+) is running", story))
    assert len(started) >= 3, story
    assert set(re.findall(r"(node-\w+) is gone", story)) == started, story
