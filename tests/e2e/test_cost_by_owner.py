"""Real Ray's jobs, Tune trials and Serve replicas are charged for what they hold."""

import contextlib
import json
import secrets
import subprocess

import pytest

from tests.e2e.libraries import cluster_for
from tests.e2e.processes import HELIOSTAT, Driver
from tests.support.waiting import wait_until

pytestmark = pytest.mark.ray

SECRET = f"secret-{secrets.token_hex(8)}"
# The node costs 1 a second.
NODE = {"only": {"resources": {"CPU": 4}, "min_workers": 1, "max_workers": 1}}
PRICES = {"only": 3600, "head": 0}
GROUPINGS = ("job", "team", "app", "node-type", "cluster")


@contextlib.contextmanager
def job(cluster, name, **metadata):
    """The secret is in its entry point, its runtime environment and its metadata."""
    config = {
        "runtime_env": {"env_vars": {"API_KEY": SECRET}},
        "metadata": {"job_submission_id": name, "password": SECRET, **metadata},
    }
    env = cluster.head.env | {"RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps(config)}
    (folder := cluster.folder / "jobs" / name / SECRET).mkdir(parents=True)
    with contextlib.closing(Driver(env, folder, "job_program.py")) as driver:
        yield driver


def say(cluster, *command):
    command = [HELIOSTAT, *command, "--address", cluster.addresses["autoscaler"], "--output=json"]
    done = subprocess.run(command, env=cluster.env, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stdout + done.stderr
    assert SECRET not in done.stdout + done.stderr
    return json.loads(done.stdout)


def costs(cluster, by):
    return {each.name: each.cost for each in cluster.cost(by).groups}


def costs_at_one_moment(cluster):
    """By grouping. None if the ledger was added to meanwhile."""
    before = costs(cluster, "job")
    rows = {by: costs(cluster, by) for by in GROUPINGS}
    return rows if costs(cluster, "job") == before else None


def test_jobs_teams_and_apps_are_charged_for_what_they_hold_and_secrets_stay_in_ray(tmp_path):
    with cluster_for("ray_program.py", tmp_path) as cluster:
        cluster.configure(NODE, prices=PRICES)
        server = cluster.run("--logging-level=debug")
        with job(cluster, "train", team="vision") as train, job(cluster, "etl") as etl:
            train("start_actor", num_cpus=3, name="trainer")
            etl("stream_tasks")
            before = wait_until(lambda: (x := costs(cluster, "job")).get("etl") and x, "a charge")

            def later():
                since = {k: x - before.get(k, 0) for k, x in costs(cluster, "job").items()}
                return sum(since.values()) > 9 and since

            since = wait_until(later, "nine more seconds on record")
            assert since["train"] / since["etl"] == pytest.approx(3, rel=0.1)
            assert since["train"] == pytest.approx(0.75 * sum(since.values()), rel=0.1)
            [instance_id] = cluster.live_workers()
            for subject in (instance_id, "train", "etl", "trainer"):
                assert subject in json.dumps(say(cluster, "why", subject))

        with job(cluster, "deploy") as deploy, job(cluster, "search", team="speech") as search:
            deploy("serve", app="chat")
            search("tune")
            wait_until(lambda: costs(cluster, "job").get("search", 0) > 1, "the trials' charge")
            for command in (["status"], ["savings"], ["why", "chat"], ["why", "search"]):
                say(cluster, *command)
        for by in GROUPINGS:
            report = say(cluster, "cost", "--by", by)
            assert sum(each["cost"] for each in report["groups"]) == pytest.approx(report["cost"])
        rows = wait_until(lambda: costs_at_one_moment(cluster), "a pause between two records")
        for each in rows.values():
            assert sum(each.values()) == pytest.approx(sum(rows["cluster"].values()))
        assert rows["app"]["chat"] == pytest.approx(rows["job"]["deploy"])
        assert rows["team"]["speech"] == pytest.approx(rows["job"]["search"])
        assert rows["team"]["vision"] == pytest.approx(rows["job"]["train"])

        server.stop()
        # Worker nodes keep Ray's own logs under `nodes`.
        ours = [x for x in cluster.state_dir.rglob("*") if x.is_file() and "nodes" not in x.parts]
        assert any(b"vision" in each.read_bytes() for each in ours)
        assert not [each for each in (server.log, *ours) if SECRET.encode() in each.read_bytes()]
