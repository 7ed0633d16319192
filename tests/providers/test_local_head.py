"""The Ray head that Heliostat starts as local processes, on real Ray."""

from pathlib import Path

import psutil
import pytest

from heliostat.errors import UnavailableError
from heliostat_instances.providers.process.head import LocalHead
from heliostat_instances.providers.process.process_tree import is_alive
from tests.support.python_process import python, read_until
from tests.support.waiting import wait_until

pytestmark = pytest.mark.ray


def test_head_ignores_the_users_ray_settings(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    monkeypatch.setenv("RAY_AUTH_TOKEN", "theirs")
    private = LocalHead(token_auth=False, env={"RAY_gcs_storage": "memory"})
    assert private.env["RAY_ADDRESS"] == private.address
    assert private.env["HOME"] == private.env["RAY_TMPDIR"] == str(private.folder)
    assert private.env["RAY_gcs_storage"] == "memory"
    assert "RAY_AUTH_TOKEN" not in private.env


def test_head_refuses_a_port_that_is_taken():
    with LocalHead() as head, pytest.raises(UnavailableError, match=str(head.port)):
        LocalHead(port=head.port).start()


def test_head_that_cannot_start_says_why_and_leaves_no_folder():
    broken = LocalHead(env={"RAY_OVERRIDE_RESOURCES": '{"node:__internal_head__": 1}'})
    with pytest.raises(UnavailableError, match="reserved resource name"):
        broken.start()
    assert not broken.folder.exists()


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_head_leaves_no_process_or_folder(ending):
    code = (
        "from heliostat_instances.providers.process.head import LocalHead\n"
        "with LocalHead() as head: print(head.folder); input()\n"
        "print('stopped'); input()"
    )
    with python(code) as parent:
        folder = Path(parent.stdout.readline().strip())
        members = psutil.Process(parent.pid).children(recursive=True)
        assert {"gcs_server", "raylet"} <= {process.name() for process in members}
        assert folder.is_dir()
        if ending == "stop":
            parent.stdin.write("\n")
            read_until(parent, "stopped")
        else:
            parent.kill()
            wait_until(lambda: not any(map(is_alive, members)), "the head to end")
        assert not any(map(is_alive, members))
        assert not folder.exists()
