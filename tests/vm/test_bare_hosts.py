"""Ray's `local` plugin and real Ray nodes, over a real sshd."""

import contextlib
import shlex
import shutil
from pathlib import Path

import grpc
import psutil
import pytest
import yaml

from heliostat_instances.providers.process.head import LocalHead
from tests.e2e.cluster import Cluster
from tests.support.ports import free_address
from tests.support.programs import ROOT
from tests.support.ray_version import not_on_oldest_ray
from tests.support.waiting import wait_until
from tests.vm.sshd import HOSTS, NO_COMMANDS, Sshd

pytestmark = pytest.mark.ray

HEAD, HOST = HOSTS[:2]
TYPE = "local.cluster.node"


@pytest.fixture(scope="module")
def head():
    """Like one from the documented commands, it names neither its machine nor its type."""
    with LocalHead(num_cpus=1, env={"RAY_CLOUD_INSTANCE_ID": "", "RAY_NODE_TYPE_NAME": ""}) as it:
        yield it


@pytest.fixture
def cluster(head, tmp_path):
    opened = Cluster(head, tmp_path)
    yield opened
    opened.close(nodes_stay=True)


@pytest.fixture
def sshd(cluster, tmp_path):
    cluster.addresses = dict.fromkeys(("autoscaler", "instances"), free_address())
    names = ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "HELIOSTAT_TOKEN")
    env = {name: cluster.env[name] for name in names}
    env["HELIOSTAT_LISTEN"] = env["HELIOSTAT_ADDRESS"] = cluster.addresses["autoscaler"]
    with Sshd(tmp_path / "sshd", env) as opened:
        yield opened


def launcher_file(sshd, **settings):
    policy = {"node_grace_s": 1, "load_lag_s": 0.5}
    document = NO_COMMANDS | {
        "cluster_name": "bare",
        "provider": {"type": "local", "head_ip": HEAD, "worker_ips": [HOST], "heliostat": policy},
        "auth": sshd.auth,
        "min_workers": 0,
        "idle_timeout_minutes": 0.02,
    }
    return yaml.safe_dump(document | settings)


def start_command(head):
    script = shlex.quote(str(Path(__file__).with_name("sshd_node.py")))
    address = f"$RAY_HEAD_IP:{head.port}"
    return f"setsid -w python {script} {address} {HOST} 2 </dev/null >~/node.log 2>&1"


def run_recipe(sshd, gcs_address):
    """Only the commands for Heliostat."""
    page = (ROOT / "docs" / "vm-clusters.md").read_text()
    commands = yaml.safe_load(page.partition("```yaml")[2].partition("```")[0])
    stop, _, _, start, check = commands["head_start_ray_commands"]
    for command in (stop, start.replace("127.0.0.1:6379", gcs_address), check):
        assert "ray st" not in command
        sshd.run(command)


def test_documented_command_keeps_one_heliostat_running(cluster, sshd, monkeypatch):
    monkeypatch.setenv("PATH", sshd.client_path)
    (sshd.home / "ray_bootstrap_config.yaml").write_text(launcher_file(sshd))

    def only_heliostat():
        def is_healthy():
            with contextlib.suppress(grpc.RpcError):
                return cluster.status().healthy

        wait_until(is_healthy, "Heliostat to answer")
        (process,) = sshd.processes("heliostat")
        return process

    run_recipe(sshd, cluster.gcs_address)
    first = only_heliostat()
    assert cluster.status().provider_type == "local"
    assert [each.name for each in (sshd.home / "heliostat").iterdir()]
    assert not sshd.processes("bash")

    run_recipe(sshd, cluster.gcs_address)
    assert not first.is_running() or first.status() == psutil.STATUS_ZOMBIE
    first = only_heliostat()

    first.kill()
    wait_until(lambda: not first.is_running(), "Heliostat to end")
    second = only_heliostat()
    assert second != first
    # Killed, it would leave the next test to wait for its claim to lapse.
    second.terminate()
    wait_until(lambda: not second.is_running(), "Heliostat to end")


@not_on_oldest_ray("has no token auth")
def test_worker_gets_the_token_and_auth_mode_and_joins_a_guarded_head(head, cluster, tmp_path):
    """As `ray up` leaves it: the token is a file on the head, and one of the `file_mounts`."""
    token = tmp_path / "head-home" / ".ray" / "auth_token"
    token.parent.mkdir(parents=True)
    token.touch(0o600)
    token.write_text(head.token)
    # The worker's image has no token, and turns token auth off.
    with Sshd(tmp_path / "sshd", {"RAY_AUTH_MODE": "disabled"}) as sshd:
        document = launcher_file(
            sshd,
            auth_mode="token",
            file_mounts={"~/.ray/auth_token": "~/.ray/auth_token"},
            worker_start_ray_commands=["cat ~/.ray/auth_token", start_command(head)],
        )
        cluster.config.write_text(document)
        home = str(token.parents[1])
        cluster.env |= {"PATH": sshd.client_path, "RAY_TMPDIR": str(tmp_path), "HOME": home}
        del cluster.env["RAY_AUTH_TOKEN"]
        server = cluster.run()
        cluster.driver("submit_tasks", count=2, num_cpus=1)
        wait_until(lambda: cluster.joined()[TYPE], "the worker to join")
        cluster.driver("finish_tasks")
        wait_until(lambda: not cluster.instances(), "the idle host to be given back")
        status = cluster.status()
        server.stop()
    assert not status.backoffs
    assert "auth_mode" not in str(status.warnings)
    assert head.token not in str(status)
    files = [server.log, *(path for path in cluster.state_dir.rglob("*") if path.is_file())]
    assert [path.name for path in files if head.token.encode() in path.read_bytes()] == [
        f"{HOST}.log"
    ]

    # The only node that names its machine is now one whose machine has gone.
    shutil.rmtree(cluster.state_dir)
    cluster.run()
    cluster.wait_for_status(lambda now: now.provider_type, "a new Heliostat to accept the cluster")


def test_host_is_set_up_removed_used_again_and_outlives_its_head(head, cluster, sshd, tmp_path):
    (code := tmp_path / "code").mkdir()
    for path in (code / "job.py", code / "job.tmp", sshd.twin / "weights", sshd.twin / "a.tmp"):
        path.write_text(path.name)
    cluster.config.write_text(
        launcher_file(
            sshd,
            file_mounts={"~/app": str(code)},
            cluster_synced_files=[str(sshd.twin)],
            rsync_exclude=["*.tmp"],
            initialization_commands=["echo init $RAY_HEAD_IP $(ls ~/app) >> ~/trace"],
            setup_commands=["echo set-up $RAY_HEAD_IP >> ~/trace"],
            worker_setup_commands=["echo worker set-up >> ~/trace"],
            worker_start_ray_commands=[
                "echo start $RAY_HEAD_IP $RAY_CLOUD_INSTANCE_ID $RAY_NODE_TYPE_NAME >> ~/trace",
                start_command(head),
                "echo started >> ~/trace",
            ],
        )
    )
    started = [f"start {HEAD} {HOST} {TYPE}", "started"]
    whole = [f"init {HEAD} job.py", f"set-up {HEAD}", "worker set-up", *started]

    def traces(lines):
        wait_until(lambda: len(sshd.lines("trace")) >= len(lines), "the commands to end")
        assert sshd.lines("trace") == lines

    # The plugin keeps its state under RAY_TMPDIR, and the head's folder goes with the head.
    cluster.env |= {"PATH": sshd.client_path, "RAY_TMPDIR": str(tmp_path), "HOME": str(sshd.home)}
    cluster.run()

    cluster.driver("start_actor", name="on the head", num_cpus=1)
    cluster.driver("count_call", name="on the head")
    cluster.driver("submit_tasks", count=1, num_cpus=1)
    traces(whole)
    assert cluster.driver("finish_tasks") == [HOST]
    assert [each.name for each in sshd.twin_inside.iterdir()] == ["weights"]
    assert (tmp_path / "ray" / "cluster-bare.state").exists()
    wait_until(lambda: not cluster.instances(), "the idle host to be given back")
    wait_until(lambda: not sshd.processes("raylet"), "its raylet to end")

    # Only the first worker can have shown that a host is larger than the head.
    cluster.driver("submit_tasks", count=1, num_cpus=2)
    cluster.wait_for_tasks(2)
    traces(whole * 2)
    assert cluster.joined()[TYPE] == 2
    wait_until(lambda: cluster.instances()[HOST].node_id, "the second node to be seen")
    assert not cluster.status().backoffs

    # Stopped, a raylet cannot notice that its GCS has gone, and end.
    (raylet,) = sshd.processes("raylet")
    raylet.suspend()
    cluster.driver.kill()
    head.stop()
    head.start()
    wait_until(
        lambda: "Ray runs on the machine" in cluster.instances()[HOST].provider_detail, "the check"
    )
    assert sshd.lines("trace") == whole * 2
    raylet.kill()
    wait_until(lambda: cluster.joined()[TYPE], "the host to join the new head")
    assert sshd.lines("trace")[len(whole * 2)] == started[0]
