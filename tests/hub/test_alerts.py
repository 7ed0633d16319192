"""The hub's alert rules, on a real Prometheus that scrapes a real hub.

The rules' waits and the windows of their rates are shortened to seconds.
"""

import asyncio
import contextlib
import re
import shutil
import sqlite3
import time

import pytest
import yaml

from heliostat.errors import HeliostatError
from heliostat.wire.hub_words import SILENCE_FAILS_S
from heliostat_telemetry.hub import metrics, report_store
from tests.hub.rig import READ_TOKEN, hour, info, report, running_hub, status, step
from tests.support.ports import free_address
from tests.support.prometheus import MONITORING, running_prometheus
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

# What a Prometheus may attach to the hub's pod. None of it is about the clusters.
HUB_POD = {"namespace": "heliostat", "pod": "hub-0", "cluster": "eu-1", "team": "platform"}
STUCK = {"unmet": [{"kind": "DEMAND_KIND_REQUEST", "count": 7}]}
RULES = (MONITORING / "hub-alerts.yaml").read_text()


@contextlib.contextmanager
def watching(folder, address):
    rules = folder / "rules.yaml"
    text = RULES.replace("[5m]", "[2s]")
    rules.write_text(re.sub(r"for: \d+[mh]", "for: 1s", text))
    with running_prometheus(folder, {address: HUB_POD}, rules, READ_TOKEN) as prometheus:
        yield prometheus


async def until_firing(prometheus, *names):
    """Waits until just those alerts are listed, and all of them fire. Returns them by name."""

    async def firing():
        alerts = {x["alertname"].removeprefix("Heliostat"): x for x in await prometheus.alerts()}
        is_settled = await prometheus.query('up unless on () ALERTS{alertstate="pending"}')
        return is_settled and alerts.keys() == set(names) and [alerts]

    try:
        return (await eventually(firing, f"only {names}", timeout_s=60))[0]
    except AssertionError as error:
        error.add_note(f"raised: {await prometheus.alerts()}")
        raise


@contextlib.asynccontextmanager
async def reporting(hub, statuses):
    """Clusters of the namespace `vision` report for as long as they are in `statuses`."""

    async def send():
        while True:
            for name in list(statuses):
                cluster = info(name, owner_kind="RayJob", owner_name="nightly", team="ml")
                with contextlib.suppress(HeliostatError, KeyError):
                    await hub.report(report(cluster, **statuses[name]))
            await asyncio.sleep(0.1)

    task = asyncio.create_task(send())
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


@pytest.fixture(autouse=True)
def room_on_the_disk(monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=2**34)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)


async def test_troubled_clusters_and_budgets_raise_alerts_that_name_them(tmp_path, monkeypatch):
    monkeypatch.setattr(report_store, "STUCK_AFTER_S", 0)
    address, budgets = free_address(), tmp_path / "budgets.yaml"
    budgets.write_text("monthly: {over: 10, soon: 10.01, fine: 1e6}")
    settings = {"metrics_listen": address, "budgets": budgets, "report_interval_s": 0.5}
    clusters = {
        "well": {"status": status()},
        "sick": {"status": status(problem="the GCS is down")},
        "full": {"status": status(plan=STUCK)},
    }
    with watching(tmp_path, address) as prometheus:
        async with running_hub(tmp_path / "hub", **settings) as hub, reporting(hub, clusters):
            await hub.report(report("lost", status=status()))
            for team in ("over", "soon", "fine"):
                steps = [step(hour(0), 10, team=team)]
                await hub.report(report(team, team, cost_steps=steps, goodbye=True))
            await hub.budgets()
            of_clusters = "ClusterUnhealthy", "ClusterStuck", "ClusterSilent"
            of_teams = "BudgetSpent", "BudgetForecast"
            alerts = await until_firing(prometheus, *of_clusters, *of_teams)
            assert len(await prometheus.query('ALERTS{alertname!~"HeliostatHub.*"}')) == 5
            for name, cluster in zip(of_clusters, ("sick", "full", "lost"), strict=True):
                assert alerts[name]["summary"].startswith(f"vision/{cluster}: ")
                assert alerts[name]["ray_cluster"] == cluster
                assert (
                    alerts[name]["ray_cluster_namespace"] == alerts[name]["namespace"] == "vision"
                )
            assert alerts["ClusterStuck"]["ray_owner"] == "RayJob/nightly"
            assert [alerts[x]["team"] for x in ("ClusterStuck", *of_teams)] == [
                "ml",
                "over",
                "soon",
            ]
            assert "over has spent 100% of its budget" in alerts["BudgetSpent"]["summary"]

            clusters |= {name: {"goodbye": True} for name in ("sick", "full", "lost")}
            await hub.report(report("lost", goodbye=True))
            await until_firing(prometheus, *of_teams)


async def test_a_job_whose_gcs_dies_just_before_its_goodbye_raises_none(tmp_path):
    """With the rules as they are shipped."""
    address, rules = free_address(), MONITORING / "hub-alerts.yaml"
    with running_prometheus(tmp_path, {address: HUB_POD}, rules, READ_TOKEN) as prometheus:
        async with running_hub(tmp_path / "hub", metrics_listen=address) as hub:
            await hub.report(report(status=status(problem="the GCS is down")))
            pending = 'ALERTS{alertname="HeliostatClusterUnhealthy"}'
            await eventually(lambda: prometheus.query(pending), "a scrape", timeout_s=60)
            await hub.report(report(status=status(problem="the GCS is down"), goodbye=True))
            await until_firing(prometheus)
            assert await prometheus.query('{ray_cluster="train"}') == []
            assert await prometheus.query('count_over_time(ALERTS{alertstate="firing"}[1h])') == []
    (group, *_) = yaml.safe_load(RULES)["groups"]
    # Far longer than the 30 s that Kubernetes gives a pod to stop.
    assert all(int(each["for"].removesuffix("m")) >= 5 for each in group["rules"])


async def test_silence_is_one_alert_for_all_and_ends_and_is_not_caused_by_a_restart(
    tmp_path, monkeypatch
):
    address = free_address()
    settings = {"metrics_listen": address, "report_interval_s": 0.25}
    with watching(tmp_path, address) as prometheus:
        await until_firing(prometheus, "HubDown")
        async with running_hub(tmp_path / "hub", **settings) as hub:
            for name in "abc":
                await hub.report(report(name, status=status()))
            await until_firing(prometheus, "HubHearsNothing")
            async with reporting(hub, {"d": {"status": status()}}):
                await until_firing(prometheus, "ClusterSilent")
                monkeypatch.setattr(time, "time", lambda real=time.time: real() + SILENCE_FAILS_S)
                await until_firing(prometheus)
        alerts = await until_firing(prometheus, "HubDown")
        assert alerts["HubDown"]["namespace"] == "heliostat"

        # The cluster `d` has ended while the hub was down.
        async with running_hub(tmp_path / "hub", **settings):
            silent = 'heliostat_hub_cluster_condition{ray_cluster="d",condition="silent"}'
            for_a_while = f"{silent} and {silent} offset 2s"
            await eventually(lambda: prometheus.query(for_a_while), "silence", timeout_s=60)
            assert await prometheus.query('ALERTS{ray_cluster="d"}') == []


@pytest.mark.parametrize(("owner", "alerts"), [("RayJob", []), ("RayService", ["HubHearsNothing"])])
async def test_only_services_are_missed_after_an_outage(tmp_path, owner, alerts):
    address = free_address()
    settings = {"metrics_listen": address, "report_interval_s": 0.25}
    async with running_hub(tmp_path / "hub", **settings) as hub:
        for name in "abc":
            await hub.report(report(info(name, owner_kind=owner, owner_name=name), status=status()))
    with watching(tmp_path, address) as prometheus:
        async with running_hub(tmp_path / "hub", **settings):
            silent = 'heliostat_hub_clusters{condition="silent"}'
            for_a_while = f"{silent} == 3 and {silent} offset 2s == 3"
            await eventually(lambda: prometheus.query(for_a_while), "silence", timeout_s=60)
            await until_firing(prometheus, *alerts)


async def test_a_hub_that_fails_or_nears_its_limits_says_so(tmp_path, monkeypatch):
    def fail(*_):
        raise sqlite3.OperationalError("disk I/O error")

    address = free_address()
    clusters = {"a": {"status": status()}, "b": {"status": status()}}
    with watching(tmp_path, address) as prometheus:
        async with (
            running_hub(tmp_path / "hub", metrics_listen=address) as hub,
            reporting(hub, clusters),
        ):
            await until_firing(prometheus)
            with monkeypatch.context() as patch:
                patch.setattr(metrics, "MAX_CLUSTERS_WITH_METRICS", 1)
                patch.setattr(report_store.ReportStore, "store", fail)
                usage = shutil.disk_usage("/")._replace(free=100)
                patch.setattr(shutil, "disk_usage", lambda _: usage)
                clusters["c"] = {"ledger_id": ""}
                names = (
                    "CannotStore",
                    "RefusesReports",
                    "TooManyClusters",
                    "DiskFilling",
                    "Problems",
                )
                alerts = await until_firing(prometheus, *(f"Hub{each}" for each in names))
            assert alerts["HubRefusesReports"]["summary"].endswith("as invalid")
            assert {each["namespace"] for each in alerts.values()} == {"heliostat"}

            clusters.clear()

            async def is_overloaded():
                for _ in range(50):
                    await hub.service.disk.upkeep(lambda: time.sleep(0.02))
                return "HubOverloaded" in await prometheus.raised()

            await eventually(is_overloaded, "an alert for a busy database thread", timeout_s=60)
