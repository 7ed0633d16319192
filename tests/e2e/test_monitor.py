"""`heliostat run` in the place of Ray's `monitor.py`: its command line and its metrics."""

import ast
import json
import re
import subprocess
import urllib.parse
from pathlib import Path
from unittest import mock

import pytest
import ray
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families
from ray._private import services
from ray.autoscaler._private.prom_metrics import AutoscalerPrometheusMetrics

from tests.e2e.cluster import SERVICES
from tests.e2e.processes import HELIOSTAT, fetch
from tests.support.ports import free_address, is_free
from tests.support.programs import program
from tests.support.waiting import wait_until

DEFAULT_PORT = 7460


def run_as_monitor(cluster, **arguments):
    """Start `run` with the flags that Ray would give `monitor.py` for these arguments."""
    with mock.patch.object(services, "start_ray_process") as start:
        services.start_monitor(cluster.head.address, str(cluster.folder / "logs"), **arguments)
    _python, _unbuffered, script, *flags = start.call_args.args[0]
    assert script.endswith("monitor.py")
    address = f"127.0.0.1:{DEFAULT_PORT}"
    if not is_free(DEFAULT_PORT):
        # Ray names no port, and the developer's own Heliostat may have the default one.
        address = free_address()
        flags.append(f"--listen={address}")
    cluster.addresses = dict.fromkeys(SERVICES, address)
    return cluster.start("run", address, HELIOSTAT, "run", *flags)


def run_with_metrics(cluster, workers):
    """Returns the address of the metrics."""
    address = free_address()
    ip, cluster.env["AUTOSCALER_METRIC_PORT"] = address.split(":")
    cluster.configure({"small": {"resources": {"CPU": 1}, "min_workers": workers}})
    run_as_monitor(
        cluster,
        stdout_filepath=str(cluster.folder / "logs" / "monitor.out"),
        stderr_filepath=str(cluster.folder / "logs" / "monitor.err"),
        autoscaling_config=str(cluster.config),
        max_bytes=2**29,
        backup_count=5,
        monitor_ip=ip,
        autoscaler_v2=True,
    )
    return address


def series(exposition):
    """Each sample's name, type, label names and bucket."""
    return {
        (sample.name, family.type, frozenset(sample.labels), sample.labels.get("le"))
        for family in text_string_to_metric_families(exposition)
        for sample in family.samples
        # The client library adds these to counters and histograms. They are not Ray's.
        if not sample.name.endswith("_created")
    }


def rays_own_series():
    metrics = AutoscalerPrometheusMetrics(session_name="any")
    for gauge in (metrics.active_nodes, metrics.pending_nodes, metrics.recently_failed_nodes):
        gauge.labels(NodeType="any", SessionName="any")
    for gauge in (metrics.cluster_resources, metrics.pending_resources):
        gauge.labels(resource="any", SessionName="any")
    assert all(family.samples for family in metrics.registry.collect())
    return series(generate_latest(metrics.registry).decode())


@pytest.mark.parametrize("package", ["_private", "v2"])
def test_run_has_every_flag_of_the_installed_monitor(package):
    source = Path(ray.__file__).with_name("autoscaler") / package / "monitor.py"
    theirs = {
        call.args[0].value
        for call in ast.walk(ast.parse(source.read_text()))
        if isinstance(call, ast.Call) and getattr(call.func, "attr", "") == "add_argument"
    }
    usage = subprocess.check_output([HELIOSTAT, "run", "--help"], text=True)
    listed = re.findall(r"^  (--[\w-]+(?:, --[\w-]+)*)", usage, re.MULTILINE)
    assert "--gcs-address" in theirs
    assert theirs <= {flag for names in listed for flag in names.split(", ")}


@pytest.mark.ray
def test_rays_command_line_without_log_files_logs_to_the_console(cluster):
    heliostat = run_as_monitor(cluster)
    cluster.wait_for_status(lambda status: status.provider_type == "read-only", "a good round")
    assert heliostat.terminate() == 0
    assert re.search(r"INFO \(monitor\) .*listening", heliostat.log.read_text())
    assert not list(cluster.folder.glob("logs/*"))


@pytest.mark.ray
def test_rays_command_line_exports_rays_metrics_where_ray_looks_for_them(cluster):
    address = run_with_metrics(cluster, workers=0)
    wait_until(
        lambda: cluster.driver("autoscaler_keys").get("AutoscalerMetricsAddress") == address,
        "the address to be in the GCS",
    )
    assert address in cluster.driver("prometheus_targets")
    url = f"http://{address}/metrics"
    exposition = wait_until(lambda: fetch(url, cluster.head.token), "the metrics")
    assert rays_own_series() - series(exposition) == set()

    logs = cluster.folder / "logs"
    assert {path.name for path in logs.iterdir()} == {"monitor.log", "monitor.out", "monitor.err"}
    assert "serving_metrics" in (logs / "monitor.log").read_text()


@pytest.mark.ray
def test_prometheus_counts_the_nodes(cluster):
    prometheus = program("prometheus")
    job = {"job_name": "ray", "static_configs": [{"targets": [run_with_metrics(cluster, 2)]}]}
    job["authorization"] = {"credentials": cluster.head.token}
    config = cluster.folder / "prometheus.yml"
    config.write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}))
    address = free_address()
    flags = [f"--config.file={config}", f"--web.listen-address={address}"]
    cluster.start("prometheus", address, prometheus, *flags)

    def query(expression, label):
        url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        rows = json.loads(body)["data"]["result"] if (body := fetch(url)) else []
        return {row["metric"][label]: float(row["value"][1]) for row in rows}

    session = f'{{SessionName="{cluster.ray_state().cluster_session_name}"}}'
    wait_until(
        lambda: query(f"autoscaler_active_nodes{session}", "NodeType") == {"head": 1, "small": 2},
        "Prometheus to count the head and two workers",
    )
    assert cluster.joined() == {"small": 2}
    assert query(f"autoscaler_cluster_resources{session}", "resource")["CPU"] == 2
