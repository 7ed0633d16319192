"""What a scrape of the hub gives."""

import asyncio
import socket
import threading

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from heliostat.errors import HeliostatError, InvalidInputError, UnavailableError
from heliostat.rpc.address import Address
from heliostat.rpc.auth import Security
from heliostat_server.hub_server import HubSecurity
from heliostat_telemetry.hub import metrics
from tests.hub.rig import READ_TOKEN, TOKEN, hour, info, report, running_hub, status, step
from tests.support.ports import free_address
from tests.support.waiting import eventually


async def get(address, token):
    async with httpx.AsyncClient(trust_env=False, timeout=30) as http:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return await http.get(f"http://{address}/metrics", headers=headers)


async def scrape(address, *labels):
    """Values by the rest of the metric's name, then by those labels. No series is there twice."""
    found, seen = {}, set()
    for family in text_string_to_metric_families((await get(address, READ_TOKEN)).text):
        for name, has, value, *_ in family.samples:
            series = (name, *sorted(has.items()))
            assert series not in seen
            seen.add(series)
            key = tuple(has[each] for each in labels if each in has)
            found.setdefault(name.removeprefix("heliostat_hub_"), {})[key] = value
    return found


async def test_a_cluster_has_series_until_it_ends_even_beside_one_of_its_name(tmp_path):
    address, odd = free_address(), 'a"b\\n{} é'
    first = info("train", uid="uid-1", owner_kind="RayJob", owner_name="nightly", team=odd)
    second = info("train", uid="uid-2")
    labels = "ray_cluster_namespace", "ray_cluster", "ray_cluster_uid", "ray_owner", "ray_team"
    one = ("vision", "train", "uid-1", "RayJob/nightly", odd)
    two = ("vision", "train", "uid-2", "", "vision")
    unmet = {"unmet": [{"kind": "DEMAND_KIND_REQUEST", "count": 7}]}
    async with running_hub(tmp_path, metrics_listen=address) as hub:
        await hub.report(report(first, status=status(8, nodes=3, plan=unmet)))
        await hub.report(report(second, status=status(4, problem="the GCS is down")))
        found = await scrape(address, *labels, "condition")
        assert found["cluster_condition"] == {(*one, "healthy"): 1, (*two, "unhealthy"): 1}
        assert found["cluster_cost_per_hour"] == {one: 8, two: 4}
        assert found["cluster_idle_cost_per_hour"] == {one: 2, two: 1}
        assert found["cluster_nodes"] == {one: 3, two: 2}
        assert found["cluster_unmet_demand"] == {one: 7, two: 0}
        assert found["cluster_seconds_since_report"].keys() == {one, two}

        await hub.report(report(first, goodbye=True))
        assert "uid-1" not in (await get(address, TOKEN)).text
        counts = (await scrape(address, "condition"))["clusters"]
        assert counts == {("unhealthy",): 1, ("stuck",): 0, ("silent",): 0, ("healthy",): 0}


async def test_a_silent_clusters_old_figures_are_in_no_sum(tmp_path):
    address = free_address()
    async with running_hub(tmp_path, metrics_listen=address, report_interval_s=0.1) as hub:
        await hub.report(report(status=status()))

        async def once_silent():
            found = await scrape(address, "condition")
            return ("silent",) in found["cluster_condition"] and found

        found = await eventually(once_silent, "silence")
    assert found["cluster_seconds_since_report"][()] >= 0.4
    assert not {"cluster_cost_per_hour", "cluster_nodes"} & found.keys()


async def test_a_namespace_with_too_many_clusters_crowds_out_only_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(metrics, "MAX_CLUSTERS_WITH_METRICS", 3)
    address = free_address()
    async with running_hub(tmp_path, metrics_listen=address) as hub:
        for n in range(5):
            await hub.report(report(f"flood-{n}", "loud", status=status(problem="no" * (n > 2))))
        await hub.report(report("train", "quiet", status=status()))
        found = await scrape(address, "ray_cluster")
    assert found["cluster_nodes"].keys() == {("train",), ("flood-3",), ("flood-4",)}
    assert found["clusters_without_metrics"] == {(): 3}


async def test_teams_are_bounded_and_a_scrape_does_not_ask_the_ledger(tmp_path, monkeypatch):
    monkeypatch.setattr(metrics, "MAX_TEAMS_WITHOUT_BUDGET", 1)
    address, budgets = free_address(), tmp_path / "budgets.yaml"
    budgets.write_text("monthly: {small: 50, new: 10}")
    async with running_hub(tmp_path / "hub", metrics_listen=address, budgets=budgets) as hub:
        for team, cost in {"small": 1, "middle": 2, "large": 3}.items():
            steps = [step(hour(0), cost, 1, team=team, covered_s=1)]
            await hub.report(report(team, team, status=status(), cost_steps=steps))
        small, _ = (await hub.budgets()).budgets
        monkeypatch.setattr(hub.service.ledger, "query", None)
        found = await scrape(address, "ray_team")
    assert found["team_budget"] == {("small",): 50, ("new",): 10}
    assert found["team_spent"] == {("small",): 2, ("new",): 0, ("large",): 4}
    assert found["team_forecast"]["small",] == small.forecast


async def test_counts_reports_and_the_time_of_the_database_thread(tmp_path):
    address = free_address()
    async with running_hub(tmp_path, metrics_listen=address) as hub:
        before = await scrape(address, "result")
        await hub.report(report(status=status()))
        for token, request in (
            (TOKEN, report(ledger_id="")),
            (READ_TOKEN, report()),
            ("wrong", report()),
        ):
            async with hub.as_caller(token) as caller:
                with pytest.raises(HeliostatError):
                    await caller.report(request)
        found = await scrape(address, "result")
        assert found["database_bytes"] == {(): (tmp_path / "hub.sqlite").stat().st_size}
    assert found["reports_total"].keys() == before["reports_total"].keys()
    counts = {result: count for (result,), count in found["reports_total"].items() if count}
    assert counts == {"accepted": 1, "invalid": 1, "denied": 2}
    assert found["database_busy_seconds_total"][()] > before["database_busy_seconds_total"][()]


async def test_a_hub_whose_database_hangs_still_answers_a_scrape(tmp_path, monkeypatch):
    address, release = free_address(), threading.Event()
    async with running_hub(tmp_path, metrics_listen=address) as hub:
        await hub.report(report(status=status()))
        await scrape(address)
        monkeypatch.setattr(metrics, "DATABASE_WAIT_S", 0.01)
        hanging = asyncio.create_task(hub.service.disk.upkeep(release.wait))
        try:
            assert (await scrape(address))["cluster_nodes"] == {(): 2}
        finally:
            release.set()
            await hanging


async def test_only_the_full_and_the_read_only_token_may_scrape(tmp_path):
    address, readers, limited = free_address(), tmp_path / "readers.yaml", "a-limited-readers-token"
    readers.write_text(f"readers: [{{name: v, token: {limited}, namespaces: [vision]}}]")
    security = HubSecurity(Security(TOKEN, read_token=READ_TOKEN), True, readers_file=readers)
    async with running_hub(tmp_path / "hub", security, metrics_listen=address):
        codes = [(await get(address, x)).status_code for x in (TOKEN, READ_TOKEN, limited, None)]
    assert codes == [200, 200, 401, 401]


async def test_a_metrics_address_that_cannot_be_used_stops_the_hub_with_the_cause(tmp_path):
    address = free_address()
    with (
        socket.create_server(Address.parse(address)),
        pytest.raises(UnavailableError, match=f"--metrics-listen: .*{address}: .*already in use"),
    ):
        async with running_hub(tmp_path, metrics_listen=address):
            pass
    default = HubSecurity(Security(TOKEN, is_default=True), plaintext=True)
    with pytest.raises(InvalidInputError, match="the default token is for loopback only"):
        async with running_hub(tmp_path, default, metrics_listen="0.0.0.0:7465"):
            pass
