"""The alert rules and the dashboard, on a real Prometheus that scrapes the running services."""

import asyncio
import contextlib
import json
import subprocess
import urllib.parse
import urllib.request

import pytest
import yaml

from heliostat.api.autoscaler.v1 import autoscaler_pb2
from heliostat.model.write_status import Mode
from heliostat.rpc.address import Address
from tests.services.stack import Stack
from tests.state.stand_in import stand_in_gcs
from tests.support.ports import free_address
from tests.support.programs import ROOT, program
from tests.support.waiting import eventually

MONITORING = ROOT / "deploy" / "monitoring"


@contextlib.contextmanager
def prometheus(folder, target):
    address, config = free_address(), folder / "prometheus.yml"
    settings = {
        "global": {"scrape_interval": "200ms", "evaluation_interval": "200ms"},
        "rule_files": [str(MONITORING / "alerts.yaml")],
        "scrape_configs": [{"job_name": "heliostat", "static_configs": [{"targets": [target]}]}],
    }
    config.write_text(yaml.safe_dump(settings))
    flags = f"--config.file={config}", f"--storage.tsdb.path={folder / 'tsdb'}"
    command = [program("prometheus"), f"--web.listen-address={address}", *flags]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def query(expression):
        url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        with contextlib.suppress(OSError), opener.open(url, timeout=10) as reply:
            return json.load(reply)["data"]["result"]

    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            yield lambda expression: asyncio.to_thread(query, expression)
        finally:
            process.kill()


async def test_every_panel_has_data_and_each_trouble_raises_its_alert(tmp_path):
    stack, metrics = Stack(tmp_path), free_address()
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    filled_in = {"$session": ".*", "$__range:1m": "1m:1s", "$__range": "1m"}
    queries = {each["title"]: each["targets"][0]["expr"] for each in panels}
    for variable, value in filled_in.items():
        queries = {title: text.replace(variable, value) for title, text in queries.items()}
    with prometheus(tmp_path, metrics) as query:

        async def raised():
            """An alert is listed from when its `for` begins to run."""
            return {
                each["metric"]["alertname"][len("Heliostat") :] for each in await query("ALERTS")
            }

        async with stack.running(metrics_address=Address.parse(metrics)):
            await stack.beat("head", waiting=[(1, {"GPU": 1}), (3, {"GPU": 64})])
            for title, expression in queries.items():
                await eventually(lambda e=expression: query(e), f"data for {title}", timeout_s=60)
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

            stack.cloud.listing_fails = True
            await stack.until(stack.status, lambda status: not status.healthy, "a failed round")
            stack.skew_s += 61
            await stack.until(raised, lambda names: "LoopStalled" in names, "a stalled loop")
        await stack.until(raised, lambda names: names == {"MetricsMissing"}, "missing metrics")


@pytest.mark.slow
async def test_shadow_mode_with_no_other_autoscaler_raises_an_alert(tmp_path, monkeypatch):
    for name in ("MIN_SILENCE_S", "GRACE_S"):
        monkeypatch.setattr(f"heliostat_state.gcs.shadowed_autoscaler.{name}", 0)
    stack, metrics = Stack(tmp_path), Address.parse(free_address())
    with prometheus(tmp_path, str(metrics)) as query:
        async with (
            stand_in_gcs() as gcs,
            stack.running(mirror=gcs.address, mode=Mode.SHADOW, metrics_address=metrics),
        ):
            (alert,) = await eventually(lambda: query("ALERTS"), "an alert", timeout_s=60)
    assert alert["metric"]["alertname"] == "HeliostatNothingScaling"
