import time
from types import SimpleNamespace

import pytest

from heliostat_telemetry.hub_sender.link import HubLink
from tests.hub_sender.rig import Site


@pytest.fixture
async def site(tmp_path):
    return Site(tmp_path)


@pytest.fixture
def wire(monkeypatch):
    """`sent` has each report's time and request. `check` sees a request first, and may raise."""
    seen = SimpleNamespace(sent=[], check=lambda request: None)
    report = HubLink.report

    async def watched(link, request):
        seen.sent.append((time.time(), request))
        seen.check(request)
        return await report(link, request)

    monkeypatch.setattr(HubLink, "report", watched)
    return seen
