"""Two real Ray clusters report to one hub over TLS, through kills of the hub and of a sender."""

import asyncio
import contextlib
import json
import os
import secrets
import signal

import pytest

from heliostat.api.hub.v1.hub_pb2 import CLUSTER_CONDITION_ENDED
from heliostat.api.telemetry.v1.cost_pb2 import GROUP_BY_JOB, GROUP_BY_TEAM
from heliostat.api.telemetry.v1.telemetry_pb2 import EVENT_KIND_UNSPECIFIED
from heliostat_instances.providers.process.head import LocalHead
from tests.e2e.cluster import Cluster
from tests.e2e.processes import HELIOSTAT, Driver
from tests.hub.rig import HubProcess
from tests.support.ports import free_address
from tests.support.programs import ROOT
from tests.support.waiting import wait_until

pytestmark = pytest.mark.ray

SECRET = f"secret-{secrets.token_hex(8)}"
TEAMS = ("vision", "speech")
NODES = {"cpu": {"resources": {"CPU": 1}, "max_workers": 3}}
# A worker costs 1 a second.
PRICES = {"cpu": 3600, "head": 360}


@contextlib.contextmanager
def job(cluster, name, team):
    """It holds a node. The secret is in its runtime environment and its metadata."""
    config = {
        "runtime_env": {"env_vars": {"API_KEY": SECRET}},
        "metadata": {"job_submission_id": name, "team": team, "password": SECRET},
    }
    env = cluster.head.env | {"RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps(config)}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
    (folder := cluster.folder / name).mkdir()
    with contextlib.closing(Driver(env, folder, "job_program.py")) as driver:
        driver("start_actor", num_cpus=1)
        yield


def ask(hub, question, **fields):
    async def asked():
        async with hub.client() as client:
            return await getattr(client, question)(**fields)

    return asyncio.run(asked())


def rows(report):
    return {each.name: each.cost for each in report.groups}


def read_own_files(cluster):
    """What the cluster's ledger and history hold, as a telemetry service with no hub reads them."""
    address = cluster.addresses["telemetry"] = free_address()
    cluster.start("reader", address, HELIOSTAT, "serve", "telemetry", "--listen", address)
    return cluster.cost("job"), cluster.cost("team"), cluster.events(EVENT_KIND_UNSPECIFIED)


def test_totals_at_the_hub_equal_each_clusters_own(tmp_path):
    with contextlib.ExitStack() as stack:
        hub = stack.enter_context(HubProcess(tmp_path / "hub", "--report-interval=2"))
        clusters, servers = {}, {}
        for team in TEAMS:
            (folder := tmp_path / team).mkdir()
            head = stack.enter_context(LocalHead())
            cluster = clusters[team] = Cluster(head, folder)
            stack.callback(cluster.close, nodes_stay=True)
            cluster.configure(NODES, prices=PRICES)
            own_env, cluster.env = cluster.env, cluster.env | hub.env
            servers[team] = cluster.run(f"--hub-namespace={team}")
            cluster.env = own_env
        vision, speech = clusters.values()

        def wait_for_charge(name):
            charged = lambda: rows(ask(hub, "cost", group_by=GROUP_BY_JOB)).get(name)  # noqa: E731
            wait_until(charged, f"the hub to have a charge for {name}", poll_s=0.5)

        with job(vision, "train", "vision"):
            wait_for_charge("train")
            acknowledged = ask(hub, "cost").cost
            hub.stop(signal.SIGKILL)
            # With the hub down, one cluster grows and the other shrinks.
            transcribe = stack.enter_context(contextlib.ExitStack())
            transcribe.enter_context(job(speech, "transcribe", "speech"))
        vision.wait_for_no_workers()
        assert "hub" in vision.wait_for_status(lambda now: now.hub.problem, "a problem").hub.problem
        wait_until(lambda: rows(speech.cost("job")).get("transcribe"), "a charge", poll_s=0.5)
        servers["speech"].kill()
        hub.start()
        assert ask(hub, "cost").cost >= acknowledged
        servers["speech"].start()
        with job(vision, "evaluate", "speech"):
            wait_for_charge("transcribe")
            wait_for_charge("evaluate")
            assert servers["vision"].terminate() == 0
        # This one's GCS goes first, as when a head pod is deleted.
        transcribe.close()
        speech.head.stop()
        assert servers["speech"].terminate() == 0

        listed = ask(hub, "clusters", include_ended=True).clusters
        ended = {each.info.namespace: each.condition for each in listed}
        assert (len(listed), ended) == (2, dict.fromkeys(TEAMS, CLUSTER_CONDITION_ENDED))
        for team, cluster in clusters.items():
            by_job, by_team, events = read_own_files(cluster)
            at_hub = ask(hub, "cost", namespace=team, group_by=GROUP_BY_JOB)
            hub_events = ask(hub, "events", namespace=team)
            print(f"{team}: own {by_job.cost:.9f} {rows(by_job)} {len(events)} events")
            print(f"{team}: hub {at_hub.cost:.9f} {rows(at_hub)} {len(hub_events)} events")
            assert at_hub.cost == pytest.approx(by_job.cost, rel=1e-9)
            assert rows(at_hub) == pytest.approx(rows(by_job), rel=1e-9)
            teams = ask(hub, "cost", namespace=team, group_by=GROUP_BY_TEAM)
            assert rows(teams) == pytest.approx(rows(by_team), rel=1e-9)
            for each in hub_events:
                each.ClearField("cluster")
            assert events
            assert {x.id: x for x in hub_events} == {x.id: x for x in events}
            assert len(hub_events) == len(events)
        stored = b"".join(each.read_bytes() for each in hub.state_dir.glob("hub.sqlite*"))
        assert b"transcribe" in stored
        assert SECRET.encode() not in stored
