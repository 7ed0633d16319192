"""Ray's own GCP plugin and Google's own client library, with made-up HTTP answers."""

import json
from urllib.parse import parse_qsl, urlsplit

import httplib2
import pytest
from googleapiclient import discovery
from ray.autoscaler._private.gcp import config as ray_gcp

from heliostat.errors import UnavailableError
from tests.providers.contract import observe_until, targets
from tests.vm.site import ask, polls

PAGE = 500


class Gcp:
    name = "gcp"
    section = {  # noqa: RUF012
        "type": "gcp",
        "region": "us-west1",
        "availability_zone": "us-west1-a",
        "project_id": "test",
        "_has_tpus": True,
        "gcp_credentials": {"type": "credentials_token", "credentials": "test"},
    }

    def __init__(self):
        self.listings, self.changes, self.later_pages_fail = 0, [], False
        self.listed = {
            "items": [self._machine("head", "head-compute")],
            "nodes": [self._machine("large", f"large-{n}-tpu") for n in range(PAGE + 1)],
        }
        self.listed["items"] += [self._machine("small", f"vm-{n}-compute") for n in range(1100)]

    def entry(self, name):
        return {"resources": {"CPU": 2, "memory": 1}, "node_config": {"machineType": "n2"}}

    def request(self, uri, method="GET", **_):
        if method != "GET":
            self.changes.append(uri)
        parts = urlsplit(uri)
        key = "nodes" if parts.path.endswith("/nodes") else "items"
        start = int(dict(parse_qsl(parts.query)).get("pageToken", 0))
        if start and self.later_pages_fail:
            return httplib2.Response({"status": 503}), b"{}"
        self.listings += key == "items" and not start
        page = {key: self.listed[key][start : start + PAGE]}
        if start + PAGE < len(self.listed[key]):
            page["nextPageToken"] = str(start + PAGE)
        return httplib2.Response({"status": 200}), json.dumps(page).encode()

    def _machine(self, kind, name):
        labels = {
            "ray-cluster-name": self.name,
            "ray-node-type": "head" if kind == "head" else "worker",
            "ray-user-node-type": kind,
        }
        return {"name": name, "labels": labels, "status": "RUNNING", "state": "READY"} | {
            "networkInterfaces": [{"networkIP": "127.1.0.1"}],
            "networkEndpoints": [{"ipAddress": "127.1.0.1"}],
        }


@pytest.fixture
def cloud(quick_polls, monkeypatch):
    def tpu_client(credentials):
        """Ray's would download the API's description, and the library has a copy of only v2."""
        return discovery.build("tpu", "v2", credentials=credentials)

    gcp = Gcp()
    monkeypatch.setattr(httplib2.Http, "request", staticmethod(gcp.request))
    monkeypatch.setattr(ray_gcp, "_create_tpu", tpu_client)
    return gcp


async def test_machines_beyond_the_first_page_are_counted_and_not_bought_again(
    cloud, cloud_provider
):
    assert targets(await cloud_provider.observe()) == {"small": 1100, "large": 501}
    await ask(cloud_provider, small=1100)
    await polls(cloud_provider, cloud)
    assert cloud.changes == []


async def test_page_that_fails_makes_no_machine_seem_gone(cloud, cloud_provider):
    await cloud_provider.observe()
    cloud.later_pages_fail = True
    with pytest.raises(UnavailableError, match="503"):
        await observe_until(cloud_provider, lambda s: targets(s)["small"] < 1100, "the failure")
