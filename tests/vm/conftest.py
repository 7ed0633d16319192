import threading

import pytest

from heliostat.config import followed_files
from heliostat.lifecycle import reconcile
from heliostat_instances import reconciler
from heliostat_instances.providers.ray_plugin import listing
from heliostat_state.service import StateService
from tests.support.hosting import hosted
from tests.vm.site import Site, connect, write_config


def _join_plugin_calls():
    """One that outlived its test could make a client that does not point at moto."""
    for thread in threading.enumerate():
        if thread.name == "ray-plugin":
            thread.join(30)


@pytest.fixture
def quick_polls(monkeypatch):
    monkeypatch.setattr(listing, "QUIET_POLL_S", 0.05)
    monkeypatch.setattr(reconcile, "QUIET_INTERVAL_S", 0.1)
    monkeypatch.setattr(reconcile, "BUSY_INTERVAL_S", 0.1)
    monkeypatch.setattr(reconciler, "BUSY_INTERVAL_S", 0.1)
    monkeypatch.setattr(followed_files, "POLL_S", 0.02)


@pytest.fixture
def fake(quick_polls, monkeypatch):
    from tests.vm import plugin

    cloud = plugin.FakeCloud()
    monkeypatch.setitem(plugin.CLOUDS, cloud.name, cloud)
    yield cloud
    cloud.release()
    _join_plugin_calls()


@pytest.fixture(scope="module")
def moto():
    from tests.vm.ec2 import serving

    with serving() as server:
        yield server


@pytest.fixture
def ec2(moto, quick_polls, monkeypatch):
    from tests.vm.ec2 import Ec2

    monkeypatch.setattr("heliostat.lifecycle.sync_launches.REFUSAL_IS_CURRENT_AFTER_S", 0.2)
    monkeypatch.setattr("ray.autoscaler._private.aws.node_provider.TAG_BATCH_DELAY", 0.1)
    cloud = Ec2(moto)
    yield cloud
    cloud.answers_launches.set()
    _join_plugin_calls()
    cloud.clear()


@pytest.fixture
async def state_peer():
    async with hosted(lambda _: [StateService(None)]) as peer:
        yield peer


@pytest.fixture
async def vm_site(cloud, tmp_path):
    """On the `cloud` that the test's module chooses."""
    opened = Site(cloud, tmp_path)
    yield opened
    await opened.stop()


@pytest.fixture
async def vm_provider(fake, state_peer, tmp_path):
    opened = connect(write_config(fake, tmp_path, small={}, large={}), state_peer)
    yield opened
    await opened.close()


@pytest.fixture
async def cloud_provider(cloud, state_peer, tmp_path):
    """On the `cloud` that the test's module chooses."""
    opened = connect(write_config(cloud, tmp_path, small={}, large={}), state_peer)
    yield opened
    await opened.close()
    if release := getattr(cloud, "release", None):
        release()
    _join_plugin_calls()
