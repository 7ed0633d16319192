import os

import pytest

from heliostat_state.gcs import poller
from tests.state.caller import state_service
from tests.state.stand_in import stand_in_gcs


@pytest.fixture(autouse=True)
def no_ray_credentials(monkeypatch, tmp_path):
    """The developer's own token and TLS settings stay out of the tests."""
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(poller, "STALE_AFTER_S", 0.8)
    monkeypatch.setattr(poller, "POLL_TIMEOUT_S", 1.5)


@pytest.fixture
async def gcs():
    async with stand_in_gcs() as stand_in:
        yield stand_in


@pytest.fixture
async def mirror(gcs):
    """A service that has read the stand-in GCS."""
    async with state_service(gcs.address) as caller:
        await caller.fresh()
        yield caller


@pytest.fixture
async def fed():
    """A service that is fed by heartbeats."""
    async with state_service() as caller:
        yield caller
