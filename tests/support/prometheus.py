"""A real Prometheus that evaluates the shipped rules five times a second."""

import asyncio
import contextlib
import json
import subprocess
import urllib.parse
import urllib.request

import yaml

from tests.support.ports import free_address
from tests.support.programs import ROOT, program

MONITORING = ROOT / "deploy" / "monitoring"


class Prometheus:
    def __init__(self, folder):
        self.address, self.targets_file = free_address(), folder / "targets.json"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def discover(self, targets):
        """`targets` gives the labels that service discovery attaches to each address."""
        draft = self.targets_file.with_suffix(".new")
        draft.write_text(json.dumps([{"targets": [k], "labels": v} for k, v in targets.items()]))
        draft.replace(self.targets_file)

    def _get(self, path):
        url = f"http://{self.address}/api/v1/{path}"
        with contextlib.suppress(OSError), self._opener.open(url, timeout=10) as reply:
            return json.load(reply)["data"]

    async def query(self, expression):
        path = f"query?{urllib.parse.urlencode({'query': expression})}"
        return (data := await asyncio.to_thread(self._get, path)) and data["result"]

    async def alerts(self):
        """Their labels and annotations. An alert is listed from when its `for` begins to run."""
        data = await asyncio.to_thread(self._get, "alerts")
        return [each["labels"] | each["annotations"] for each in data["alerts"]] if data else []

    async def raised(self):
        return {each["alertname"].removeprefix("Heliostat") for each in await self.alerts()}


@contextlib.contextmanager
def running_prometheus(folder, targets, rules=MONITORING / "alerts.yaml", token=None):
    prometheus, config = Prometheus(folder), folder / "prometheus.yml"
    prometheus.discover(targets)
    job = {"job_name": "heliostat", "file_sd_configs": [{"files": [str(prometheus.targets_file)]}]}
    if token:
        job["authorization"] = {"credentials": token}
    settings = {
        "global": {"scrape_interval": "200ms", "evaluation_interval": "200ms"},
        "rule_files": [str(rules)],
        "scrape_configs": [job],
    }
    config.write_text(yaml.safe_dump(settings))
    flags = f"--config.file={config}", f"--storage.tsdb.path={folder / 'tsdb'}"
    command = [program("prometheus"), f"--web.listen-address={prometheus.address}", *flags]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            yield prometheus
        finally:
            process.kill()
