"""The alert rules and the dashboard, on a real Prometheus that scrapes the running services."""

import json
from dataclasses import replace

import pytest
from prometheus_client import CollectorRegistry, Gauge, start_http_server

from heliostat.api.autoscaler.v1 import autoscaler_pb2
from heliostat.model.write_status import Mode
from heliostat.rpc.address import Address
from tests.services.stack import Stack
from tests.state.stand_in import stand_in_gcs
from tests.support.ports import free_address
from tests.support.prometheus import MONITORING, running_prometheus
from tests.support.waiting import eventually

# What the Prometheus operator, KubeRay's PodMonitor and a multi-cluster set-up attach.
POD = {"namespace": "vision", "pod": "train-head", "ray_io_cluster": "train", "cluster": "eu-1"}


def named_stack(folder):
    stack = Stack(folder)
    source = stack.source()
    spec = replace(source.initial.spec, name="train", namespace="vision")
    source.initial, stack.source = replace(source.initial, spec=spec), lambda: source
    return stack


def assert_names_the_cluster(alerts):
    assert alerts
    for alert in alerts:
        assert alert["ray_cluster"] == "train"
        assert alert["ray_cluster_namespace"] == alert["namespace"] == "vision"
        assert alert["summary"].startswith("vision/train: ")


def panel_queries(**variables):
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    queries = {each["title"]: each["targets"][0]["expr"] for each in panels}
    filled_in = {"session": ".*", "__range:1m": "1m:1s", "__range": "1m"} | variables
    for variable, value in filled_in.items():
        queries = {title: text.replace(f"${variable}", value) for title, text in queries.items()}
    return queries


async def test_every_panel_has_data_and_each_trouble_raises_its_alert(tmp_path):
    stack, metrics = named_stack(tmp_path), free_address()
    queries = panel_queries(namespace="vision", cluster="train")
    with running_prometheus(tmp_path, {metrics: {}}) as prometheus:
        query, raised = prometheus.query, prometheus.raised
        async with stack.running(metrics_address=Address.parse(metrics)):
            await stack.beat("head", waiting=[(1, {"GPU": 1}), (3, {"GPU": 64})])
            for title, expression in queries.items():
                await eventually(lambda e=expression: query(e), f"data for {title}", timeout_s=60)
            for expression in panel_queries(namespace="speech", cluster="train").values():
                assert await query(expression) == []
            (rate,) = await query('sum(heliostat_cost_per_hour{NodeType="gpu",state="starting"})')
            assert float(rate["value"][1]) == pytest.approx(5)
            assert await eventually(raised, "an alert") == {"DemandWaiting"}

            stack.cloud.quotas |= {"cpu": 0, "gpu": 1}
            for attempts in (1, 2, 3):
                stack.skew_s += 11
                await stack.beat("head", waiting=[(10 + attempts, {"CPU": 4})])
                await stack.until(
                    stack.fleet,
                    lambda f, n=attempts: any(b.attempts >= n for b in f.backoffs),
                    "a failure",
                )
            await stack.until(raised, lambda names: "LaunchesFailing" in names, "failing launches")

            await stack.peer.call(stack.autoscaler.Pause, autoscaler_pb2.PauseRequest())
            stack.skew_s += 21
            await stack.until(raised, lambda names: "NotActing" in names, "a forgotten pause")
            assert_names_the_cluster(await prometheus.alerts())

            stack.cloud.listing_fails = True
            await stack.until(stack.status, lambda status: not status.healthy, "a failed round")
            stack.skew_s += 61
            await stack.until(raised, lambda names: "LoopStalled" in names, "a stalled loop")
            assert_names_the_cluster(await prometheus.alerts())
        await eventually(lambda: query("up == 0 unless on () ALERTS"), "the alerts to end with it")


@pytest.mark.slow
async def test_missing_metrics_raise_an_alert_only_while_the_cluster_lives(tmp_path):
    stack, metrics = named_stack(tmp_path), free_address()
    rays, rays_address = CollectorRegistry(), free_address()
    server, _ = start_http_server(Address.parse(rays_address).port, "127.0.0.1", rays)

    async def until_raised(names, what):
        await stack.until(prometheus.raised, lambda raised: raised == names, what)

    with server, running_prometheus(tmp_path, {metrics: POD, rays_address: {}}) as prometheus:
        async with stack.running(metrics_address=Address.parse(metrics)):
            await stack.beat("head")
            seen = 'heliostat_paused{SessionName!=""}'
            (series,) = await eventually(lambda: prometheus.query(seen), "a scrape", timeout_s=60)
            assert not [name for name in series["metric"] if name.startswith("exported_")]
            assert await prometheus.query('{__name__=~"autoscaler_.*",ray_cluster!=""}') == []
            assert await prometheus.raised() == set()
        await until_raised({"MetricsMissing"}, "a dead sidecar in a pod that is still there")
        assert_names_the_cluster(await prometheus.alerts())

        prometheus.discover({rays_address: {}})
        await until_raised(set(), "the alert to end with the job's pod")

        session = series["metric"]["SessionName"]
        for name, raised, what in (
            ("ray_node_cpu_count", {"MetricsMissing"}, "Ray's nodes to outlive Heliostat"),
            ("autoscaler_update_time_seconds_count", set(), "Ray's autoscaler to take over"),
        ):
            Gauge(name, "", ["SessionName"], registry=rays).labels(session).set(1)
            await until_raised(raised, what)
        server.shutdown()


@pytest.mark.slow
async def test_shadow_mode_with_no_other_autoscaler_raises_an_alert(tmp_path, monkeypatch):
    for name in ("MIN_SILENCE_S", "GRACE_S"):
        monkeypatch.setattr(f"heliostat_state.gcs.shadowed_autoscaler.{name}", 0)
    stack, metrics = named_stack(tmp_path), Address.parse(free_address())
    with running_prometheus(tmp_path, {str(metrics): POD}) as prometheus:
        async with (
            stand_in_gcs() as gcs,
            stack.running(mirror=gcs.address, mode=Mode.SHADOW, metrics_address=metrics),
        ):
            (alert,) = await eventually(prometheus.alerts, "an alert", timeout_s=60)
    assert alert["alertname"] == "HeliostatNothingScaling"
    assert_names_the_cluster([alert])
