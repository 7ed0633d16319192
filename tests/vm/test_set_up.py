"""Ray's updater sets machines up over a real sshd. Their nodes are only heartbeats."""

import json
import shutil
import stat

import psutil
import pytest
from ray.autoscaler._private.command_runner import SSHCommandRunner
from structlog.testing import capture_logs

from heliostat.api.state.v1 import state_pb2
from heliostat.lifecycle import reconcile
from heliostat_cli import queries
from heliostat_instances import reconciler
from heliostat_instances.providers.ray_plugin import listing, setup_attempt, setups
from heliostat_state.heartbeats.source import HeartbeatSource
from tests.support.waiting import eventually
from tests.vm.sshd import Sshd, write_program
from tests.vm.sshd_site import JOIN, STATUS, Plugin, Site, held, note

SECRET = "hf_s3cret"
DOCKER = """#!/bin/sh
echo "$*" >> ~/docker-calls
case "$1 $3" in
  "inspect {{.State.Running}}") [ -e ~/container ] && echo true ;;
  "inspect {{json .Config.Env}}") echo '[]' ;;
  run*) for word; do image=$last; last=$word; done; echo "$image" > ~/container ;;
  exec*) while [ "$1" != box ]; do shift; done; shift; IMAGE=$(cat ~/container) exec "$@" ;;
esac
"""


@pytest.fixture
async def site(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "QUIET_POLL_S", 0.05)
    monkeypatch.setattr(reconcile, "BUSY_INTERVAL_S", 0.1)
    monkeypatch.setattr(reconciler, "BUSY_INTERVAL_S", 0.1)
    monkeypatch.setattr(setup_attempt, "SHOWS_WITHIN_S", 0.5)
    monkeypatch.setattr(setups, "GIVES_UP_EARLY_S", 1)
    with Sshd(tmp_path / "sshd") as sshd:
        monkeypatch.setenv("PATH", sshd.client_path)
        opened = Site(sshd, tmp_path)
        monkeypatch.setattr(Plugin, "site", opened)
        yield opened
        await opened.stop()


@pytest.fixture
def outage(monkeypatch):
    """Calling it says whether snapshots are stale from now on."""
    stale, sources, reading = [False], set(), HeartbeatSource.reading

    def maybe_stale(source):
        sources.add(source)
        found = reading(source)
        return found._replace(freshness=state_pb2.FRESHNESS_STALE) if stale[-1] else found

    def switch(is_stale):
        stale.append(is_stale)
        for source in sources:
            source.version.advance()

    monkeypatch.setattr(HeartbeatSource, "reading", maybe_stale)
    return switch


async def launch(site, *node_types, **settings):
    site.configure(*node_types, **settings)
    site.want(CPU=1)
    await site.start()


def own_ssh_clients():
    return [each for each in psutil.Process().children() if each.name() == "ssh"]


def start_raylet(site):
    """Only its name matters."""
    shutil.copy(shutil.which("sleep"), site.sshd.programs / "raylet")
    return (
        "setsid -f raylet 600 >/dev/null 2>&1; until grep -qs '(raylet)' /proc/*/stat; do :; done"
    )


async def test_failed_command_is_reported_its_machine_released_and_its_type_backed_off(site):
    await launch(site, setup_commands=["true", "seq 2000; exit 3", note("set up")])
    log = site.set_up_logs / "m1.log"
    for answer in (site.status, site.why):
        await site.shows(answer, f"set-up command 2 of 3 ended with exit code 3; see {log}")
    await eventually(lambda: "m1" in site.released, "the release")
    await site.polls()
    assert [each.node_type for each in (await site.fleet()).backoffs] == ["small"]
    assert list(site.tags) == ["head", "m1"]
    assert site.trace == []
    assert "\n1\n2\n3\n" in log.read_text().partition("set-up command 2 of 3")[2]


@pytest.mark.parametrize(
    ("key", "ending", "words"),
    [
        ("initialization_commands", "exit 3", "initialization command 1 of 1 ended with"),
        ("worker_start_ray_commands", "exit 3", "start command 1 of 1 ended with"),
        ("setup_commands", "sleep 600", "set-up command 1 of 1 did not end within"),
    ],
    ids=["initialization", "start", "hang"],
)
async def test_secret_in_a_command_and_its_output_reaches_only_the_owners_log(
    site, capfd, key, ending, words
):
    with capture_logs() as logs:
        settings = {key: [f"echo {SECRET}; {ending}"], "policy": {"start_timeout_s": 4}}
        await launch(site, **settings)
        await eventually(lambda: "m1" in site.released, "the release")
        await assert_kept_secret(site, words, logs, capfd)
    await eventually(lambda: not site.sshd.processes("sleep"), "the command to end")


async def test_exception_that_quotes_a_command_reaches_only_the_owners_log(
    site, capfd, monkeypatch
):
    run = SSHCommandRunner.run

    def quoting(runner, cmd, **options):
        if SECRET in cmd:
            raise RuntimeError(f"cannot run {cmd}")
        return run(runner, cmd, **options)

    monkeypatch.setattr(SSHCommandRunner, "run", quoting)
    with capture_logs() as logs:
        await launch(site, setup_commands=[f"login {SECRET}"])
        await eventually(lambda: "m1" in site.released, "the release")
        await assert_kept_secret(site, "RuntimeError during or after set-up command 1", logs, capfd)


async def assert_kept_secret(site, words, logs, capfd):
    """`words` say what failed, and are wherever the secret would have been."""
    await site.polls()
    answers = [await site.status(), await site.why(), await site.why("m1"), await site.fleet()]
    await site.stop()
    log = site.set_up_logs / "m1.log"
    files = {path for path in site.folder.rglob("*") if site.sshd.folder not in path.parents}
    files -= {log, site.folder / "cluster.yaml"}
    stored = b"".join(path.read_bytes() for path in files if path.is_file())
    for text in map(str, (answers, logs, stored)):
        assert SECRET not in text
        assert words in text
    assert SECRET not in str(capfd.readouterr())
    assert SECRET in log.read_text()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (log, log.parent)] == [0o600, 0o700]


async def test_machine_is_set_up_although_its_log_cannot_be_written(site):
    site.configure(worker_start_ray_commands=[JOIN, "false"])
    await site.start()
    site.set_up_logs.write_text("in the way")
    site.want(CPU=1)
    await site.runs()
    await site.shows(site.fleet, "the output was not kept")


@pytest.mark.parametrize("mode", ["token", "disabled", None])
async def test_auth_mode_is_set_for_the_start_commands_alone(site, mode):
    show = note("${RAY_AUTH_MODE:-unset}")
    given = {"auth_mode": mode} if mode else {}
    await launch(site, setup_commands=[show], worker_start_ray_commands=[show, show, JOIN], **given)
    await site.runs()
    assert site.trace == ["unset", mode or "unset", mode or "unset"]
    assert "not honoured" not in await site.status()


async def test_file_mount_that_the_head_lacks_is_named(site):
    await launch(site, file_mounts={"~/data": str(site.folder / "absent")})
    await site.shows(site.status, "absent")
    await eventually(lambda: "m1" in site.released, "the release")


async def test_refused_key_is_shown_while_the_set_up_waits_for_ssh(site):
    await launch(site, auth=site.sshd.auth | {"ssh_user": "nobody-here"})
    await site.shows(site.fleet, "the SSH connection ended with exit code 255")
    assert "Permission denied" in (site.set_up_logs / "m1.log").read_text()


async def test_start_command_that_fails_after_the_node_came_alive_releases_nothing(site):
    await launch(site, worker_start_ray_commands=[JOIN, "false"])
    await site.shows(site.fleet, "start command 2 of 2 ended with exit code 1")
    await site.polls(12)
    await site.runs()
    await site.stop()
    await site.start()
    await site.runs()
    await site.polls()
    assert site.released == []
    assert site.trace == ["set up"]


async def test_start_command_that_fails_with_no_node_releases_the_machine(site):
    await launch(site, worker_start_ray_commands=["false", JOIN])
    await eventually(lambda: "m1" in site.released, "the release")
    await site.shows(site.why, "start command 1 of 2 ended with exit code 1")


async def test_start_command_that_fails_releases_nothing_while_a_raylet_runs(site):
    await launch(site, worker_start_ray_commands=[start_raylet(site), "false"])
    await site.shows(site.fleet, "Ray runs on the machine")
    assert site.released == []


async def test_start_command_that_blocks_is_left_running_while_its_node_lives(site, monkeypatch):
    ended, ends_within = [], setups.threads.ends_within

    async def noting(call, timeout_s):
        has_ended = await ends_within(call, timeout_s)
        ended.append(has_ended)
        return has_ended

    monkeypatch.setattr(setups.threads, "ends_within", noting)
    commands = [f"{JOIN}; {held('start')}; {note('end')}"]
    await launch(site, worker_start_ray_commands=commands, policy={"start_timeout_s": 4})
    await site.runs()
    await eventually(lambda: False in ended, "the timeout to pass")
    site.release("start")
    await site.traces("set up", "start", "end")


async def test_machine_whose_start_failed_late_is_kept_while_its_raylet_is_unlisted(site):
    await launch(site, worker_start_ray_commands=[start_raylet(site), JOIN, "false"])
    await site.shows(site.fleet, "set-up failed")
    await site.is_tagged("up-to-date")
    await site.stop()
    (site.nodes / "m1").unlink()
    site.want()
    await site.start()
    await site.shows(site.fleet, "Ray runs on the machine")
    assert site.released == []


async def test_cancelled_launch_ends_its_command_and_never_starts_ray(site):
    await launch(site, setup_commands=[held("install")])
    await site.traces("install")
    assert own_ssh_clients()
    site.want()
    await eventually(lambda: "m1" in site.released, "the release")
    await eventually(lambda: not own_ssh_clients(), "ssh to end")
    await eventually(lambda: not site.sshd.processes("bash"), "the command to end")
    site.release("install")
    await site.polls()
    assert site.trace == ["install"]
    assert not (await site.fleet()).backoffs


async def test_launch_is_not_cancelled_once_its_start_commands_have_begun(site):
    await launch(site, worker_start_ray_commands=[held("start"), JOIN])
    await site.traces("set up", "start")
    site.want()
    await site.polls(12)
    site.release("start")
    await site.runs()
    assert site.released == []


async def test_set_up_that_a_restart_cut_short_is_run_again(site):
    await launch(site, setup_commands=[held("install")])
    await site.traces("install")
    await site.stop()
    await eventually(lambda: not site.sshd.processes("bash"), "the command to end")
    await site.start()
    await site.traces("install", "install")
    site.release("install")
    await site.runs()
    assert site.trace == ["install", "install", "start"]
    assert list(site.tags) == ["head", "m1"]


async def test_worker_of_a_new_head_is_set_up_with_the_new_files_and_not_bought_again(site):
    (needs := site.folder / "needs.txt").write_text("old")
    site.configure(
        {"small": {"min_workers": 1, "max_workers": 4}},
        policy={"node_grace_s": 0.5},
        file_mounts={"~/needs.txt": str(needs)},
        setup_commands=[note("install $(cat ~/needs.txt)")],
    )
    await site.start()
    await site.runs()
    await site.is_tagged("up-to-date")
    await site.stop()
    (site.nodes / "m1").unlink()
    needs.write_text("newer")  # Within one second, rsync notices only a change of size.
    await site.start()
    await eventually(lambda: "install newer" in site.trace, "the second set-up")
    await site.runs()
    assert (list(site.tags), site.released) == (["head", "m1"], [])


async def test_machine_whose_node_is_alive_after_a_restart_is_only_tagged(site):
    await launch(site, worker_start_ray_commands=[JOIN, held("start")])
    await site.traces("set up", "start")
    await site.stop()
    assert site.tags["m1"][STATUS] == "setting-up"
    await site.start()
    await site.is_tagged("up-to-date")
    assert site.tags["m1"]["ray-runtime-config"]
    assert site.trace == ["set up", "start"]


async def test_no_further_command_is_run_once_a_node_shows_up(site):
    await launch(site, setup_commands=[held("install"), note("upgrade")])
    await site.traces("install")
    (site.nodes / "m1").touch()
    await site.runs()
    site.release("install")
    await site.is_tagged("up-to-date")
    assert site.trace == ["install"]


async def test_no_set_up_begins_while_paused(site):
    site.configure()
    await site.start()
    await site.runs("head")
    await queries.pause(site.peer, None, "")
    site.want(CPU=1)
    site.add({STATUS: "uninitialized"})
    site.add({STATUS: "up-to-date"})
    await site.shows(site.fleet, "set-up has not begun")
    await site.polls(12)
    assert not site.set_up_logs.exists()
    await queries.resume(site.peer)
    await site.runs("m2")


async def test_stale_snapshot_holds_back_a_set_up_and_its_start_commands(site, outage):
    site.configure({"small": {"min_workers": 1}}, setup_commands=[held("install")])
    site.add({STATUS: "uninitialized"})
    outage(True)
    await site.start()
    await site.polls(12)
    assert site.tags["m1"][STATUS] == "uninitialized"
    outage(False)
    await site.traces("install")
    outage(True)
    await site.polls(3)
    site.release("install")
    await site.polls(12)
    assert site.trace == ["install"]
    outage(False)
    await site.runs()


async def test_types_own_commands_resources_and_labels_reach_the_machine_as_text(site):
    name = """it's a "big" $(touch ~/ran) `one`; really!"""
    own = {
        "resources": {"CPU": 2, "it's": 0.5},
        "labels": {"zone": "a"},
        "node_config": {"InstanceType": "m5.large"},
        "initialization_commands": [note("own initialization")],
        "worker_setup_commands": [note("own set-up")],
    }
    show = (
        "printenv RAY_NODE_TYPE_NAME RAY_CLOUD_INSTANCE_TYPE_NAME RAY_OVERRIDE_{RESOURCES,LABELS}"
    )
    await launch(
        site,
        {name: own},
        initialization_commands=[note("initialization")],
        worker_start_ray_commands=[f"{show} > ~/env", JOIN],
    )
    await site.runs()
    assert site.trace == ["own initialization", "own set-up"]
    node_type, instance_type, *overrides = site.sshd.lines("env")
    assert (node_type, instance_type) == (name, "m5.large")
    assert [json.loads(each) for each in overrides] == [own["resources"], own["labels"]]
    assert not (site.sshd.home / "ran").exists()


async def test_machine_on_which_ray_does_not_stay_up_is_released(site):
    await launch(site, worker_start_ray_commands=[note("start")])
    await site.shows(site.status, "Ray did not stay up")
    await eventually(lambda: "m1" in site.released, "the release")
    assert site.trace == ["set up", "start"]


async def test_machine_with_a_raylet_is_kept_although_its_set_up_could_not_be_run(site):
    site.configure(file_mounts={"~/data": str(site.folder / "absent")})
    site.add({STATUS: "up-to-date"})
    site.sshd.run(start_raylet(site))
    await site.start()
    await site.shows(site.fleet, "Ray runs on the machine")
    assert site.released == []


async def test_machine_that_cannot_be_asked_about_its_raylet_is_left_alone(site):
    site.configure(auth=site.sshd.auth | {"ssh_user": "nobody-here"})
    site.add({STATUS: "up-to-date"})
    await site.start()
    await site.shows(site.fleet, "cannot ask the machine whether Ray runs")
    await site.polls(12)
    assert site.released == []
    assert site.tags["m1"][STATUS] == "up-to-date"


async def test_commands_run_in_a_container_of_the_types_own_image(site):
    write_program(site.sshd.programs / "docker", DOCKER)
    await launch(
        site,
        {"it's small": {"docker": {"worker_image": "ray:gpu"}}},
        docker={"image": "ray:cpu", "container_name": "box"},
        initialization_commands=[note("initialization in ${IMAGE:-the host}")],
        setup_commands=[note("set-up in $IMAGE")],
        worker_start_ray_commands=[note("start of $RAY_NODE_TYPE_NAME in $IMAGE"), JOIN],
    )
    await site.runs()
    assert site.trace == [
        "initialization in the host",
        "set-up in ray:gpu",
        "start of it's small in ray:gpu",
    ]
    assert site.sshd.lines("docker-calls")[0] == "pull ray:gpu"
